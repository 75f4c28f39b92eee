"""One named pipeline, across reloads. `Pipeline` and the server both stand on it."""

import asyncio
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from time import monotonic
from typing import Any

from ...scheduler.describe import describe
from ...scheduler.errors import (
    CancelledError,
    ConfigError,
    DeadlineError,
    InputError,
    StagewiseError,
    StoppedError,
    UnavailableError,
)
from ...scheduler.graph import Graph, Mode
from ...scheduler.machine.events import Finish, Record
from ...scheduler.plan import Plan
from ...scheduler.signature import TensorType
from ...scheduler.values import size_of
from ..config.loader import load_graph
from ..tensors.arrays import Array, Data, conform, unknown_name
from ..tensors.packing import pack
from .inputs import digest_of
from .loops import BackgroundLoop
from .observer import Observer, RequestRecord, TaskRecord
from .request import Request, new_ticket
from .store import Ledger
from .version import Version

_log = logging.getLogger("stagewise")
_OUTCOMES = {
    type(None): "ok",
    CancelledError: "cancelled",
    DeadlineError: "deadline",
    UnavailableError: "unavailable",
}
_LONGEST_REQUEST_ID = 1024
# Event loops cannot set a timer for any time at all.
_FOREVER_S = 1e9


class Engine:
    """Thread-safe. Given a `loop`, it reads its workers there, which spares a server a hand-off
    between threads; the methods that block must then be called from another thread.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        mode: Mode | None = None,
        optimize: bool = True,
        loop: asyncio.AbstractEventLoop | None = None,
        observers: Sequence[Observer] = (),
        fetched_bytes: int = 256 << 20,
    ) -> None:
        """Blocks until ready. `fetched_bytes` is the share of results kept after their fetch."""
        if mode not in (None, "parallel", "serial"):
            raise ConfigError(f"mode must be 'parallel' or 'serial', not {mode!r}")
        self._is_inherited = False
        _engines.add(self)
        self._mode = mode
        self._optimize = optimize
        self._observers = tuple(observers)
        self._path = os.path.abspath(path)
        graph = load_graph(path, mode=self._mode)
        self.name = graph.name
        self._ledger = Ledger(graph.limits, fetched_bytes)
        self._is_expiry_due = False
        self._reloading = threading.Lock()
        self._swapping = threading.Lock()
        self._own_loop = None
        if loop is None:
            self._own_loop = BackgroundLoop()
            loop = self._own_loop.loop
        self._loop = loop
        try:
            self._version = self._start(graph)
        except BaseException:
            self._end_own_loop()
            raise
        # The current one, and those that a reload has left to drain.
        self._versions = [self._version]

    @property
    def graph(self) -> Graph:
        return self._version.graph

    @property
    def plan(self) -> Plan:
        return self._version.plan

    @property
    def stopped(self) -> bool:
        return self._ledger.is_closed

    @property
    def problem(self) -> str | None:
        """Why the pipeline is not healthy."""
        return self._version.dispatcher.problem

    def submit(
        self,
        inputs: Mapping[str, object],
        *,
        outputs: Iterable[str] | None = None,
        deadline: float | None = None,
        request_id: str | None = None,
        keep: bool = True,
        traceparent: str | None = None,
    ) -> Request:
        """Never blocks. Without `keep` or a `request_id`, only the caller can find the result."""
        self._check_process()
        now = monotonic()
        seconds = None if deadline is None else seconds_of(deadline, "deadline")
        expiry = None if seconds is None else now + seconds
        while True:
            version = self._version
            graph, input_checker = version.graph, version.input_checker
            wanted = version.all_outputs if outputs is None else _selection(outputs, graph)
            taken = (
                input_checker.take(inputs) if request_id is None else input_checker.check(inputs)
            )
            request = Request(new_ticket(), graph.output_types, taken.size, now, traceparent)
            if request_id is not None:
                request.identity = _checked_id(request_id), digest_of(taken, wanted)
            if version.enter(request):
                break
            if self.stopped:
                return self._ledger.admit(request, keep)
        try:
            admitted = self._ledger.admit(request, keep)
        except BaseException:
            version.leave(request)
            raise
        if admitted is request:
            version.submit(request, taken, wanted, expiry)
        else:
            version.leave(request)
        return admitted

    def find(self, ticket: str) -> Request:
        self._check_process()
        return self._ledger.find(ticket)

    def is_kept(self, ticket: str) -> bool:
        return self._ledger.is_kept(ticket)

    def take_turn(self, request: Request) -> None:
        """For a thread that is about to wait for the request. It returns within a moment."""
        self._check_process()
        self._version.take_turn(request)

    def fetch(self, request: Request) -> dict[str, Data]:
        """The outcome of a request that is done. Frees its place."""
        self._ledger.note_fetched(request)
        return request.result()

    def cancel(self, request: Request) -> None:
        if not request.done and not self._is_inherited:
            for version in tuple(self._versions):
                version.cancel(request.ticket)

    def when_room(self, callback: Callable[[], object]) -> None:
        """Calls back once, on any thread, when a place may have come free."""
        self._ledger.when_room(callback)

    def set_params(self, group: str, params: Mapping[str, object]) -> None:
        self._check_process()
        with self._reloading:
            self._set_params(self._version, group, params)

    def _set_params(self, version: Version, group: str, params: Mapping[str, object]) -> None:
        if self.stopped:
            raise StoppedError("the pipeline is stopped")
        if not isinstance(group, str) or group not in version.graph.params:
            raise InputError(unknown_name("parameter group", group, version.graph.params))
        if not isinstance(params, Mapping) or not all(isinstance(name, str) for name in params):
            raise InputError("params must be a mapping from names to arrays")
        tensor = TensorType(sequence=False)
        values = {n: pack(conform(v, tensor, f"parameter {n!r}")) for n, v in params.items()}
        version.dispatcher.set_params(version.graph.params[group], values)

    def describe(self) -> dict[str, Any]:
        return describe(self.graph)

    def stats(self) -> dict[str, Any]:
        self._check_process()
        requests, memory = self._ledger.stats()
        stats = {"request_seconds": dict(self._ledger.seconds), **self._version.dispatcher.stats()}
        return {"requests": requests, **stats, "memory": memory | stats["memory"]}

    def reload(self) -> None:
        """Swaps in the file's new version once that is ready. The old one drains by itself."""
        with self._reloading:
            graph = load_graph(self._path, mode=self._mode)
            if graph.name != self.name:
                raise ConfigError(
                    f"{self._path}: the name is now {graph.name!r}; "
                    f"a reload cannot rename {self.name!r}"
                )
            new = self._start(graph)
            with self._swapping:
                if not self.stopped:
                    old, self._version = self._version, new
                    self._versions.append(new)
                    self._ledger.set_limits(graph.limits)
                    threading.Thread(target=self._retire, args=(old,), daemon=True).start()
                    return
            new.retire(0)
            raise StoppedError("the pipeline is stopped")

    def stop(self, *, drain: bool = True, grace: float | None = None) -> None:
        """Results stay fetchable. What is unfinished after `grace` seconds is cancelled."""
        if self._is_inherited:
            return
        with self._swapping:
            self._ledger.close()
            versions = list(self._versions)
        end = monotonic() + grace if grace is not None else None
        try:
            for version in versions if drain else ():
                version.retire(None if end is None else end - monotonic())
        finally:
            for version in versions:
                version.cancel_all()
            for version in versions:
                version.retire(0)
            self._end_own_loop()

    def _check_process(self) -> None:
        if self._is_inherited:
            raise StoppedError(
                "a pipeline cannot be used after a fork; start one in this process, "
                "or serve it and use a Client"
            )

    def _start(self, graph: Graph) -> Version:
        for warning in graph.warnings:
            level = logging.WARNING if warning in graph.serious_warnings else logging.INFO
            _log.log(level, "%s", warning)
        on_record = self._record if self._observers else None
        return Version(graph, self._optimize, self._loop, self._finish, on_record)

    def _retire(self, version: Version) -> None:
        version.retire(None)
        with self._swapping:
            self._versions.remove(version)

    def _end_own_loop(self) -> None:
        if self._own_loop:
            with self._reloading:
                self._own_loop.end()

    def _finish(self, request: Request, finish: Finish, views: dict[int, Array]) -> None:
        outcome = _OUTCOMES.get(type(finish.error), "failed")
        size = 0
        for value in finish.outputs.values():
            size += size_of(value)
        if views:
            # The size of stored text is not in its description, but its buffer gives a bound.
            size = max(size, sum(map(len, views.values())) // 4)
        if self._ledger.finish(request, outcome, size) and not self._is_expiry_due:
            self._is_expiry_due = True
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._expire)
        if self._observers:
            self._record_request(request, outcome, finish.error)
        request.complete(finish.outputs, views, finish.error)

    def _record_request(self, request: Request, outcome: str, error: StagewiseError | None) -> None:
        times = request.accepted_at, request.finished_at
        record = RequestRecord(
            self.name, request.ticket, *times, outcome, error, request.traceparent
        )
        self._tell(lambda observer: observer.request_finished(record))

    def _expire(self) -> None:
        self._is_expiry_due = False
        if (seconds := self._ledger.expire()) is not None:
            self._is_expiry_due = True
            self._loop.call_later(seconds, self._expire)

    def _record(self, record: Record) -> None:
        report = record.report
        task = TaskRecord(
            self.name,
            record.stage,
            record.worker,
            record.index,
            record.tickets,
            record.queued_at,
            record.sent_at,
            report.started_at,
            report.ended_at,
            monotonic(),
            record.queue_s,
            record.transfer_s,
            report.compute_s,
            report.failure is not None,
        )
        self._tell(lambda observer: observer.task_finished(task))

    def _tell(self, news: Callable[[Observer], None]) -> None:
        for observer in self._observers:
            try:
                news(observer)
            except Exception:
                _log.exception("an observer of pipeline %r failed", self.name)


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def _disown_engines() -> None:
    for engine in _engines:
        engine._is_inherited = True


os.register_at_fork(after_in_child=_disown_engines)


def seconds_of(value: object, what: str) -> float | None:
    """None for no limit."""
    if value is None:
        return None
    if not isinstance(value, Real) or value != value:
        raise InputError(f"{what} must be a number of seconds, not {value!r}")
    return None if not value < _FOREVER_S else 0.0 if value <= 0 else float(value)


def _selection(outputs: Iterable[str], graph: Graph) -> tuple[str, ...]:
    if isinstance(outputs, str) or not isinstance(outputs, Iterable):
        raise InputError(f"outputs must be a list of names, not {type(outputs).__name__}")
    names = list(outputs)
    for name in names:
        if not isinstance(name, str) or name not in graph.outputs:
            raise InputError(unknown_name("output", name, graph.outputs))
    return tuple(name for name in graph.outputs if name in names)


def _checked_id(request_id: object) -> str:
    if not isinstance(request_id, str) or len(request_id) > _LONGEST_REQUEST_ID:
        raise InputError(f"request_id must be a string of at most {_LONGEST_REQUEST_ID} characters")
    return request_id
