"""HTTP/1.1 beyond one plain POST at a time: binary tensors, events, and many connections."""

import asyncio
import json
import resource
from time import perf_counter
from typing import Any, Self

from .connections import CallFailed, Http1
from .streaming import Replies

# Twice the default of limits.max_requests, so that a server can be overfilled.
POOL_SIZE = 2048
LAST_CHUNK = b"\r\n0\r\n\r\n"


def split_json(body: bytes) -> tuple[Any, int]:
    """The JSON with which a body begins, and its length."""
    return json.JSONDecoder().raw_decode(body[:4096].decode("latin-1"))


class Tensors(Http1):
    """Open Inference with the binary tensor extension."""

    @staticmethod
    def wrap(message: bytes, path: str) -> bytes:
        length = b"\r\nInference-Header-Content-Length: %d\r\n" % split_json(message)[1]
        return Http1.wrap(message, path).replace(b"\r\n", length, 1)


class Events(Http1):
    """A POST whose reply is server-sent events, in chunks."""

    async def gather(self, request: bytes, count: int) -> Replies:
        self._received, self._first_at = bytearray(), 0.0
        rest, body = (await self.call(request)).partition(b"\r\n\r\n")[2], bytearray()
        while rest:
            size, _, rest = rest.partition(b"\r\n")
            body += rest[: int(size, 16)]
            rest = rest[int(size, 16) + 2 :]
        return Replies(bytes(body).split(b"\n\n")[:-1], self._first_at)

    def data_received(self, data: bytes) -> None:
        self._received += data
        if not self._first_at and b"}\n\n" in self._received:
            self._first_at = perf_counter()
        if not b"HTTP/1.1 200".startswith(self._received[:12]):
            self._finish(CallFailed(bytes(self._received)))
        elif self._received.endswith(LAST_CHUNK):
            self._finish(bytes(self._received))


class Pool:
    """Connections that are opened beforehand. A request waits if all are in use."""

    multiplexes = True
    wrap = staticmethod(Tensors.wrap)

    def __init__(self, connections: list[Tensors]) -> None:
        self._connections = connections
        self._idle: asyncio.LifoQueue[Tensors] = asyncio.LifoQueue()
        for connection in connections:
            self._idle.put_nowait(connection)

    @staticmethod
    def allow_descriptors() -> None:
        """For this process, and for the servers that it starts from now on."""
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 8 * POOL_SIZE), most))

    @classmethod
    async def open(cls, port: int, path: str) -> Self:
        return cls([await Tensors.open(port, path) for _ in range(POOL_SIZE)])

    async def call(self, request: bytes) -> bytes:
        connection = await self._idle.get()
        try:
            return await connection.call(request)
        finally:
            self._idle.put_nowait(connection)

    async def close(self) -> None:
        for connection in self._connections:
            await connection.close()
