"""Decides when a task may wait at a busy replica, which hides the time that dispatch takes.

A task that turns out slow holds up those behind it, even while another replica stands idle. So a
call is prefetched only if no other replica could take it, or among the brief tasks around a batch.
"""

from .state import Replica, StageState, WorkerState

# Tasks this short are mostly dispatch time, so more than one may wait.
_BRIEF_S = 0.0005
_DEPTH = 16
# Well within a socket's buffer, or a revocation could be stuck behind the tasks that it is for.
_WAITING_BYTES = 64 * 1024


def among_brief_tasks(stage: StageState, worker: WorkerState) -> Replica | None:
    """A busy replica to wait at. A batch has a brief call before and after it for each row."""
    is_bound = stage.stays_open or stage.head.per_session
    if stage.typical_s < _BRIEF_S and not is_bound and any(s.head.batch for s in worker.stages):
        return next(filter(is_soon_idle, worker.ready), None)
    return None


def is_soon_idle(replica: Replica) -> bool:
    tasks = replica.tasks.values()
    return all(t.stage.typical_s < _BRIEF_S and not t.stage.head.batch for t in tasks)


def may_prefetch(stage: StageState, replica: Replica) -> bool:
    """Whether a call of the stage may be queued behind the tasks that the replica has."""
    tasks = replica.tasks
    # Chosen early, a batch would miss later calls, and could not let go of a cancelled one.
    if stage.head.batch or replica.worker.concurrency > 1 or len(tasks) >= _DEPTH:
        return False
    if replica.sent_bytes - next(iter(tasks.values())).sent_bytes > _WAITING_BYTES:
        return False
    newest = tasks[next(reversed(tasks))]
    # A node can die with reports unsent: what it had queued may have run, and be blamed again.
    if replica.node and (stage.head.side_effects or any(call.deaths for call in newest.calls)):
        return False
    # The kill that ends a slow call must not hit the next one, already begun.
    if newest.stage.head.timeout_s is not None:
        return False
    return newest.stage.typical_s < _BRIEF_S or len(tasks) == 1
