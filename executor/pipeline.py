"""`Pipeline`: a pipeline file, run from Python."""

import atexit
import os
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any, Self

from ..scheduler.errors import NotFoundError, OverloadedError, TooLargeError, WaitTimeout
from ..scheduler.graph import Mode
from .engine.engine import Engine, seconds_of
from .engine.interrupts import Uninterrupted
from .engine.observer import Observer
from .engine.request import Request

# No reply can be lost in process, so little is kept for a second fetch.
_FETCHED_BYTES = 16 << 20
# A turn at the sockets could overrun a shorter timeout.
_PATIENT_S = 0.1


class Pipeline:
    """Loads a pipeline file and starts its workers. All methods are thread-safe.

    `mode` overrides the file's. `optimize=False` turns the planner's passes off, for debugging.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        mode: Mode | None = None,
        optimize: bool = True,
        _observers: Sequence[Observer] = (),
    ) -> None:
        self._engine = Engine(
            path, mode=mode, optimize=optimize, observers=_observers, fetched_bytes=_FETCHED_BYTES
        )
        self._lock = threading.Lock()
        # The tickets that `run` gave out and nobody has asked for, oldest first.
        self._unfetched: OrderedDict[str, None] = OrderedDict()
        _open_engines.add(self._engine)
        # Last in, first out: before the exit handler of Ray, if the engine has just imported it.
        atexit.unregister(_stop_open_engines)
        atexit.register(_stop_open_engines)
        weakref.finalize(self, _stop_in_background, self._engine).atexit = False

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
        engine = self._engine
        request = self._submit(inputs, outputs, deadline, request_id, keep=True)
        with self._lock:
            self._unfetched[request.ticket] = None
            # Expired tickets are reported by `get_output`, but must not pile up unasked.
            while len(self._unfetched) > 2 * engine.graph.limits.max_requests:
                if engine.is_kept(next(iter(self._unfetched))):
                    break
                self._unfetched.popitem(last=False)
        return request.ticket

    def get_output(
        self, ticket: str | None = None, *, timeout: float | None = None
    ) -> dict[str, Any]:
        """Waits for a request's outputs; with no ticket, for those of the oldest unfetched one.

        After `timeout` seconds it raises WaitTimeout, and the request lives on.
        """
        is_claimed, timeout = ticket is None, seconds_of(timeout, "timeout")
        if ticket is None:
            with self._lock:
                if not self._unfetched:
                    raise NotFoundError("no request made through this object is unfetched")
                ticket, _ = self._unfetched.popitem(last=False)
        request = self._engine.find(ticket)
        try:
            if not self._wait(request, timeout):
                raise WaitTimeout(f"the request did not finish within {timeout:g} s; it lives on")
        except BaseException:
            if is_claimed:
                with self._lock:
                    self._unfetched[ticket] = None
                    self._unfetched.move_to_end(ticket, last=False)
            raise
        return self._fetch(request)

    def infer(
        self,
        inputs: Mapping[str, object],
        *,
        outputs: Iterable[str] | None = None,
        deadline: float | None = None,
        request_id: str | None = None,
    ) -> dict[str, Any]:
        """`run` and `get_output` in one call."""
        engine, request = self._engine, None
        try:
            with Uninterrupted():
                request = engine.submit(
                    inputs, outputs=outputs, deadline=deadline, request_id=request_id, keep=False
                )
                engine.take_turn(request)
            request.wait()
        except BaseException:
            if request:
                self._abandon(request)
            raise
        return self._fetch(request)

    async def ainfer(
        self,
        inputs: Mapping[str, object],
        *,
        outputs: Iterable[str] | None = None,
        deadline: float | None = None,
        request_id: str | None = None,
    ) -> dict[str, Any]:
        """`infer` for asyncio. Cancelling the task cancels the request."""
        request = self._submit(inputs, outputs, deadline, request_id)
        try:
            await request.finished()
        finally:
            self._abandon(request)
        return self._fetch(request)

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
        depth, source = self._engine.plan.depth(), iter(iterable)
        pending: deque[Request] = deque()
        error: Exception | None = None
        try:
            while error is None:
                while pending and (pending[0].done or len(pending) >= depth):
                    yield self._next_result(pending)
                try:
                    pending.append(self._submit_when_room(next(source), outputs))
                except Exception as raised:
                    error = raised
            while pending:
                yield self._next_result(pending)
        finally:
            for request in reversed(pending):
                self._abandon(request)
        if not isinstance(error, StopIteration):
            raise error

    def cancel(self, ticket: str) -> None:
        """Work that has not started never starts. A finished request keeps its outcome."""
        with Uninterrupted():
            self._engine.cancel(self._engine.find(ticket))

    def set_params(self, group: str, params: Mapping[str, object]) -> None:
        """Earlier requests see only the old values, and later ones only the new."""
        self._engine.set_params(group, params)

    def describe(self) -> dict[str, Any]:
        """The signatures and the dependency map."""
        return self._engine.describe()

    def stats(self) -> dict[str, Any]:
        """Counters and timings of requests, stages, workers and memory."""
        with Uninterrupted():
            return self._engine.stats()

    def stop(self, *, drain: bool = True) -> None:
        """Ends the workers. Accepted requests finish first, or with `drain=False` are cancelled."""
        self._engine.stop(drain=drain)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.stop(drain=kind is not KeyboardInterrupt)

    def _submit(
        self,
        inputs: Mapping[str, object],
        outputs: Iterable[str] | None,
        deadline: float | None = None,
        request_id: str | None = None,
        *,
        keep: bool = False,
    ) -> Request:
        with Uninterrupted():
            return self._engine.submit(
                inputs, outputs=outputs, deadline=deadline, request_id=request_id, keep=keep
            )

    def _wait(self, request: Request, timeout: float | None = None) -> bool:
        if request.done:
            return True
        if timeout is None or timeout >= _PATIENT_S:
            began = monotonic()
            with Uninterrupted():
                self._engine.take_turn(request)
            timeout = timeout and max(0.0, began + timeout - monotonic())
        return request.wait(timeout)

    def _abandon(self, request: Request) -> None:
        # A caller who names a request means to come back for it.
        if not request.done and request.identity is None:
            with Uninterrupted():
                self._engine.cancel(request)

    def _submit_when_room(
        self, inputs: Mapping[str, object], outputs: Iterable[str] | None
    ) -> Request:
        room = None
        while True:
            try:
                return self._submit(inputs, outputs)
            except TooLargeError:
                raise
            except OverloadedError:
                # Asked for before the next try, so that room freed in between is not missed.
                if room:
                    room.wait()
                room = threading.Event()
                self._engine.when_room(room.set)

    def _next_result(self, pending: deque[Request]) -> dict[str, Any]:
        self._wait(pending[0])
        return self._fetch(pending.popleft())

    def _fetch(self, request: Request) -> dict[str, Any]:
        if self._unfetched:
            with self._lock:
                self._unfetched.pop(request.ticket, None)
        outputs = self._engine.fetch(request)
        for name, data in outputs.items():
            outputs[name] = [array.copy() for array in data] if type(data) is list else data.copy()
        return outputs


_open_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def _stop_in_background(engine: Engine) -> None:
    # The garbage collector may call this on the very thread that `stop` waits for.
    if not engine.stopped:
        with suppress(RuntimeError):
            threading.Thread(target=engine.stop, daemon=True).start()


@atexit.register
def _stop_open_engines() -> None:
    for engine in list(_open_engines):
        engine.stop(drain=False)
