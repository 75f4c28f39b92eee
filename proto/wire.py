"""Just enough of protobuf's encoding to put a large buffer in a message with one copy.

Serialized fields, joined end to end, make a valid message. Going through a generated class
instead would copy the buffer three times.
"""

from collections.abc import Iterable

_LENGTH_DELIMITED = 2


def field_header(number: int, size: int) -> bytes:
    """What precedes `size` bytes in a bytes, string or message field."""
    return _varint(number << 3 | _LENGTH_DELIMITED) + _varint(size)


def repeated_field(number: int, messages: Iterable[bytes]) -> bytes:
    """A repeated field, from messages that are serialized already."""
    pieces: list[bytes] = []
    for message in messages:
        pieces += (field_header(number, len(message)), message)
    return b"".join(pieces)


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
