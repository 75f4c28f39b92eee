"""Moves requests through their stages.

The rules:
- A stage fires once all stages that it reads from have ended, or is skipped as soon as its
  condition is false or a value that it requires is absent.
- A request holds a lease on each of its values until the last stage that reads it has ended.
- A request finishes once: when its last stage ends, or at its first failure.
- A stateful stage takes requests in the order in which they began.
- One event does a bounded amount of work. The rest is left pending for the next.
"""

from collections import deque
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any

from ..errors import InputError, ModuleError, StagewiseError, UnavailableError
from ..graph import INPUTS, Binding, source_of, split_source
from ..signature import ITEM_SIZES
from ..values import (
    INLINE_BYTES,
    Inline,
    Joined,
    Stored,
    Value,
    buffers_of,
    holds_conditions,
    size_of,
    truth_of,
)
from .batching import classify
from .events import Finish, Send, Store
from .fan_out import FanOut
from .messages import Revoke, Row
from .state import Call, Frame, Phase, Request, Route, Shared, StageState, Vertex

_FIRED = -1
# Pending actions for each event: a few milliseconds' worth.
_ACTIONS_PER_EVENT = 500


def _first_present(values: dict[str, Value | None], binding: Binding) -> Value | None:
    for source in binding:
        if (value := values.get(source)) is not None:
            return value
    return None


def _known_absent(values: dict[str, Value | None], binding: Binding) -> bool:
    return all(values.get(source, False) is None for source in binding)


