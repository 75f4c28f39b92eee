"""Hands queued calls to replicas, and takes their reports.

The rules:
- A worker runs its oldest call first, on its least busy replica.
- A task is queued behind a running one only where no other replica could do better with it.
- A task leases its inputs and its output buffers until it is reported on or its replica is reaped.
- Past the memory limit, only the oldest request may make more large tensors. It can always go on,
  so there is no deadlock.
- A batch that fails is run again call by call, unless it has side effects.
"""

from functools import partial
from itertools import count

from ..errors import ModuleError
from ..values import Inline, buffers_of
from .batching import choose
from .events import Kill, Record, Send
from .flow import Flow
from .locality import nearest
from .messages import Failure, Grant, NeedBuffer, Report, Revoke, RunTask
from .state import Call, Phase, Replica, Shared, StageState, Task, WorkerState

# Tasks this short are mostly dispatch time, which a deeper queue at the replica hides.
_BRIEF_S = 0.0005
_BRIEF_DEPTH = 8


class Tasks:
    def __init__(self, shared: Shared, flow: Flow, max_bytes: int, keep_records: bool) -> None:
        self._shared = shared
        self._flow = flow
        self._max_bytes = max_bytes
        self._keep_records = keep_records
        self._ids = count(1)
        # Workers that wait for memory, which any event may free.
        self._held_back: dict[WorkerState, None] = {}
        self.copies = 0
        self.bytes_moved = 0

    def dispatch(self) -> None:
        stirred = self._shared.stirred
        if self._held_back:
            stirred.update(self._held_back)
            self._held_back.clear()
        for worker in stirred:
            while worker.waiting and worker.ready and self._dispatch_one(worker):
                pass
        stirred.clear()

    def _dispatch_one(self, worker: WorkerState) -> bool:
        replica = worker.ready[0]
        if replica.tasks:
            for other in worker.ready:
                if len(other.tasks) < len(replica.tasks):
                    replica = other
        is_free = len(replica.tasks) < worker.concurrency
        if not is_free and not _can_queue_behind(replica):
            return False
        stages = [*worker.waiting]
        if len(stages) > 1:
            stages.sort(key=lambda stage: next(iter(stage.queue)).rank + stage.patience)
        for stage in stages:
            # A node can die with reports unsent, so what it had queued may have run.
            if replica.node and not is_free and stage.head.side_effects:
                continue
            if stage.large and not self._has_memory_for(stage):
                self._held_back[worker] = None
            elif calls := self._choose(stage, worker, is_free):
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

    def _choose(self, stage: StageState, worker: WorkerState, is_free: bool) -> list[Call] | None:
        batch = stage.head.batch
        if batch is None:
            return [next(iter(stage.queue))]
        # Chosen early, a batch would miss later calls, and could not let go of a cancelled one.
        if not is_free:
            return None
        idle = sum(not replica.tasks for replica in worker.ready)
        choice = choose(stage, batch, idle, self._shared.now)
        if isinstance(choice, list):
            return choice
        self._shared.timers.cancel(stage.batch_timer)
        stage.batch_timer = self._shared.timers.add(choice, partial(self._stir, worker))
        return None

    def _stir(self, worker: WorkerState) -> None:
        self._shared.stirred[worker] = None

    def _send(self, stage: StageState, calls: list[Call], replica: Replica) -> None:
        shared = self._shared
        task = Task(next(self._ids), stage, calls, replica, shared.now, [])
        rows = []
        for call in calls:
            del stage.queue[call]
            call.task = task
            rows.append(call.inputs)
            if stage.head.side_effects:
                call.frame.request.acted_on_by.append(stage.head.name)
            for value in call.inputs:
                if type(value) is not Inline:
                    task.leases += buffers_of(value)
        if not stage.queue:
            del replica.worker.waiting[stage]
        if task.leases:
            shared.pool.retain(task.leases)
            task.is_fetching = bool(replica.node)
        keep = calls[0].node.keep
        grants = {}
        for output in stage.large:
            if output in keep:
                grants[output] = self._lease(task, output, 0)
        replica.tasks[task.id] = task
        replica.has_worked = True
        if stage.head.timeout_s is not None and len(replica.tasks) <= replica.worker.concurrency:
            self._start_clock(task)
        left = None if calls[0].frame.request.deadline is None else self._seconds_left(calls)
        order = RunTask(task.id, stage.number, keep, rows, grants, left)
        if len(shared.running) == 1 and len(calls[0].frame.request.calls) == 1:
            order.lone_threads = replica.worker.lone_threads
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

    def note_fetched(self, replica: Replica, number: int) -> None:
        if task := replica.tasks.get(number):
            task.is_fetching = False
            self._start_clock(task)

    def _start_clock(self, task: Task) -> None:
        if task.is_fetching:
            return
        if (timeout_s := task.stage.head.timeout_s) is not None and not task.timer:
            expiry = self._shared.now + timeout_s
            task.timer = self._shared.timers.add(expiry, partial(self._time_out, task, timeout_s))

    def _time_out(self, task: Task, timeout_s: float) -> None:
        replica, name = task.replica, task.stage.head.name
        if replica.phase is not Phase.READY:
            return
        if replica.worker.concurrency > 1:
            # Such a call only waits, and can be called off without harm to its neighbours.
            self._shared.commands.append(Send(replica.id, Revoke(task.id)))
        else:
            self.doom(replica)
        text = f"module {name!r} took longer than its timeout_ms of {timeout_s * 1000:g}"
        if task.stage.head.stateful:
            text += ", and its state is lost"
        task.timed_out = any(not call.frame.request.finished for call in task.calls)
        task.stage.counters.failed += 1
        self._fail(task, Failure(name, text))
        task.calls = []

    def doom(self, replica: Replica) -> None:
        if replica.phase is Phase.READY:
            replica.worker.ready.remove(replica)
            replica.phase = Phase.DOOMED
            self._shared.commands.append(Kill(replica.id))

    def grant(self, replica: Replica, need: NeedBuffer) -> None:
        task = replica.tasks[need.task]
        buffer = self._lease(task, need.output, need.size)
        self._shared.commands.append(Send(replica.id, Grant(task.id, buffer)))

    def commit(self, replica: Replica, report: Report) -> None:
        shared = self._shared
        task = replica.tasks.pop(report.task, None)
        if task is None:
            return
        if report.pinned:
            shared.pool.retain(report.pinned)
            replica.pins += report.pinned
        if report.results is not None:
            self._learn(task, report)
            for place, call in enumerate(task.calls):
                request = call.frame.request
                if not request.finished:
                    del request.calls[call]
                    self._flow.deliver(call, report.results[place])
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
            self._start_clock(next(iter(replica.tasks.values())))
        if replica.worker.waiting:
            self._shared.stirred[replica.worker] = None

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
            item = f"item {call.item}: " if call.spread else ""
            self._flow.finish(call.frame.request, ModuleError(item + failure.text, failure.module))

    def _learn(self, task: Task, report: Report) -> None:
        stage = task.stage
        took = report.ended_at - report.started_at
        stage.typical_s = took if stage.typical_s > 1e6 else stage.typical_s * 0.8 + took * 0.2
        if stage.large or report.sizes:
            stage.large = tuple(report.sizes)
            for output, size in report.sizes.items():
                self._shared.pool.learn(stage.groups[output], size)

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
        self.copies += report.copies
        self.bytes_moved += report.bytes_moved
        if self._keep_records:
            tickets = tuple([call.frame.request.ticket for call in calls])
            where = task.stage.name, replica.worker.name, replica.index
            times = queued_at, task.sent_at, queue_s, transfer_s
            shared.commands.append(Record(*where, tickets, *times, report))


def _can_queue_behind(replica: Replica) -> bool:
    worker = replica.worker
    if worker.concurrency > 1 or len(replica.tasks) >= _BRIEF_DEPTH:
        return False
    newest = replica.tasks[next(reversed(replica.tasks))]
    # Across a network a report can die with the next task, and so get its call blamed again.
    if replica.node and any(call.deaths for call in newest.calls):
        return False
    last = newest.stage
    # The kill that ends a slow call must not hit the next one, already begun.
    if last.head.timeout_s is not None:
        return False
    if last.typical_s < _BRIEF_S:
        # Python code may be quick a thousand times and then slow, with a sibling standing idle.
        return worker.size == 1 or last.is_steady
    return worker.size == 1 and len(replica.tasks) == 1
