"""Joins one state machine to a driver and a clock, and guards them.

Everything here runs on the engine's loop, but for `post`. An exception that concerns one request
fails that request. After any other the machine's state is in doubt: the dispatcher is closed, and
its engine fails its requests and starts another.
"""

import asyncio
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf
from time import monotonic
from typing import Any, Protocol

from ...scheduler.errors import CancelledError, ConfigError, InputError, UnavailableError
from ...scheduler.machine.core import Machine
from ...scheduler.machine.events import (
    Begin,
    Cancel,
    Chunk,
    Command,
    Died,
    Discard,
    Event,
    Finish,
    KeepState,
    Kill,
    ParamsSet,
    Received,
    Record,
    Release,
    Reserve,
    Reserved,
    Send,
    Start,
    Store,
    Submit,
    SubmitAll,
    Tick,
)
from ...scheduler.machine.messages import Exiting, ParamsApplied, Report, StartFailed
from ...scheduler.machine.state import Phase
from ...scheduler.values import buffers_of, size_of
from ..drivers.base import Link
from ..system.logs import log
from ..system.threads import in_thread
from ..tensors.arrays import Array
from ..tensors.packing import Packer, pack, store, unpack
from .request import DONE, RUNNING, Outcome, Request
from .version import Version

_LOGGED_EVENTS = 32
# More than this takes milliseconds to copy, so a thread does it.
LONG_WORK_BYTES = 16 << 20
# Requests that arrive together take each step together, up to this many. The CPU predicts the
# branches of several short loops much better than those of one long one.
BURST_REQUESTS = 32
_READY_POLL_S = 0.005


class Listener(Protocol):
    """The engine, as its dispatchers see it."""

    def on_finish(self, ticket: str, outcome: Outcome) -> None: ...
    def on_chunk(self, ticket: str, chunk: Outcome) -> None: ...
    def on_params_set(self, answer: ParamsSet) -> None: ...
    def on_record(self, record: Record) -> None: ...
    def on_crash(self, dispatcher: "Dispatcher", error: UnavailableError) -> None: ...


