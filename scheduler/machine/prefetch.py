"""Decides when a task may wait at a busy replica, which hides the time that dispatch takes.

Only a call that no other replica could take is prefetched. Otherwise a task that turned out slow
would hold up those behind it while another replica stood idle.
"""

from .state import Replica, StageState

# Tasks this short are mostly dispatch time, so more than one may wait.
_BRIEF_S = 0.0005
_DEPTH = 16
# Well within a socket's buffer, or a revocation could be stuck behind the tasks that it is for.
_WAITING_BYTES = 64 * 1024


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
