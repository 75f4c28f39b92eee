"""Joins the state machine to a driver and a clock.

Any thread may feed it an event. The machine and the driver run under one lock; whoever waits for
an outcome is told after the lock is released.
"""

import logging
import threading
import weakref
from asyncio import AbstractEventLoop, TimerHandle
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from math import inf
from time import monotonic
from typing import Any

from ...scheduler.errors import StoppedError
from ...scheduler.machine.core import Machine
from ...scheduler.machine.events import (
    Begin,
    Command,
    Died,
    Discard,
    Event,
    Finish,
    Kill,
    ParamsSet,
    Received,
    Record,
    Release,
    Reserve,
    Reserved,
    Send,
    SetParams,
    Start,
    Store,
    Submit,
    Tick,
)
from ...scheduler.machine.messages import Failure, ParamsApplied, Report, StartFailed
from ...scheduler.machine.state import Phase
from ...scheduler.plan import Plan
from ...scheduler.redaction import Redactor
from ...scheduler.values import Value, size_of
from ..drivers.base import Driver
from ..tensors.arrays import Array
from ..tensors.packing import store

_log = logging.getLogger("stagewise")
_READY_POLL_S = 0.005
_NOTICES = {Finish, Record, Reserved}


class Dispatcher:
    def __init__(
        self,
        plan: Plan,
        make_driver: Callable[..., Driver],
        loop: AbstractEventLoop,
        max_bytes: int,
        on_finish: Callable[[Finish, dict[int, Array]], None],
        on_record: Callable[[Record], None] | None,
        secrets: Mapping[str, str],
    ) -> None:
        """`on_finish` gets views of the outcome's buffers, which stay leased while those live."""
        self._plan = plan
        self._loop = loop
        self._on_finish = on_finish
        self._on_record = on_record
        self._redact = Redactor(secrets).redact
        self._driver = make_driver(plan, loop, self._hear if secrets else self.handle)
        self.take_turn = self._driver.take_turn
        self._machine = Machine(
            plan,
            max_bytes,
            keep_records=on_record is not None,
            is_cluster=self._driver.is_cluster,
            shares_memory=self.shares_memory,
        )
        self._lock = threading.Lock()
        self._is_closed = False
        # Filled by finalizers, which may run while their thread holds the lock.
        self._dropped: deque[int] = deque()
        self._param_changes: deque[Future[None]] = deque()
        self._params_lock = threading.Lock()
        self._loop_thread: int | None = None
        self._is_flush_due = False
        loop.call_soon_threadsafe(self._flush)
        self._wake_at = inf
        self._timer: TimerHandle | None = None

    @property
    def shares_memory(self) -> bool:
        return self._driver.memory is not None

    def start(self) -> Failure | None:
        """Waits until every replica is ready, or one cannot start."""
        self.handle(Begin())
        pause = threading.Event()
        while True:
            with self._lock:
                workers = self._machine.workers.values()
                for worker in workers:
                    if worker.start_failure:
                        return worker.start_failure
                if all(len(worker.ready) == worker.size for worker in workers):
                    return None
            pause.wait(_READY_POLL_S)

    def handle(self, event: Event) -> list[Command]:
        """Returns the commands that were not for the driver."""
        notices: list[Command] = []
        with self._lock:
            if self._is_closed:
                return notices
            now = monotonic()
            if self._dropped:
                self._release_dropped(now, notices)
            self._carry_out(self._machine.handle(event, now), notices)
            if type(event) is not Submit or threading.get_ident() != self._loop_thread:
                self._driver.flush()
            elif not self._is_flush_due:
                # Requests that arrive in one turn of the loop reach a replica in one write.
                self._is_flush_due = True
                self._loop.call_soon(self._flush)
            wake_at = self._machine.wake_at()
            if wake_at is not None and wake_at < self._wake_at:
                self._wake_at = wake_at
                self._loop.call_soon_threadsafe(self._set_timer)
        if self._dropped:
            self._release_soon()
        for notice in notices:
            if type(notice) is Finish:
                self._on_finish(notice, self._lend(notice.buffers) if notice.buffers else {})
            elif type(notice) is Record and self._on_record:
                self._on_record(notice)
        return notices

    def reserve(self, source: str, size: int) -> tuple[int, Array]:
        """A leased buffer for one of a request's inputs."""
        notices, memory = self.handle(Reserve(source, size)), self._driver.memory
        assert memory is not None
        (buffer,) = (notice.buffer for notice in notices if isinstance(notice, Reserved))
        return buffer, memory.write(buffer, size)

    def set_params(self, module: str, params: dict[str, Value]) -> None:
        change: Future[None] = Future()
        with self._params_lock:
            if self._is_closed:
                raise StoppedError("the pipeline is stopped")
            self._param_changes.append(change)
            self.handle(SetParams(module, params))
        change.result()

    @property
    def problem(self) -> str | None:
        with self._lock:
            return None if self._is_closed else self._machine.problem

    def reset_counters(self) -> None:
        with self._lock:
            self._machine.reset_counters()

    def stats(self) -> dict[str, Any]:
        self.handle(Release(()))
        with self._lock:
            workers = {}
            for name, state in self._machine.workers.items():
                ready = [] if self._is_closed else state.ready
                workers[name] = {
                    "replicas": state.size,
                    "ready": len(ready),
                    "restarts": state.restarts,
                    "pids": [pid for replica in ready if (pid := self._driver.pid(replica.id))],
                    "threads": self._plan.workers[name].threads,
                    "device": self._plan.workers[name].device,
                    "problem": state.problem,
                }
            stages, memory = self._machine.stage_stats(), self._machine.memory_stats()
        return {"stages": stages, "workers": workers, "memory": memory}

    def close(self) -> None:
        """Ends the replicas. Every request must have had its outcome."""
        with self._params_lock, self._lock:
            if self._is_closed:
                return
            self._is_closed = True
            self._carry_out(self._machine.discard_idle_buffers(), [])
            replicas = [r for worker in self._machine.workers.values() for r in worker.replicas]
            for replica in replicas:
                if replica.phase is Phase.STARTING and not replica.failure:
                    self._driver.kill(replica.id)
            while self._param_changes:
                self._param_changes.popleft().set_exception(StoppedError("the pipeline stopped"))
        self._driver.close([replica.id for replica in replicas if replica.tasks])
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._set_timer)

    def _hear(self, event: Received | Died) -> None:
        """Every error, log line and statistic that quotes a replica has its text from here."""
        if isinstance(event, Died):
            event.cause = self._redact(event.cause)
        else:
            for reply in event.replies:
                if isinstance(reply, Report | ParamsApplied | StartFailed) and reply.failure:
                    reply.failure.text = self._redact(reply.failure.text)
        self.handle(event)

    def _release_dropped(self, now: float, notices: list[Command]) -> None:
        buffers = tuple(self._dropped.popleft() for _ in range(len(self._dropped)))
        self._carry_out(self._machine.handle(Release(buffers), now), notices)

    def _carry_out(self, commands: list[Command], notices: list[Command]) -> None:
        driver = self._driver
        for command in commands:
            if type(command) is Send:
                driver.send(command.replica, command.order)
            elif type(command) in _NOTICES:
                notices.append(command)
            elif isinstance(command, Start):
                if command.because:
                    _log.warning("worker %r %s; starting it again", command.worker, command.because)
                driver.start(command)
            elif isinstance(command, Kill):
                driver.kill(command.replica)
            elif isinstance(command, Discard) and driver.memory:
                driver.memory.discard(command.buffer)
            elif isinstance(command, Store) and (memory := driver.memory):
                target = memory.write(command.buffer, size_of(command.tensor))
                store(command.tensor, target, memory.read)
            elif isinstance(command, ParamsSet):
                change = self._param_changes.popleft()
                change.set_exception(command.error) if command.error else change.set_result(None)

    def _lend(self, buffers: tuple[int, ...]) -> dict[int, Array]:
        assert self._driver.memory is not None
        views = {buffer: self._driver.memory.read(buffer) for buffer in buffers}
        for buffer, view in views.items():
            weakref.finalize(view, self._take_back, buffer).atexit = False
        return views

    def _take_back(self, buffer: int) -> None:
        if not self._is_closed:
            self._dropped.append(buffer)
            if self._machine.awaits_buffers:
                self._release_soon()

    def _release_soon(self) -> None:
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self.handle, Release(()))

    def _flush(self) -> None:
        with self._lock:
            self._loop_thread, self._is_flush_due = threading.get_ident(), False
            if not self._is_closed:
                self._driver.flush()

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._wake_at < inf and not self._is_closed:
            self._timer = self._loop.call_later(self._wake_at - monotonic(), self._tick)

    def _tick(self) -> None:
        with self._lock:
            self._wake_at = inf
        self.handle(Tick())