class Dispatcher:
    """One run of a version: its machine, its driver and so its replicas."""

    def __init__(self, version: Version, listener: Listener, *, keep_records: bool) -> None:
        self.version = version
        self.loop = asyncio.get_running_loop()
        self._listener = listener
        self._driver = driver = version.make_driver(version.plan, self)
        self._machine = Machine(
            version.plan,
            version.max_bytes,
            limits=version.graph.limits,
            keep_records=keep_records,
            is_cluster=driver.is_cluster,
            shares_memory=driver.memory is not None,
        )
        # The parameters whose setting has been confirmed, for a dispatcher that replaces this one.
        self.params = dict(self._machine.params)
        # Its requests that have no outcome yet.
        self.open_requests = 0
        self.crash: str | None = None
        self._closing: asyncio.Task[None] | None = None
        self._inbox: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._is_inbox_due = False
        self._last_events: deque[tuple[float, type, object]] = deque(maxlen=_LOGGED_EVENTS)
        self._wake_at = inf
        self._timer: asyncio.Handle | None = None
        self._reserved = 0
        # Requests that wait, within one turn of the loop, for those that follow them.
        self._burst: list[Submit] = []
        self._copies: set[asyncio.Task[None]] = set()

    async def start(self, begin: Begin) -> None:
        """Waits until every replica is ready. Raises ConfigError if one cannot start."""
        await self._driver.open()
        self.params = begin.params
        self.handle(begin)
        workers, graph = self._machine.workers.values(), self.version.graph
        while self.crash or not all(len(worker.ready) == worker.size for worker in workers):
            if self.crash:
                raise UnavailableError(self.crash)
            for failure in filter(None, (worker.start_failure for worker in workers)):
                locations = {module.name: module.location for module in graph.leaves()}
                raise ConfigError(f"{locations.get(failure.module) or graph.name}: {failure.text}")
            await asyncio.sleep(_READY_POLL_S)

    def handle(self, event: Event) -> None:
        """The one way into the machine."""
        # First, so that no cancel or change of parameters overtakes a request.
        if self._burst:
            self._submit_burst()
        if self._closing:
            return
        try:
            now, kind = monotonic(), type(event)
            self._last_events.append((now, kind, getattr(event, _SUBJECTS.get(kind, ""), "")))
            if self.version.graph.secrets:
                self._redact(event)
            if commands := self._machine.handle(event, now):
                self._carry_out(commands)
            wake_at = self._machine.wake_at()
            if wake_at is not None and wake_at < self._wake_at:
                self._set_timer(wake_at, now)
        except Exception as error:
            self._on_crash(error)

    def guard(self, action: Callable[..., object], *args: Any) -> None:
        try:
            action(*args)
        except Exception as error:
            self._on_crash(error)

    def post(self, action: Callable[..., object], *args: Any) -> None:
        self._inbox.append((action, args))
        if not self._is_inbox_due:
            self._is_inbox_due = True
            with suppress(RuntimeError):
                self.loop.call_soon_threadsafe(self._read_inbox)

    def count_tasks(self, replica: int) -> int:
        return 0 if self._closing else self._machine.count_tasks(replica)

    def submit(self, request: Request) -> None:
        """Copies the request's large inputs, and gives it to the machine."""
        if not request.unpacked:
            self._start_request(request, ())
            return
        # It must not wait while the next one is copied.
        request.is_followed = False
        leases: list[int] = []
        try:
            targets = {s: self._reserve(s, p, leases) for s, p in request.unpacked.items()}
            copy = partial(_copy_inputs, request, targets)
            if request.size > LONG_WORK_BYTES:
                copying = self.loop.create_task(in_thread(copy))
                self._copies.add(copying)
                copying.add_done_callback(self._copies.discard)
                copying.add_done_callback(
                    lambda _: self._copied(request, leases, copying.exception())
                )
                return
            copy()
        except Exception as error:
            self._copied(request, leases, error)
        else:
            self._copied(request, leases, None)

    def cancel(self, request: Request, error: CancelledError | None = None) -> None:
        self.handle(Cancel(request.ticket, error))

    @property
    def problem(self) -> str | None:
        return self.crash or (None if self._closing else self._machine.problem)

    def reset_counters(self) -> None:
        self._machine.reset_counters()

    def stats(self) -> dict[str, Any]:
        self._read_inbox()
        plan, links, workers = self.version.plan, self._driver.links, {}
        for name, state in self._machine.workers.items():
            ready = [] if self._closing else state.loaded
            workers[name] = {
                "replicas": state.size,
                "ready": len(ready),
                "restarts": state.restarts,
                "pids": [pid for r in ready if r.id in links and (pid := links[r.id].pid)],
                "threads": plan.workers[name].threads,
                "device": plan.workers[name].device,
                "problem": state.problem,
            }
        stages, memory = self._machine.stage_stats(), self._machine.memory_stats()
        return {"stages": stages, "workers": workers, "memory": memory}

    def close(self) -> "asyncio.Task[None]":
        """Ends the replicas. From now on, events are ignored."""
        if self._closing is None:
            self._closing = self.loop.create_task(self._close())
        return self._closing

    async def _close(self) -> None:
        if self._timer:
            self._timer.cancel()
        replicas = [r for worker in self._machine.workers.values() for r in worker.replicas]
        links = self._driver.links
        for replica in replicas:
            if replica.phase is Phase.STARTING and not replica.failure and replica.id in links:
                links[replica.id].kill()
        if not self.crash:
            self.guard(self._carry_out, self._machine.discard_idle_buffers())
        await self._driver.close(list(links) if self.crash else [r.id for r in replicas if r.tasks])

    def _carry_out(self, commands: list[Command]) -> None:
        """Orders leave before outcomes are told, so that replicas work while fronts encode."""
        driver = self._driver
        written: set[Link] = set()
        notices: list[Command] = []
        failures: list[Cancel] = []
        for command in commands:
            if type(command) is Send:
                # A link that could not be made, or has ended, is about to report its death.
                if link := driver.links.get(command.replica):
                    link.send(command.order)
                    written.add(link)
            elif type(command) in _NOTICES:
                notices.append(command)
            elif isinstance(command, Reserved):
                self._reserved = command.buffer
            elif isinstance(command, Start):
                if command.because:
                    log.warning("worker %r %s; starting it again", command.worker, command.because)
                driver.start(command)
            elif isinstance(command, Kill) and command.replica in driver.links:
                driver.links[command.replica].kill()
            elif isinstance(command, Discard) and driver.memory:
                # At worst the pages stay until the buffer is used again.
                with suppress(OSError, MemoryError):
                    driver.memory.discard(command.buffer)
            elif isinstance(command, Store):
                failures += self._store(command)
            elif isinstance(command, KeepState):
                self._keep_state(command)
        for link in written:
            link.flush()
        for notice in notices:
            if type(notice) is Finish:
                self._listener.on_finish(notice.ticket, self._outcome_of(notice))
            elif type(notice) is Chunk:
                self._listener.on_chunk(notice.ticket, self._outcome_of(notice))
            elif type(notice) is Record:
                self._listener.on_record(notice)
            elif type(notice) is ParamsSet:
                self.params = dict(self._machine.params)
                self._listener.on_params_set(notice)
        for failure in failures:
            self.handle(failure)

    def _store(self, command: Store) -> list[Cancel]:
        memory = self._driver.memory
        assert memory is not None
        try:
            store(
                command.tensor, memory.write(command.buffer, size_of(command.tensor)), memory.read
            )
        except (OSError, MemoryError) as error:
            failure = UnavailableError(f"the results of `for_each` could not be joined: {error!r}")
            return [Cancel(command.ticket, failure)]
        return []

    def _keep_state(self, command: KeepState) -> None:
        session, memory = command.session, self._driver.memory
        assert memory is not None
        try:
            session.state = session.state | {
                key: pack(unpack(value, memory.read), getattr(value, "dtype", None))
                for key, value in command.values.items()
            }
        except (OSError, MemoryError) as error:
            session.loss = f"lost its state, which could not be copied: {error!r}"

    def _outcome_of(self, finish: Finish | Chunk) -> Outcome:
        if not finish.buffers:
            return Outcome(finish.outputs, error=finish.error if type(finish) is Finish else None)
        assert self._driver.memory is not None
        try:
            views = {buffer: self._driver.memory.read(buffer) for buffer in finish.buffers}
        except Exception as error:
            self.post(self.handle, Release(finish.buffers))
            return Outcome(error=UnavailableError(f"the result could not be read: {error!r}"))
        for buffer, view in views.items():
            weakref.finalize(view, self.post, self.handle, Release((buffer,))).atexit = False
        return Outcome(finish.outputs, views)

    def _reserve(self, source: str, packer: Packer, leases: list[int]) -> tuple[int, Array] | None:
        if (memory := self._driver.memory) is None:
            return None
        self.handle(Reserve(source, packer.size))
        if self._closing:
            raise RuntimeError("the dispatcher is closed")
        leases.append(self._reserved)
        return leases[-1], memory.write(leases[-1], packer.size)

    def _copied(self, request: Request, leases: list[int], error: BaseException | None) -> None:
        if error is None and request.state != DONE:
            used = {buffer for value in request.inputs.values() for buffer in buffers_of(value)}
            self._start_request(request, tuple(set(leases) - used))
            return
        self.handle(Release(tuple(leases)))
        if request.state != DONE:
            text = f"the request's inputs could not be copied: {error!r}"
            is_callers = isinstance(error, InputError)
            failure = InputError(str(error)) if is_callers else UnavailableError(text)
            self._listener.on_finish(request.ticket, Outcome(error=failure))

    def _start_request(self, request: Request, unused: tuple[int, ...]) -> None:
        inputs, request.inputs, request.unpacked = request.inputs, {}, {}
        request.advance(RUNNING)
        if unused:
            self.handle(Release(unused))
        options = request.deadline, request.is_warmup, request.streams, request.shared_session
        ends_session = request.session is not None and request.session.ends
        event = Submit(request.ticket, inputs, request.outputs, *options, ends_session)
        if not (request.is_followed or self._burst):
            return self.handle(event)
        self._burst.append(event)
        if not request.is_followed or len(self._burst) == BURST_REQUESTS:
            self._submit_burst()
        elif len(self._burst) == 1:
            # The next may never come.
            self.loop.call_soon(self._submit_burst)

    def _submit_burst(self) -> None:
        if burst := self._burst:
            self._burst = []
            self.handle(SubmitAll(burst))

    def _redact(self, event: Event) -> None:
        """Every error, log line and statistic that quotes a replica has its text from here."""
        redact = self.version.redact
        if isinstance(event, Died):
            event.cause = redact(event.cause)
        for reply in event.replies if isinstance(event, Received) else ():
            if isinstance(reply, Report | ParamsApplied | StartFailed) and reply.failure:
                reply.failure.text = redact(reply.failure.text)
            elif isinstance(reply, Exiting):
                reply.reason = redact(reply.reason)

    def _read_inbox(self) -> None:
        self._is_inbox_due = False
        for _ in range(len(self._inbox)):
            action, args = self._inbox.popleft()
            self.guard(action, *args)

    def _set_timer(self, wake_at: float, now: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._wake_at = wake_at
        self._timer = self.loop.call_later(wake_at - now, self.guard, self._tick)

    def _tick(self) -> None:
        # The loop may have been held up, and a reply that has come in time must not look late.
        if self._machine.has_timers_due(now := monotonic()):
            self._read_inbox()
            for link in list(self._driver.links.values()):
                link.poll()
        self._wake_at = inf
        self.handle(Tick(now))

    def _on_crash(self, error: Exception) -> None:
        name, now = self.version.graph.name, monotonic()
        events = "".join(
            f"\n  {now - at:9.6f} s ago: {kind.__name__} {subject}".rstrip()
            for at, kind, subject in self._last_events
        )
        log.error("pipeline %r had an internal error, after:%s", name, events, exc_info=error)
        if not self._closing:
            self.crash = self.version.redact(f"pipeline {name!r} had an internal error: {error!r}")
            self.close()
            self._listener.on_crash(self, UnavailableError(self.crash))


# Commands that are for the engine, and not for the driver.
_NOTICES = {Finish, Chunk, Record, ParamsSet}
# The field by which an event is logged.
_SUBJECTS = {Submit: "ticket", Cancel: "ticket", Received: "replica", Died: "replica"}


def _copy_inputs(request: Request, targets: dict[str, tuple[int, Array] | None]) -> None:
    inputs = request.inputs
    for source, packer in request.unpacked.items():
        target = targets[source]
        inputs[source] = packer.pack_into(*target) if target else packer.pack()
