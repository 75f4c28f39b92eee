"""Changes a module's parameters between two requests, in all of its replicas or in none.

A change waits for the requests before it, and the requests after it wait for the change. If a
replica fails to apply it, those that may have are replaced, and start with the old values.
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from functools import partial

from ..errors import InputError, ModuleError, StagewiseError, UnavailableError
from .events import ParamsSet, Send, SetParams
from .flow import Flow
from .messages import ApplyParams, Failure, ParamsApplied
from .replicas import Replicas, load_limit_s
from .state import Phase, Replica, Request, Shared, WorkerState
from .tasks import Tasks


@dataclass(slots=True, eq=False)
class _Change:
    event: SetParams
    worker: WorkerState
    awaited: list[Replica] = field(default_factory=list)
    touched: list[Replica] = field(default_factory=list)
    failure: Failure | None = None
    timer: int = 0


class ParamChanges:
    def __init__(self, shared: Shared, flow: Flow, tasks: Tasks, replicas: Replicas) -> None:
        self._shared = shared
        self._flow = flow
        self._tasks = tasks
        self._replicas = replicas
        self._applying: _Change | None = None
        # The first change that is not done, and all that came after it.
        self.backlog: OrderedDict[Request | _Change, None] = OrderedDict()

    def ask(self, event: SetParams, worker: WorkerState) -> None:
        self.backlog[_Change(event, worker)] = None

    def advance(self) -> None:
        while self.backlog and self._applying is None:
            first = next(iter(self.backlog))
            if isinstance(first, Request):
                del self.backlog[first]
                self._flow.begin(first)
                self._flow.settle()
            elif self._shared.running:
                return
            elif problem := first.worker.problem:
                self._conclude(first, UnavailableError(problem))
            elif first.worker.ready and not any(
                replica.phase is Phase.STARTING for replica in first.worker.replicas
            ):
                self._apply(first)
            else:
                return

    def on_reply(self, replica: Replica, reply: ParamsApplied) -> None:
        change = self._applying
        if change is None or replica not in change.awaited:
            return
        change.awaited.remove(replica)
        change.failure = change.failure or reply.failure
        if reply.changed:
            change.touched.append(replica)
        if not change.awaited:
            self._decide(change)

    def on_died(self, replica: Replica, cause: str) -> None:
        if self._applying:
            module = self._applying.event.module
            text = f"the process of module {module!r} {cause} while parameters were being set"
            self.on_reply(replica, ParamsApplied(Failure(module, text), changed=False))

    def _apply(self, change: _Change) -> None:
        self._applying = change
        self._replicas.postpone_starts()
        change.awaited = list(change.worker.ready)
        order = ApplyParams(change.event.module, change.event.params)
        self._shared.commands += [Send(replica.id, order) for replica in change.awaited]
        limit = load_limit_s(change.worker)
        give_up = partial(self._give_up, change, limit)
        change.timer = self._shared.timers.add(self._shared.now + limit, give_up)

    def _give_up(self, change: _Change, limit: float) -> None:
        module = change.event.module
        text = f"module {module!r} did not take its parameters within {limit:.0f} s"
        change.failure = change.failure or Failure(module, text)
        for replica in change.awaited:
            self._tasks.mark_for_restart(replica)

    def _decide(self, change: _Change) -> None:
        self._shared.timers.cancel(change.timer)
        module, failure = change.event.module, change.failure
        error: StagewiseError | None = None
        if failure is None:
            self._replicas.params[module] = (
                self._replicas.params.get(module, {}) | change.event.params
            )
        else:
            is_bad_input = failure.kind == InputError.__name__
            error = InputError(failure.text) if is_bad_input else ModuleError(failure.text, module)
            # State is worth more than undoing whatever a lone replica did before it raised.
            if not any(stage.head.stateful for stage in change.worker.stages):
                for replica in change.touched:
                    self._tasks.mark_for_restart(replica)
        self._applying = None
        self._replicas.resume_starts()
        self._conclude(change, error)

    def _conclude(self, change: _Change, error: StagewiseError | None) -> None:
        del self.backlog[change]
        self._shared.commands.append(ParamsSet(error))
