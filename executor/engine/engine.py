"""The owner of one named pipeline, across reloads. `Pipeline` and the server both stand on it.

Only its event loop may touch it: a front on that loop calls straight in, and other threads post
through `inbox`. A front sends `submit`, `cancel`, `set_params` and `stop`, and watches the
request that it submitted for the outcome. Nothing here blocks.
"""

import asyncio
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from itertools import count
from math import inf
from time import monotonic
from typing import Any, Self

from msgspec import Struct

from ...scheduler.errors import (
    CancelledError,
    ConfigError,
    DeadlineError,
    OverloadedError,
    StagewiseError,
    StoppedError,
    TooLargeError,
    UnavailableError,
    WaitTimeout,
)
from ...scheduler.graph import Graph
from ...scheduler.machine.events import Begin, ParamsSet, Record, SetParams
from ...scheduler.machine.messages import ParamUpdate
from ...scheduler.plan import Plan
from ...scheduler.values import size_of
from ..system.logs import log
from .dispatcher import Dispatcher
from .observer import Observer, Observers
from .request import ADMITTED, DONE, RUNNING, WAITING, Outcome, Request, new_ticket
from .table import RequestTable
from .version import Version

MAX_PENDING_CHANGES = 256
_FIRST_BACKOFF_S = 0.1
_LONGEST_BACKOFF_S = 10.0


class _Change(Struct):
    """A `set_params` that has no answer yet."""

    group: str
    update: ParamUpdate
    size: int
    answer: "asyncio.Future[None]"


