"""Keeps every worker's replicas alive, and decides what a death costs.

The rules:
- A dead replica is replaced at once. One that cannot start is tried again ever more slowly, and
  while a worker has no replica for that reason, calls to it fail.
- Only what was running is blamed. The replica's other tasks go back to the queue unmarked.
- A blamed call runs again, alone, up to `MAX_ATTEMPTS` times in all; never if it has side effects.
- Lost state is always reported: to every session that had some there, and else to some request.
"""

from collections.abc import Iterable
from functools import partial
from itertools import count

from ..errors import ModuleError, SessionError, UnavailableError
from .events import Died, Kill, Start
from .flow import Flow
from .messages import Failure, ParamUpdate
from .open_calls import MAX_ATTEMPTS, OpenCall
from .state import Phase, Replica, Request, Shared, StageState, Task, WorkerState
from .tasks import Tasks

_FIRST_BACKOFF_S = 0.1
_LONGEST_BACKOFF_S = 10.0
# A start counts as hung after this long, or this many times as long as the slowest so far.
_LEAST_START_LIMIT_S = 60.0
_START_LIMIT_FACTOR = 10
# A replica that dies this soon, never having had a task, is taken to have failed its start.
_EARLY_DEATH_S = 2.0
_MOST_EARLY_DEATHS = 5
_ENDED_BY_US = "was ended, after a timeout or a `set_params` that failed"


def load_limit_s(worker: WorkerState) -> float:
    """How long a replica may take to load its modules, or to change their parameters."""
    return max(_LEAST_START_LIMIT_S, _START_LIMIT_FACTOR * (worker.slowest_start_s or 0.0))


def _explain(cause: str, tasks: list[Task]) -> str:
    """Shared inputs are mapped read-only, so a write to one looks like any other crash."""
    if "SIGSEGV" in cause and any(not s.is_model for t in tasks for s in t.stage.stage.steps):
        return f"{cause} (if it writes to an input, which is read-only, it must copy it first)"
    return cause


