"""A stream of requests, whatever the protocol. Replies keep the order of their requests' lane.

A result is serialized as soon as it is ready, which gives its room and its shared memory back to
the pipeline. What a slow reader has not taken counts against the stream's own window, and a full
window stops the reading of requests: so a slow reader holds back only itself.

A request that streams may never end, so it counts against the window only once it has. Until
then the pipeline bounds it: a chunk is credited when it has been written.
"""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from time import monotonic
from typing import Generic, TypeVar

from msgspec import Struct

from ...executor.engine.dispatcher import BURST_REQUESTS
from ...executor.engine.engine import Engine
from ...executor.engine.request import DONE, RUNNING, Outcome, Request
from ...scheduler.errors import StagewiseError, UnavailableError
from ...scheduler.values import size_of
from ..catalog import Catalog
from ..submission import (
    LongWork,
    Submission,
    as_stagewise_error,
    encode_for,
    on_thread,
    run_anywhere,
)
from .calls import Context

M = TypeVar("M")
# A decoded request, the reply that refuses it, or None if it is too long to decode on the loop.
_Prepared = Submission | bytes | None

_WINDOW_REQUESTS = 256
_WINDOW_BYTES = 64 << 20
# Any request may have a large reply, so few run at once: this many, or what fills the pipeline.
_RUNNING_REQUESTS = 32
# Replies share a message only up to a size that every client takes.
BURST_BYTES = 1 << 20
# Half of a source's window, so that it makes the next ones while these are written.
_CHUNKS_A_TURN = 8


class _Slot(Struct, Generic[M], eq=False):
    """A request's position in the order of replies."""

    message: M
    size: int
    lane: Hashable
    in_window: bool = False
    # Those that are not yet written. They come before `reply`.
    chunks: list[tuple[Request, Outcome]] = []
    # A chunk could not be encoded, and that failure was its last reply.
    is_answered: bool = False
    pipeline: str = ""
    submission: Submission | None = None
    reply: bytes | None = None
    # Ends the stream when the slot's turn comes.
    error: StagewiseError | None = None


