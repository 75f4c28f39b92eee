"""Hands queued calls to replicas, and takes their reports.

The rules:
- A worker runs its oldest call first, on its least busy replica.
- A task leases its inputs and its output buffers until it is reported on or its replica is reaped.
- Past the memory limit, only the oldest request may make more large tensors. It can always go on,
  so there is no deadlock.
- A batch that fails is run again call by call, unless it has side effects.
- Calls that a replica leaves out of a batch go back to the head of the queue.
"""

from collections.abc import Callable, Collection
from functools import partial
from itertools import count

from ..errors import module_error
from ..values import Inline, buffers_of, inline_size_of
from .batching import choose
from .events import Kill, Record, Send
from .flow import Flow
from .locality import nearest
from .messages import Failure, Grant, NeedBuffer, Report, RunTask
from .prefetch import may_prefetch
from .state import Call, Phase, Replica, Shared, StageState, Task, WorkerState
from .timeouts import Timeouts

# An output near the limit is large now and then, and asking for a buffer costs a round trip.
_LARGE_FOR_TASKS = 8


class Tasks:
    """The traffic between the stages' queues and the replicas."""

    def __init__(self, shared: Shared, flow: Flow, max_bytes: int, keep_records: bool) -> None:
        self._shared = shared
        self._flow = flow
        self.timeouts = Timeouts(shared, self.mark_for_restart, self._fail)
        self._max_bytes = max_bytes
        self._keep_records = keep_records
        self._ids = count(1)
        # Workers that wait for memory, which any event may free.
        self._held_back: dict[WorkerState, None] = {}
        self.copies = 0
        self.bytes_moved = 0

    def dispatch(self) -> None:
        needs_dispatch = self._shared.needs_dispatch
        if self._held_back:
            needs_dispatch.update(self._held_back)
            self._held_back.clear()
        for worker in needs_dispatch:
            while worker.waiting and worker.ready and self._dispatch_one(worker):
                pass
        needs_dispatch.clear()

    def _dispatch_one(self, worker: WorkerState) -> bool:
        replica = worker.ready[0]
        if replica.tasks:
            for other in worker.ready:
                if len(other.tasks) < len(replica.tasks):
                    replica = other
        is_free = len(replica.tasks) < worker.concurrency
        if not is_free and worker.size > 1:
            return False
        stages: Collection[StageState] = worker.waiting
        if len(stages) > 1:
            stages = sorted(stages, key=_urgency)
        for stage in stages:
            # It needs an idle replica, and younger calls must not keep every one busy.
            if not is_free and not may_prefetch(stage, replica):
                return False
            if stage.large and not self._has_memory_for(stage):
                self._held_back[worker] = None
            elif calls := self._choose(stage, worker):
                if replica.node:
                    replica = nearest(replica, calls, self._shared.pool.homes)
                self._send(stage, calls, replica)
                return True
        return False

    def _has_memory_for(self, stage: StageState) -> bool:
        if self._shared.pool.leased_bytes < self._max_bytes:
            return True
        oldest = next(iter(self._shared.running))
        call = next((call for call in oldest.calls if call in stage.queue), None)
        if call:
            stage.queue.move_to_end(call, last=False)
        return call is not None

    def _choose(self, stage: StageState, worker: WorkerState) -> list[Call] | None:
        batch = stage.head.batch
        if batch is None:
            return [next(iter(stage.queue))]
        idle = sum(not replica.tasks for replica in worker.ready)
        choice = choose(stage, batch, idle, self._shared.now)
        if isinstance(choice, list):
            return choice
        self._shared.timers.cancel(stage.batch_timer)
        stage.batch_timer = self._shared.timers.add(
            choice, partial(self._mark_for_dispatch, worker)
        )
        return None

    def _mark_for_dispatch(self, worker: WorkerState) -> None:
        self._shared.needs_dispatch[worker] = None

    def _send(self, stage: StageState, calls: list[Call], replica: Replica) -> None:
        shared, worker, number = self._shared, replica.worker, next(self._ids)
        task = replica.tasks[number] = Task(number, stage, calls, replica, shared.now, [])
        replica.has_worked = True
        rows = []
        for call in calls:
            del stage.queue[call]
            call.task = task
            rows.append(call.inputs)
            for value in call.inputs:
                if type(value) is Inline:
                    replica.sent_bytes += len(value.data)
                elif value is not None:
                    replica.sent_bytes += inline_size_of(value)
                    task.leases += buffers_of(value)
        task.sent_bytes = replica.sent_bytes
        if not stage.queue:
            del worker.waiting[stage]
        if task.leases:
            shared.pool.retain(task.leases)
            task.is_fetching = bool(replica.node)
        request = call.frame.request
        order = RunTask(number, stage.number, call.vertex.keep, rows, {})
        for output in stage.large:
            if output in order.keep:
                order.grants[output] = self._lease(task, output, 0)
        if stage.head.side_effects:
            for call in calls:
                call.frame.request.acted_on_by.append(stage.head.name)
        if stage.head.timeout_s is not None and len(replica.tasks) <= worker.concurrency:
            self.timeouts.start(task)
        if request.deadline is not None:
            order.seconds_left = self._seconds_left(calls)
        if worker.lone_threads and len(shared.running) == 1 and len(request.calls) == 1:
            order.lone_threads = worker.lone_threads
        shared.commands.append(Send(replica.id, order))

    def _seconds_left(self, calls: list[Call]) -> float | None:
        latest = 0.0
        for call in calls:
            if (deadline := call.frame.request.deadline) is None:
                return None
            latest = max(latest, deadline)
        return latest - self._shared.now

    def _lease(self, task: Task, output: int, size: int) -> int:
        buffer = self._shared.pool.acquire(task.stage.groups[output], size)
        task.leases.append(buffer)
        if task.replica.node:
            self._shared.pool.homes[buffer] = task.replica.node
        return buffer

    def mark_for_restart(self, replica: Replica) -> None:
        if replica.phase is not Phase.KILLED:
            if replica.phase is Phase.READY:
                replica.worker.ready.remove(replica)
            replica.phase, replica.on_idle = Phase.KILLED, None
            self._shared.commands.append(Kill(replica.id))

    def drain(self, replica: Replica, on_idle: Callable[[], None]) -> None:
        """A ready replica gets no new task until `resume`."""
        replica.worker.ready.remove(replica)
        replica.phase = Phase.DRAINING
        if replica.tasks:
            replica.on_idle = on_idle
        else:
            on_idle()

    def resume(self, replica: Replica) -> None:
        replica.phase = Phase.READY
        replica.worker.ready.append(replica)
        self._mark_for_dispatch(replica.worker)

    def grant(self, replica: Replica, need: NeedBuffer) -> None:
        task = replica.tasks[need.task]
        buffer = self._lease(task, need.output, need.size)
        self._shared.commands.append(Send(replica.id, Grant(task.id, buffer)))
        self.timeouts.restart(task)

    def commit(self, replica: Replica, report: Report) -> None:
        shared = self._shared
        task = replica.tasks.pop(report.task, None)
        if task is None:
            return
        if task.timer:
            self.timeouts.check(task, report)
        if report.pinned:
            shared.pool.retain(report.pinned)
            replica.pins += report.pinned
        for position in reversed(report.unjoined) if task.calls else ():
            call = task.calls.pop(position)
            if task.stage.head.side_effects:
                call.frame.request.acted_on_by.remove(task.stage.head.name)
            self._flow.enqueue(call, first=True)
        if report.results is not None:
            self._learn(task.stage, report)
            for call, results in zip(task.calls, report.results):  # noqa: B905 - a keyword is slow
                request = call.frame.request
                if not request.finished:
                    del request.calls[call]
                    self._flow.deliver(call, results)
        elif report.failure:
            task.stage.counters.failed += 1
            self._fail(task, report.failure)
        if task.calls and (report.results is not None or report.failure):
            self._count(task, report)
        self.move_on(task)

    def move_on(self, task: Task) -> None:
        """The task is off its replica's list, and the next one there is running."""
        replica = task.replica
        self.retire(task)
        if replica.tasks:
            self.timeouts.start(next(iter(replica.tasks.values())))
        elif replica.on_idle:
            on_idle, replica.on_idle = replica.on_idle, None
            on_idle()
        if replica.worker.waiting:
            self._shared.needs_dispatch[replica.worker] = None

    def retire(self, task: Task) -> None:
        if task.timer:
            self._shared.timers.cancel(task.timer)
        if task.leases:
            self._shared.pool.release(task.leases, self._shared.now)
        # Without this cycle, requests are freed without the garbage collector.
        task.calls = []

    def _fail(self, task: Task, failure: Failure) -> None:
        if len(task.calls) > 1 and not task.stage.head.side_effects:
            for call in reversed(task.calls):
                call.batch_key = None
                self._flow.enqueue(call, first=True)
            return
        for call in task.calls:
            item = f"item {call.item}: " if call.fan_out else ""
            error = module_error(failure.kind, item + failure.text, failure.module)
            self._flow.finish(call.frame.request, error)

    def _learn(self, stage: StageState, report: Report) -> None:
        took = report.ended_at - report.started_at
        stage.typical_s = took if stage.typical_s > 1e6 else stage.typical_s * 0.8 + took * 0.2
        if stage.large or report.sizes:
            for output in stage.large:
                stage.large[output] -= 1
            for output, size in report.sizes.items():
                stage.large[output] = _LARGE_FOR_TASKS
                self._shared.pool.learn(stage.groups[output], size)
            if 0 in stage.large.values():
                stage.large = {output: left for output, left in stage.large.items() if left}

    def _count(self, task: Task, report: Report) -> None:
        shared, replica, calls = self._shared, task.replica, task.calls
        queued_at = calls[0].queued_at
        # Time spent behind another task at the replica is queueing, not transfer.
        free_at = task.sent_at
        if replica.last_ended_at > free_at:
            free_at = max(free_at, min(replica.last_ended_at, report.started_at))
        replica.last_ended_at = report.ended_at
        queue_s = free_at - queued_at
        if (transfer_s := shared.now - free_at - report.compute_s) < 0:
            transfer_s = 0.0
        counters = task.stage.counters
        counters.tasks += 1
        counters.calls += len(calls)
        counters.queue_s += queue_s
        counters.transfer_s += transfer_s
        counters.compute_s += report.compute_s
        if report.copies:
            self.copies += report.copies
            self.bytes_moved += report.bytes_moved
        if self._keep_records and not calls[0].frame.request.is_warmup:
            tickets = tuple([call.frame.request.ticket for call in calls])
            where = task.stage.name, replica.worker.name, replica.index
            times = queued_at, task.sent_at, queue_s, transfer_s
            shared.commands.append(Record(*where, tickets, *times, report))


def _urgency(stage: StageState) -> int:
    return next(iter(stage.queue)).rank + stage.max_overtakes