class Replicas:
    """The replicas of all workers."""

    def __init__(self, shared: Shared, flow: Flow, tasks: Tasks) -> None:
        self._shared = shared
        self._flow = flow
        self._tasks = tasks
        self._ids = count(1)
        self.by_id: dict[int, Replica] = {}
        # All that has been set, by module: what a new replica starts with.
        self.params: dict[str, list[ParamUpdate]] = {}

    def start(
        self, worker: WorkerState, index: int, because: str | None = None, failed_starts: int = 0
    ) -> None:
        replica = Replica(next(self._ids), worker, index, failed_starts)
        replica.started_at = self._shared.now
        # In a cluster, finding a node and sending it files have no part in the limit.
        if not self._shared.is_cluster:
            self.limit_start(replica)
        self.by_id[replica.id] = replica
        worker.replicas.append(replica)
        hosted = {module for stage in worker.stages for module in stage.stage.modules}
        params = {module: values for module, values in self.params.items() if module in hosted}
        self._shared.commands.append(Start(replica.id, worker.name, index, params, because))

    def limit_start(self, replica: Replica) -> None:
        if replica.worker.slowest_start_s is not None:
            limit = load_limit_s(replica.worker)
            give_up = partial(self._give_up, replica, limit)
            replica.start_timer = self._shared.timers.add(self._shared.now + limit, give_up)

    def on_ready(self, replica: Replica) -> None:
        if replica.failure:
            return
        worker, took = replica.worker, self._shared.now - replica.started_at
        self._shared.timers.cancel(replica.start_timer)
        replica.phase, replica.ready_at = Phase.READY, self._shared.now
        worker.ready.append(replica)
        worker.start_failure = None
        worker.slowest_start_s = max(worker.slowest_start_s or 0.0, took)
        self._shared.needs_dispatch[worker] = None

    def _give_up(self, replica: Replica, limit: float) -> None:
        module = replica.worker.stages[0].stage.modules[0]
        replica.failure = Failure(module, f"its modules did not load within {limit:.0f} s")
        self._shared.commands.append(Kill(replica.id))

    def on_died(self, replica: Replica, death: Died) -> None:
        worker, phase = replica.worker, replica.phase
        del self.by_id[replica.id]
        self._shared.timers.cancel(replica.start_timer)
        worker.replicas.remove(replica)
        if phase is Phase.READY:
            worker.ready.remove(replica)
        replica.phase, replica.on_idle = Phase.KILLED, None
        if replica.exit_reason:
            death = Died(death.replica, f"{death.cause}: {replica.exit_reason}", death.step)
        if phase is Phase.STARTING:
            self._back_off(replica, f"{death.cause} while it loaded", MAX_ATTEMPTS)
        else:
            self._recover(replica, death, by_itself=phase is not Phase.KILLED)
            worker.restarts += 1
            is_early = (
                self._shared.now - replica.ready_at < _EARLY_DEATH_S and not replica.has_worked
            )
            is_early = is_early and phase is not Phase.KILLED
            if is_early and replica.failed_starts:
                self._back_off(replica, f"{death.cause} just after it loaded", _MOST_EARLY_DEATHS)
            else:
                cause = _ENDED_BY_US if phase is Phase.KILLED else death.cause
                self.start(worker, replica.index, cause, failed_starts=int(is_early))
        if problem := worker.problem:
            for request in _requests_queued_at(*worker.waiting):
                self._flow.finish(request, UnavailableError(problem))

    def _back_off(self, replica: Replica, cause: str, tolerated: int) -> None:
        worker = replica.worker
        because = f"could not start: {replica.failure.text if replica.failure else cause}"
        retry = partial(self.start, worker, replica.index, because, replica.failed_starts + 1)
        # A kill from outside may hit a replica as it starts, and says nothing about the next try.
        if replica.failure or replica.failed_starts + 1 >= tolerated:
            text = f"its process {cause}"
            worker.start_failure = replica.failure or Failure(
                worker.stages[0].stage.modules[0], text
            )
        delay = min(_LONGEST_BACKOFF_S, _FIRST_BACKOFF_S * 2 ** min(replica.failed_starts, 16))
        self._shared.timers.add(self._shared.now + delay, retry)

    def _recover(self, replica: Replica, death: Died, *, by_itself: bool) -> None:
        tasks, worker = list(replica.tasks.values()), replica.worker
        replica.tasks.clear()
        cause = death.cause if by_itself else "was replaced"
        for session in list(replica.sessions):
            name = next(name for name, holder in session.replicas.items() if holder is replica)
            text = f"the process of stateful module {name!r} {_explain(cause, tasks)}"
            session.loss = session.loss or f"lost its state: {text}"
        for request in list(self._shared.running) if replica.sessions else ():
            if request.session in replica.sessions and (session := request.session):
                self._flow.finish(request, SessionError(f"session {session.id!r} {session.loss}"))
        for stage in worker.stages:
            if stage.head.stateful:
                self._report_lost_state(
                    stage,
                    cause,
                    [t for t in tasks if t.stage is stage],
                    replica.open_calls.values(),
                )
        # With no concurrency, the task for which a replica is replaced has been dealt with.
        running = tasks[: worker.concurrency] if by_itself or worker.concurrency > 1 else []
        for task in reversed(tasks):
            if task in running and not task.open_call:
                self._blame(task, cause, death.step, counts=by_itself)
            for call in reversed(task.calls) if not task.open_call else ():
                self._flow.queues.enqueue(call, first=True)
        for open_call in list(replica.open_calls.values()):
            own = [task for task in tasks if task.open_call is open_call]
            is_running = any(task in running for task in own)
            steps = [each.step for task in own for each in task.calls if each.step]
            has_begun = is_running or not any(step.opens for step in steps)
            text = f"the process of module {open_call.module!r} {_explain(cause, own)}"
            open_call.on_died(text, is_blamed=by_itself and is_running, has_begun=has_begun)
        for task in tasks:
            task.open_call = None
            self._tasks.retire(task)
        self._shared.pool.release(replica.pins, self._shared.now)

    def _blame(self, task: Task, cause: str, step: int, *, counts: bool) -> None:
        stage = task.stage
        steps = stage.stage.steps
        module = steps[step if step < len(steps) else 0].parts[0]
        text = f"the process of module {module!r} {_explain(cause, [task])}"
        stage.counters.failed += counts
        for call in task.calls:
            call.deaths += counts
            call.batch_key = None
            if stage.head.side_effects:
                reason = "it has side effects, so the call is not tried again"
            elif call.deaths >= MAX_ATTEMPTS:
                reason = f"the call was tried {MAX_ATTEMPTS} times"
            else:
                continue
            self._flow.fail(call, ModuleError(f"{text}; {reason}", module))

    def _report_lost_state(
        self, stage: StageState, cause: str, tasks: list[Task], open_calls: Iterable[OpenCall]
    ) -> None:
        name, cause = stage.head.name, _explain(cause, tasks)
        text = f"the process of stateful module {name!r} {cause}, and its state is lost"
        waiting = [call.frame.request for task in tasks for call in task.calls]
        waiting += _requests_queued_at(stage)
        outermost = stage
        while outermost.outer:
            outermost = outermost.outer
        if lane := outermost.lanes.get(None):
            waiting += [request for request, ready in lane.order.items() if ready]
        waiting += [call.request for call in open_calls if call.module == name]
        waiting = [request for request in waiting if not request.finished]
        already_told = any(task.timed_out for task in tasks)
        stage.lost_state = None if waiting or already_told else text
        for request in waiting:
            self._flow.finish(request, ModuleError(text, name))


def _requests_queued_at(*stages: StageState) -> list[Request]:
    return [call.frame.request for stage in stages for call in (*stage.queue, *stage.held)]
