"""Decides when a task may wait at a busy replica, and takes it back if the wait is long.

The rules:
- A task is queued behind a running one only where no other replica could do better with it: the
  worker has no other, or those ahead are expected to be brief.
- Code may be quick a thousand times and then slow. What waits behind it is then revoked and
  queued again for the other replicas. That can, rarely, run a call twice, so a call with side
  effects never waits there.
"""

from functools import partial

from .events import Send
from .flow import Flow
from .messages import Revoke
from .state import Replica, Shared, StageState, Task, WorkerState

# Tasks this short are mostly dispatch time, which a deeper queue at the replica hides.
_BRIEF_S = 0.0005
_DEPTH = 16
# Well within a socket's buffer, or a revocation could be stuck behind the tasks that it is for.
_WAITING_BYTES = 64 * 1024
# A replica is stuck if two looks this far apart find it on the same task.
_LOOK_S = 0.01


def has_room(replica: Replica) -> bool:
    """Whether a task may be queued behind those that the replica has."""
    worker, tasks = replica.worker, replica.tasks
    if worker.concurrency > 1 or len(tasks) >= _DEPTH or replica.stuck_on in tasks:
        return False
    if replica.sent_bytes - next(iter(tasks.values())).sent_bytes > _WAITING_BYTES:
        return False
    newest = tasks[next(reversed(tasks))]
    # Across a network a report can die with the next task, and so get its call blamed again.
    if replica.node and any(call.deaths for call in newest.calls):
        return False
    last = newest.stage
    # The kill that ends a slow call must not hit the next one, already begun.
    if last.head.timeout_s is not None:
        return False
    if last.typical_s < _BRIEF_S:
        # Across a network a slow reply would look like a slow call.
        return worker.size == 1 or last.is_steady or not replica.node
    return worker.size == 1 and len(tasks) == 1


def is_brief(task: Task) -> bool:
    """Of a steady stage's task: whether its report may share a write with its neighbours'."""
    stage = task.stage
    return (
        stage.typical_s < _BRIEF_S
        and not (task.leases or stage.head.side_effects)
        and stage.head.timeout_s is None
    )


def may_wait(stage: StageState, replica: Replica) -> bool:
    """Whether the stage's calls may be the ones to wait."""
    # Chosen early, a batch would miss later calls, and could not let go of a cancelled one.
    if stage.head.batch:
        return False
    # A node can die with reports unsent, so what it had queued may have run.
    return not stage.head.side_effects or (replica.worker.size == 1 and not replica.node)


class Lookout:
    def __init__(self, shared: Shared, flow: Flow) -> None:
        self._shared = shared
        self._flow = flow
        self._watched: set[WorkerState] = set()

    def watch(self, replica: Replica) -> None:
        """A task has been queued at the replica."""
        worker = replica.worker
        if worker.size > 1 and worker not in self._watched and not replica.node:
            self._watched.add(worker)
            self._look(worker, {})

    def _look(self, worker: WorkerState, before: dict[Replica, int]) -> None:
        running = {}
        for replica in worker.ready:
            if len(replica.tasks) > 1 and replica.stuck_on not in replica.tasks:
                first = next(iter(replica.tasks))
                if before.get(replica) == first:
                    replica.stuck_on = first
                    self._take_back(replica)
                else:
                    running[replica] = first
        if running:
            self._shared.timers.add(
                self._shared.now + _LOOK_S, partial(self._look, worker, running)
            )
        else:
            self._watched.discard(worker)

    def _take_back(self, replica: Replica) -> None:
        _, *waiting = replica.tasks.values()
        for task in reversed(waiting):
            self._shared.commands.append(Send(replica.id, Revoke(task.id)))
            for call in reversed(task.calls):
                self._flow.enqueue(call, first=True)
            task.calls = []
