"""The requests of callers in this process, which `Pipeline` and its sessions share."""

import os
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Self

from ...scheduler.errors import StagewiseError, StoppedError
from ..tensors.json_values import own_copy
from .engine import Engine
from .inbox import Mailbox, call, post
from .request import DONE, RUNNING, Outcome, Request, SessionUse

Inputs = Mapping[str, object]
Outputs = dict[str, Any]
# For a ticket that `run` gave out: its request while that is kept, and a signal that it is done.
Unclaimed = OrderedDict[str, tuple[weakref.ref[Request], Mailbox[None]]]


def own_outputs(outcome: Outcome) -> Outputs:
    return {name: own_copy(data) for name, data in outcome.result().items()}


class Sent:
    """A request on its way to the loop, and the mailbox for its chunks and its outcome."""

    __slots__ = ("_engine", "_request", "mailbox")

    def __init__(self, engine: Engine, request: Request) -> None:
        self._engine, self._request = engine, request
        # A stream's chunks, and then None; or else the outcome.
        self.mailbox: Mailbox[Any] = Mailbox()

    def send(
        self, unclaimed: Unclaimed, *, wait: bool = False, waits_for_copy: bool = True
    ) -> None:
        """Returns once the inputs are copied, so that the caller may reuse its arrays."""
        has_large_inputs = waits_for_copy and bool(self._request.unpacked)
        post(self._submit, unclaimed, wait)
        if has_large_inputs:
            call(lambda: self._request.state and self._request.until(RUNNING))

    def credit(self) -> None:
        post(self._engine.credit, self._request, 1)

    def abandon(self) -> None:
        post(lambda: self._engine.abandon(self._request))

    def _submit(self, unclaimed: Unclaimed, wait: bool) -> None:
        self._request.on_chunk = self.mailbox.put
        try:
            self._request = self._engine.submit(self._request, wait=wait)
        except Exception as error:
            self.mailbox.put(error)
        else:
            self._request.watch(DONE, partial(self._on_done, unclaimed))

    def _on_done(self, unclaimed: Unclaimed) -> None:
        request = self._request
        outcome = self._engine.fetch(request)
        if request.keep:
            unclaimed.pop(request.ticket, None)
        self.mailbox.put(outcome if outcome.error or not request.streams else None)


class _Chunks:
    """Closing it, or dropping it, cancels its request."""

    def __init__(self, sent: Sent, owner: object) -> None:
        self._sent: Sent | None = sent
        # The pipeline must not stop for being forgotten while this is read.
        self._owner = owner
        self._pid = os.getpid()
        self._has_read = False

    def close(self) -> None:
        sent, self._sent = self._sent, None
        if sent and os.getpid() == self._pid:
            sent.abandon()

    __del__ = close

    def _mailbox(self) -> Mailbox[Any] | None:
        """A chunk counts as read when the next is asked for."""
        check_process(self._pid)
        if self._sent and self._has_read:
            self._has_read = False
            self._sent.credit()
        return self._sent.mailbox if self._sent else None

    def _take(self, outcome: Outcome | None, end: type[Exception]) -> Outputs:
        if outcome is None:
            self._sent = None
            raise end
        self._has_read = True
        return own_outputs(outcome)


class ChunkIterator(_Chunks):
    """What `stream` returns."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Outputs:
        try:
            mailbox = self._mailbox()
            return self._take(mailbox.get() if mailbox else None, StopIteration)
        except BaseException:
            self.close()
            raise


class AsyncChunkIterator(_Chunks):
    """What `astream` returns."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Outputs:
        try:
            mailbox = self._mailbox()
            return self._take(await mailbox.aget() if mailbox else None, StopAsyncIteration)
        except BaseException:
            self.close()
            raise

    async def aclose(self) -> None:
        self.close()


