"""Messages on a stream socket: an 8-byte length, then MessagePack."""

from typing import Any, Generic, TypeVar

from msgspec import msgpack

T = TypeVar("T")
READ_BYTES = 1 << 17
_HEADER_BYTES = 8
_encode = msgpack.Encoder().encode


def frame(message: object) -> bytes:
    body = _encode(message)
    return len(body).to_bytes(_HEADER_BYTES, "little") + body


class FrameReader(Generic[T]):
    def __init__(self, message_type: Any) -> None:
        self._decode = msgpack.Decoder(message_type).decode
        self._partial = bytearray()

    def feed(self, chunk: bytes) -> list[T]:
        """The messages that `chunk` completes. Raises msgspec.DecodeError on anything else."""
        data: bytes | bytearray = chunk
        if self._partial:
            self._partial += chunk
            data = self._partial
        messages: list[T] = []
        start, size = 0, len(data)
        while (body := start + _HEADER_BYTES) <= size:
            end = body + int.from_bytes(data[start:body], "little")
            if end > size:
                break
            messages.append(self._decode(data[body:end]))
            start = end
        if data is self._partial:
            del self._partial[:start]
        elif start < size:
            self._partial += chunk[start:]
        return messages
