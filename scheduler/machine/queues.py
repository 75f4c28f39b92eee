"""Where calls wait: in their stage's queue, at the replica that they need, or for parameters."""

from collections import OrderedDict
from collections.abc import Callable, Iterable

from ..errors import ModuleError, StagewiseError, UnavailableError
from .events import Send
from .messages import Revoke
from .state import Call, Phase, Request, Shared, Task


class Queues:
    """Puts calls in, and takes unwanted ones out. `Tasks` sends the rest."""

    def __init__(self, shared: Shared, finish: Callable[[Request, StagewiseError], None]) -> None:
        self._shared = shared
        self._finish = finish

    def enqueue(self, call: Call, *, first: bool = False) -> None:
        stage, request = call.vertex.stage, call.frame.request
        worker = stage.worker
        assert worker is not None
        if request.finished or call.is_withdrawn:
            return
        if stage.lost_state:
            error, stage.lost_state = ModuleError(stage.lost_state, stage.head.name), None
            self._finish(request, error)
        elif worker.start_failure and worker.problem:
            self._finish(request, UnavailableError(worker.problem))
        elif self._shared.changes and self._awaits_params(call):
            call.task = None
            request.calls[call] = stage.held[call] = None
        else:
            if stage.head.per_session and request.session and not call.replica:
                call.replica = request.session.replicas.get(stage.head.name)
            if call.replica:
                queue = worker.pinned.setdefault((stage, call.replica), OrderedDict())
            else:
                queue, worker.waiting[stage] = stage.queue, None
            call.task = None
            # Behind another call it changes nothing, unless a batch is being left to fill.
            if first or not queue or (stage.head.batch and stage.head.batch.max_wait_s):
                self._shared.needs_dispatch[worker] = None
            request.calls[call] = queue[call] = None
            if first:
                queue.move_to_end(call, last=False)

    def withdraw(self, calls: Iterable[Call]) -> None:
        tasks: dict[Task, None] = {}
        for call in list(calls):
            call.is_withdrawn = True
            if call.frame.request.calls.pop(call, True):
                continue
            if call.task:
                tasks[call.task] = None
            elif call.vertex.stage.held.pop(call, True):
                self.remove(call)
        for task in tasks:
            is_there = task.replica.phase is not Phase.KILLED and task.id in task.replica.tasks
            if is_there and all(call.is_withdrawn for call in task.calls):
                self._shared.commands.append(Send(task.replica.id, Revoke(task.id)))

    def remove(self, call: Call) -> None:
        """From its queue."""
        stage = call.vertex.stage
        worker = stage.worker
        assert worker is not None
        self._shared.needs_dispatch[worker] = None
        if call.replica:
            del worker.pinned[stage, call.replica][call]
            if not worker.pinned[stage, call.replica]:
                del worker.pinned[stage, call.replica]
        else:
            del stage.queue[call]
            if not stage.queue:
                del worker.waiting[stage]

    def _awaits_params(self, call: Call) -> bool:
        return any(
            module in call.vertex.modules and changes[0].after < call.frame.request.number
            for module, changes in self._shared.changes.items()
        )
