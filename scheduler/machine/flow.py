"""Moves requests through their stages.

The rules:
- A stage fires once all stages that it reads from have ended, or is skipped as soon as its
  condition is false or a value that it requires is absent.
- A request holds a lease on each of its values until the last stage that reads it has ended.
- A request finishes once: when its last stage ends, or at its first failure.
- A stateful stage takes requests in the order in which they began.
"""

from collections import deque
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any

from ..errors import InputError, ModuleError, StagewiseError, UnavailableError
from ..graph import INPUTS, Binding, source_of, split_source
from ..signature import ITEM_SIZES
from ..values import INLINE_BYTES, Inline, Joined, Stored, Value, buffers_of, size_of, truth_of
from .batching import classify
from .events import Finish, Send, Store
from .messages import Revoke, Row
from .spreads import gather, spread_over
from .state import Call, Frame, Node, Phase, Request, Route, Shared, Spread, StageState

_FIRED = -1


def _first_present(values: dict[str, Value | None], binding: Binding) -> Value | None:
    for source in binding:
        if (value := values.get(source)) is not None:
            return value
    return None


def _known_absent(values: dict[str, Value | None], binding: Binding) -> bool:
    return all(values.get(source, False) is None for source in binding)


class Flow:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._ranks = count()
        # Consequences wait here instead of on the stack, which a long chain would overflow.
        self._agenda: deque[tuple[Callable[[Any, Any], None], object, object]] = deque()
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
            stage.turns[request] = None
        reserved = tuple(request.leases)
        request.root = self._open(request, request.route, next(self._ranks), request.inputs, None)
        if not self._shared.is_cluster:
            request.inputs = {}
            if reserved:
                self._drop(request, reserved)
        self._enter(request.root)

    def settle(self) -> None:
        """Follows up all that the event in hand has set in motion."""
        while self._agenda:
            action, subject, detail = self._agenda.popleft()
            action(subject, detail)

    def deliver(self, call: Call, results: Row) -> None:
        """A call has given its results, whose buffers the caller holds until this returns."""
        frame, spread = call.frame, call.spread
        if spread is None:
            self._end(frame, call.node, results)
            return
        for value in results:
            self._hold(frame.request, buffers_of(value))
        spread.results[call.item] = results
        spread.returned += 1
        self._feed(frame, call.node, spread)

    def enqueue(self, call: Call, *, first: bool = False) -> None:
        stage, request = call.node.stage, call.frame.request
        worker = stage.worker
        assert worker is not None
        if request.finished:
            return
        if stage.lost_state:
            error, stage.lost_state = ModuleError(stage.lost_state, stage.head.name), None
            self.finish(request, error)
        elif worker.start_failure and worker.problem:
            self.finish(request, UnavailableError(worker.problem))
        else:
            call.task = None
            request.calls[call] = stage.queue[call] = None
            if first:
                stage.queue.move_to_end(call, last=False)
            worker.waiting[stage] = self._shared.stirred[worker] = None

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
            self._pass_turn(stage, request)

    def _withdraw_calls(self, request: Request) -> None:
        calls, request.calls = request.calls, {}
        for call in calls:
            stage = call.node.stage
            if call.task is None and stage.worker:
                del stage.queue[call]
                self._shared.stirred[stage.worker] = None
                if not stage.queue:
                    del stage.worker.waiting[stage]
        for task in dict.fromkeys(call.task for call in calls if call.task):
            unwanted = all(call.frame.request.finished for call in task.calls)
            if unwanted and task.replica.phase is Phase.READY and task.id in task.replica.tasks:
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
            request, route, rank, route.presets.copy(), route.waits.copy(), len(route.nodes), parent
        )
        self._store(frame, inputs.items())
        return frame

    def _enter(self, frame: Frame) -> None:
        if not frame.unfinished:
            self._close(frame)
        for node in frame.route.roots:
            frame.waits[node.index] = _FIRED
            self._agenda.append((self._fire, frame, node))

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

    def _fire(self, frame: Frame, node: Node) -> None:
        if frame.request.finished:
            return
        values, stage = frame.values, node.stage
        inputs: Row = []
        is_plain = node.is_plain
        for binding in node.bindings:
            inputs.append(value := _first_present(values, binding))
            if value is None:
                is_plain = False
        if is_plain:
            self.enqueue(Call(frame, node, inputs, frame.rank, self._shared.now))
            return
        runs = True
        if node.when:
            condition = _first_present(values, node.when.binding)
            if condition is not None and truth_of(condition) is None:
                self._reject(frame, node, "needs a bool scalar for `when`", node.when.binding)
                return
            runs = condition is not None and truth_of(condition) == node.when.expected
        for slot in node.required:
            runs = runs and inputs[slot] is not None
        if not runs or (frame.request.is_rehearsal and stage.head.side_effects):
            self._skip(frame, node)
        elif stage.head.stateful and frame.parent is None:
            stage.turns[frame.request] = node, inputs
            self._next_turn(stage)
        else:
            self._run(frame, node, inputs)

    def _run(self, frame: Frame, node: Node, inputs: Row) -> None:
        if not node.stage.head.for_each:
            self._issue(Call(frame, node, inputs, frame.rank, self._shared.now))
            return
        try:
            spread = spread_over(node, inputs)
        except ValueError as error:
            sources = (source for slot in node.stage.slots if slot.each for source in slot.binding)
            self._reject(frame, node, str(error), sources)
        else:
            self._feed(frame, node, spread)

    def _feed(self, frame: Frame, node: Node, spread: Spread) -> None:
        """Keeps a window of items under way, each ranked as a new request would be."""
        request, total = frame.request, len(spread.results)
        while spread.issued < min(total, spread.returned + node.stage.window):
            inputs, rank = next(spread.items), next(self._ranks)
            spread.issued += 1
            self._issue(
                Call(frame, node, inputs, rank, self._shared.now, spread, spread.issued - 1)
            )
        if spread.returned < total:
            return
        try:
            results = gather(node, spread)
        except ValueError as error:
            self._reject(frame, node, str(error), ())
            return
        leases = self._consolidate(node, results) if node.successors else []
        self._end(frame, node, results)
        self._shared.pool.release(leases, self._shared.now)
        for row in spread.results:
            for value in row:
                self._drop(request, buffers_of(value))

    def _consolidate(self, node: Node, results: Row) -> list[int]:
        """Moves large gathered tensors into a buffer each, or every call would carry the pieces."""
        shared, leases = self._shared, []
        for column, value in enumerate(results if shared.shares_memory else ()):
            if not isinstance(value, Inline | Joined) or value.dtype not in ITEM_SIZES:
                continue
            if (size := size_of(value)) > INLINE_BYTES:
                leases.append(shared.pool.acquire(node.stage.groups[node.keep[column]], size))
                shared.commands.append(Store(leases[-1], value))
                results[column] = Stored(value.dtype, value.shape, leases[-1])
        return leases

    def _issue(self, call: Call) -> None:
        node = call.node
        if node.body:
            self._agenda.append((self._descend, call, node.body))
            return
        if batch := node.stage.head.batch:
            classify(call, batch)
        self.enqueue(call)

    def _descend(self, call: Call, body: Route) -> None:
        if call.frame.request.finished:
            return
        pairs = zip(call.node.stage.slots, call.inputs, strict=True)
        inputs = {source_of(INPUTS, slot.port): v for slot, v in pairs if v is not None}
        self._enter(self._open(call.frame.request, body, call.rank, inputs, call))

    def _skip(self, frame: Frame, node: Node) -> None:
        if frame.request.finished:
            return
        for source in node.reads:
            # A source that is still to come is counted too: its reader was skipped ahead of it.
            if source not in frame.values:
                self._have_read(frame, source)
        self._end(frame, node, [None] * len(node.keep))

    def _end(self, frame: Frame, node: Node, results: Row) -> None:
        self._store(frame, zip(node.kept_sources, results))  # noqa: B905 - a keyword is slow
        if frame.buffers:
            for source in node.reads:
                if source in frame.buffers:
                    self._have_read(frame, source)
        if node.stage.head.stateful and frame.parent is None:
            self._pass_turn(node.stage, frame.request)
        waits = frame.waits
        for successor in node.successors:
            left = waits[successor.index] = waits[successor.index] - 1
            if left == 0:
                waits[successor.index] = _FIRED
                self._agenda.append((self._fire, frame, successor))
            elif left > 0 and self._is_ruled_out(frame, successor):
                waits[successor.index] = _FIRED
                self._agenda.append((self._skip, frame, successor))
        frame.unfinished -= 1
        if not frame.unfinished:
            self._close(frame)

    def _have_read(self, frame: Frame, source: str) -> None:
        left = frame.readers[source] = frame.readers.get(source, frame.route.readers[source]) - 1
        if not left:
            self._drop(frame.request, frame.buffers.pop(source, ()))

    def _is_ruled_out(self, frame: Frame, node: Node) -> bool:
        values = frame.values
        if node.when and all(source in values for source in node.when.binding):
            condition = _first_present(values, node.when.binding)
            if condition is None or truth_of(condition) is (not node.when.expected):
                return True
        return any(_known_absent(values, node.bindings[slot]) for slot in node.required)

    def _pass_turn(self, stage: StageState, request: Request) -> None:
        stage.turns.pop(request, None)
        if stage.turn_holder is request:
            stage.turn_holder = None
        self._agenda.append((Flow._next_turn, self, stage))

    def _next_turn(self, stage: StageState) -> None:
        while stage.turns and stage.turn_holder is None:
            request, turn = next(iter(stage.turns.items()))
            if turn is None or request.root is None:
                return
            del stage.turns[request]
            # One call keeps its place in the queue; several must be through before the next's.
            if stage.head.for_each or stage.stage.body:
                stage.turn_holder = request
            self._run(request.root, *turn)

    def _reject(self, frame: Frame, node: Node, text: str, sources: Iterable[str]) -> None:
        """Fails the request: as the caller's fault, if the values at fault are its inputs."""
        name = node.stage.head.name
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