class Caller:
    """The ways to make a request. All are thread-safe."""

    _engine: Engine
    _pid: int
    # Oldest first. Every use of it is one atomic operation, so any thread may make it.
    _unclaimed: Unclaimed
    _session: SessionUse | None = None

    def run(
        self,
        inputs: Inputs,
        *,
        outputs: Iterable[str] | None = None,
        deadline: float | None = None,
        request_id: str | None = None,
    ) -> str:
        """Accepts a request and returns its ticket, or raises OverloadedError.

        `outputs` picks a subset, and `deadline` is in seconds. While its result is kept, a
        repeated `request_id` returns the same ticket and runs nothing again.
        """
        request = self._request(inputs, outputs, deadline, request_id)
        has_large_inputs, request.keep = bool(request.unpacked), True
        if self._engine.is_sure_to_admit(request, len(self._unclaimed)):
            # Waiting for the loop's answer would cost two more wake-ups.
            self._note_unclaimed(request)
            post(self._accept_unawaited, request)
            return request.ticket
        request = call(self._accept, request)
        if has_large_inputs:
            call(request.until, RUNNING)
        return request.ticket

    def infer(
        self,
        inputs: Inputs,
        *,
        outputs: Iterable[str] | None = None,
        deadline: float | None = None,
        request_id: str | None = None,
    ) -> Outputs:
        """`run` and `get_output` in one call."""
        sent = Sent(self._engine, self._request(inputs, outputs, deadline, request_id))
        try:
            sent.send(self._unclaimed, waits_for_copy=False)
            outcome = sent.mailbox.get()
        except BaseException:
            sent.abandon()
            raise
        return own_outputs(outcome)

    async def ainfer(
        self,
        inputs: Inputs,
        *,
        outputs: Iterable[str] | None = None,
        deadline: float | None = None,
        request_id: str | None = None,
    ) -> Outputs:
        """`infer` for asyncio. Cancelling the task cancels the request."""
        sent = Sent(self._engine, self._request(inputs, outputs, deadline, request_id))
        try:
            sent.send(self._unclaimed)
            outcome = await sent.mailbox.aget()
        except BaseException:
            sent.abandon()
            raise
        return own_outputs(outcome)

    def stream(
        self,
        inputs: Inputs,
        *,
        outputs: Iterable[str] | None = None,
        deadline: float | None = None,
        request_id: str | None = None,
    ) -> ChunkIterator:
        """The outputs as they come: a dict for each element of a stream, and any other once.

        An error is raised after the elements before it. Closing the iterator, or dropping it,
        cancels the request.
        """
        sent = Sent(
            self._engine, self._request(inputs, outputs, deadline, request_id, streams=True)
        )
        chunks = ChunkIterator(sent, self)
        sent.send(self._unclaimed)
        return chunks

    def astream(
        self,
        inputs: Inputs,
        *,
        outputs: Iterable[str] | None = None,
        deadline: float | None = None,
        request_id: str | None = None,
    ) -> AsyncChunkIterator:
        """`stream` for `async for`."""
        sent = Sent(
            self._engine, self._request(inputs, outputs, deadline, request_id, streams=True)
        )
        chunks = AsyncChunkIterator(sent, self)
        sent.send(self._unclaimed)
        return chunks

    def _request(self, *arguments: Any, streams: bool = False) -> Request:
        check_process(self._pid)
        checker = self._engine.version.checker
        return checker.request(*arguments, session=self._session, streams=streams)

    def _note_unclaimed(self, request: Request) -> None:
        done: Mailbox[None] = Mailbox()
        request.watch(DONE, partial(done.put, None))
        self._unclaimed[request.ticket] = weakref.ref(request), done

    def _accept_unawaited(self, request: Request) -> None:
        """On the loop. Another thread may have stopped the pipeline meanwhile."""
        try:
            self._engine.submit(request)
        except StagewiseError as error:
            self._engine.keep_refusal(request, error)

    def _accept(self, request: Request) -> Request:
        """On the loop."""
        request, unclaimed = self._engine.submit(request), self._unclaimed
        if request.ticket not in unclaimed:
            self._note_unclaimed(request)
        # Expired tickets are reported by `get_output`, but must not pile up unasked.
        with suppress(RuntimeError, StopIteration):
            while len(unclaimed) > 2 * request.graph.limits.max_requests:
                ticket, (kept, _) = next(iter(unclaimed.items()))
                if kept() is not None:
                    break
                unclaimed.pop(ticket, None)
        return request


def check_process(pid: int) -> None:
    if os.getpid() != pid:
        raise StoppedError(
            "a pipeline cannot be used after a fork; start one in this process, "
            "or serve it and use a Client"
        )
