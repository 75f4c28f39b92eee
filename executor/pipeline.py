"""`Pipeline`: a pipeline file, run from Python."""

import atexit
import os
import sys
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

from ..scheduler.describe import describe
from ..scheduler.errors import NotFoundError, StoppedError
from ..scheduler.graph import Mode
from .engine.engine import Engine
from .engine.inbox import Call, call
from .engine.inputs import seconds_of
from .engine.observer import Observer
from .engine.request import RUNNING, Outcome, Request
from .engine.version import Version
from .system.logs import writer
from .tensors.json_values import own_copy

# No reply can be lost in process, so little is kept for a second fetch.
_FETCHED_BYTES = 16 << 20


class Pipeline:
    """Loads a pipeline file and starts its workers. All methods are thread-safe.

    `mode` overrides the file's. `optimize=False` turns the planner's passes off, for debugging.
    """

    _observers: Sequence[Observer] = ()

    def __init__(
        self, path: str | os.PathLike[str], *, mode: Mode | None = None, optimize: bool = True
    ) -> None:
        self._pid = os.getpid()
        self._version = Version(path, mode=mode, optimize=optimize)
        self._engine: Engine = call(Engine.start, self._version, self._observers, _FETCHED_BYTES)
        # The tickets that `run` gave out and nobody has asked for, oldest first. Only on the loop.
        self._unclaimed: OrderedDict[str, None] = OrderedDict()
        _open_engines[self._engine] = self._pid
        # Last in, first out: before the exit handler of Ray, if the engine has just imported it.
        atexit.unregister(_stop_open_engines)
        atexit.register(_stop_open_engines)
        weakref.finalize(self, _stop_in_background, self._engine, self._pid).atexit = False

    @property
    def name(self) -> str:
        return self._engine.name

    def run(
        self,
        inputs: Mapping[str, object],
        *,
        outputs: Iterable[str] | None = None,
        deadline: float | None = None,
        request_id: str | None = None,
    ) -> str:
        """Accepts a request and returns its ticket, or raises OverloadedError.

        `outputs` picks a subset, and `deadline` is in seconds. While its result is kept, a
        repeated `request_id` returns the same ticket and runs nothing again.
        """
        return call(self._run, self._request(inputs, outputs, deadline, request_id))

    def get_output(
        self, ticket: str | None = None, *, timeout: float | None = None
    ) -> dict[str, Any]:
        """Waits for a request's outputs; with no ticket, for those of the oldest unfetched one.

        After `timeout` seconds it raises WaitTimeout, and the request lives on.
        """
        self._check_process()
        return _own_copy(call(self._get_output, ticket, seconds_of(timeout, "timeout")))

    def infer(
        self,
        inputs: Mapping[str, object],
        *,
        outputs: Iterable[str] | None = None,
        deadline: float | None = None,
        request_id: str | None = None,
    ) -> dict[str, Any]:
        """`run` and `get_output` in one call."""
        return _own_copy(call(self._infer, self._request(inputs, outputs, deadline, request_id)))

    async def ainfer(
        self,
        inputs: Mapping[str, object],
        *,
        outputs: Iterable[str] | None = None,
        deadline: float | None = None,
        request_id: str | None = None,
    ) -> dict[str, Any]:
        """`infer` for asyncio. Cancelling the task cancels the request."""
        pending: Call[Outcome] = Call()
        try:
            self._post(pending, self._request(inputs, outputs, deadline, request_id), wait=False)
            await pending.wait()
        finally:
            pending.cancel()
        return _own_copy(pending.result())

    def map(
        self, iterable: Iterable[Mapping[str, object]], *, outputs: Iterable[str] | None = None
    ) -> Iterator[dict[str, Any]]:
        """The results of many requests, in order and lazily, with the pipeline kept full.

        It waits for room instead of raising OverloadedError. An error is raised in its request's
        place, after all earlier results; then, or when the iterator is closed, the rest are
        cancelled.
        """
        if isinstance(outputs, Iterator):
            outputs = list(outputs)
        depth, source = self._version.depth, iter(iterable)
        pending: deque[Call[Outcome]] = deque()
        error: Exception | None = None
        try:
            while error is None or pending:
                if pending and (error or pending[0].done or len(pending) >= depth):
                    self._check_process()
                    outcome = pending[0].result()
                    pending.popleft()
                    yield _own_copy(outcome)
                    continue
                try:
                    request = self._request(next(source), outputs)
                except Exception as raised:
                    error = raised
                else:
                    pending.append(Call())
                    self._post(pending[-1], request, wait=True)
        finally:
            for unwanted in reversed(pending) if os.getpid() == self._pid else ():
                unwanted.cancel()
        if not isinstance(error, StopIteration):
            raise error

    def cancel(self, ticket: str) -> None:
        """Work that has not started never starts. A finished request keeps its outcome."""
        self._check_process()
        call(lambda: self._engine.cancel(self._engine.find(ticket)))

    def set_params(
        self, group: str, params: Mapping[str, object], *, incremental: bool = False
    ) -> None:
        """Earlier requests see only the old values, and later ones only the new.

        `incremental` is for a change that builds on earlier ones: a new replica gets them all.
        """
        self._check_process()
        call(
            self._engine.set_params, group, self._version.checker.update(group, params, incremental)
        )

    def describe(self) -> dict[str, Any]:
        """The signatures and the dependency map."""
        return describe(self._version.graph)

    def stats(self) -> dict[str, Any]:
        """Counters and timings of requests, stages, workers and memory."""
        self._check_process()
        return call(self._engine.stats)

    def stop(self, *, drain: bool = True) -> None:
        """Ends the workers. Accepted requests finish first, or with `drain=False` are cancelled."""
        # While the interpreter exits, the loop's thread no longer runs.
        if os.getpid() == self._pid and not sys.is_finalizing():
            call(partial(self._engine.stop, drain=drain))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.stop(drain=kind is not KeyboardInterrupt)

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise StoppedError(
                "a pipeline cannot be used after a fork; start one in this process, "
                "or serve it and use a Client"
            )

    def _request(self, *arguments: Any) -> Request:
        self._check_process()
        return self._version.checker.request(*arguments)

    def _post(self, pending: Call[Outcome], request: Request, *, wait: bool) -> None:
        """Returns once the inputs are copied, so that the caller may reuse its arrays."""
        has_large_inputs = bool(request.unpacked)
        pending.post(self._infer, request, wait)
        if has_large_inputs:
            call(_copied, request)

    # On the engine's loop.

    async def _run(self, request: Request) -> str:
        request.keep = True
        request = self._engine.submit(request)
        unclaimed = self._unclaimed
        unclaimed[request.ticket] = None
        # Expired tickets are reported by `get_output`, but must not pile up unasked.
        while len(unclaimed) > 2 * self._version.graph.limits.max_requests:
            try:
                self._engine.find(next(iter(unclaimed)))
                break
            except NotFoundError:
                unclaimed.popitem(last=False)
        await request.until(RUNNING)
        return request.ticket

    async def _infer(self, request: Request, wait: bool = False) -> Outcome:
        request = self._engine.submit(request, wait=wait)
        outcome = await self._engine.outcome(request)
        self._unclaimed.pop(request.ticket, None)
        return outcome

    async def _get_output(self, ticket: str | None, timeout: float | None) -> Outcome:
        unclaimed, is_claimed = self._unclaimed, ticket is None
        if ticket is None:
            if not unclaimed:
                raise NotFoundError("no request made through this object is unfetched")
            ticket, _ = unclaimed.popitem(last=False)
        request = self._engine.find(ticket)
        try:
            outcome = await self._engine.get_output(request, timeout)
        except BaseException:
            if is_claimed:
                unclaimed[ticket] = None
                unclaimed.move_to_end(ticket, last=False)
            raise
        unclaimed.pop(ticket, None)
        return outcome


class ObservedPipeline(Pipeline):
    """A pipeline that reports to observers, for the command line."""

    def __init__(
        self, path: str, observers: Sequence[Observer], *, mode: Mode | None, optimize: bool
    ) -> None:
        self._observers = observers
        super().__init__(path, mode=mode, optimize=optimize)


async def _copied(request: Request) -> None:
    # One that was refused, or that repeats another, is never copied.
    if request.state:
        await request.until(RUNNING)


def _own_copy(outcome: Outcome) -> dict[str, Any]:
    return {name: own_copy(data) for name, data in outcome.result().items()}


# With the id of the process that each belongs to.
_open_engines: weakref.WeakKeyDictionary[Engine, int] = weakref.WeakKeyDictionary()


def _stop_in_background(engine: Engine, pid: int) -> None:
    async def stop() -> None:
        await engine.stop()
        engine.drop_results()

    # The garbage collector may call this on the very thread that a wait would need.
    if os.getpid() == pid:
        Call[None]().post(stop)


def _stop_open_engines() -> None:
    for engine, pid in list(_open_engines.items()):
        if pid == os.getpid():
            call(partial(engine.stop, drain=False))
    writer().flush()