class Engine:
    """A pipeline's request table, and the dispatchers that run its requests."""

    _current: Dispatcher

    def __init__(self, version: Version, observers: Sequence[Observer], fetched_bytes: int) -> None:
        self.name = version.graph.name
        self.stopped = False
        self._loop = asyncio.get_running_loop()
        self._observers = Observers(self.name, observers)
        self._table = RequestTable(version.graph.limits, version.max_bytes, fetched_bytes)
        # The current one, one that is starting, and those that a reload has left to drain.
        self._dispatchers: list[Dispatcher] = []
        self._changes: dict[int, _Change] = {}
        self._change_ids = count()
        self._tasks: set[asyncio.Task[None]] = set()
        self._restart: asyncio.Task[None] | None = None
        self._expiry: asyncio.TimerHandle | None = None
        self._is_admission_due = False
        self._wait_timers: dict[Request, asyncio.TimerHandle] = {}

    @classmethod
    async def start(
        cls, version: Version, observers: Sequence[Observer] = (), fetched_bytes: int = 256 << 20
    ) -> Self:
        """Once it is ready and warm. `fetched_bytes` of results are kept after their fetch."""
        engine = cls(version, observers, fetched_bytes)
        await engine.reload(version)
        return engine

    @property
    def version(self) -> Version:
        return self._current.version

    @property
    def graph(self) -> Graph:
        return self._current.version.graph

    @property
    def plan(self) -> Plan:
        return self._current.version.plan

    @property
    def problem(self) -> str | None:
        """Why the pipeline is not healthy."""
        return self._current.problem

    @property
    def last_result_bytes(self) -> int:
        return self._table.last_result_bytes

    # From the fronts.

    def submit(self, request: Request, *, wait: bool = False, held_bytes: int = 0) -> Request:
        """Returns `request`, or the earlier one that it repeats.

        With no room it raises OverloadedError, or with `wait` leaves the request waiting in
        line. `held_bytes` is the memory that a server holds for it meanwhile.
        """
        table = self._table
        if request.identity and (earlier := table.repeated_by(request.identity)):
            if earlier.state == WAITING and not wait:
                raise table.refuse(OverloadedError("a request with this id waits for room"))
            return earlier
        if self.stopped:
            raise StoppedError("the pipeline is stopped")
        if self._current.crash:
            raise UnavailableError(f"{self._current.crash}; it is starting again")
        if request.graph is not self._current.version.graph:
            self.version.checker.check_again(request)
        refusal = table.refusal(request)
        if refusal and (not wait or isinstance(refusal, TooLargeError)):
            raise table.refuse(refusal)
        if refusal or (wait and table.waiting):
            table.wait(request, held_bytes)
            if request.deadline is not None:
                late = DeadlineError("the request's deadline passed while it waited for room")
                self._wait_timers[request] = self._loop.call_later(
                    request.deadline - monotonic(), self._turn_away, request, late
                )
        else:
            table.admit(request)
            self._run(request, self._current)
        return request

    async def outcome(self, request: Request) -> Outcome:
        """Waits and fetches. If the wait is cancelled, the request is abandoned."""
        try:
            await request.until(DONE)
        except asyncio.CancelledError:
            self.abandon(request)
            raise
        return self.fetch(request)

    def find(self, ticket: str) -> Request:
        return self._table.find(ticket)

    async def get_output(self, request: Request, timeout: float | None) -> Outcome:
        if request.state != DONE:
            try:
                async with asyncio.timeout(timeout):
                    await request.until(DONE)
            except TimeoutError:
                text = f"the request did not finish within {timeout:g} s; it lives on"
                raise WaitTimeout(text) from None
        return self.fetch(request)

    def fetch(self, request: Request) -> Outcome:
        """Of a request that is done. It no longer counts against the limits."""
        if request.keep:
            self._table.note_fetched(request)
            self._admit_soon()
        return request.outcome

    def cancel(self, request: Request) -> None:
        error = CancelledError("the request was cancelled")
        if request.state == WAITING:
            self._turn_away(request, error)
        elif request.state == ADMITTED:
            self.on_finish(request.ticket, Outcome(error=error))
        elif request.state == RUNNING:
            request.dispatcher.cancel(request)

    def abandon(self, request: Request) -> None:
        """Its caller has gone. One who names a request means to come back for it."""
        if request.identity is None:
            self.cancel(request)

    async def set_params(self, group: str, update: ParamUpdate) -> None:
        """The change goes on if the wait is cancelled."""
        if self.stopped:
            raise StoppedError("the pipeline is stopped")
        if self._current.crash:
            raise UnavailableError(f"{self._current.crash}; it is starting again")
        size, pending = sum(map(size_of, update.values.values())), self._changes.values()
        too_large = size + sum(change.size for change in pending) > self._table.max_bytes
        if len(pending) >= MAX_PENDING_CHANGES or (pending and too_large):
            raise OverloadedError(
                f"{len(pending)} changes of parameters wait for earlier requests; "
                f"the limits are {MAX_PENDING_CHANGES} and limits.max_memory_mb"
            )
        change = _Change(group, update, size, self._loop.create_future())
        self._send_change(change)
        await change.answer

    def stats(self) -> dict[str, Any]:
        requests, memory = self._table.stats()
        stats = {"request_seconds": dict(self._table.seconds), **self._current.stats()}
        return {"requests": requests, **stats, "memory": memory | stats["memory"]}

    async def reload(self, version: Version) -> None:
        """Swaps in the version once it is ready, and leaves the old one to drain by itself."""
        if version.graph.name != self.name:
            raise ConfigError(
                f"{version.path}: the name is now {version.graph.name!r}; "
                f"a reload cannot rename {self.name!r}"
            )
        self._swap_in(await self._start_dispatcher(version, Begin()))
        if self._restart:
            self._restart.cancel()

    def stop(self, *, drain: bool = True, grace: float | None = None) -> "asyncio.Task[None]":
        """Results stay fetchable. Cancelling the task, or the end of `grace`, ends the drain."""
        self.stopped = True
        if self._restart:
            self._restart.cancel()
        for request in list(self._table.waiting):
            self._turn_away(request, StoppedError("the pipeline is stopped"))
        return self._loop.create_task(self._drain(grace if drain else 0))

    def drop_results(self) -> None:
        """Of an engine that is stopped, and that nobody will ask again."""
        if self._expiry:
            self._expiry.cancel()
        self._table.expire(inf)

    # From the dispatchers.

    def on_finish(self, ticket: str, outcome: Outcome) -> None:
        table = self._table
        request = table.by_ticket[ticket]
        dispatcher, request.dispatcher = request.dispatcher, None
        request.outcome = outcome
        try:
            if request.is_warmup:
                del table.by_ticket[ticket]
            else:
                table.finish(request, _size_of(outcome))
                self._observers.request_finished(request)
        finally:
            request.advance(DONE)
        dispatcher.open_requests -= 1
        if request.keep and self._expiry is None:
            self._expire()
        if table.waiting:
            self._admit_soon()
        if (
            not request.is_warmup
            and dispatcher is not self._current
            and not dispatcher.open_requests
        ):
            self._close(dispatcher)

    def on_params_set(self, dispatcher: Dispatcher, answer: ParamsSet) -> None:
        if (change := self._changes.pop(answer.id, None)) is not None:
            _settle(change, answer.error)

    def on_record(self, record: Record) -> None:
        self._observers.task_finished(record)

    def on_crash(self, dispatcher: Dispatcher, error: UnavailableError) -> None:
        self._close(dispatcher)
        if dispatcher is getattr(self, "_current", None) and not self.stopped:
            self._fail_changes(error)
            self._restart = self._loop.create_task(self._start_again(dispatcher))
        for request in self._open_requests():
            if request.dispatcher is dispatcher:
                try:
                    self.on_finish(request.ticket, Outcome(error=error))
                except Exception:
                    log.exception("the failure of request %s was not counted", request.ticket)

    # Admission.

    def _run(self, request: Request, dispatcher: Dispatcher) -> None:
        request.dispatcher = dispatcher
        dispatcher.open_requests += 1
        dispatcher.submit(request)

    def _admit_soon(self) -> None:
        if self._table.waiting and not self._is_admission_due:
            self._is_admission_due = True
            self._loop.call_soon(self._admit_waiting)

    def _admit_waiting(self) -> None:
        self._is_admission_due, table = False, self._table
        while table.waiting and not self._current.crash:
            request = next(iter(table.waiting))
            if table.refusal(request):
                return
            self._stop_waiting(request)
            table.admit(request)
            self._run(request, self._current)

    def _stop_waiting(self, request: Request) -> None:
        self._table.stop_waiting(request)
        if timer := self._wait_timers.pop(request, None):
            timer.cancel()

    def _turn_away(self, request: Request, error: StagewiseError) -> None:
        self._stop_waiting(request)
        request.outcome = Outcome(error=error)
        request.advance(DONE)
        self._admit_soon()

    def _expire(self) -> None:
        seconds = self._table.expire()
        self._expiry = None if seconds is None else self._loop.call_later(seconds, self._expire)
        self._admit_soon()

    def _open_requests(self) -> list[Request]:
        return [request for request in self._table.by_ticket.values() if request.state != DONE]

    # Parameters.

    def _send_change(self, change: _Change) -> None:
        module, number = self.version.checker.module_of(change.group), next(self._change_ids)
        self._changes[number] = change
        self._current.handle(SetParams(number, module, change.update))

    def _fail_changes(self, error: StagewiseError) -> None:
        while self._changes:
            _settle(self._changes.popitem()[1], error)

    # Versions.

    async def _start_dispatcher(self, version: Version, begin: Begin) -> Dispatcher:
        try:
            dispatcher = Dispatcher(version, self, keep_records=bool(self._observers))
        except OSError as error:
            raise UnavailableError(f"pipeline {self.name!r} cannot start: {error}") from None
        self._dispatchers.append(dispatcher)
        try:
            await dispatcher.start(begin)
            await self._warm_up(dispatcher)
            if self.stopped:
                raise StoppedError("the pipeline is stopped")
        except BaseException as error:
            for request in self._open_requests():
                if request.dispatcher is dispatcher:
                    self.cancel(request)
            self._close(dispatcher)
            await asyncio.shield(dispatcher.close())
            if isinstance(error, ConfigError | UnavailableError):
                raise type(error)(version.redact(str(error))) from None
            raise
        return dispatcher

    async def _warm_up(self, dispatcher: Dispatcher) -> None:
        version, checker = dispatcher.version, dispatcher.version.checker
        # As many at once as there are replicas, since each goes to the least busy.
        copies = max((worker.replicas for worker in version.plan.workers.values()), default=1)
        for number, sample in enumerate(version.graph.warmup, start=1):
            inputs = {checker.sources[name]: value for name, value in sample.items()}
            requests = [
                Request(new_ticket(), version.graph, checker.all_outputs, inputs, is_warmup=True)
                for _ in range(copies)
            ]
            for request in requests:
                if dispatcher.crash:
                    raise UnavailableError(dispatcher.crash)
                self._table.by_ticket[request.ticket] = request
                self._run(request, dispatcher)
            for request in requests:
                await request.until(DONE)
                if error := request.outcome.error:
                    raise ConfigError(f"{self.name}: warmup sample {number} failed: {error}")
        dispatcher.reset_counters()

    def _swap_in(self, new: Dispatcher) -> None:
        old, self._current = getattr(self, "_current", None), new
        self._table.limits, self._table.max_bytes = new.version.graph.limits, new.version.max_bytes
        if old and not old.open_requests:
            self._close(old)
        # Once it has been answered, a change must hold for every later request.
        changes, self._changes = self._changes, {}
        for change in changes.values():
            try:
                self._send_change(change)
            except StagewiseError as error:
                _settle(change, error)
        for request in list(self._table.waiting):
            try:
                new.version.checker.check_again(request)
                if isinstance(refusal := self._table.refusal(request), TooLargeError):
                    raise refusal
            except StagewiseError as error:
                self._turn_away(request, error)
        self._admit_soon()

    async def _start_again(self, crashed: Dispatcher) -> None:
        """From the same version, since the file may have been edited and not yet reloaded."""
        await asyncio.wait([crashed.close()])
        delay = _FIRST_BACKOFF_S
        while True:
            try:
                begin = Begin(crashed.params, crashed.crash)
                self._swap_in(await self._start_dispatcher(crashed.version, begin))
            except Exception as error:
                log.error("pipeline %r could not start again: %s", self.name, error)
                await asyncio.sleep(delay)
                delay = min(2 * delay, _LONGEST_BACKOFF_S)
            else:
                log.warning("pipeline %r has started again", self.name)
                return

    async def _drain(self, grace: float | None) -> None:
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(grace):
                    for request in self._open_requests() if grace != 0 else ():
                        await request.until(DONE)
        finally:
            # Newest first, so that no queued call moves up to where a cancelled one was.
            for request in reversed(self._open_requests()):
                self.cancel(request)
            self._fail_changes(StoppedError("the pipeline stopped"))
            for dispatcher in list(self._dispatchers):
                self._close(dispatcher)
        if self._tasks:
            await asyncio.wait(self._tasks)

    def _close(self, dispatcher: Dispatcher) -> None:
        if dispatcher in self._dispatchers:
            self._dispatchers.remove(dispatcher)
            dispatcher.close()
            self._spawn(self._finish_closing(dispatcher))

    async def _finish_closing(self, dispatcher: Dispatcher) -> None:
        await dispatcher.close()
        current = getattr(self, "_current", None)
        if self.stopped or current is None or current.version is not dispatcher.version:
            dispatcher.version.close()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _settle(change: _Change, error: StagewiseError | None) -> None:
    if not change.answer.done():
        change.answer.set_exception(error) if error else change.answer.set_result(None)


def _size_of(outcome: Outcome) -> int:
    size = sum(map(size_of, outcome.outputs.values()))
    if outcome.views:
        # The size of stored text is not in its description, but its buffer gives a bound.
        size = max(size, sum(map(len, outcome.views.values())) // 4)
    return size
