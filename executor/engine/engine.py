"""The owner of one named pipeline, across reloads. `Pipeline` and the server both stand on it.

Only its event loop may touch it: a front on that loop calls straight in, and other threads post
through `inbox`. A front sends `submit`, `cancel`, `credit`, `set_params` and `stop`, and gets
chunks and the outcome through its request. Nothing here blocks.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from math import inf
from time import monotonic
from typing import Any, Self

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
from ...scheduler.machine.events import Credit, ParamsSet, Record
from ...scheduler.machine.messages import ParamUpdate
from ...scheduler.plan import Plan
from ...scheduler.values import size_of
from ..system.logs import log
from .changes import Changes
from .dispatcher import Dispatcher
from .observer import Observer, Observers
from .request import ADMITTED, DONE, RUNNING, WAITING, Outcome, Request
from .sessions import LiveSession, Sessions, lose_state
from .table import RequestTable
from .version import Version
from .versions import Versions

# How long `stop` lets streams run, since they may never end.
STREAM_GRACE_S = 20.0
_FOR_STOP = ", since the pipeline is stopping"


class Engine:
    """A pipeline's request table and sessions, and the dispatchers that run its requests."""

    def __init__(self, version: Version, observers: Sequence[Observer], fetched_bytes: int) -> None:
        self.name = version.graph.name
        self._loop = asyncio.get_running_loop()
        self._observers = Observers(self.name, observers)
        self._table = RequestTable(version.graph.limits, version.max_bytes, fetched_bytes)
        self._versions = Versions(self, self._warm_up, self._on_swap, keep_records=bool(observers))
        self._sessions = Sessions()
        self._changes = Changes()
        self._expiry: asyncio.TimerHandle | None = None
        self._expiry_at = inf
        self._is_admission_due = False
        self._wait_timers: dict[Request, asyncio.TimerHandle] = {}
        self._streams = {"open": 0, "started": 0, "chunks": 0, "first_chunk_s": 0.0}

    @classmethod
    async def start(
        cls, version: Version, observers: Sequence[Observer] = (), fetched_bytes: int = 256 << 20
    ) -> Self:
        """Once it is ready and warm. `fetched_bytes` of results are kept after their fetch."""
        engine = cls(version, observers, fetched_bytes)
        await engine.reload(version)
        return engine

    @property
    def _current(self) -> Dispatcher:
        return self._versions.current

    @property
    def stopped(self) -> bool:
        return self._versions.is_stopped

    @property
    def version(self) -> Version:
        return self._versions.current.version

    @property
    def graph(self) -> Graph:
        return self._versions.current.version.graph

    @property
    def plan(self) -> Plan:
        return self._current.version.plan

    @property
    def problem(self) -> str | None:
        """Why the pipeline is not healthy."""
        return self._current.problem

    @property
    def is_busy(self) -> bool:
        return self._versions.current.open_requests > 0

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
        version = self._accepting().version
        if request.graph is not version.graph:
            version.checker.check_again(request)
        if use := request.session:
            self._sessions.check(use, version.graph)
        # Ending a session makes room, so it must not need any.
        is_free = request.is_empty and not (request.keep or request.identity)
        refusal = None if is_free else table.refusal(request)
        if refusal and (not wait or isinstance(refusal, TooLargeError)):
            raise table.refuse(refusal)
        if refusal or (wait and table.waiting):
            table.wait(request, held_bytes)
        if use:
            self._sessions.join(request, use)
        if request.state == WAITING:
            if request.deadline is not None:
                late = DeadlineError("the request's deadline passed while it waited for room")
                self._wait_timers[request] = self._loop.call_later(
                    request.deadline - monotonic(), self._turn_away, request, late
                )
        elif is_free:
            self._end_unadmitted(request, None)
        else:
            self._admit(request)
        return request

    def check_room(self) -> None:
        """Raises OverloadedError if any new request would be refused, so that none is decoded."""
        if refusal := self._table.refusal_by_count():
            raise self._table.refuse(refusal)

    def is_sure_to_admit(self, request: Request, pending: int) -> bool:
        """On any thread: whether a small request has ample room, even behind `pending` others."""
        current = self._versions.current
        is_plain = not (request.identity or request.session or request.unpacked)
        is_open = not (self._versions.is_stopped or current.crash)
        return is_plain and is_open and self._table.has_ample_room(request, pending)

    def keep_refusal(self, request: Request, error: StagewiseError) -> None:
        """For a request whose caller has its ticket already."""
        self._table.admit(request)
        self.on_finish(request.ticket, Outcome(error=error))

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
                raise wait_timeout(timeout) from None
        return self.fetch(request)

    def fetch(self, request: Request) -> Outcome:
        """Of a request that is done. It no longer counts against the limits."""
        if request.keep:
            self._table.note_fetched(request)
            self._admit_soon()
        return request.outcome

    def credit(self, request: Request, chunks: int) -> None:
        """Its caller has read this many more."""
        if request.state == RUNNING:
            request.dispatcher.handle(Credit(request.ticket, chunks))

    def cancel(self, request: Request, why: str = "") -> None:
        error = CancelledError(f"the request was cancelled{why}")
        if request.state == WAITING:
            self._turn_away(request, error)
        elif request.state == ADMITTED:
            self.on_finish(request.ticket, Outcome(error=error))
        elif request.state == RUNNING:
            request.dispatcher.cancel(request, error)

    def abandon(self, request: Request) -> None:
        """Its caller has gone. One who names a request means to come back, unless it streams."""
        if request.identity is None or request.streams:
            self.cancel(request)

    def set_params(self, group: str, update: ParamUpdate) -> "asyncio.Future[None]":
        """The change goes on if the wait is cancelled."""
        return self._changes.add(self._accepting(), group, update)

    def stats(self) -> dict[str, Any]:
        requests, memory = self._table.stats()
        stats = {"request_seconds": dict(self._table.seconds), **self._current.stats()}
        stats["streams"] = dict(self._streams)
        stats["sessions"] = {"live": len(self._sessions), "state_bytes": self._sessions.state_bytes}
        return {"requests": requests, **stats, "memory": memory | stats["memory"]}

    async def reload(self, version: Version) -> None:
        """Swaps in the version once it is ready, and leaves the old one to drain by itself."""
        if version.graph.name != self.name:
            raise ConfigError(
                f"{version.path}: the name is now {version.graph.name!r}; "
                f"a reload cannot rename {self.name!r}"
            )
        await self._versions.load(version)

    def stop(self, *, drain: bool = True, grace: float | None = None) -> "asyncio.Task[None]":
        """Results stay fetchable. Cancelling the task, or the end of `grace`, ends the drain."""
        self._versions.stop()
        for request in list(self._table.waiting):
            self._turn_away(request, StoppedError("the pipeline is stopped"))
        return self._loop.create_task(self._drain(grace if drain else 0))

    def drop_results(self) -> None:
        """Of an engine that is stopped, and that nobody will ask again."""
        if self._expiry:
            self._expiry.cancel()
        self._table.expire(inf)

    # From the dispatchers.

    def on_chunk(self, ticket: str, chunk: Outcome) -> None:
        request = self._table.by_ticket[ticket]
        if request.outcome.error:
            return
        if chunk.error:
            # No later chunk may follow the gap, and the request must not succeed.
            request.outcome = chunk
            # It may yet finish, and so commit its state, before the cancel arrives.
            lose_state(request, chunk.error)
            request.dispatcher.post(request.dispatcher.cancel, request)
            return
        if not request.is_warmup:
            self._streams["chunks"] += 1
            if request.first_chunk_at is None:
                request.first_chunk_at = monotonic()
                self._streams["started"] += 1
                self._streams["first_chunk_s"] += request.first_chunk_at - request.accepted_at
                self._observers.first_chunk(request.first_chunk_at - request.accepted_at)
        if request.on_chunk:
            request.on_chunk(chunk)

    def on_finish(self, ticket: str, outcome: Outcome) -> None:
        table = self._table
        request = table.by_ticket[ticket]
        dispatcher, request.dispatcher, request.on_chunk = request.dispatcher, None, None
        if not request.outcome.error:
            request.outcome = outcome
        try:
            if request.is_warmup:
                del table.by_ticket[ticket]
            else:
                table.finish(request, _size_of(request.outcome))
                self._streams["open"] -= request.streams
                self._observers.request_finished(request)
                if request.live_session:
                    self._leave_session(request, has_run=dispatcher is not None)
        finally:
            request.advance(DONE)
        if request.keep:
            self._expire_within(table.limits.result_ttl_s)
        if table.waiting:
            self._admit_soon()
        if dispatcher:
            dispatcher.open_requests -= 1
            if not dispatcher.open_requests and not request.is_warmup:
                self._versions.on_idle(dispatcher)

    def on_params_set(self, answer: ParamsSet) -> None:
        self._changes.on_answer(answer)

    def on_record(self, record: Record) -> None:
        self._observers.task_finished(record)

    def on_crash(self, dispatcher: Dispatcher, error: UnavailableError) -> None:
        if self._versions.on_crash(dispatcher):
            self._changes.fail_all(error)
        for request in self._open_requests():
            if request.dispatcher is dispatcher:
                # Whether its state was committed is in doubt too.
                lose_state(request, error)
                try:
                    self.on_finish(request.ticket, Outcome(error=error))
                except Exception:
                    log.exception("the failure of request %s was not counted", request.ticket)

    # Admission.

    def _accepting(self) -> Dispatcher:
        current = self._versions.current
        if self._versions.is_stopped:
            raise StoppedError("the pipeline is stopped")
        if current.crash:
            raise UnavailableError(f"{current.crash}; it is starting again")
        return current

    def _admit(self, request: Request) -> None:
        self._table.admit(request)
        self._streams["open"] += request.streams
        live: LiveSession | None = request.live_session
        if request.is_empty:
            self.on_finish(request.ticket, Outcome())
        elif live:
            live.held.append(request)
            self._run_held(live)
        else:
            self._run(request, self._versions.current)

    def _run(self, request: Request, dispatcher: Dispatcher) -> None:
        request.dispatcher = dispatcher
        dispatcher.open_requests += 1
        dispatcher.submit(request)

    def _warm_up(self, request: Request, dispatcher: Dispatcher) -> None:
        self._table.by_ticket[request.ticket] = request
        self._run(request, dispatcher)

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
            self._admit(request)

    def _stop_waiting(self, request: Request) -> None:
        self._table.stop_waiting(request)
        if timer := self._wait_timers.pop(request, None):
            timer.cancel()

    def _turn_away(self, request: Request, error: StagewiseError) -> None:
        self._stop_waiting(request)
        self._end_unadmitted(request, error)

    def _end_unadmitted(self, request: Request, error: StagewiseError | None) -> None:
        request.outcome = Outcome(error=error)
        if request.live_session:
            self._leave_session(request, has_run=False)
        request.advance(DONE)
        self._admit_soon()

    def _expire_within(self, seconds: float | None) -> None:
        if seconds is not None and (at := monotonic() + seconds) < self._expiry_at:
            if self._expiry:
                self._expiry.cancel()
            self._expiry, self._expiry_at = self._loop.call_later(seconds, self._expire), at

    def _expire(self) -> None:
        self._expiry_at = inf
        self._expire_within(self._table.expire())
        self._expire_within(self._sessions.expire(self._table.limits.session_ttl_s))
        self._table.state_bytes = self._sessions.state_bytes
        self._admit_soon()

    def _open_requests(self) -> list[Request]:
        return [request for request in self._table.by_ticket.values() if request.state != DONE]

    # Sessions.

    def _run_held(self, live: LiveSession) -> None:
        while request := live.next_for(current := self._current):
            try:
                if current.crash:
                    raise UnavailableError(current.crash)
                current.version.checker.check_again(request)
            except StagewiseError as error:
                self.on_finish(request.ticket, Outcome(error=error))
            else:
                live.run_on(current)
                self._run(request, current)

    def _leave_session(self, request: Request, *, has_run: bool) -> None:
        if (live := self._sessions.leave(request, has_run)).held:
            self._loop.call_soon(self._run_held, live)
        self._table.state_bytes = self._sessions.state_bytes
        self._expire_within(self._table.limits.session_ttl_s)

    # Reloading and stopping.

    def _on_swap(self) -> None:
        table, version = self._table, self.version
        table.limits, table.max_bytes = version.graph.limits, version.max_bytes
        self._changes.move_to(self._current)
        for request in list(table.waiting):
            try:
                version.checker.check_again(request)
                if isinstance(refusal := table.refusal(request), TooLargeError):
                    raise refusal
            except StagewiseError as error:
                self._turn_away(request, error)
        self._admit_soon()

    async def _drain(self, grace: float | None) -> None:
        timer = self._loop.call_later(STREAM_GRACE_S, self._cancel_streams)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(grace):
                    for request in self._open_requests() if grace != 0 else ():
                        await request.until(DONE)
        finally:
            timer.cancel()
            # Newest first, so that no queued call moves up to where a cancelled one was.
            for request in reversed(self._open_requests()):
                self.cancel(request, _FOR_STOP)
            self._changes.fail_all(StoppedError("the pipeline stopped"))
            self._sessions.end_all("ended when the pipeline stopped")
            self._table.state_bytes = 0
            self._versions.close_all()
        await self._versions.closed()

    def _cancel_streams(self) -> None:
        for request in reversed(self._open_requests()):
            if request.dispatcher and request.dispatcher.version.has_streams:
                self.cancel(request, _FOR_STOP)


def wait_timeout(seconds: float | None) -> WaitTimeout:
    return WaitTimeout(f"the request did not finish within {seconds:g} s; it lives on")


def _size_of(outcome: Outcome) -> int:
    size = 0
    for value in outcome.outputs.values():
        size += size_of(value)
    if outcome.views:
        # The size of stored text is not in its description, but its buffer gives a bound.
        size = max(size, sum(map(len, outcome.views.values())) // 4)
    return size