class Flow:
    """The running requests, and what each may do next."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._ranks = count()
        self.actions_per_event = _ACTIONS_PER_EVENT
        # Consequences wait here instead of on the stack, which a long chain would overflow.
        self.pending: deque[tuple[Callable[[Any, Any], None], object, object]] = deque()
        self.requests: dict[str, Request] = {}

    def admit(self, request: Request) -> None:
        """Takes over the leases on a new request's inputs."""
        self.requests[request.ticket] = request
        for value in request.inputs.values():
            if type(value) is not Inline:
                request.leases.update(dict.fromkeys(buffers_of(value), 1))

    def begin(self, request: Request) -> None:
        self._shared.running[request] = None
        for stage in request.route.stateful:
            stage.order[request] = None
        reserved = tuple(request.leases)
        request.root = self._open(request, request.route, next(self._ranks), request.inputs, None)
        if not self._shared.is_cluster:
            request.inputs = {}
            if reserved:
                self._drop(request, reserved)
        self._enter(request.root)

    def settle(self) -> None:
        pending, left = self.pending, self.actions_per_event
        while pending and left:
            left -= 1
            action, subject, detail = pending.popleft()
            action(subject, detail)

    def deliver(self, call: Call, results: Row) -> None:
        """A call has given its results, whose buffers the caller holds until this returns."""
        frame, fan_out = call.frame, call.fan_out
        if fan_out is None:
            self._end(frame, call.vertex, results)
            return
        for value in results:
            fan_out.leases += (buffers := buffers_of(value))
            self._hold(frame.request, buffers)
        fan_out.add(call.item, results)
        self._feed(frame, (call.vertex, fan_out))

    def enqueue(self, call: Call, *, first: bool = False) -> None:
        stage, request = call.vertex.stage, call.frame.request
        worker = stage.worker
        assert worker is not None
        if request.finished:
            return
        if stage.lost_state:
            error, stage.lost_state = ModuleError(stage.lost_state, stage.head.name), None
            self.finish(request, error)
        elif worker.start_failure and worker.problem:
            self.finish(request, UnavailableError(worker.problem))
        elif self._shared.changes and self._awaits_params(call):
            call.task = None
            request.calls[call] = stage.held[call] = None
        else:
            call.task = None
            request.calls[call] = stage.queue[call] = None
            if first:
                stage.queue.move_to_end(call, last=False)
            worker.waiting[stage] = self._shared.needs_dispatch[worker] = None

    def finish(
        self,
        request: Request,
        error: StagewiseError | None = None,
        outputs: dict[str, Value] | None = None,
    ) -> None:
        if request.finished:
            return
        buffers: tuple[int, ...] = ()
        if request.leases:
            buffers = tuple({b for value in (outputs or {}).values() for b in buffers_of(value)})
            self._shared.pool.retain(buffers)
        self.abandon(request)
        self._shared.commands.append(Finish(request.ticket, outputs or {}, error, buffers))

    def abandon(self, request: Request) -> None:
        """Gives up all that the request holds or waits for, and tells nobody."""
        shared = self._shared
        request.finished = True
        request.root = None
        del self.requests[request.ticket]
        shared.running.pop(request, None)
        if request.timer:
            shared.timers.cancel(request.timer)
        if request.leases:
            held = [buffer for buffer, times in request.leases.items() for _ in range(times)]
            shared.pool.release(held, shared.now)
        if request.calls:
            self._withdraw_calls(request)
        for stage in request.route.stateful:
            self._leave_order(stage, request)

    def _awaits_params(self, call: Call) -> bool:
        return any(
            module in call.vertex.modules and changes[0].after < call.frame.request.number
            for module, changes in self._shared.changes.items()
        )

    def _withdraw_calls(self, request: Request) -> None:
        calls, request.calls = request.calls, {}
        for call in calls:
            stage = call.vertex.stage
            if call in stage.held:
                del stage.held[call]
            elif call.task is None and stage.worker:
                del stage.queue[call]
                self._shared.needs_dispatch[stage.worker] = None
                if not stage.queue:
                    del stage.worker.waiting[stage]
        for task in dict.fromkeys(call.task for call in calls if call.task):
            unwanted = all(call.frame.request.finished for call in task.calls)
            if (
                unwanted
                and task.replica.phase is not Phase.KILLED
                and task.id in task.replica.tasks
            ):
                self._shared.commands.append(Send(task.replica.id, Revoke(task.id)))

    def _open(
        self,
        request: Request,
        route: Route,
        rank: int,
        inputs: dict[str, Value],
        parent: Call | None,
    ) -> Frame:
        frame = Frame(
            request,
            route,
            rank,
            route.presets.copy(),
            route.waits.copy(),
            len(route.vertices),
            parent,
        )
        self._store(frame, inputs.items())
        return frame

    def _enter(self, frame: Frame) -> None:
        if not frame.unfinished:
            self._close(frame)
        for vertex in frame.route.roots:
            frame.waits[vertex.index] = _FIRED
            self.pending.append((self._fire, frame, vertex))

    def _close(self, frame: Frame) -> None:
        bindings = frame.route.outputs
        if frame.parent is None:
            outputs = {}
            for name, binding in bindings.items():
                if (value := _first_present(frame.values, binding)) is not None:
                    outputs[name] = value
            self.finish(frame.request, None, outputs)
            return
        self.deliver(frame.parent, [_first_present(frame.values, b) for b in bindings.values()])
        for buffers in frame.buffers.values():
            self._drop(frame.request, buffers)

    def _store(self, frame: Frame, values: Iterable[tuple[str, Value | None]]) -> None:
        for source, value in values:
            frame.values[source] = value
            if type(value) is Inline:
                continue
            buffers = buffers_of(value)
            if buffers and frame.readers.setdefault(source, frame.route.readers.get(source, 0)):
                frame.buffers[source] = buffers
                self._hold(frame.request, buffers)

    def _fire(self, frame: Frame, vertex: Vertex) -> None:
        if frame.request.finished:
            return
        values, stage = frame.values, vertex.stage
        inputs: Row = []
        is_plain = vertex.is_plain
        for binding in vertex.bindings:
            inputs.append(value := _first_present(values, binding))
            if value is None:
                is_plain = False
        if is_plain:
            self.enqueue(Call(frame, vertex, inputs, frame.rank, self._shared.now))
            return
        runs = True
        if vertex.when:
            condition = _first_present(values, vertex.when.binding)
            if condition is not None and truth_of(condition) is None:
                self._reject(frame, vertex, "needs a bool scalar for `when`", vertex.when.binding)
                return
            runs = condition is not None and truth_of(condition) == vertex.when.expected
        for slot in vertex.required:
            runs = runs and inputs[slot] is not None
        if not runs or (frame.request.is_warmup and stage.head.side_effects):
            self._skip(frame, vertex)
        elif stage.head.stateful and frame.parent is None:
            stage.order[frame.request] = vertex, inputs
            self._run_next_in_order(stage)
        else:
            self._run(frame, vertex, inputs)

    def _run(self, frame: Frame, vertex: Vertex, inputs: Row) -> None:
        if not vertex.stage.head.for_each:
            self._issue(Call(frame, vertex, inputs, frame.rank, self._shared.now))
            return
        try:
            fan_out = FanOut(vertex.stage.stage, vertex.keep, inputs)
        except ValueError as error:
            sources = (
                source for slot in vertex.stage.slots if slot.each for source in slot.binding
            )
            self._reject(frame, vertex, str(error), sources)
        else:
            self._feed(frame, (vertex, fan_out))

    def _feed(self, frame: Frame, subject: tuple[Vertex, FanOut]) -> None:
        """Keeps a window of items under way, each ranked as a new request would be."""
        (vertex, fan_out), request = subject, frame.request
        if request.finished or fan_out.has_ended:
            return
        while fan_out.issued < min(fan_out.total, fan_out.returned + vertex.stage.window):
            item, inputs = fan_out.next_item()
            self._issue(
                Call(frame, vertex, inputs, next(self._ranks), self._shared.now, fan_out, item)
            )
        try:
            if fan_out.collect():
                self.pending.append((self._feed, frame, subject))
            if (results := fan_out.finish()) is None:
                return
        except ValueError as error:
            self._reject(frame, vertex, str(error), ())
            return
        leases = self._consolidate(vertex, results) if vertex.successors else []
        self._end(frame, vertex, results)
        self._shared.pool.release(leases, self._shared.now)
        self._drop(request, tuple(fan_out.leases))

    def _consolidate(self, vertex: Vertex, results: Row) -> list[int]:
        """Moves large gathered tensors into a buffer each, or every call would carry the pieces."""
        shared, leases = self._shared, []
        for column, value in enumerate(results if shared.shares_memory else ()):
            if not isinstance(value, Inline | Joined) or value.dtype not in ITEM_SIZES:
                continue
            if (size := size_of(value)) > INLINE_BYTES and not holds_conditions(
                value.dtype, value.shape
            ):
                leases.append(shared.pool.acquire(vertex.stage.groups[vertex.keep[column]], size))
                shared.commands.append(Store(leases[-1], value))
                results[column] = Stored(value.dtype, value.shape, leases[-1])
        return leases

    def _issue(self, call: Call) -> None:
        vertex = call.vertex
        if vertex.body:
            self.pending.append((self._descend, call, vertex.body))
            return
        if batch := vertex.stage.head.batch:
            classify(call, batch)
        self.enqueue(call)

    def _descend(self, call: Call, body: Route) -> None:
        if call.frame.request.finished:
            return
        pairs = zip(call.vertex.stage.slots, call.inputs, strict=True)
        inputs = {source_of(INPUTS, slot.port): v for slot, v in pairs if v is not None}
        self._enter(self._open(call.frame.request, body, call.rank, inputs, call))

    def _skip(self, frame: Frame, vertex: Vertex) -> None:
        if frame.request.finished:
            return
        for source in vertex.reads:
            # A source that is still to come is counted too: its reader was skipped ahead of it.
            if source not in frame.values:
                self._have_read(frame, source)
        self._end(frame, vertex, [None] * len(vertex.keep))

    def _end(self, frame: Frame, vertex: Vertex, results: Row) -> None:
        self._store(frame, zip(vertex.kept_sources, results))  # noqa: B905 - a keyword is slow
        if frame.buffers:
            for source in vertex.reads:
                if source in frame.buffers:
                    self._have_read(frame, source)
        if vertex.stage.head.stateful and frame.parent is None:
            self._leave_order(vertex.stage, frame.request)
        waits = frame.waits
        for successor in vertex.successors:
            left = waits[successor.index] = waits[successor.index] - 1
            if left == 0:
                waits[successor.index] = _FIRED
                self.pending.append((self._fire, frame, successor))
            elif left > 0 and self._is_ruled_out(frame, successor):
                waits[successor.index] = _FIRED
                self.pending.append((self._skip, frame, successor))
        frame.unfinished -= 1
        if not frame.unfinished:
            self._close(frame)

    def _have_read(self, frame: Frame, source: str) -> None:
        left = frame.readers[source] = frame.readers.get(source, frame.route.readers[source]) - 1
        if not left:
            self._drop(frame.request, frame.buffers.pop(source, ()))

    def _is_ruled_out(self, frame: Frame, vertex: Vertex) -> bool:
        values = frame.values
        if vertex.when and all(source in values for source in vertex.when.binding):
            condition = _first_present(values, vertex.when.binding)
            if condition is None or truth_of(condition) is (not vertex.when.expected):
                return True
        return any(_known_absent(values, vertex.bindings[slot]) for slot in vertex.required)

    def _leave_order(self, stage: StageState, request: Request) -> None:
        stage.order.pop(request, None)
        if stage.active_request is request:
            stage.active_request = None
        self.pending.append((Flow._run_next_in_order, self, stage))

    def _run_next_in_order(self, stage: StageState) -> None:
        while stage.order and stage.active_request is None:
            request, ready = next(iter(stage.order.items()))
            if ready is None or request.root is None:
                return
            del stage.order[request]
            # One call keeps its order in the queue; several must be through before the next's.
            if stage.head.for_each or stage.stage.body:
                stage.active_request = request
            self._run(request.root, *ready)

    def _reject(self, frame: Frame, vertex: Vertex, text: str, sources: Iterable[str]) -> None:
        """Fails the request: as the caller's fault, if the values at fault are its inputs."""
        name = vertex.stage.head.name
        text = f"module {name!r} {text}"
        from_caller = frame.parent is None and {split_source(s)[0] for s in sources} == {INPUTS}
        self.finish(frame.request, InputError(text) if from_caller else ModuleError(text, name))

    def _hold(self, request: Request, buffers: tuple[int, ...]) -> None:
        if buffers and not request.finished:
            self._shared.pool.retain(buffers)
            for buffer in buffers:
                request.leases[buffer] = request.leases.get(buffer, 0) + 1

    def _drop(self, request: Request, buffers: tuple[int, ...]) -> None:
        if buffers and not request.finished:
            self._shared.pool.release(buffers, self._shared.now)
            for buffer in buffers:
                request.leases[buffer] -= 1
