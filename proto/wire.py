"""Just enough of protobuf's encoding to put a large buffer in a message, or find it there.

Serialized fields, joined end to end, make a valid message. Going through a generated class
instead would copy the buffer three times.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, TypeVar

Buffer = bytes | memoryview
B = TypeVar("B", bound=Buffer)

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
# As deep as protobuf itself goes.
_DEEPEST = 100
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


def leading_text(message: Buffer) -> str:
    """Field 1, if the message starts with it, as generated code writes it."""
    size, start = _read_varint(message, 1)
    is_there = message[:1] == b"\x0a" and size < 1024
    return bytes(message[start : start + size]).decode(errors="replace") if is_there else ""


def count_parts(message: Buffer, descriptor: Any) -> Iterator[bool]:
    """For each field of the message, at any depth, whether it is itself a message.

    It allocates nothing, and passes over what is damaged, for protobuf to judge.
    """
    at, inside = 0, [(descriptor, len(message))]
    while inside and at < len(message):
        kind, end = inside[-1]
        if at >= end:
            inside.pop()
            continue
        tag, at = _read_varint(message, at)
        if tag & 7 == _LENGTH_DELIMITED:
            field = kind.fields_by_number.get(tag >> 3) if tag < 1 << 31 else None
            size, at = _read_varint(message, at)
            if field and field.message_type and len(inside) < _DEEPEST:
                inside.append((field.message_type, at + size))
                yield True
                continue
            at += size
        elif tag & 7 == _VARINT:
            at = _read_varint(message, at)[1]
        else:
            at += _FIXED_SIZES.get(tag & 7, 0)
        yield False


def _read_varint(message: Buffer, at: int) -> tuple[int, int]:
    """A tag or a size, and where it ends: past the message's end if it is damaged."""
    value = 0
    for position, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << 7 * position
        if byte < 0x80:
            return value, at + position + 1
    return 0, len(message) + 1


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
