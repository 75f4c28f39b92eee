"""`Pipeline`: a pipeline file, run from Python."""

import atexit
import os
import sys
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty
from typing import Any, Self

from ..scheduler.describe import describe
from ..scheduler.errors import NotFoundError, SessionError, StoppedError
from ..scheduler.graph import Mode
from .engine.caller import Caller, Sent, check_process, own_outputs
from .engine.engine import Engine, wait_timeout
from .engine.inbox import call, is_on_loop, post
from .engine.inputs import seconds_of
from .engine.observer import Observer
from .engine.request import SessionUse, new_ticket
from .engine.version import Version
from .system.logs import writer

# No reply can be lost in process, so little is kept for a second fetch.
_FETCHED_BYTES = 16 << 20


class Pipeline(Caller):
    """Loads a pipeline file and starts its workers. All methods are thread-safe.

    `mode` overrides the file's. `optimize=False` turns the planner's passes off, for debugging.
    """

    _observers: Sequence[Observer] = ()

    def __init__(
        self, path: str | os.PathLike[str], *, mode: Mode | None = None, optimize: bool = True
    ) -> None:
        self._pid, self._unclaimed = os.getpid(), OrderedDict()
        self._version = Version(path, mode=mode, optimize=optimize)
        self._engine = call(Engine.start, self._version, self._observers, _FETCHED_BYTES)
        _open_engines[self._engine] = self._pid
        # Last in, first out: before the exit handler of Ray, if the engine has just imported it.
        atexit.unregister(_stop_open_engines)
        atexit.register(_stop_open_engines)
        weakref.finalize(self, _stop_in_background, self._engine, self._pid).atexit = False

    @property
    def name(self) -> str:
        return self._engine.name

    def get_output(
        self, ticket: str | None = None, *, timeout: float | None = None
    ) -> dict[str, Any]:
        """Waits for a request's outputs; with no ticket, for those of the oldest unfetched one.

        After `timeout` seconds it raises WaitTimeout, and the request lives on.
        """
        check_process(self._pid)
        engine, unclaimed, timeout = self._engine, self._unclaimed, seconds_of(timeout, "timeout")
        is_oldest = ticket is None
        if ticket is None:
            try:
                ticket, entry = unclaimed.popitem(last=False)
            except KeyError:
                raise NotFoundError("no request made through this object is unfetched") from None
        else:
            entry = unclaimed.get(ticket) if isinstance(ticket, str) else None  # type: ignore[assignment]
        if entry is None or (request := entry[0]()) is None:
            return own_outputs(call(lambda: engine.get_output(engine.find(ticket), timeout)))
        try:
            # The signal is put back, for any other thread that waits for the same ticket.
            entry[1].put(entry[1].get(timeout))
        except BaseException as error:
            if is_oldest:
                unclaimed[ticket] = entry
                unclaimed.move_to_end(ticket, last=False)
            raise wait_timeout(timeout) if isinstance(error, Empty) else error from None
        unclaimed.pop(ticket, None)
        post(engine.fetch, request)
        return own_outputs(request.outcome)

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
        pending: deque[Sent] = deque()
        error: Exception | None = None
        try:
            while error is None or pending:
                if pending and (
                    error or len(pending) >= depth or not pending[0].mailbox.is_empty()
                ):
                    check_process(self._pid)
                    outcome = pending[0].mailbox.get()
                    pending.popleft()
                    yield own_outputs(outcome)
                    continue
                try:
                    pending.append(Sent(self._engine, self._request(next(source), outputs)))
                except Exception as raised:
                    error = raised
                else:
                    pending[-1].send(self._unclaimed, wait=True)
        finally:
            for unwanted in reversed(pending) if os.getpid() == self._pid else ():
                unwanted.abandon()
        if not isinstance(error, StopIteration):
            raise error

    def session(self, id: str | None = None) -> "Session":
        """Starts a run of requests that share state. Leaving its `with` block ends it."""
        return Session(self, new_ticket() if id is None else id)

    def cancel(self, ticket: str) -> None:
        """Running code is told, and the rest never starts. A finished request keeps its outcome."""
        check_process(self._pid)
        call(lambda: self._engine.cancel(self._engine.find(ticket)))

    def set_params(
        self, group: str, params: Mapping[str, object], *, incremental: bool = False
    ) -> None:
        """Earlier requests see only the old values, and later ones only the new.

        `incremental` is for a change that builds on earlier ones: a new replica gets them all.
        """
        check_process(self._pid)
        update = self._version.checker.update(group, params, incremental)
        call(self._engine.set_params, group, update)

    def describe(self) -> dict[str, Any]:
        """The signatures and the dependency map."""
        return describe(self._version.graph)

    def stats(self) -> dict[str, Any]:
        """Counters and timings of requests, stages, workers and memory."""
        check_process(self._pid)
        return call(self._engine.stats)

    def stop(self, *, drain: bool = True) -> None:
        """Ends the workers. Accepted requests finish first, or with `drain=False` are cancelled."""
        # While the interpreter exits, the loop's thread no longer runs.
        if os.getpid() == self._pid and not sys.is_finalizing():
            stop = partial(self._engine.stop, drain=drain)
            post(stop) if is_on_loop() else call(stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.stop(drain=kind is not KeyboardInterrupt)


class Session(Caller):
    """Made by `Pipeline.session`. The tickets of its `run` are fetched from the pipeline."""

    def __init__(self, pipeline: Caller, id: str) -> None:
        self.id = id
        self._pipeline = pipeline
        self._engine, self._pid = pipeline._engine, pipeline._pid
        self._unclaimed = pipeline._unclaimed
        self._session = SessionUse(id)
        self._mark(SessionUse(id, starts=True))

    def close(self) -> None:
        """Ends it. Requests that it has made still finish. Safe to call twice."""
        with suppress(SessionError, StoppedError):
            self._mark(SessionUse(self.id, ends=True))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def _mark(self, use: SessionUse) -> None:
        check_process(self._pid)
        call(self._engine.submit, self._engine.version.checker.empty_request(use))


class ObservedPipeline(Pipeline):
    """A pipeline that reports to observers, for the command line."""

    def __init__(
        self, path: str, observers: Sequence[Observer], *, mode: Mode | None, optimize: bool
    ) -> None:
        self._observers = observers
        super().__init__(path, mode=mode, optimize=optimize)


# With the id of the process that each belongs to.
_open_engines: weakref.WeakKeyDictionary[Engine, int] = weakref.WeakKeyDictionary()


def _stop_in_background(engine: Engine, pid: int) -> None:
    if os.getpid() == pid:
        post(lambda: engine.stop().add_done_callback(lambda _: engine.drop_results()))


def _stop_open_engines() -> None:
    for engine, pid in list(_open_engines.items()):
        if pid == os.getpid():
            call(partial(engine.stop, drain=False))
    writer().flush()
