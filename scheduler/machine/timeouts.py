"""Ends the calls that take longer than their `timeout_ms`.

The rules:
- A task's time begins when it is first in line at its replica, and has its inputs there.
  The first step of a generation also waits for its place in the batch.
- The dispatcher's own delays do not count. The clock starts at the event after the one that sent
  the task, and starts again when the task has had to wait for a buffer or for its own inputs.
- Its replica is replaced. A concurrent call is cancelled first, and only one that goes on running
  costs the replica.
- In a cluster, silence may be a dead node's, whose calls must be run again instead of failed. So
  the call fails only on a sign of life, or once the node would have been declared dead.
"""

from collections.abc import Callable
from functools import partial

from .events import Send
from .messages import CheckAlive, Failure, Report, Revoke
from .state import Phase, Replica, Shared, Task

# Twice as long as Ray takes, by default, to declare a node dead.
_NODE_DEATH_S = 30.0
# How long a concurrent call has to heed its cancel.
_CANCEL_S = 5.0


class Timeouts:
    """The clocks of the tasks that have a timeout."""

    def __init__(
        self,
        shared: Shared,
        mark_for_restart: Callable[[Replica], None],
        fail: Callable[[Task, Failure], None],
    ) -> None:
        self._shared = shared
        self._mark_for_restart = mark_for_restart
        self._fail = fail
        # Tasks whose clocks start at the next event.
        self.starting: dict[Task, None] = {}

    def start(self, task: Task) -> None:
        is_waiting = task.is_fetching or task.awaits_place
        if task.stage.head.timeout_s is not None and not task.timer and not is_waiting:
            self.starting[task] = None

    def restart(self, task: Task) -> None:
        if task.timer and task.calls and not task.replica.node:
            self._shared.timers.cancel(task.timer)
            task.timer = 0
            self.start(task)

    def start_clocks(self) -> None:
        for task in self.starting:
            if task.id in task.replica.tasks:
                action = partial(self._check_alive if task.replica.node else self._end, task)
                task.timer = self._shared.timers.add(self._shared.now + _limit_s(task), action)
        self.starting.clear()

    def note_fetched(self, replica: Replica, number: int) -> None:
        if task := replica.tasks.get(number):
            task.is_fetching = False
            self.start(task)

    def note_begun(self, replica: Replica, call: int) -> None:
        for task in replica.tasks.values():
            if task.awaits_place and task.open_call is replica.open_calls[call]:
                task.awaits_place = False
                self.start(task)

    def note_overrun(self, replica: Replica, number: int) -> None:
        if (task := replica.tasks.get(number)) and task.calls:
            self._shared.timers.cancel(task.timer)
            self._end(task)

    def check(self, task: Task, report: Report) -> None:
        """A call that keeps its actor from giving a sign of life is found out by its report."""
        # A batch leaves its actor free to answer, and the reported time includes the wait for it.
        may_be_silent = task.replica.node and not task.stage.head.traits.batches_steps
        if may_be_silent and task.calls and report.compute_s > _limit_s(task):
            self._end(task)

    def _check_alive(self, task: Task) -> None:
        shared = self._shared
        shared.commands.append(Send(task.replica.id, CheckAlive(task.id)))
        task.timer = shared.timers.add(shared.now + _NODE_DEATH_S, partial(self._end, task))

    def _end(self, task: Task) -> None:
        replica, name = task.replica, task.stage.head.name
        if replica.phase is Phase.KILLED:
            return
        if task.stage.head.calls_at_once > 1:
            self._shared.commands.append(Send(replica.id, Revoke(task.id)))
            restart = partial(self._mark_for_restart, replica)
            task.timer = self._shared.timers.add(self._shared.now + _CANCEL_S, restart)
        else:
            self._mark_for_restart(replica)
        text = f"module {name!r} took longer than its timeout_ms of {_limit_s(task) * 1000:g}"
        if replica.phase is Phase.KILLED and (
            task.stage.head.stateful or task.stage.head.per_session
        ):
            text += ", and its state is lost"
        task.timed_out = any(not call.is_withdrawn for call in task.calls)
        task.stage.counters.failed += 1
        self._fail(task, Failure(name, text))
        task.calls = []


def _limit_s(task: Task) -> float:
    assert task.stage.head.timeout_s is not None
    return task.stage.head.timeout_s
