"""Ways to send an encoded request to a server on this machine, and to get the reply's bytes."""

import asyncio
import re
from collections import deque
from collections.abc import Awaitable
from typing import Protocol, Self, cast

from .http2 import END_STREAM, WORD, Chunk, Http2

HOST = "127.0.0.1"
# A gRPC message follows a byte that says it is not compressed, and its length.
PREFIX_SIZE = 5


class CallFailed(Exception):
    pass


class Connection(Protocol):
    # Whether it can carry several requests at once.
    multiplexes: bool

    @classmethod
    async def open(cls, port: int, path: str) -> Self: ...

    @staticmethod
    def wrap(message: bytes, path: str) -> bytes:
        """The message as `call` takes it. Done once for each request, before any timing."""

    def call(self, request: bytes) -> Awaitable[bytes]: ...

    async def close(self) -> None: ...


def settle(reply: "asyncio.Future[bytes]", outcome: bytes | CallFailed) -> None:
    if reply.cancelled():
        return
    if isinstance(outcome, bytes):
        reply.set_result(outcome)
    else:
        reply.set_exception(outcome)


class GrpcUnary:
    multiplexes = True

    def __init__(self, link: Http2) -> None:
        self._link, self._loop = link, asyncio.get_running_loop()

    @classmethod
    async def open(cls, port: int, path: str) -> Self:
        link = Http2(path, f"{HOST}:{port}")
        await asyncio.get_running_loop().create_connection(lambda: link, HOST, port)
        return cls(link)

    @staticmethod
    def wrap(message: bytes, path: str) -> bytes:
        return b"\0" + WORD.pack(len(message)) + message

    def call(self, request: bytes) -> Awaitable[bytes]:
        reply: asyncio.Future[bytes] = self._loop.create_future()
        chunks: list[Chunk] = []

        def finish(last_frame: bytes) -> None:
            while len(chunks) > 1 and len(chunks[0]) < PREFIX_SIZE:
                chunks[:2] = [b"".join(chunks[:2])]
            if chunks:
                chunks[0] = chunks[0][PREFIX_SIZE:]
            settle(reply, b"".join(chunks) or CallFailed(last_frame))

        self._link.send(self._link.open(chunks.append, finish), request, END_STREAM)
        return reply

    async def close(self) -> None:
        self._link.transport.abort()


class GrpcBursts(GrpcUnary):
    """InferStream: the requests that are ready together go in one message, as `Client` does it."""

    def __init__(self, link: Http2) -> None:
        super().__init__(link)
        self._stream = link.open(self._receive, self._fail)
        self._burst: list[bytes] = []
        self._waiting: deque[asyncio.Future[bytes]] = deque()
        self._buffer = bytearray()

    @staticmethod
    def wrap(message: bytes, path: str) -> bytes:
        """One element of protobuf field 1, so that a burst is these joined."""
        head, size = bytearray(b"\x0a"), len(message)
        while size > 0x7F:
            head.append(size & 0x7F | 0x80)
            size >>= 7
        return b"%s%c%s" % (head, size, message)

    def call(self, request: bytes) -> Awaitable[bytes]:
        if not self._burst:
            self._loop.call_soon(self._send)
        self._burst.append(request)
        self._waiting.append(reply := self._loop.create_future())
        return reply

    def _send(self) -> None:
        size = WORD.pack(sum(map(len, self._burst)))
        self._link.send(self._stream, b"".join([b"\0", size, *self._burst]))
        self._burst.clear()

    def _receive(self, chunk: Chunk) -> None:
        buffer = self._buffer
        buffer += chunk
        while len(buffer) >= PREFIX_SIZE:
            at, end = PREFIX_SIZE, PREFIX_SIZE + WORD.unpack_from(buffer, 1)[0]
            if len(buffer) < end:
                return
            with memoryview(buffer) as view:
                while at < end:
                    size, at = read_varint(view, at + 1)
                    settle(self._waiting.popleft(), bytes(view[at : at + size]))
                    at += size
            del buffer[:end]

    def _fail(self, last_frame: bytes) -> None:
        while self._waiting:
            settle(self._waiting.popleft(), CallFailed(last_frame))


def read_varint(data: memoryview, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] > 0x7F:
        value |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
    return value | data[at] << shift, at + 1


class GrpcioUnary:
    """The stock client, to show that the lean one favours nobody."""

    multiplexes = True

    def __init__(self, port: int, path: str) -> None:
        import grpc

        options = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
        self._channel = grpc.aio.insecure_channel(f"{HOST}:{port}", options)
        self._method, self._failure = self._channel.unary_unary(path), grpc.RpcError

    @classmethod
    async def open(cls, port: int, path: str) -> Self:
        return cls(port, path)

    @staticmethod
    def wrap(message: bytes, path: str) -> bytes:
        return message

    async def call(self, request: bytes) -> bytes:
        try:
            return cast(bytes, await self._method(request))
        except self._failure as error:
            raise CallFailed(str(error)) from None

    async def close(self) -> None:
        await self._channel.close()


class Http1(asyncio.Protocol):
    """POSTs on a connection that is kept open."""

    multiplexes = False

    def __init__(self) -> None:
        self._reply: asyncio.Future[bytes] | None = None
        self._head, self._left = b"", -1
        self._chunks: list[bytes] = []

    @classmethod
    async def open(cls, port: int, path: str) -> Self:
        return (await asyncio.get_running_loop().create_connection(cls, HOST, port))[1]

    @staticmethod
    def wrap(message: bytes, path: str) -> bytes:
        head = f"POST {path} HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {len(message)}\r\n\r\n"
        return head.encode() + message

    def call(self, request: bytes) -> Awaitable[bytes]:
        self._transport.write(request)
        self._reply = asyncio.get_running_loop().create_future()
        self._head, self._left, self._chunks = b"", -1, []
        return self._reply

    async def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._finish(CallFailed("the connection closed"))

    def data_received(self, data: bytes) -> None:
        if self._left < 0:
            self._head, is_whole, data = (self._head + data).partition(b"\r\n\r\n")
            if not is_whole:
                return
            length = re.search(rb"(?i)\ncontent-length: *(\d+)", self._head)
            if not length:
                return self._finish(CallFailed(self._head + data[:300]))
            self._left = int(length[1])
        self._chunks.append(data)
        self._left -= len(data)
        if not self._left:
            body, is_ok = b"".join(self._chunks), self._head.startswith(b"HTTP/1.1 200")
            self._finish(body if is_ok else CallFailed(self._head + body[:300]))

    def _finish(self, outcome: bytes | CallFailed) -> None:
        if self._reply:
            settle(self._reply, outcome)
            self._reply = None
