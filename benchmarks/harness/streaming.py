"""Connections for gRPC methods whose replies come in a stream."""

import asyncio
from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import Any, NamedTuple

from .connections import PREFIX_SIZE, CallFailed, GrpcioUnary, GrpcUnary
from .http2 import END_STREAM, WORD, Chunk, Http2

# How a ModelStreamInferResponse begins if it has an `error_message`.
ERROR_TAG = b"\x0a"


class Replies(NamedTuple):
    messages: list[bytes]
    # When the first arrived, by `perf_counter`.
    first_at: float


class Exchange:
    """One gRPC stream, which carries one request at a time."""

    def __init__(self, link: Http2, on_whole: Callable[["Exchange"], None]) -> None:
        self._link, self._on_whole = link, on_whole
        self._stream = link.open(self._receive, self._end)
        self._buffer = b""
        # One reply too many stays here, and makes the next answer wrong.
        self._messages: list[bytes] = []
        self._first_at = 0.0

    def ask(self, request: bytes, count: int | None) -> "asyncio.Future[Replies]":
        """Takes `count` replies; or with None, all until the server ends the stream."""
        self._count = count
        self._reply: asyncio.Future[Replies] = asyncio.get_running_loop().create_future()
        self._link.send(self._stream, request, 0 if count else END_STREAM)
        return self._reply

    def _receive(self, chunk: Chunk) -> None:
        buffer, at = self._buffer + chunk, 0
        while len(buffer) - at >= PREFIX_SIZE:
            end = at + PREFIX_SIZE + WORD.unpack_from(buffer, at + 1)[0]
            if end > len(buffer):
                break
            self._take(buffer[at + PREFIX_SIZE : end])
            at = end
        self._buffer = buffer[at:]

    def _take(self, message: bytes) -> None:
        if not self._messages:
            self._first_at = perf_counter()
        self._messages.append(message)
        if self._reply.done() or not self._count:
            return
        if message.startswith(ERROR_TAG):
            self._reply.set_exception(CallFailed(message))
        elif len(self._messages) >= self._count:
            self._reply.set_result(Replies(self._messages, self._first_at))
            self._messages = []
            self._on_whole(self)

    def _end(self, last_frame: bytes) -> None:
        if self._reply.done():
            return
        if self._count or not self._messages:
            self._reply.set_exception(CallFailed(last_frame))
        else:
            self._reply.set_result(Replies(self._messages, self._first_at))


class GrpcStreams(GrpcUnary):
    """ModelStreamInfer: each request in flight has a stream, which later ones use again."""

    def __init__(self, link: Http2) -> None:
        super().__init__(link)
        self._idle: list[Exchange] = []

    def gather(self, request: bytes, count: int) -> Awaitable[Replies]:
        exchange = self._idle.pop() if self._idle else Exchange(self._link, self._idle.append)
        return exchange.ask(request, count)

    async def call(self, request: bytes) -> bytes:
        return (await self.gather(request, 1)).messages[0]


class GrpcChunks(GrpcStreams):
    """A server-streaming method: a call for each request."""

    def gather(self, request: bytes, count: int) -> Awaitable[Replies]:
        return Exchange(self._link, self._idle.append).ask(request, None)


class GrpcioStreams(GrpcioUnary):
    """`GrpcStreams` with the stock client."""

    def __init__(self, port: int, path: str) -> None:
        super().__init__(port, path)
        self._open = self._channel.stream_stream(path)
        self._idle: list[Any] = []

    async def gather(self, request: bytes, count: int) -> Replies:
        stream = self._idle.pop() if self._idle else self._open()
        messages, first_at = [], 0.0
        try:
            await stream.write(request)
            for _ in range(count):
                message = await stream.read()
                if not isinstance(message, bytes) or message.startswith(ERROR_TAG):
                    raise CallFailed(message)
                first_at = first_at or perf_counter()
                messages.append(message)
        except (self._failure, asyncio.InvalidStateError) as error:
            raise CallFailed(str(error)) from None
        self._idle.append(stream)
        return Replies(messages, first_at)

    async def call(self, request: bytes) -> bytes:
        return (await self.gather(request, 1)).messages[0]
