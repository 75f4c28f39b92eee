"""A stream of requests, each answered once and in order, whatever the protocol.

A result is serialized as soon as it is ready, which gives its place and its shared memory back to
the pipeline. What a slow reader has not taken counts against the stream's own window, and a full
window stops the reading of requests: so a slow reader holds back only itself.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Generic, TypeVar

from ...executor.engine.engine import Engine
from ...executor.engine.request import Request
from ...executor.tensors.arrays import Data
from ...scheduler.errors import OverloadedError, StagewiseError, TooLargeError, UnavailableError
from ..catalog import Catalog
from .calls import Context, Submission

M = TypeVar("M")
log = logging.getLogger(__name__)

_WINDOW_REQUESTS = 256
_WINDOW_BYTES = 64 << 20
# Replies share a message only up to a size that every client takes.
_BURST_BYTES = 1 << 20


class _Slot(Generic[M]):
    """A request's place in the order of replies."""

    __slots__ = ("message", "named", "reply", "running", "size")

    def __init__(self, message: M, size: int) -> None:
        self.message = message
        self.size = size
        self.named = False
        self.running: tuple[Engine, Request] | None = None
        self.reply: bytes | None = None


class Stream(ABC, Generic[M]):
    """A protocol says how its requests, of type M, are read, and how its replies are written."""

    def __init__(self, catalog: Catalog, context: Context, traceparent: str | None) -> None:
        self.catalog = catalog
        self.traceparent = traceparent
        self._context = context
        self._loop = asyncio.get_running_loop()
        self._slots: deque[_Slot[M]] = deque()
        self._held_bytes = 0
        self._last_reply_bytes = 0
        self._finished: deque[_Slot[M]] = deque()
        self._collecting = False
        self._writable = asyncio.Event()
        self._window_moved = asyncio.Event()

    @abstractmethod
    def unpack(self, data: bytes) -> Sequence[M]:
        """The requests in one message. An error here ends the stream, after earlier replies."""

    @abstractmethod
    def prepare(self, message: M) -> Submission:
        """An error here fails this request alone."""

    @abstractmethod
    def encode_reply(self, message: M, request: Request, outputs: dict[str, Data]) -> bytes: ...

    @abstractmethod
    def encode_failure(self, message: M, error: StagewiseError) -> bytes: ...

    def pack(self, replies: list[bytes]) -> list[bytes]:
        """The messages that carry these replies."""
        return replies

    async def serve(self) -> None:
        reader = asyncio.create_task(self._read())
        reader.add_done_callback(lambda _: self._writable.set())
        shutdown = asyncio.create_task(self.catalog.closing.wait())
        shutdown.add_done_callback(lambda _: reader.cancel())
        self.catalog.streams += 1
        try:
            while self._slots or not reader.done():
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
            messages = self.unpack(data)
            for message in messages:
                while self._is_full():
                    self._window_moved.clear()
                    await self._window_moved.wait()
                await self._accept(_Slot(message, len(data) // len(messages)))

    def _is_full(self) -> bool:
        # The last reply stands for those to come: small requests can have large answers.
        expected_bytes = max(self._held_bytes, len(self._slots) * self._last_reply_bytes)
        count = len(self._slots)
        return count >= _WINDOW_REQUESTS or (count > 1 and expected_bytes > _WINDOW_BYTES)

    async def _accept(self, slot: _Slot[M]) -> None:
        try:
            submission = self.prepare(slot.message)
            try:
                request = submission.submit()
            except OverloadedError:
                request = await self._submit_when_room(submission)
        except StagewiseError as error:
            self._settle(slot, self.encode_failure(slot.message, error))
        else:
            slot.running = submission.engine, request
            slot.named = submission.request_id is not None
            request.add_done_callback(partial(self._note_finished, slot))
        self._slots.append(slot)
        self._held_bytes += slot.size

    async def _submit_when_room(self, submission: Submission) -> Request:
        while True:
            # Asked for before the attempt, so that a place freed in between is not missed.
            room = asyncio.Event()
            submission.engine.when_room(partial(self._loop.call_soon_threadsafe, room.set))
            try:
                return submission.submit()
            except TooLargeError:
                raise
            except OverloadedError:
                await room.wait()

    def _note_finished(self, slot: _Slot[M], _: Request) -> None:
        """On any thread. One wake-up of the loop serves a whole burst."""
        self._finished.append(slot)
        if not self._collecting:
            self._collecting = True
            self._loop.call_soon_threadsafe(self._collect)

    def _collect(self) -> None:
        self._collecting = False
        while self._finished:
            slot = self._finished.popleft()
            if slot.running is None:
                continue
            (engine, request), slot.running = slot.running, None
            try:
                reply = self.encode_reply(slot.message, request, engine.fetch(request))
                self._last_reply_bytes = len(reply)
            except StagewiseError as error:
                reply = self.encode_failure(slot.message, error)
            except Exception as error:
                # Out of memory, say. With no reply here, the stream would wait for ever.
                log.exception("the reply to request %s could not be written", request.ticket)
                reply = self.encode_failure(slot.message, StagewiseError(repr(error)))
            self._settle(slot, reply)

    def _settle(self, slot: _Slot[M], reply: bytes) -> None:
        slot.reply = reply
        self._held_bytes += len(reply)
        self._writable.set()

    async def _write_ready(self) -> None:
        while burst := self._take_burst():
            self._window_moved.set()
            for message in self.pack(burst):
                await self._context.write(message)

    def _take_burst(self) -> list[bytes]:
        burst: list[bytes] = []
        size = 0
        while self._slots and (reply := self._slots[0].reply) is not None:
            size += len(reply)
            if burst and size > _BURST_BYTES:
                break
            self._held_bytes -= self._slots.popleft().size + len(reply)
            burst.append(reply)
        return burst

    def _abandon(self) -> None:
        # From the back, so that no cancel makes way for a request that is about to be cancelled.
        while self._slots:
            slot = self._slots.pop()
            running, slot.running = slot.running, None
            if running and not slot.named:
                engine, request = running
                engine.cancel(request)
