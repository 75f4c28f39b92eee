"""The state machine's one entrance: `handle(event, now)` returns the commands to carry out."""

from collections.abc import Callable
from functools import lru_cache, partial
from math import inf
from typing import Any

from msgspec.structs import asdict

from ..errors import CancelledError, DeadlineError, SessionError
from ..graph import Limits
from ..plan import Plan
from .buffers import IDLE_S, BufferPool
from .events import (
    Begin,
    Cancel,
    Command,
    Credit,
    Died,
    Discard,
    EndSession,
    Event,
    Received,
    Release,
    Reserve,
    Reserved,
    SetParams,
    Submit,
    SubmitAll,
    Tick,
)
from .flow import Flow
from .messages import (
    Exiting,
    InputsFetched,
    InputsLost,
    Loading,
    NeedBuffer,
    Overran,
    ParamsApplied,
    Ready,
    Receiving,
    Report,
    Resumed,
    StartFailed,
    Unpin,
    Yielded,
)
from .params import ParamChanges
from .recovery import Recovery
from .replicas import Replicas
from .routes import build_route, build_stages
from .state import ParamChange, Phase, Request, Shared, StageCounters, WorkerState
from .tasks import Tasks
from .timers import Timers

_DEFAULT_LIMITS = Limits()


class Machine:
    """The scheduling state of one version of a pipeline. It does no IO and reads no clock."""

    def __init__(
        self,
        plan: Plan,
        max_bytes: int,
        *,
        limits: Limits = _DEFAULT_LIMITS,
        keep_records: bool = False,
        is_cluster: bool = False,
        shares_memory: bool = True,
    ) -> None:
        self.workers = {
            name: WorkerState(
                name, worker.replicas, plan.concurrency.get(name, 1), plan.lone_threads.get(name, 0)
            )
            for name, worker in plan.workers.items()
        }
        self.pool = BufferPool(
            lambda buffer: self._shared.commands.append(Discard(buffer)), reuses=not is_cluster
        )
        self._storage = plan.storage
        self._route = lru_cache(maxsize=64)(
            partial(build_route, plan.root, build_stages(plan, self.workers), limits.stream_window)
        )
        self._shared = shared = Shared(
            Timers(), self.pool, [], limits, max_bytes, is_cluster, shares_memory and not is_cluster
        )
        self._flow = Flow(shared)
        self._tasks = Tasks(shared, self._flow, keep_records)
        self._replicas = Replicas(shared, self._flow, self._tasks)
        self._changes = ParamChanges(shared, self._flow, self._tasks, self._replicas.params)
        self._recovery = Recovery(shared, self._flow, self._tasks, self._expire)
        self._is_trim_due = False
        self._accepted = 0
        # By module, the updates that a new replica starts with.
        self.params = self._replicas.params
        self._handlers: dict[type, Callable[[Any], None]] = {
            Begin: self._begin,
            Reserve: self._reserve,
            Release: lambda event: self.pool.release(event.buffers, shared.now),
            Submit: self._submit,
            SubmitAll: self._submit_all,
            Credit: self._credit,
            EndSession: lambda event: self._tasks.stateful.end_session(event.session),
            Cancel: self._cancel,
            SetParams: self._set_params,
            Received: self._on_replies,
            Died: self._on_replica_died,
            Tick: lambda event: shared.timers.run_due(min(event.until, shared.now)),
        }

    def handle(self, event: Event, now: float) -> list[Command]:
        shared = self._shared
        shared.now = now
        if self._tasks.timeouts.starting:
            self._tasks.timeouts.start_clocks()
        if self._flow.next_event:
            self._flow.pending += self._flow.next_event
            self._flow.next_event.clear()
        self._handlers[type(event)](event)
        if self._flow.pending:
            self._flow.settle()
        if shared.changes:
            self._changes.advance()
        self._tasks.dispatch()
        if self.pool.managed_bytes and not self._is_trim_due and self.pool.has_idle:
            self._is_trim_due = True
            shared.timers.add(now + IDLE_S, self._trim)
        commands, shared.commands = shared.commands, []
        return commands

    def wake_at(self) -> float | None:
        """When the machine next wants a `Tick`."""
        if self._flow.pending or self._flow.next_event or self._tasks.timeouts.starting:
            return self._shared.now
        return self._shared.timers.earliest()

    def has_timers_due(self, now: float) -> bool:
        """If so, every reply that has arrived must be handled before the `Tick`."""
        when = self._shared.timers.earliest()
        return when is not None and when <= now

    def count_tasks(self, replica: int) -> int:
        found = self._replicas.by_id.get(replica)
        return len(found.tasks) if found else 0

    @property
    def problem(self) -> str | None:
        return next((worker.problem for worker in self.workers.values() if worker.problem), None)

    def stage_stats(self) -> dict[str, dict[str, Any]]:
        stages = [stage for worker in self.workers.values() for stage in worker.stages]
        replicas = [replica for worker in self.workers.values() for replica in worker.ready]
        return {
            stage.name: {
                "worker": stage.stage.worker,
                "modules": list(stage.stage.modules),
                "queued": len(stage.queue) + len(stage.held),
                "cache_bytes": sum(replica.cache_bytes.get(stage, 0) for replica in replicas),
                **asdict(stage.counters),
            }
            for stage in sorted(stages, key=lambda stage: stage.number)
        }

    def memory_stats(self) -> dict[str, int]:
        return {
            "managed_bytes": self.pool.managed_bytes,
            "leased_bytes": self.pool.leased_bytes,
            "gathered_bytes": self._flow.gathered_bytes,
            "buffers_created": self.pool.created,
            "reused_tensors": self.pool.reused,
            "copies": self._tasks.copies,
            "bytes_moved": self._tasks.bytes_moved,
            "device_to_host_copies": self._tasks.device_to_host_copies,
            "device_to_host_bytes": self._tasks.device_to_host_bytes,
        }

    def reset_counters(self) -> None:
        self._tasks.copies = self._tasks.bytes_moved = 0
        self._tasks.device_to_host_copies = self._tasks.device_to_host_bytes = 0
        for worker in self.workers.values():
            for stage in worker.stages:
                stage.counters = StageCounters()

    def discard_idle_buffers(self) -> list[Command]:
        self.pool.trim(inf)
        commands, self._shared.commands = self._shared.commands, []
        return commands

    def _begin(self, event: Begin) -> None:
        self.params.update(event.params)
        for worker in self.workers.values():
            for stage in worker.stages:
                if event.lost_state and stage.head.stateful:
                    name = stage.head.name
                    stage.lost_state = f"the state of module {name!r} is lost: {event.lost_state}"
            for index in range(worker.size):
                self._replicas.start(worker, index)

    def _reserve(self, event: Reserve) -> None:
        group = self._storage[event.source]
        self.pool.learn(group, event.size)
        self._tasks.copies += 1
        self._tasks.bytes_moved += event.size
        self._shared.commands.append(Reserved(self.pool.acquire(group, event.size)))

    def _submit(self, event: Submit) -> None:
        route = self._route(event.outputs, event.streams)
        number = self._accepted = self._accepted + 1
        request = Request(
            event.ticket, route, event.inputs, event.deadline, event.is_warmup, number
        )
        request.session = session = event.session
        request.ends_session = event.ends_session
        self._flow.admit(request)
        if session and session.loss:
            self._flow.finish(request, SessionError(f"session {session.id!r} {session.loss}"))
            return
        if event.deadline is not None:
            if event.deadline <= self._shared.now:
                self._expire(request)
                return
            request.timer = self._shared.timers.add(event.deadline, partial(self._expire, request))
        self._flow.begin(request)

    def _submit_all(self, event: SubmitAll) -> None:
        for request in event.requests:
            self._submit(request)

    def _credit(self, event: Credit) -> None:
        if (request := self._flow.requests.get(event.ticket)) and request.chunks:
            request.chunks.credit(event.count)

    def _cancel(self, event: Cancel) -> None:
        if request := self._flow.requests.get(event.ticket):
            self._flow.finish(request, event.error or CancelledError("the request was cancelled"))

    def _expire(self, request: Request) -> None:
        text = "the request's deadline passed before it finished"
        holders = (lane.active for lane in request.lanes.values() if lane.active is not request)
        if any(holder and holder.chunks for holder in holders):
            text += "; it waited for an earlier stream, which must be read to its end or closed"
        self._flow.finish(request, DeadlineError(text))

    def _set_params(self, event: SetParams) -> None:
        (worker,) = (
            worker
            for worker in self.workers.values()
            if any(event.module in stage.stage.modules for stage in worker.stages)
        )
        self._changes.add(ParamChange(event, worker, self._accepted))

    def _on_replies(self, event: Received) -> None:
        replica = self._replicas.by_id.get(event.replica)
        for reply in event.replies:
            if replica is None or replica.phase is Phase.KILLED:
                return
            if type(reply) is Report:
                self._tasks.commit(replica, reply)
            elif type(reply) is Yielded:
                self._tasks.commit_element(replica, reply)
            elif isinstance(reply, NeedBuffer):
                self._tasks.grant(replica, reply)
            elif isinstance(reply, Unpin):
                for buffer in reply.buffers:
                    replica.pins.remove(buffer)
                self.pool.release(reply.buffers, self._shared.now)
            elif isinstance(reply, Ready):
                replica.node = reply.node
                self._replicas.on_ready(replica)
            elif isinstance(reply, InputsFetched):
                self._tasks.timeouts.note_fetched(replica, reply.task)
            elif isinstance(reply, Overran):
                self._tasks.timeouts.note_overrun(replica, reply.task)
            elif isinstance(reply, Loading):
                self._replicas.limit_start(replica)
            elif isinstance(reply, InputsLost):
                self._recovery.on_reply(replica, reply)
            elif isinstance(reply, ParamsApplied):
                self._changes.on_reply(replica, reply)
            elif isinstance(reply, StartFailed):
                replica.failure = reply.failure
            elif isinstance(reply, Receiving):
                for task in replica.tasks.values():
                    self._tasks.timeouts.restart(task)
            elif isinstance(reply, Resumed) and reply.call in replica.open_calls:
                self._tasks.timeouts.note_begun(replica, reply.call)
                replica.open_calls[reply.call].on_resumed()
            elif isinstance(reply, Exiting):
                replica.exit_reason = reply.reason

    def _on_replica_died(self, event: Died) -> None:
        if replica := self._replicas.by_id.get(event.replica):
            self._replicas.on_died(replica, event)
            self._changes.on_died(replica, event.cause)

    def _trim(self) -> None:
        self._is_trim_due = False
        self.pool.trim(self._shared.now)