class Stream(ABC, Generic[M]):
    """A protocol says how its requests, of type M, are read, and how its replies are written."""

    def __init__(self, catalog: Catalog, context: Context, traceparent: str | None) -> None:
        self.catalog = catalog
        self.traceparent = traceparent
        # Whether a request that fails after it was accepted ends the stream with its status.
        self.ends_on_failure = False
        self._context = context
        self._loop = asyncio.get_running_loop()
        self._lanes: dict[Hashable, deque[_Slot[M]]] = {}
        # The lanes that may have something to write, in turn.
        self._due: dict[Hashable, None] = {}
        self._in_window = 0
        self._running = 0
        self._held_bytes = 0
        # What a reply is expected to take, once one has been seen.
        self._reply_bytes: int | None = None
        self._finished: list[_Slot[M]] = []
        self._is_open = True
        self._is_writing = False
        self._replies = 0
        self._encoding: set[asyncio.Task[None]] = set()
        self._writable = asyncio.Event()
        self._window_moved = asyncio.Event()

    @abstractmethod
    def unpack(self, data: bytes) -> Sequence[M]:
        """The requests in one message. An error here ends the stream, after earlier replies."""

    @abstractmethod
    def prepare(self, message: M, received_at: float) -> Submission:
        """An error here fails this request alone."""

    @abstractmethod
    def encode_reply(self, message: M, request: Request, outcome: Outcome) -> bytes: ...

    @abstractmethod
    def encode_failure(self, message: M, error: StagewiseError) -> bytes: ...

    @abstractmethod
    def pack(self, replies: list[bytes]) -> list[bytes]:
        """The messages that carry these replies."""

    def lane_of(self, message: M) -> Hashable:
        """Replies wait only for the earlier ones of their lane. It must not raise."""
        return None

    def encode_chunk(self, message: M, chunk: Outcome) -> bytes:
        """For a protocol whose `prepare` makes requests that stream."""
        raise NotImplementedError

    async def serve(self) -> None:
        reader = asyncio.create_task(self._read())
        reader.add_done_callback(lambda _: self._writable.set())
        shutdown = asyncio.create_task(self.catalog.closing.wait())
        shutdown.add_done_callback(lambda _: reader.cancel())
        self.catalog.streams += 1
        try:
            while self._lanes or not reader.done():
                await self._writable.wait()
                self._writable.clear()
                await self._write_ready()
            if reader.cancelled():
                raise UnavailableError("the server is shutting down")
            reader.result()
        finally:
            self.catalog.streams -= 1
            shutdown.cancel()
            if not reader.cancel() and not reader.cancelled():
                reader.exception()  # Marks it as seen.
            self._abandon()

    async def _read(self) -> None:
        while isinstance(data := await self._context.read(), bytes):
            await self._accept_all(data)
            # Or an idle stream would keep its last message.
            del data

    async def _accept_all(self, data: bytes) -> None:
        received_at = monotonic()
        with self.catalog.backlog.hold(len(data), calls=0):
            messages = await run_anywhere(self.unpack, data)
            for start in range(0, len(messages), BURST_REQUESTS):
                group = messages[start : start + BURST_REQUESTS]
                # Taken out one by one, since a request keeps its result in shared memory alive.
                prepared = deque([self._try_prepare(message, received_at) for message in group])
                for message in group:
                    slot = _Slot(message, len(data) // len(messages), self.lane_of(message))
                    await self._accept(
                        slot, prepared.popleft(), received_at, len(data), is_followed=bool(prepared)
                    )
                # Requests that finish at once would otherwise never let the loop go on.
                if not (start + len(group)) % _WINDOW_REQUESTS:
                    await asyncio.sleep(0)

    def _try_prepare(self, message: M, received_at: float) -> _Prepared:
        try:
            return self.prepare(message, received_at)
        except LongWork:
            return None
        except Exception as error:
            # Not the error itself, whose frames would keep the message until the next collection.
            return self.encode_failure(message, as_stagewise_error(error))

    async def _accept(
        self,
        slot: _Slot[M],
        prepared: _Prepared,
        received_at: float,
        message_bytes: int,
        *,
        is_followed: bool,
    ) -> None:
        try:
            while self._in_window >= _WINDOW_REQUESTS:
                await self._wait_for_window()
            if prepared is None:
                prepared = await on_thread(self.prepare, slot.message, received_at)
            elif isinstance(prepared, bytes):
                return self._refuse(slot, prepared)
            engine, request = prepared
            request.is_followed = is_followed
            while (self._in_window or self._is_writing) and self._is_full(engine, slot):
                await self._wait_for_window()
            if request.streams:
                request.on_chunk = partial(self._on_chunk, slot, request)
            request = engine.submit(request, wait=True, held_bytes=message_bytes)
        except Exception as error:
            return self._refuse(slot, self.encode_failure(slot.message, as_stagewise_error(error)))
        self._append(slot)
        slot.pipeline = engine.name
        if not request.streams:
            self._count_running(slot)
        slot.submission = Submission(engine, request)
        request.watch(DONE, partial(self._on_finished, slot))
        if request.state < RUNNING:
            await request.until(RUNNING)

    def _refuse(self, slot: _Slot[M], reply: bytes) -> None:
        self._append(slot)
        self._enter_window(slot)
        self._settle(slot, reply)

    def _is_full(self, engine: Engine, slot: _Slot[M]) -> bool:
        version, backlog = engine.version, self.catalog.backlog
        # One session's requests run in turn, and must leave room for those of others.
        limit = _RUNNING_REQUESTS if slot.lane is None else _WINDOW_REQUESTS
        reply_bytes = engine.last_result_bytes if self._reply_bytes is None else self._reply_bytes
        # Of all streams. Until a reply has been seen, a pipeline's worth may fill the memory.
        running, unsent = backlog.running[engine.name], backlog.unsent_bytes[engine.name]
        is_unknown = not (self._replies or reply_bytes) and running >= version.depth
        if is_unknown or unsent + running * reply_bytes > version.max_bytes:
            return True
        expected_bytes = self._held_bytes + self._running * reply_bytes
        is_over = self._in_window > 1 and (
            expected_bytes > _WINDOW_BYTES or 2 * expected_bytes > version.max_bytes
        )
        depth = version.depth
        return is_over or (
            self._running >= depth and self._running >= min(depth + self._replies, limit)
        )

    async def _wait_for_window(self) -> None:
        self._window_moved.clear()
        await self._window_moved.wait()

    def _append(self, slot: _Slot[M]) -> None:
        if (lane := self._lanes.get(slot.lane)) is None:
            lane = self._lanes[slot.lane] = deque()
        lane.append(slot)

    def _enter_window(self, slot: _Slot[M]) -> None:
        slot.in_window = True
        self._in_window += 1
        self._held_bytes += slot.size

    def _count_running(self, slot: _Slot[M]) -> None:
        self._enter_window(slot)
        self._running += 1
        self.catalog.backlog.running[slot.pipeline] += 1

    def _on_chunk(self, slot: _Slot[M], request: Request, chunk: Outcome) -> None:
        if self._is_open and not slot.is_answered:
            slot.chunks.append((request, chunk))
            self._due[slot.lane] = None
            self._writable.set()

    def _on_finished(self, slot: _Slot[M]) -> None:
        if not self._finished:
            self._loop.call_soon(self._collect)
        self._finished.append(slot)

    def _collect(self) -> None:
        finished, self._finished = self._finished, []
        for slot in finished:
            if slot.submission is None:
                continue
            (engine, request), slot.submission = slot.submission, None
            outcome = engine.fetch(request)
            if not slot.in_window:
                slot.size += sum(size_of(v) for _, c in slot.chunks for v in c.outputs.values())
                self._count_running(slot)
            if self.ends_on_failure:
                slot.error = outcome.error
            encode = partial(self._encode, slot.message, request, outcome)
            try:
                self._on_encoded(slot, encode())
            except LongWork:
                self._encoding.add(task := self._loop.create_task(self._encode_apart(slot, encode)))
                task.add_done_callback(self._encoding.discard)

    async def _encode_apart(self, slot: _Slot[M], encode: Callable[[], bytes]) -> None:
        try:
            reply = await on_thread(encode)
        except Exception as error:
            reply = self.encode_failure(slot.message, as_stagewise_error(error))
        self._on_encoded(slot, reply)

    def _encode(self, message: M, request: Request, outcome: Outcome) -> bytes:
        try:
            return encode_for(request, self.encode_reply, message, request, outcome)
        except LongWork:
            raise
        except Exception as error:
            return self.encode_failure(message, as_stagewise_error(error))

    def _on_encoded(self, slot: _Slot[M], reply: bytes) -> None:
        self._running -= 1
        self._replies += 1
        self.catalog.backlog.running[slot.pipeline] -= 1
        self._reply_bytes = max(len(reply), (self._reply_bytes or 0) // 2)
        self._window_moved.set()
        self._settle(slot, reply)

    def _settle(self, slot: _Slot[M], reply: bytes) -> None:
        if self._is_open:
            slot.reply = reply
            self._held_bytes += len(reply)
            self.catalog.backlog.unsent_bytes[slot.pipeline] += len(reply)
            self._due[slot.lane] = None
            self._writable.set()

    async def _write_ready(self) -> None:
        while self._due:
            del self._due[key := next(iter(self._due))]
            if (lane := self._lanes.get(key)) is None:
                continue
            if lane[0].chunks:
                await self._write_chunks(lane[0])
            elif burst := self._take_burst(lane):
                await self._write_burst(burst)
            if not lane:
                del self._lanes[key]
            elif lane[0].chunks or lane[0].reply is not None:
                self._due[key] = None

    async def _write_chunks(self, slot: _Slot[M]) -> None:
        chunks = slot.chunks[:_CHUNKS_A_TURN]
        del slot.chunks[:_CHUNKS_A_TURN]
        for request, chunk in chunks:
            try:
                reply = await run_anywhere(
                    encode_for, request, self.encode_chunk, slot.message, chunk
                )
            except Exception as error:
                await self._fail_early(slot, as_stagewise_error(error))
                return
            await self._context.write(reply)
        if slot.submission:
            slot.submission.engine.credit(slot.submission.request, len(chunks))

    async def _fail_early(self, slot: _Slot[M], error: StagewiseError) -> None:
        if self.ends_on_failure:
            raise error
        slot.is_answered, slot.chunks = True, []
        if slot.submission:
            slot.submission.engine.cancel(slot.submission.request)
        await self._context.write(self.encode_failure(slot.message, error))

    async def _write_burst(self, burst: list[_Slot[M]]) -> None:
        self._is_writing = True
        self._window_moved.set()
        try:
            for message in self.pack([slot.reply or b"" for slot in burst if not slot.is_answered]):
                await self._context.write(message)
        finally:
            self._is_writing = False
            for slot in burst:
                self._count_sent(slot)
        self._window_moved.set()

    def _count_sent(self, slot: _Slot[M]) -> None:
        size = len(slot.reply or b"")
        self._held_bytes -= slot.size + size
        self.catalog.backlog.unsent_bytes[slot.pipeline] -= size

    def _take_burst(self, lane: deque[_Slot[M]]) -> list[_Slot[M]]:
        burst: list[_Slot[M]] = []
        size = 0
        while lane and (reply := lane[0].reply) is not None and not lane[0].chunks:
            error = lane[0].error
            if burst and (error or size + len(reply) > BURST_BYTES):
                break
            if error:
                raise error
            size += len(reply)
            burst.append(lane.popleft())
        self._in_window -= len(burst)
        return burst

    def _abandon(self) -> None:
        self._is_open = False
        # From the back, so that no cancel makes way for a request that is about to be cancelled.
        for lane in reversed(self._lanes.values()):
            while lane:
                slot = lane.pop()
                self._count_sent(slot)
                submission, slot.submission, slot.chunks = slot.submission, None, []
                if submission:
                    self.catalog.backlog.running[slot.pipeline] -= slot.in_window
                    submission.engine.abandon(submission.request)
