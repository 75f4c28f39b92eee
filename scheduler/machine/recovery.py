"""Computes again what was lost with a node of a cluster.

The rules:
- A request that needs a lost buffer starts over from its inputs, and keeps its rank.
- If a module with side effects has been called for it, or its caller has had a chunk, it fails
  instead.
- The other calls of the task that found the loss go back to the queue unmarked.
"""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from ..errors import ModuleError, UnavailableError
from ..values import buffers_of
from .flow import Flow
from .messages import InputsLost
from .state import Lane, Replica, Request, Shared
from .tasks import Tasks

# A request that itself brings nodes down must not go round the whole cluster.
MAX_RESTARTS = 5

_T = TypeVar("_T")


class Recovery:
    """Handles a task's finding that its inputs are lost."""

    def __init__(
        self, shared: Shared, flow: Flow, tasks: Tasks, expire: Callable[[Request], None]
    ) -> None:
        self._shared = shared
        self._flow = flow
        self._tasks = tasks
        self._expire = expire

    def on_reply(self, replica: Replica, loss: InputsLost) -> None:
        task = replica.tasks.pop(loss.task)
        calls, head = task.calls, task.stage.head
        for call in reversed(calls):
            if head.side_effects:
                call.frame.request.acted_on_by[head.name] -= 1
            self._flow.queues.enqueue(call, first=True)
        for call in calls:
            needed = (buffer for value in call.inputs for buffer in buffers_of(value))
            if not call.is_withdrawn and not set(loss.buffers).isdisjoint(needed):
                self._recover(call.frame.request, head.name)
        self._tasks.move_on(task)

    def _recover(self, request: Request, reader: str) -> None:
        text = f"an input of module {reader!r} was lost with its node"
        if module := next((name for name, calls in request.acted_on_by.items() if calls), None):
            reason = f"module {module!r} has side effects, so the request is not run again"
            self._flow.finish(request, ModuleError(f"{text}; {reason}", module))
        elif request.chunks and request.chunks.sent:
            reason = "its caller has had chunks, so the request is not run again"
            self._flow.finish(request, UnavailableError(f"{text}; {reason}"))
        elif request.restarts >= MAX_RESTARTS:
            reason = f"the request was run {request.restarts + 1} times"
            self._flow.finish(request, UnavailableError(f"{text}; {reason}"))
        else:
            self._start_over(request)

    def _start_over(self, old: Request) -> None:
        """As a new request, so that whatever is still under way for the old one is ignored."""
        shared, flow = self._shared, self._flow
        new = Request(old.ticket, old.route, old.inputs, old.deadline, old.is_warmup, old.number)
        new.restarts, new.session = old.restarts + 1, old.session
        new.ends_session = old.ends_session
        shared.pool.retain({b for value in old.inputs.values() for b in buffers_of(value)})
        for lane in old.lanes.values():
            _restore_order(lane, old)
            _succeed(lane.order, old, new)
        _succeed(shared.running, old, new)
        flow.abandon(old)
        flow.admit(new)
        if new.deadline is not None:
            new.timer = shared.timers.add(new.deadline, partial(self._expire, new))
        flow.begin(new)


def _restore_order(lane: Lane, request: Request) -> None:
    """Makes the calls that are queued behind the request's wait for it once more."""
    stage = lane.stage
    if lane.active is request:
        lane.order[request] = None
        lane.order.move_to_end(request, last=False)
    elif (
        stage.worker
        and stage.is_ordered_by_queue
        and any(call.frame.request is request for call in stage.queue)
    ):
        for call in reversed(stage.queue):
            waiting = call.frame.request
            del waiting.calls[call]
            lane.order[waiting] = call.vertex, call.inputs
            lane.order.move_to_end(waiting, last=False)
        stage.queue.clear()
        del stage.worker.waiting[stage]


def _succeed(line: OrderedDict[Request, _T | None], old: Request, new: Request) -> None:
    if old in line:
        entries = [(new, None) if entry[0] is old else entry for entry in line.items()]
        line.clear()
        line.update(entries)
