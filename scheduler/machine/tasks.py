"""Hands queued calls to replicas, and takes their reports.

The rules:
- A worker runs its oldest call first, on its least busy replica.
- A task leases its inputs and its output buffers until it is reported on or its replica is reaped.
- Past the memory limit, only the oldest request may make more large tensors. It can always go on,
  so there is no deadlock.
- A batch that fails is run again call by call, unless it has side effects.
- Closing a generator or a session's objects runs users' code, so it is a task too.
- Calls that a replica leaves out of a batch go back to the head of the queue.
"""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

from ..errors import module_error
from ..values import Inline, buffers_of, inline_size_of
from .batching import choose
from .events import Kill, Record, Send
from .flow import Flow
from .locality import nearest
from .messages import Failure, Grant, NeedBuffer, Report, RunTask, Step, Yielded
from .open_calls import OpenCall
from .prefetch import among_brief_tasks, is_soon_idle, may_prefetch
from .sessions import Session
from .state import Call, Phase, Replica, Shared, StageState, Task, WorkerState
from .stateful import StatefulTasks
from .timeouts import Timeouts

# An output near the limit is large now and then, and asking for a buffer costs a round trip.
_LARGE_FOR_TASKS = 8


class Tasks:
    """The traffic between the stages' queues and the replicas."""

    def __init__(self, shared: Shared, flow: Flow, keep_records: bool) -> None:
        self._shared = shared
        self._flow = flow
        self.timeouts = Timeouts(shared, self.mark_for_restart, self._fail)
        self.stateful = StatefulTasks(flow.lanes, self._close_session)
        flow.send_close = self._close_call
        self._keep_records = keep_records
        self._ids = count(1)
        # Workers that wait for memory, which any event may free.
        self._held_back: dict[WorkerState, None] = {}
        self.copies = 0
        self.bytes_moved = 0
        self.device_to_host_copies = 0
        self.device_to_host_bytes = 0

    def dispatch(self) -> None:
        workers = self._shared.needs_dispatch
        if self._held_back:
            workers.update(self._held_back)
            self._held_back.clear()
        for worker in workers:
            while (worker.waiting or worker.pinned) and worker.ready and self._dispatch_one(worker):
                pass
        workers.clear()

    def _dispatch_one(self, worker: WorkerState) -> bool:
        heads = [next(iter(stage.queue)) for stage in worker.waiting]
        if worker.pinned:
            heads += [next(iter(queue)) for queue in worker.pinned.values()]
        if len(heads) > 1:
            heads.sort(key=_urgency)
        may_wait = True
        for head in heads:
            stage = head.vertex.stage
            replica = head.replica or _least_busy(worker, stage)
            if replica.phase is not Phase.READY:
                continue
            if replica.tasks and not _has_room(replica, head):
                is_only = head.replica or worker.size == 1
                host = replica if is_only else among_brief_tasks(stage, worker)
                if not (may_wait and host and host.tasks and may_prefetch(stage, host)):
                    if head.deaths and worker.concurrency > 1:
                        return False
                    # It needs an idle replica, and younger calls must not keep every one busy.
                    may_wait = False
                    continue
                replica = host
            if head.replica:
                self._send(stage, [head], replica)
                return True
            if stage.large and not self._has_memory_for(stage):
                self._held_back[worker] = None
            elif calls := self._choose(stage, worker):
                if replica.node and not stage.head.per_session:
                    replica = nearest(replica, calls, self._shared.pool.homes)
                self._send(stage, calls, replica)
                return True
        return False

    def _has_memory_for(self, stage: StageState) -> bool:
        if self._shared.pool.leased_bytes < self._shared.max_bytes:
            return True
        # One with no call waits for its caller, and must not hold the others up.
        oldest = next(request for request in self._shared.running if request.calls)
        call = next((call for call in oldest.calls if call in stage.queue), None)
        if call:
            stage.queue.move_to_end(call, last=False)
        return call is not None

    def _choose(self, stage: StageState, worker: WorkerState) -> list[Call] | None:
        batch = stage.head.batch
        if batch is None:
            return [next(iter(stage.queue))]
        # Or one replica would take all, while another ends a brief task and then has nothing.
        idle = sum(
            _load(replica, stage) < stage.head.calls_at_once or is_soon_idle(replica)
            for replica in worker.ready
        )
        choice = choose(stage, batch, idle, _rows_running(stage, worker), self._shared.now)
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
            self._flow.queues.remove(call)
            call.task = task
            rows.append(call.inputs)
            for value in call.inputs:
                if type(value) is Inline:
                    replica.sent_bytes += len(value.data)
                elif value is not None:
                    replica.sent_bytes += inline_size_of(value)
                    task.leases += buffers_of(value)
        task.sent_bytes = replica.sent_bytes
        if worker.concurrency > 1:
            replica.running[_group(stage)] = _load(replica, stage) + 1
            replica.alone = number if call.deaths else 0
        if task.leases:
            shared.pool.retain(task.leases)
            task.is_fetching = bool(replica.node)
        request = call.frame.request
        order = RunTask(number, stage.number, call.vertex.keep, rows, {})
        for output in stage.large:
            if output in order.keep:
                order.grants[output] = self._lease(task, output, 0)
        if call.step:
            assert isinstance(call.owner, OpenCall)
            order.step, task.open_call = call.step, call.owner
            task.awaits_place = call.step.opens and stage.head.traits.batches_steps
            call.owner.on_sent(replica)
        if stage.head.side_effects:
            self._note_effects(task, order)
        if stage.head.timeout_s is not None and len(replica.tasks) <= worker.concurrency:
            self.timeouts.start(task)
        if request.deadline is not None:
            order.seconds_left = self._seconds_left(calls)
        if worker.lone_threads and len(shared.running) == 1 and len(request.calls) == 1:
            order.lone_threads = worker.lone_threads
        shared.commands.append(Send(replica.id, order))

    def _note_effects(self, task: Task, order: RunTask) -> None:
        head = task.stage.head
        for call in task.calls:
            request = call.frame.request
            request.acted_on_by[head.name] = request.acted_on_by.get(head.name, 0) + 1
            self.stateful.on_sent(task, request)
            if head.per_session and (session := request.session):
                order.session = session.key, session.id, request.ends_session

    def _close_session(self, stage: StageState, replica: Replica, session: Session) -> None:
        self._send_close(stage, replica, session=(session.key, session.id, True))

    def _close_call(self, replica: Replica, call: Call, number: int) -> None:
        task = self._send_close(call.vertex.stage, replica, step=Step(number, opens=False))
        self.stateful.on_sent(task, call.frame.request)

    def _send_close(self, stage: StageState, replica: Replica, **what: Any) -> Task:
        number, worker = next(self._ids), replica.worker
        task = replica.tasks[number] = Task(number, stage, [], replica, self._shared.now, [])
        task.sent_bytes = replica.sent_bytes
        if worker.concurrency > 1:
            replica.running[_group(stage)] = _load(replica, stage) + 1
        if len(replica.tasks) <= worker.concurrency:
            self.timeouts.start(task)
        order = RunTask(number, stage.number, (), [], {}, closes=True, **what)
        self._shared.commands.append(Send(replica.id, order))
        return task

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
        # A report that was held can come twice: from the replica's notes, and from its channel.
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
                call.frame.request.acted_on_by[task.stage.head.name] -= 1
            self._flow.queues.enqueue(call, first=True)
        if report.results is not None:
            self._learn(task.stage, report)
            for call, results in zip(task.calls, report.results):  # noqa: B905 - a keyword is slow
                if call.is_withdrawn:
                    continue
                del call.frame.request.calls[call]
                if task.open_call and report.progress:
                    task.open_call.on_progress(call, results, report.progress)
                else:
                    self._flow.deliver(call, results)
        elif report.failure:
            # A call that was interrupted by its cancel has not failed.
            task.stage.counters.failed += any(not call.is_withdrawn for call in task.calls)
            self._fail(task, report.failure)
        if task.calls and (report.results is not None or report.failure):
            self._count(task, report)
        self.move_on(task)

    def commit_element(self, replica: Replica, element: Yielded) -> None:
        task = replica.tasks[element.task]
        if task.open_call and task.calls and not (step := task.calls[0]).is_withdrawn:
            task.open_call.on_yielded(step, element.results, element.progress)

    def move_on(self, task: Task) -> None:
        """The task is off its replica's list, and the next one there is running."""
        replica = task.replica
        self.retire(task)
        if replica.tasks:
            self.timeouts.start(next(iter(replica.tasks.values())))
        elif replica.on_idle:
            on_idle, replica.on_idle = replica.on_idle, None
            on_idle()
        if replica.worker.waiting or replica.worker.pinned:
            self._shared.needs_dispatch[replica.worker] = None

    def retire(self, task: Task) -> None:
        if task.timer:
            self._shared.timers.cancel(task.timer)
        if task.leases:
            self._shared.pool.release(task.leases, self._shared.now)
        replica = task.replica
        if replica.worker.concurrency > 1:
            replica.running[_group(task.stage)] -= 1
            if replica.alone == task.id:
                replica.alone = 0
        if task.open_call:
            task.open_call.on_retired()
        if task.changes_for:
            self.stateful.on_retired(task)
        # Without this cycle, requests are freed without the garbage collector.
        task.calls = []

    def _fail(self, task: Task, failure: Failure) -> None:
        if len(task.calls) > 1 and not task.stage.head.side_effects:
            for call in reversed(task.calls):
                call.batch_key = None
                self._flow.queues.enqueue(call, first=True)
            return
        for call in task.calls:
            item = f"item {call.item}: " if task.stage.head.for_each else ""
            error = module_error(failure.kind, item + failure.text, failure.module)
            self._flow.fail(call, error)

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
        if report.device_to_host_copies:
            self.device_to_host_copies += report.device_to_host_copies
            self.device_to_host_bytes += report.device_to_host_bytes
        if self._keep_records and not calls[0].frame.request.is_warmup:
            tickets = tuple([call.frame.request.ticket for call in calls])
            where = task.stage.name, replica.worker.name, replica.index
            times = queued_at, task.sent_at, queue_s, transfer_s
            shared.commands.append(Record(*where, tickets, *times, report))


