"""Messages on a stream socket: an 8-byte length, then MessagePack."""

from struct import Struct
from typing import Any, Generic, TypeVar

from msgspec import DecodeError, msgpack

T = TypeVar("T")
READ_BYTES = 1 << 16
_HEADER_BYTES = 8
# Stray bytes, such as text, decode as a far greater length, which we would wait for in vain.
_LONGEST_BYTES = 1 << 36
_header_of = Struct("<q").pack
_encode = msgpack.Encoder().encode


def frame(message: object) -> bytes:
    body = _encode(message)
    return _header_of(len(body)) + body


class BadFrame(DecodeError):
    """Bytes that are no message. `before` has the valid messages that arrived with them."""

    def __init__(self, reason: str, before: list[Any]) -> None:
        super().__init__(reason)
        self.before = before


class FrameReader(Generic[T]):
    """Cuts the bytes of a socket into messages."""

    def __init__(self, message_type: Any) -> None:
        self._decode = msgpack.Decoder(message_type).decode
        self._partial = bytearray()

    @property
    def has_partial(self) -> bool:
        return bool(self._partial)

    def feed(self, chunk: bytes) -> list[T]:
        """The messages that `chunk` completes. Raises BadFrame on anything else."""
        messages: list[T] = []
        try:
            self._read_into(messages, chunk)
        except DecodeError as error:
            raise BadFrame(str(error), messages) from None
        return messages

    def _read_into(self, messages: list[T], chunk: bytes) -> None:
        if not self._partial and _header_of(len(chunk) - _HEADER_BYTES) == chunk[:_HEADER_BYTES]:
            messages.append(self._decode(chunk[_HEADER_BYTES:]))
            return
        data: bytes | bytearray = chunk
        if self._partial:
            self._partial += chunk
            data = self._partial
        start, size = 0, len(data)
        while (body := start + _HEADER_BYTES) <= size:
            end = body + int.from_bytes(data[start:body], "little")
            if end - body > _LONGEST_BYTES:
                raise DecodeError(f"a message cannot be {end - body} bytes long")
            if end > size:
                break
            messages.append(self._decode(data[body:end]))
            start = end
        if data is self._partial:
            del self._partial[:start]
        elif start < size:
            self._partial += chunk[start:]
