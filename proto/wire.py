"""Just enough of protobuf's encoding to put a large buffer in a message, or find it there.

Serialized fields, joined end to end, make a valid message. Going through a generated class
instead would copy the buffer three times.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TypeVar

Buffer = bytes | memoryview
B = TypeVar("B", bound=Buffer)

_LENGTH_DELIMITED = 2
# Below this size, protobuf's copies cost less than a walk over the fields in Python.
_WALKED_BYTES = 64 * 1024
_MOST_WALKED_FIELDS = 1024


@lru_cache(maxsize=4096)
def field_header(number: int, size: int) -> bytes:
    """What precedes `size` bytes in a bytes, string or message field."""
    return _varint(number << 3 | _LENGTH_DELIMITED) + _varint(size)


def joined_field(number: int, pieces: Sequence[Buffer]) -> bytes:
    """One message field from the pieces of its message, which are copied only once."""
    return b"".join([field_header(number, sum(map(len, pieces))), *pieces])


def repeated_field(number: int, messages: Iterable[Buffer]) -> bytes:
    """A repeated field, from messages that are serialized already."""
    pieces: list[Buffer] = []
    for message in messages:
        pieces += (field_header(number, len(message)), message)
    return b"".join(pieces)


def split_field(message: B, number: int) -> tuple[B | bytes, list[memoryview]]:
    """A large message without its repeated bytes field `number`, and views of that field's entries.

    Any message that is small, unusual or damaged comes back whole, for protobuf to judge.
    """
    if len(message) < _WALKED_BYTES:
        return message, []
    view, at = memoryview(message), 0
    rest: list[memoryview] = []
    entries: list[memoryview] = []
    while at < len(message) and len(rest) + len(entries) < _MOST_WALKED_FIELDS:
        tag, after_tag = _read_varint(message, at)
        size, start = _read_varint(message, after_tag)
        if tag & 7 != _LENGTH_DELIMITED:
            return message, []
        if tag >> 3 == number:
            entries.append(view[start : start + size])
        else:
            rest.append(view[at : start + size])
        at = start + size
    return (b"".join(rest), entries) if entries and at == len(message) else (message, [])


def _read_varint(message: Buffer, at: int) -> tuple[int, int]:
    """A tag or a size, and where it ends: past the message's end if it is damaged."""
    value = 0
    for place, byte in enumerate(message[at : at + 5]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, at + place + 1
    return 0, len(message) + 1


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
