"""Changes a module's parameters between two requests, in all of its replicas or in none.

The rules:
- A change waits for the earlier requests that need its module. Later requests run until they reach
  that module, and wait there for the change.
- Each replica finishes its tasks, takes the change, and goes on with its other modules.
- If one fails to take it, those that may have are replaced, and start with the old values.
"""

from collections import deque
from collections.abc import Iterator
from functools import partial

from ..errors import (
    InputError,
    ModuleError,
    OverloadedError,
    StagewiseError,
    TooLargeError,
    UnavailableError,
)
from ..values import ELEMENT_BYTES, size_of
from .events import ParamsSet, Send
from .flow import Flow
from .messages import ApplyParams, Failure, ParamsApplied, ParamUpdate
from .replicas import load_limit_s
from .state import ParamChange, Phase, Replica, Request, Shared, WorkerState
from .tasks import Tasks

_STREAM_WAIT_S = 60.0


class ParamChanges:
    """The changes that are not decided yet. A worker applies one at a time."""

    def __init__(
        self,
        shared: Shared,
        flow: Flow,
        tasks: Tasks,
        history: dict[str, list[ParamUpdate]],
    ) -> None:
        self._shared = shared
        self._flow = flow
        self._tasks = tasks
        self._history = history
        self._applying: dict[WorkerState, ParamChange] = {}

    def add(self, change: ParamChange) -> None:
        self._shared.changes.setdefault(change.event.module, deque()).append(change)
        self._limit_wait(change)

    def _limit_wait(self, change: ParamChange) -> None:
        check = partial(self._check_wait, change)
        change.timer = self._shared.timers.add(self._shared.now + _STREAM_WAIT_S, check)

    def _check_wait(self, change: ParamChange) -> None:
        """A stream may never end, and later requests must not wait for ever."""
        if any(each.open_calls or each.blocked for each in self._earlier_readers(change)):
            text = f"open streams held up the change of module {change.event.module!r}"
            self._conclude(change, OverloadedError(f"{text} for {_STREAM_WAIT_S:g} s"))
        else:
            self._limit_wait(change)

    def advance(self) -> None:
        while any(map(self._step, [changes[0] for changes in self._shared.changes.values()])):
            pass

    def on_reply(self, replica: Replica, reply: ParamsApplied) -> None:
        change = self._applying[replica.worker]
        self._shared.timers.cancel(change.asked[replica])
        change.asked[replica] = 0
        change.failure = change.failure or reply.failure
        if reply.changed:
            change.changed.append(replica)
        if replica.phase is Phase.DRAINING:
            self._tasks.resume(replica)

    def on_died(self, replica: Replica, cause: str) -> None:
        change = self._applying.get(replica.worker)
        if change and change.asked.get(replica):
            module = change.event.module
            text = f"the process of module {module!r} {cause} while parameters were being set"
            failure = Failure(module, text) if replica in change.sent else None
            self.on_reply(replica, ParamsApplied(failure, changed=False))

    def _step(self, change: ParamChange) -> bool:
        """Whether the change has been decided."""
        worker = change.worker
        if self._applying.get(worker) is not change:
            if worker in self._applying or any(self._earlier_readers(change)):
                return False
            if refusal := self._refusal(change):
                return self._conclude(change, refusal)
            self._applying[worker] = change
        # A replica that starts meanwhile has the old values, so it is asked as well.
        for replica in [] if change.failure else list(worker.ready):
            if replica not in change.asked:
                self._start_timer(change, replica)
                self._tasks.drain(replica, partial(self._send, change, replica))
        if any(change.asked.values()):
            return False
        if change.failure:
            return self._undo(change, change.failure)
        if not change.changed and (problem := worker.problem):
            return self._conclude(change, UnavailableError(problem))
        if not change.changed or any(r.phase is Phase.STARTING for r in worker.replicas):
            return False
        self._record(change.event.module, change.event.update)
        return self._conclude(change, None)

    def _earlier_readers(self, change: ParamChange) -> Iterator[Request]:
        for request in self._shared.running:
            if request.number > change.after:
                break
            if change.event.module in request.route.modules:
                yield request

    def _refusal(self, change: ParamChange) -> StagewiseError | None:
        module, update = change.event.module, change.event.update
        if not update.incremental:
            return None
        updates = [*self._history.get(module, ()), update]
        size = sum(ELEMENT_BYTES + sum(map(size_of, each.values.values())) for each in updates)
        if size <= self._shared.max_bytes:
            return None
        return TooLargeError(
            f"the incremental changes of module {module!r}, which are kept for new replicas, "
            f"would pass limits.max_memory_mb of {self._shared.max_bytes / (1 << 20):g}"
        )

    def _send(self, change: ParamChange, replica: Replica) -> None:
        if change.failure:
            self.on_reply(replica, ParamsApplied(changed=False))
            return
        change.sent.append(replica)
        self._start_timer(change, replica)
        order = ApplyParams(change.event.module, change.event.update.values)
        self._shared.commands.append(Send(replica.id, order))

    def _start_timer(self, change: ParamChange, replica: Replica) -> None:
        timers, limit = self._shared.timers, load_limit_s(change.worker)
        timers.cancel(change.asked.get(replica, 0))
        give_up = partial(self._give_up, change, replica, limit)
        change.asked[replica] = timers.add(self._shared.now + limit, give_up)

    def _give_up(self, change: ParamChange, replica: Replica, limit: float) -> None:
        calls = (call for task in replica.tasks.values() for call in task.calls)
        # It is still draining, and a call that somebody waits for may take as long as it needs.
        if any(not call.is_withdrawn for call in calls):
            self._start_timer(change, replica)
            return
        module = change.event.module
        text = f"module {module!r} did not take its parameters within {limit:.0f} s"
        change.failure = change.failure or Failure(module, text)
        self._tasks.mark_for_restart(replica)

    def _record(self, module: str, update: ParamUpdate) -> None:
        updates = list(self._history.get(module, ()))
        if updates and not (update.incremental or updates[-1].incremental):
            update = ParamUpdate(updates.pop().values | update.values)
        self._history[module] = [*updates, update]

    def _undo(self, change: ParamChange, failure: Failure) -> bool:
        # State is worth more than undoing whatever a lone replica did before it raised.
        if not any(stage.head.stateful or stage.head.per_session for stage in change.worker.stages):
            for replica in change.changed:
                if replica.phase is Phase.READY:
                    self._tasks.drain(replica, partial(self._tasks.mark_for_restart, replica))
        if failure.kind == InputError.__name__:
            return self._conclude(change, InputError(failure.text))
        return self._conclude(change, ModuleError(failure.text, change.event.module))

    def _conclude(self, change: ParamChange, error: StagewiseError | None) -> bool:
        changes, module = self._shared.changes, change.event.module
        if self._applying.get(change.worker) is change:
            del self._applying[change.worker]
        self._shared.timers.cancel(change.timer)
        changes[module].remove(change)
        if not changes[module]:
            del changes[module]
        self._shared.commands.append(ParamsSet(change.event.id, error))
        for stage in change.worker.stages:
            held, stage.held = stage.held, {}
            for call in held:
                call.frame.request.calls.pop(call, None)
            for call in held:
                self._flow.queues.enqueue(call)
        return True