def _rows_running(stage: StageState, worker: WorkerState) -> list[int]:
    """For each of the stage's batches that a replica is busy with, its rows."""
    if len(worker.ready) == 1 or worker.concurrency > 1:
        return []
    tasks = (task for replica in worker.ready for task in replica.tasks.values())
    return [sum(call.rows for call in task.calls) for task in tasks if task.stage is stage]


def _urgency(call: Call) -> int:
    return call.rank + call.vertex.stage.max_overtakes


def _group(stage: StageState) -> StageState | None:
    """The stages that have no concurrency share one thread."""
    return stage if stage.head.calls_at_once > 1 else None


def _load(replica: Replica, stage: StageState) -> int:
    """How many of the replica's tasks compete with one of this stage."""
    if replica.worker.concurrency == 1:
        return len(replica.tasks)
    return replica.running.get(_group(stage), 0)


def _has_room(replica: Replica, call: Call) -> bool:
    """For a replica that has tasks: whether the call could run beside them."""
    if replica.worker.concurrency == 1 or replica.alone or call.deaths:
        return False
    stage = call.vertex.stage
    if stage.head.traits.batches_steps and not call.replica:
        # A first step may wait for a place in the batch. Those in it must keep a task between them.
        steps = [each.step for task in replica.tasks.values() for each in task.calls]
        if sum(step.opens for step in steps if step) >= max(1, stage.head.calls_at_once - 1):
            return False
    return _load(replica, stage) < stage.head.calls_at_once


def _least_busy(worker: WorkerState, stage: StageState) -> Replica:
    if len(worker.ready) == 1:
        return worker.ready[0]
    if stage.stays_open or stage.head.per_session:
        # What it begins here stays here.
        return min(
            worker.ready, key=lambda r: (_load(r, stage), len(r.open_calls) + len(r.sessions))
        )
    if worker.concurrency > 1:
        return min(worker.ready, key=lambda r: (bool(r.alone), _load(r, stage)))
    return min(worker.ready, key=lambda r: len(r.tasks))
