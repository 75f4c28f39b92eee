"""Stores a frame's values as they become known, and finds what may happen next.

The rules:
- A stage fires once every source that it reads is known, or is skipped as soon as its condition is
  false or a value that it requires is absent. A stream is known as soon as its source begins.
- A request holds a lease on each of its values until the last stage that reads it has ended.
- A frame with streams gives each output as soon as that is known. Any other gives all at its end.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ..graph import Binding
from ..values import Inline, buffers_of, truth_of
from .routes import list_of
from .state import FIRED, Frame, Vertex
from .streams import Cursor, Stream, Waiter
from .taps import ListReader

if TYPE_CHECKING:
    from .flow import Flow


def first_present(values: dict[str, Any], binding: Binding) -> Any:
    for source in binding:
        if (value := values.get(source)) is not None:
            return value
    return None


def _is_decided(values: dict[str, Any], binding: Binding) -> bool:
    return next((s in values for s in binding if values.get(s, False) is not None), True)


class Unfired:
    """A stage that has cursors, and still waits for other sources."""

    def __init__(self, frame: Frame, vertex: Vertex) -> None:
        self._frame = frame
        self._vertex = vertex
        # By slot and source.
        self.cursors: dict[tuple[int, str], Cursor] = {}

    def waits_for(self) -> Iterable[Waiter]:
        frame, found = self._frame, []
        seen, unvisited = {self._vertex}, [self._vertex]
        while unvisited:
            for source in unvisited.pop().reads:
                producer = frame.route.producers.get(source)
                if source in frame.values:
                    continue
                if run := frame.runs.get(source) or frame.runs.get(producer):
                    found.append(run)
                elif producer and producer not in seen:
                    seen.add(producer)
                    unvisited.append(producer)
        return found


class Frames:
    """The values of all frames."""

    def __init__(self, flow: "Flow") -> None:
        self._flow = flow

    def store(self, frame: Frame, values: Iterable[tuple[str, Any]]) -> None:
        route, waits, flow = frame.route, frame.waits, self._flow
        for source, value in values:
            frame.values[source] = value
            if route.has_streams:
                self._attach_readers(frame, source, value)
            buffers = type(value) is not Inline and buffers_of(value)
            if buffers and frame.readers.setdefault(source, route.readers.get(source, 0)):
                frame.buffers[source] = buffers
                flow.leases.hold(frame.request, buffers)
            for vertex in route.waiters.get(source, ()):
                left = waits[vertex.index] = waits[vertex.index] - 1
                if left == 0:
                    waits[vertex.index] = FIRED
                    flow.pending.append((flow.fire, frame, vertex))
                elif left > 0 and _is_ruled_out(frame, vertex):
                    waits[vertex.index] = FIRED
                    flow.pending.append((flow.skip, frame, vertex))
        if frame.open_outputs:
            self.give_outputs(frame)

    def give_outputs(self, frame: Frame) -> None:
        values, known = frame.values, {}
        for name, binding in list(frame.open_outputs.items()):
            if _is_decided(values, binding):
                known[name] = first_present(values, frame.open_outputs.pop(name))
        if known:
            self._flow.give(frame, known)
            for name in known:
                for cursor in frame.output_cursors.pop(name, ()):
                    cursor.release()

    def inputs_of(self, frame: Frame, vertex: Vertex) -> list[Any]:
        """For a stage that reads streams: each of those is given as its cursor."""
        cursors = frame.unfired.pop(vertex).cursors if vertex in frame.unfired else {}
        inputs = []
        for slot, binding in enumerate(vertex.bindings):
            source = next((s for s in binding if frame.values.get(s) is not None), "")
            inputs.append(cursors.pop((slot, source), None) or frame.values.get(source))
        for unused in cursors.values():
            unused.release()
        return inputs

    def have_read(self, frame: Frame, source: str) -> None:
        left = frame.readers[source] = frame.readers.get(source, frame.route.readers[source]) - 1
        if not left:
            self._flow.leases.drop(frame.request, frame.buffers.pop(source, ()))
            if isinstance(reader := frame.runs.get(source), ListReader):
                reader.abandon()

    def _attach_readers(self, frame: Frame, source: str, value: Any) -> None:
        route, whole = frame.route, list_of(source)
        if whole in route.readers:
            if type(value) is Stream and frame.readers.get(whole) != 0:
                frame.unfinished += 1
                reader = frame.runs[whole] = ListReader(self._flow, frame, whole, value)
                reader.wake()
            else:
                self.store(frame, [(whole, None if type(value) is Stream else value)])
        if type(value) is not Stream:
            return
        for vertex, slot in route.stream_readers.get(source, ()):
            if frame.waits[vertex.index] >= 0:
                unfired = frame.unfired.get(vertex) or Unfired(frame, vertex)
                frame.unfired[vertex] = unfired
                unfired.cursors[slot, source] = Cursor(value, unfired)
        # Until it is decided whether an output is this stream, the elements must be kept.
        for name, binding in frame.open_outputs.items():
            if source in binding:
                frame.output_cursors.setdefault(name, []).append(Cursor(value, frame))


def _is_ruled_out(frame: Frame, vertex: Vertex) -> bool:
    values = frame.values
    if vertex.when and all(source in values for source in vertex.when.binding):
        condition = first_present(values, vertex.when.binding)
        if condition is None or truth_of(condition) is (not vertex.when.expected):
            return True
    return any(
        all(values.get(source, False) is None for source in vertex.bindings[slot])
        for slot in vertex.required
    )
