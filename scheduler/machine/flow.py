"""Moves requests through their stages.

The rules:
- A stage that fires makes a call, a `FanOut` of calls, or an `OpenCall`. The call of a nested
  pipeline runs in a frame of its own.
- A request finishes once: when its last stage ends, or at its first failure. For a caller who
  streams, a stream's failure waits for the elements that came before it.
- One event does a bounded amount of work. The rest is left pending for the next.
"""

from collections import deque
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any

from ..errors import InputError, ModuleError, StagewiseError, TooLargeError
from ..graph import INPUTS, source_of, split_source
from ..values import Inline, TensorList, Value, buffers_of, truth_of
from .batching import classify
from .events import Finish
from .fan_out import FanOut
from .frames import Frames, first_present
from .gather import Gathering
from .lanes import Lanes
from .leases import Leases
from .messages import Row
from .open_calls import OpenCall
from .queues import Queues
from .runs import Run
from .state import FIRED, Call, Frame, Replica, Request, Route, Shared, Vertex
from .streams import Cursor, Stream
from .taps import Chunks, ClientReader

# Pending actions for each event: a few milliseconds' worth.
_ACTIONS_PER_EVENT = 500

Action = tuple[Callable[[Any, Any], None], object, object]


class Flow:
    """The running requests, and what each may do next."""

    # Set by `Tasks`: has the replica close one of the call's attempts, by its id.
    send_close: Callable[[Replica, Call, int], None]

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self.new_id = count(1).__next__
        self.actions_per_event = _ACTIONS_PER_EVENT
        # Consequences wait here instead of on the stack, which a long chain would overflow.
        self.pending: deque[Action] = deque()
        # Those that must follow the commands of the event in hand.
        self.next_event: list[Action] = []
        self.requests: dict[str, Request] = {}
        self.leases = Leases(shared)
        self.queues = Queues(shared, self.finish)
        self.lanes = Lanes(self, shared, self._run)
        self._frames = Frames(self)
        self.gathered_bytes = 0

    def settle(self) -> None:
        pending, left = self.pending, self.actions_per_event
        while pending and left:
            left -= 1
            action, subject, detail = pending.popleft()
            action(subject, detail)

    # A request's beginning and end.

    def admit(self, request: Request) -> None:
        """Takes over the leases on a new request's inputs."""
        self.requests[request.ticket] = request
        for value in request.inputs.values():
            if type(value) is not Inline:
                request.leases.update(dict.fromkeys(buffers_of(value), 1))

    def begin(self, request: Request) -> None:
        self._shared.running[request] = None
        if request.route.ordered:
            self.lanes.join(request)
        if request.route.gives_early:
            request.chunks = Chunks(self, self._shared, request)
        reserved = tuple(request.leases)
        request.root = frame = _new_frame(request, request.route, self.new_id(), None)
        self._enter(frame, request.inputs)
        if not self._shared.is_cluster:
            request.inputs = {}
            if reserved:
                self.leases.drop(request, reserved)

    def finish(
        self,
        request: Request,
        error: StagewiseError | None = None,
        outputs: dict[str, Value] | None = None,
    ) -> None:
        if request.finished:
            return
        if request.state and not error and (error := self.lanes.commit(request)):
            outputs = None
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
        self.gathered_bytes -= request.gathered_bytes
        if request.timer:
            shared.timers.cancel(request.timer)
        if request.chunks:
            shared.timers.cancel(request.chunks.timer)
        if request.leases:
            self.leases.drop_request(request)
        if request.calls:
            self.queues.withdraw(request.calls)
        while request.open_calls:
            next(iter(request.open_calls)).close()
        if request.lanes:
            self.lanes.leave_all(request)

    # Failures.

    def fail(self, call: Call, error: StagewiseError) -> None:
        """The call will give no result."""
        if call.is_withdrawn:
            return
        call.is_withdrawn = True
        call.frame.request.calls.pop(call, None)
        if not (call.owner and call.owner.take_error(call, error)):
            self.fail_frame(call.frame, error)

    def fail_frame(
        self, frame: Frame, error: StagewiseError, *, after_elements: bool = False
    ) -> None:
        while parent := frame.parent:
            if parent.owner and parent.owner.take_error(parent, error):
                return
            frame = parent.frame
        request = frame.request
        if after_elements and request.chunks:
            request.failure = request.failure or error
            self.pending.append((Flow.review, self, request))
        else:
            self.finish(request, error)

    def review(self, request: Request) -> None:
        """After a run's step: a blocked source may now be awaited, or a failure be due."""
        for channel in list(request.blocked):
            if channel.source.is_unblocked():
                channel.source.wake()
        cursors = (cursor for channel in request.failed_channels for cursor in channel.cursors)
        if request.failure and not any(cursor.is_draining() for cursor in cursors):
            self.finish(request, request.failure)

    def mistake(
        self, frame: Frame, vertex: Vertex, text: str, sources: Iterable[str]
    ) -> StagewiseError:
        """The caller's fault, if the values at fault are its inputs."""
        name = vertex.stage.head.name
        text = f"module {name!r} {text}"
        from_caller = frame.parent is None and {split_source(s)[0] for s in sources} == {INPUTS}
        return InputError(text) if from_caller else ModuleError(text, name)

    def count_gathered(self, request: Request, size: int) -> None:
        """Past the limit, the request that has gathered most fails."""
        if request.finished:
            return
        request.gathered_bytes += size
        self.gathered_bytes += size
        if size > 0 and self.gathered_bytes > self._shared.max_bytes:
            largest = max(self._shared.running, key=lambda each: each.gathered_bytes)
            text = (
                f"the elements of streams that are kept for a later reader reached "
                f"limits.max_memory_mb of {self._shared.max_bytes / (1 << 20):g}; "
                "read a long stream with `stream`, `for_each` or `iterate`"
            )
            self.finish(largest, TooLargeError(text))

    # Stages.

    def fire(self, frame: Frame, vertex: Vertex) -> None:
        request = frame.request
        if request.finished:
            return
        values, head = frame.values, vertex.stage.head
        if frame.unfired:
            inputs = self._frames.inputs_of(frame, vertex)
        else:
            inputs = [first_present(values, binding) for binding in vertex.bindings]
        runs = not (request.is_warmup and head.side_effects)
        for slot in vertex.required:
            runs = runs and inputs[slot] is not None
        if runs and vertex.is_plain:
            self.queues.enqueue(Call(frame, vertex, inputs, frame.rank, self._shared.now))
            return
        if vertex.when:
            condition = first_present(values, vertex.when.binding)
            if condition is not None and truth_of(condition) is None:
                text = "needs a bool scalar for `when`"
                self.fail_frame(frame, self.mistake(frame, vertex, text, vertex.when.binding))
                return
            runs = runs and condition is not None and truth_of(condition) == vertex.when.expected
        if not runs:
            _release_cursors(inputs)
            self.skip(frame, vertex)
        elif frame.parent is None and vertex.stage in request.lanes:
            self.lanes.arrive(request, vertex, inputs)
        else:
            self._run(frame, vertex, inputs)

    def skip(self, frame: Frame, vertex: Vertex) -> None:
        if frame.request.finished:
            return
        if vertex in frame.unfired:
            _release_cursors(frame.unfired.pop(vertex).cursors.values())
        for source in vertex.reads:
            # A source that is still to come is counted too: its reader was skipped ahead of it.
            if source not in frame.values:
                self._frames.have_read(frame, source)
        if frame.parent is None:
            self.lanes.leave(frame.request, vertex.stage)
        self.end(frame, vertex, [None] * len(vertex.keep))

    def new_call(self, frame: Frame, vertex: Vertex, inputs: Row, owner: Run, item: int) -> Call:
        """Ranked as a new request would be."""
        return Call(frame, vertex, inputs, self.new_id(), self._shared.now, owner, item)

    def issue(self, call: Call) -> None:
        vertex, head = call.vertex, call.vertex.stage.head
        if head.state:
            self.lanes.fill_state(call)
        if vertex.body:
            self.pending.append((self._descend, call, vertex.body))
        elif vertex.stage.stays_open:
            self._open_call(call)
        else:
            if head.batch:
                classify(call, head.batch)
            self.queues.enqueue(call)

    def deliver(self, call: Call, results: Row) -> None:
        """A call has given its results, whose buffers the caller holds until this returns."""
        if call.vertex.state_columns:
            self.lanes.take_state(call, results)
        if type(call.owner) is FanOut:
            call.owner.deliver(call, results)
        else:
            self.end(call.frame, call.vertex, results)

    def end(self, frame: Frame, vertex: Vertex, results: Row) -> None:
        values: Iterable[tuple[str, Any]] = zip(vertex.kept_sources, results)  # noqa: B905 - slow
        if vertex in frame.runs:
            del frame.runs[vertex]
            values = [entry for entry in values if entry[0] not in frame.values]
        self._frames.store(frame, values)
        if frame.buffers:
            for source in vertex.reads:
                if source in frame.buffers:
                    self._frames.have_read(frame, source)
        if frame.parent is None and frame.request.lanes and not vertex.stage.head.keeps_state:
            self.lanes.leave(frame.request, vertex.stage)
        self._count_down(frame)

    def end_gathered(self, frame: Frame, vertex: Vertex, gathering: Gathering) -> None:
        try:
            results, buffers = gathering.finish(self._shared, frame.request.ticket)
        except ValueError as error:
            self.fail_frame(frame, self.mistake(frame, vertex, str(error), ()))
            return
        self.leases.hold(frame.request, tuple(buffers))
        self._shared.pool.release(buffers, self._shared.now)
        ending = vertex, results, (*buffers, *gathering.buffers)
        if buffers:
            # Nothing may read them until it is known that they were written.
            self.next_event.append((self._end_and_drop, frame, ending))
        else:
            self._end_and_drop(frame, ending)

    def _end_and_drop(self, frame: Frame, ending: tuple[Vertex, Row, tuple[int, ...]]) -> None:
        if not frame.request.finished:
            self.end(frame, *ending[:2])
            self.leases.drop(frame.request, ending[2])

    def end_reader(self, frame: Frame, source: str | None, value: TensorList | None) -> None:
        """A stream has been read to its end: into the list `source`, or by the caller."""
        if source:
            del frame.runs[source]
            self._frames.store(frame, [(source, value)])
        self._count_down(frame)

    def give(self, frame: Frame, outputs: dict[str, Any]) -> None:
        """Some outputs of a frame with streams have become known."""
        streams = {name: value for name, value in outputs.items() if type(value) is Stream}
        call, chunks = frame.parent, frame.request.chunks
        if call is None:
            assert chunks is not None
            whole = {n: v for n, v in outputs.items() if v is not None and n not in streams}
            chunks.send_whole(whole, frame.route.stream_outputs)
            if streams:
                frame.unfinished += 1
                ClientReader(self, frame, chunks, streams).wake()
            return
        columns = {name: column for column, name in enumerate(frame.route.outputs)}
        if type(call.owner) is FanOut:
            call.owner.follow(call, frame, {columns[name]: v for name, v in streams.items()})
        else:
            sources = call.vertex.kept_sources
            self._frames.store(call.frame, [(sources[columns[n]], v) for n, v in outputs.items()])

    def _run(self, frame: Frame, vertex: Vertex, inputs: list[Any]) -> None:
        if not vertex.stage.head.for_each:
            self.issue(Call(frame, vertex, inputs, frame.rank, self._shared.now))
            return
        try:
            self._start(frame, vertex, FanOut(self, frame, vertex, inputs))
        except ValueError as error:
            sources = (s for slot in vertex.stage.slots if slot.each for s in slot.binding)
            self.fail_frame(frame, self.mistake(frame, vertex, str(error), sources))

    def _open_call(self, call: Call) -> None:
        frame, vertex = call.frame, call.vertex
        try:
            run = OpenCall(self, self._shared, call)
        except ValueError as error:
            head = vertex.stage.head
            sources = (source for port in head.iterate for source in head.inputs[port])
            self.fail(call, self.mistake(frame, vertex, str(error), sources))
            return
        if type(call.owner) is FanOut:
            columns = vertex.streams if run.channel else ()
            call.owner.follow(
                call, run, {at: Stream(run.channel, at) for at in columns if run.channel}
            )
            run.wake()
        else:
            self._start(frame, vertex, run)

    def _start(self, frame: Frame, vertex: Vertex, run: Run) -> None:
        frame.runs[vertex] = run
        if channel := run.channel:
            streams = [(vertex.kept_sources[at], Stream(channel, at)) for at in vertex.streams]
            self._frames.store(frame, streams)
        run.wake()

    # Frames.

    def _descend(self, call: Call, body: Route) -> None:
        if call.frame.request.finished:
            return
        frame = _new_frame(call.frame.request, body, call.rank, call)
        if body.has_streams and call.owner is None:
            call.frame.runs[call.vertex] = frame
        inputs: list[Any] = call.inputs
        given = {
            source_of(INPUTS, slot.port): value.stream if type(value) is Cursor else value
            for slot, value in zip(call.vertex.stage.slots, inputs, strict=True)
            if value is not None
        }
        self._enter(frame, given)
        _release_cursors(inputs)

    def _enter(self, frame: Frame, inputs: dict[str, Any]) -> None:
        route = frame.route
        frame.values = route.presets | inputs
        if route.gives_early:
            frame.open_outputs = dict(route.outputs)
        # A stream that is absent has readers to tell as well.
        self._frames.store(frame, (route.presets | inputs if route.has_streams else inputs).items())
        for vertex in route.roots:
            frame.waits[vertex.index] = FIRED
            self.pending.append((self.fire, frame, vertex))
        self._count_down(frame)

    def _count_down(self, frame: Frame) -> None:
        frame.unfinished -= 1
        if frame.unfinished or frame.request.finished:
            return
        route, values = frame.route, frame.values
        if frame.parent is None:
            outputs = {}
            for name, binding in route.outputs.items() if not route.gives_early else ():
                if (value := first_present(values, binding)) is not None:
                    outputs[name] = value
            self.finish(frame.request, frame.request.failure, outputs)
            return
        results = [first_present(values, binding) for binding in route.outputs.values()]
        self.deliver(frame.parent, [None if type(v) is Stream else v for v in results])
        for buffers in frame.buffers.values():
            self.leases.drop(frame.request, buffers)


def _new_frame(request: Request, route: Route, rank: int, parent: Call | None) -> Frame:
    # One more than its stages, so that it cannot end while it is being entered.
    return Frame(request, route, rank, {}, route.waits.copy(), len(route.vertices) + 1, parent)


def _release_cursors(values: Iterable[Any]) -> None:
    for value in values:
        if type(value) is Cursor:
            value.release()
