"""What every front does between a decoded request and its engine, and the limits on that."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from math import prod
from typing import Any, NamedTuple, TypeVar, cast

from ..executor.engine.dispatcher import LONG_WORK_BYTES
from ..executor.engine.engine import Engine
from ..executor.engine.request import Outcome, Request
from ..executor.engine.sessions import lose_state
from ..executor.system.logs import log
from ..executor.system.threads import in_thread
from ..executor.tensors.arrays import Data
from ..scheduler.errors import OverloadedError, SessionError, StagewiseError, UnavailableError
from ..scheduler.signature import TEXT_DTYPES
from ..scheduler.values import INLINE_BYTES, Inline, TensorList, size_of

T = TypeVar("T")

# Calls that hold no request that a pipeline has admitted: open streams, waits, control calls.
MAX_BACKLOG_CALLS = 10_000
_LEAST_BACKLOG_BYTES = 512 << 20
# More elements than this take milliseconds to convert one by one.
LONG_WORK_ELEMENTS = 4096
# More threads of Python would only take the interpreter's lock from the loop more often.
_threads = asyncio.Semaphore(2)


class Submission(NamedTuple):
    """A request as a client made it, whatever the protocol."""

    engine: Engine
    request: Request


class Backlog:
    """Counts the calls, and their messages' bytes, that no pipeline's limits count."""

    def __init__(self, max_message_bytes: int) -> None:
        self._most_bytes = max(_LEAST_BACKLOG_BYTES, 2 * max_message_bytes)
        self._calls = 0
        self._bytes = 0
        # By pipeline: streams' requests that are running, and their replies that are not yet sent.
        self.running: defaultdict[str, int] = defaultdict(int)
        self.unsent_bytes: defaultdict[str, int] = defaultdict(int)

    @contextmanager
    def hold(self, size: int = 0, calls: int = 1) -> Iterator[None]:
        """Raises OverloadedError."""
        self.take(size, calls)
        try:
            yield
        finally:
            self.release(size, calls)

    def take(self, size: int, calls: int = 0, *, force: bool = False) -> None:
        """Raises OverloadedError, unless by `force`: for what is in memory already."""
        is_full = self._calls + calls > MAX_BACKLOG_CALLS or self._bytes + size > self._most_bytes
        if is_full and not force:
            raise OverloadedError(
                f"the server holds too much that is not yet admitted: {self._calls} calls of "
                f"{MAX_BACKLOG_CALLS}, with {self._bytes >> 20} MB of {self._most_bytes >> 20}"
            )
        self._calls += calls
        self._bytes += size

    def release(self, size: int, calls: int = 0) -> None:
        self._calls -= calls
        self._bytes -= size


class LongWork(Exception):
    """Raised on the event loop by work that finds itself too long to do there."""


def leave_loop() -> None:
    """For work that `run_anywhere` runs, before it has had any effect."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return
    raise LongWork


async def run_anywhere(work: Callable[..., T], *args: Any) -> T:
    """On the loop, or again on a thread if it calls `leave_loop`."""
    try:
        return work(*args)
    except LongWork:
        pass
    return await on_thread(work, *args)


async def on_thread(work: Callable[..., T], *args: Any) -> T:
    """A cancel waits for the thread, so that what the work holds is counted until it ends."""
    async with _threads:
        job = asyncio.create_task(in_thread(partial(work, *args)))
        try:
            await asyncio.wait([job])
        except asyncio.CancelledError:
            while not job.done():
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([job])
            job.exception()  # Marks it as seen.
            raise
        return job.result()


def encode_for(request: Request, encode: Callable[..., T], *args: Any) -> T:
    """Calls `encode(*args)` for a reply or a chunk, on any thread.

    If that fails, the caller takes the request for undone, though its state may be stored. So the
    session loses its state, and later requests that have run on it fail too.
    """
    session = request.shared_session
    if session is None or request.outcome.error:
        return encode(*args)
    if session.unanswered_at < request.accepted_at:
        raise SessionError(f"session {session.id!r} {session.loss}")
    try:
        return encode(*args)
    except LongWork:
        raise
    except Exception as error:
        if request.graph.needs_session:
            lose_state(request, error)
            session.unanswered_at = min(session.unanswered_at, request.accepted_at)
        raise


def as_stagewise_error(error: Exception) -> StagewiseError:
    """Any other is the server's fault, or a resource's: it is logged, and named to the caller."""
    if isinstance(error, StagewiseError):
        return error
    log.error("a call failed in the server", exc_info=error)
    kind = UnavailableError if isinstance(error, MemoryError | OSError) else StagewiseError
    return kind(f"the server failed: {error!r}")


def inline_outputs(outcome: Outcome) -> dict[str, Inline] | None:
    """The outputs, if all are small numeric tensors, which can be encoded as they are."""
    for value in outcome.outputs.values():
        if type(value) is not Inline or len(value.data) > INLINE_BYTES:
            return None
    return None if outcome.error else cast("dict[str, Inline]", outcome.outputs)


def result_of(outcome: Outcome) -> dict[str, Data]:
    """The outputs, for work that goes on to encode them."""
    for value in outcome.outputs.values():
        if isinstance(value, TensorList):
            elements = len(value.items)
        else:
            elements = prod(value.shape) if value.dtype in TEXT_DTYPES else 0
        if elements > LONG_WORK_ELEMENTS or size_of(value) > LONG_WORK_BYTES:
            leave_loop()
    return outcome.result()
