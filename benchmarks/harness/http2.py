"""Just enough HTTP/2 to call one gRPC method, since the client shares its cores with the server.

grpcio spends more on a small call than some of the servers do. This sends bytes that were encoded
beforehand and never decodes a header: a call has failed if its reply is missing or empty.
"""

import asyncio
import struct
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

DATA, HEADERS, RST_STREAM, SETTINGS, PING, GOAWAY, WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
END_STREAM = ACK = 1
END_HEADERS = 4
INITIAL_WINDOW_SIZE, MAX_FRAME_SIZE = 4, 5
DEFAULT_WINDOW, LARGEST_WINDOW, REFILL = 65535, (1 << 31) - 1, 1 << 29
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
# The length shares its word with the frame's type.
FRAME = struct.Struct(">IBI")
WORD, SETTING = struct.Struct(">I"), struct.Struct(">HI")
POST_OVER_HTTP = b"\x83\x86"

Chunk = bytes | memoryview


@dataclass(slots=True)
class Stream:
    id: int
    window: int
    on_data: Callable[[Chunk], None]
    # Gets the last frame, in which an error's text can often be read.
    on_end: Callable[[bytes], None]
    received: int = 0
    unsent: deque[tuple[memoryview, int]] = field(default_factory=deque)


def frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return FRAME.pack(len(payload) << 8 | kind, flags, stream) + payload


class Http2(asyncio.Protocol):
    def __init__(self, path: str, authority: str) -> None:
        headers = {
            ":path": path,
            ":authority": authority,
            "content-type": "application/grpc",
            "te": "trailers",
        }
        # The first call puts these in the server's table, and later ones name them by index.
        self._headers = POST_OVER_HTTP + b"".join(
            b"\x40%c%s%c%s" % (len(name), name.encode(), len(value), value.encode())
            for name, value in headers.items()
        )
        self._indexed = POST_OVER_HTTP + bytes(0x80 | 65 - at for at in range(len(headers)))
        self._streams: dict[int, Stream] = {}
        self._blocked: dict[int, Stream] = {}
        self._next_id, self._received = 1, 0
        self._window = self._stream_window = DEFAULT_WINDOW
        self._max_frame = 1 << 14
        # The start of a frame that is not DATA; or what is still to come of one that is.
        self._partial = b""
        self._data_left = self._data_flags = self._data_id = 0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        settings = SETTING.pack(INITIAL_WINDOW_SIZE, LARGEST_WINDOW)
        settings += SETTING.pack(MAX_FRAME_SIZE, (1 << 24) - 1)
        self.transport.write(PREFACE + frame(SETTINGS, 0, 0, settings))
        self._grant(0, LARGEST_WINDOW - DEFAULT_WINDOW)

    def connection_lost(self, error: Exception | None) -> None:
        for stream_id in list(self._streams):
            self._end(stream_id, b"the connection closed")

    def open(self, on_data: Callable[[Chunk], None], on_end: Callable[[bytes], None]) -> Stream:
        if self.transport.is_closing():
            raise ConnectionError("the server closed the connection")
        stream = Stream(self._next_id, self._stream_window, on_data, on_end)
        self._streams[stream.id] = stream
        self._next_id += 2
        self.transport.write(frame(HEADERS, END_HEADERS, stream.id, self._headers))
        self._headers = self._indexed
        return stream

    def send(self, stream: Stream, data: bytes, flags: int = 0) -> None:
        stream.unsent.append((memoryview(data), flags))
        self._flush(stream)

    def _flush(self, stream: Stream) -> None:
        while stream.unsent:
            room = min(self._window, stream.window, self._max_frame)
            if room <= 0:
                self._blocked[stream.id] = stream
                return
            data, flags = stream.unsent.popleft()
            if len(data) > room:
                stream.unsent.appendleft((data[room:], flags))
                data, flags = data[:room], 0
            self._window -= len(data)
            stream.window -= len(data)
            self.transport.writelines((FRAME.pack(len(data) << 8 | DATA, flags, stream.id), data))
        self._blocked.pop(stream.id, None)

    def data_received(self, data: bytes) -> None:
        view, at = memoryview(self._partial + data if self._partial else data), 0
        size = len(view)
        while at < size:
            if self._data_left:
                chunk = view[at : at + self._data_left]
                at += len(chunk)
                self._take_data(chunk)
                continue
            if size - at < FRAME.size:
                break
            word, flags, stream_id = FRAME.unpack_from(view, at)
            length, kind, body = word >> 8, word & 0xFF, at + FRAME.size
            if kind == DATA:
                self._data_left, self._data_flags, self._data_id = length, flags, stream_id
                at = body
                if not length:
                    self._take_data(b"")
            elif body + length <= size:
                at = body + length
                self._take_frame(kind, flags, stream_id, bytes(view[body:at]))
            else:
                break
        self._partial = bytes(view[at:])

    def _take_data(self, chunk: Chunk) -> None:
        self._data_left -= len(chunk)
        self._received += len(chunk)
        if self._received >= REFILL:
            self._grant(0, self._received)
            self._received = 0
        if stream := self._streams.get(self._data_id):
            stream.received += len(chunk)
            if stream.received >= REFILL:
                self._grant(stream.id, stream.received)
                stream.received = 0
            stream.on_data(chunk)
        if not self._data_left and self._data_flags & END_STREAM:
            self._end(self._data_id, b"")

    def _take_frame(self, kind: int, flags: int, stream_id: int, payload: bytes) -> None:
        if kind == RST_STREAM or (kind == HEADERS and flags & END_STREAM):
            self._end(stream_id, payload)
        elif kind == WINDOW_UPDATE:
            if not stream_id:
                self._window += WORD.unpack(payload)[0]
            elif stream := self._streams.get(stream_id):
                stream.window += WORD.unpack(payload)[0]
            self._resume()
        elif kind == PING and not flags & ACK:
            self.transport.write(frame(PING, ACK, 0, payload))
        elif kind == SETTINGS and not flags & ACK:
            settings = dict(SETTING.iter_unpack(payload))
            self._max_frame = settings.get(MAX_FRAME_SIZE, self._max_frame)
            change = settings.get(INITIAL_WINDOW_SIZE, self._stream_window) - self._stream_window
            self._stream_window += change
            for stream in self._streams.values():
                stream.window += change
            self.transport.write(frame(SETTINGS, ACK, 0))
            self._resume()
        elif kind == GOAWAY:
            self.transport.close()

    def _resume(self) -> None:
        for stream in list(self._blocked.values()):
            self._flush(stream)

    def _grant(self, stream_id: int, size: int) -> None:
        self.transport.write(frame(WINDOW_UPDATE, 0, stream_id, WORD.pack(size)))

    def _end(self, stream_id: int, last_frame: bytes) -> None:
        self._blocked.pop(stream_id, None)
        if stream := self._streams.pop(stream_id, None):
            stream.on_end(last_frame)
