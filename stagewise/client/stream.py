"""The client's end of InferStream: keeps a window of requests in flight, and sends in bursts."""

import threading
from collections import deque
from collections.abc import Generator, Iterator
from queue import SimpleQueue
from typing import Any

from ..proto import pipeline_executor_pb2 as pb
from ..proto.wire import Buffer, repeated_field
from ..scheduler.errors import UnavailableError
from .connection import Connection
from .requests import Sent, split_replies

_WINDOW_REQUESTS = 256
_WINDOW_BYTES = 64 << 20
_BURST_BYTES = 512 << 10


def stream_replies(
    connection: Connection, requests: Iterator[Sent]
) -> Generator[tuple[Sent, Buffer], None, None]:
    """`requests` runs on the caller's thread; what it raises comes after the earlier replies."""
    stream = _Stream(connection)
    failure: Exception | None = None
    more = True
    try:
        while more or stream.unanswered:
            # One request for each reply keeps the window full; beyond that, a reply that has
            # come does not wait for a slow source.
            while more and stream.has_room():
                try:
                    stream.send(next(requests))
                except Exception as error:
                    more, failure = False, None if isinstance(error, StopIteration) else error
                if stream.has_reply():
                    break
            if stream.unanswered:
                yield stream.receive()
    finally:
        stream.hang_up()
    if failure is not None:
        raise failure


class _Stream:
    def __init__(self, connection: Connection) -> None:
        self.unanswered: deque[Sent] = deque()
        self._connection = connection
        self._request_bytes = 0
        self._bytes_per_reply = 0
        self._replies: deque[Buffer] = deque()
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._inbox: SimpleQueue[bytes | Exception] = SimpleQueue()
        self._call = connection.stream("InferStream", _bursts(self._outbox))
        threading.Thread(
            target=_read, args=(self._call, self._inbox), name="stagewise-stream", daemon=True
        ).start()

    def has_room(self) -> bool:
        count = len(self.unanswered)
        held_bytes = self._request_bytes + count * self._bytes_per_reply
        return count < 2 or (count < _WINDOW_REQUESTS and held_bytes < _WINDOW_BYTES)

    def has_reply(self) -> bool:
        return bool(self._replies) or not self._inbox.empty()

    def send(self, request: Sent) -> None:
        self.unanswered.append(request)
        self._request_bytes += len(request.data)
        self._outbox.put(request.data)

    def receive(self) -> tuple[Sent, Buffer]:
        while not self._replies:
            data = self._inbox.get()
            if isinstance(data, Exception):
                raise self._connection.explain(data)
            self._replies.extend(split_replies(data))
            self._bytes_per_reply = len(data) // max(len(self._replies), 1)
        request = self.unanswered.popleft()
        self._request_bytes -= len(request.data)
        return request, self._replies.popleft()

    def hang_up(self) -> None:
        if self.unanswered:
            self._call.cancel()
        self._outbox.put(None)


def _bursts(outbox: "SimpleQueue[bytes | None]") -> Iterator[bytes]:
    """Runs on gRPC's thread. What piles up during one write goes out together in the next."""
    burst: list[bytes] = []
    size = 0
    while (request := outbox.get()) is not None:
        if burst and size + len(request) > _BURST_BYTES:
            yield repeated_field(pb.StreamRequests.REQUESTS_FIELD_NUMBER, burst)
            burst, size = [], 0
        burst.append(request)
        size += len(request)
        if outbox.empty():
            yield repeated_field(pb.StreamRequests.REQUESTS_FIELD_NUMBER, burst)
            burst, size = [], 0


def _read(call: Any, inbox: "SimpleQueue[bytes | Exception]") -> None:
    try:
        for data in call:
            inbox.put(data)
    except Exception as failure:
        inbox.put(failure)
    else:
        inbox.put(UnavailableError("the server ended the stream before its last reply"))
