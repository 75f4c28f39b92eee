"""Tracks the tasks that may touch the objects that stateful modules keep in their replicas.

The rules:
- A cancel does not stop such a task, so its request keeps its lanes until the task has ended.
- A session's objects are closed only once it has no such task left.
"""

from collections.abc import Callable

from .lanes import Lanes
from .sessions import Session
from .state import Phase, Replica, Request, StageState, Task


class StatefulTasks:
    """`close` has a replica close what one of its stages keeps for a session."""

    def __init__(self, lanes: Lanes, close: Callable[[StageState, Replica, Session], None]) -> None:
        self._lanes = lanes
        self._close = close

    def on_sent(self, task: Task, request: Request) -> None:
        head, replica = task.stage.head, task.replica
        if head.stateful or head.per_session:
            task.changes_for.append(request)
            request.stateful_tasks += 1
            if session := request.session:
                session.replicas[head.name] = replica
                replica.sessions[session] = replica.sessions.get(session, 0) + 1

    def on_retired(self, task: Task) -> None:
        for request in task.changes_for:
            request.stateful_tasks -= 1
            if request.finished:
                self._lanes.leave_all(request)
            if session := request.session:
                task.replica.sessions[session] -= 1
                if session.is_ending:
                    self.end_session(session)

    def end_session(self, session: Session) -> None:
        session.is_ending = True
        if any(replica.sessions[session] for replica in session.replicas.values()):
            return
        replicas, session.replicas = session.replicas, {}
        for module, replica in replicas.items():
            replica.sessions.pop(session, None)
            (stage,) = (stage for stage in replica.worker.stages if stage.head.name == module)
            if stage.head.per_session and replica.phase is not Phase.KILLED:
                self._close(stage, replica, session)
