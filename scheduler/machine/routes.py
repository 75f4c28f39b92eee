"""Compiles a plan into what the machine walks for every request."""

from collections import Counter
from collections.abc import Iterator
from itertools import count

from ..graph import INPUTS, Binding, source_of
from ..plan import Block, Plan, Slot
from ..values import Value
from .state import Route, StageState, Vertex, WorkerState

# With `pad`, lengths can only be matched from a choice of several batches' worth.
_PAD_CHOICE = 4


def list_of(stream: str) -> str:
    """The source that holds a stream's elements as a list, once it has ended."""
    return f"{stream}\0list"


def build_stages(plan: Plan, workers: dict[str, WorkerState]) -> list[StageState]:
    """The root block's stages, numbered as `Block.walk` does."""
    return _build_block(plan, plan.root, workers, count())


def _build_block(
    plan: Plan, block: Block, workers: dict[str, WorkerState], numbers: Iterator[int]
) -> list[StageState]:
    states = []
    for stage in block.stages:
        worker, head = workers[stage.worker] if stage.worker is not None else None, stage.head
        groups = tuple(plan.storage.get(source, -1) for source in stage.writes)
        state = StageState(
            next(numbers), stage, stage.name, head, stage.slots(), groups, worker, []
        )
        state.stays_open = bool(head.signature.yields or head.iterate)
        state.is_ordered_by_queue = not (
            head.for_each or stage.body or state.stays_open or head.needs_session
        )
        if stage.body:
            state.body = _build_block(plan, stage.body, workers, numbers)
            for inner in state.body:
                inner.outer = state
            state.window = max((inner.window for inner in state.body), default=1) + len(state.body)
        elif worker:
            worker.stages.append(state)
            if head.batch:
                state.max_overtakes = head.batch.max_size * (_PAD_CHOICE if head.batch.pad else 1)
            state.window = 2 * worker.size * head.calls_at_once * max(2, state.max_overtakes)
        if head.needs_session or (head.stateful and (stage.body or state.stays_open)):
            state.window = 1
        states.append(state)
    return states


def build_route(
    block: Block, stages: list[StageState], window: int, outputs: tuple[str, ...], streams: bool
) -> Route:
    """`streams` is whether the outputs are wanted as they come, or streams as lists."""
    builder = _Builder(block, window)
    bindings = {name: block.outputs[name] for name in outputs}
    stream_outputs = {name for name, b in bindings.items() if not builder.streams.isdisjoint(b)}
    if not streams:
        bindings = {name: builder.whole(binding) for name, binding in bindings.items()}
    builder.note_reads({source: None for binding in bindings.values() for source in binding})
    vertices = [vertex for state in reversed(stages) if (vertex := builder.vertex(state))][::-1]

    producers = {source: vertex for vertex in vertices for source in vertex.kept_sources}
    producers |= {list_of(s): vertex for s, vertex in producers.items() if s in builder.streams}
    late = producers.keys() | set(map(list_of, builder.streams))
    waiters: dict[str, list[Vertex]] = {}
    for index, vertex in enumerate(vertices):
        vertex.index = index
        for source in filter(late.__contains__, vertex.reads):
            waiters.setdefault(source, []).append(vertex)
    for vertex in vertices:
        vertex.has_readers = any(source in waiters for source in vertex.kept_sources)
    waits = [sum(source in late for source in vertex.reads) for vertex in vertices]

    presets: dict[str, Value | None] = {source_of(INPUTS, name): None for name in block.inputs}
    return Route(
        vertices=vertices,
        roots=[vertex for vertex in vertices if not waits[vertex.index]],
        ordered=[v.stage for v in vertices if v.stage.head.stateful or v.stage.head.needs_session],
        waits=waits,
        waiters=waiters,
        producers=producers,
        stream_readers=builder.stream_readers,
        readers=dict(builder.readers),
        presets=presets | block.defaults,
        outputs=bindings,
        stream_outputs=stream_outputs,
        modules=frozenset().union(*(vertex.modules for vertex in vertices)),
        has_streams=bool(builder.streams) or any(v.stage.stays_open for v in vertices),
        gives_early=streams,
    )


class _Builder:
    """Takes a block's stages from the last to the first, and keeps those that something needs."""

    def __init__(self, block: Block, window: int) -> None:
        self._window = window
        self._absent = set(block.sources_that_can_be_absent())
        self.streams = block.streams()
        self.readers: Counter[str] = Counter()
        self.stream_readers: dict[str, list[tuple[Vertex, int]]] = {}
        # For each stream, the largest batch of its readers.
        self._batches: Counter[str] = Counter()

    def whole(self, binding: Binding) -> Binding:
        return tuple(list_of(source) if source in self.streams else source for source in binding)

    def note_reads(self, sources: dict[str, None]) -> None:
        self.readers.update(sources.keys())

    def is_read(self, source: str) -> bool:
        return source in self.readers or list_of(source) in self.readers

    def vertex(self, state: StageState) -> Vertex | None:
        stage, head = state.stage, state.head
        state_of = {source_of(head.name, each.output): port for port, each in head.state.items()}
        kept = {at: s for at, s in enumerate(stage.writes) if self.is_read(s) or s in state_of}
        steps = stage.steps_for(set(kept.values()))
        if not steps:
            return None
        sources = list(kept.values())
        streams = tuple(column for column, source in enumerate(sources) if source in self.streams)
        # A batch's results need room too, or it would never fill.
        window = max(self._window, _largest_batch(state), *(self._batches[s] for s in sources))
        body, flat = None, streams if head.signature.yields else ()
        if stage.body:
            ports = tuple(list(stage.steps[0].outputs)[at] for at in kept)
            inner = stage.body.streams()
            flat = tuple(
                at for at, p in enumerate(ports) if inner.intersection(stage.body.outputs[p])
            )
            body = build_route(stage.body, state.body, window, ports, bool(flat))
            used = {slot.binding for slot in state.slots if self._counts(slot, body)}
        else:
            used = {binding for step in steps for binding in step.module.inputs.values()}
        bindings = [slot.binding if slot.binding in used else () for slot in state.slots]
        cursors = [at for at, slot in enumerate(state.slots) if _reads_elements(state, slot)]
        bindings = [b if at in cursors else self.whole(b) for at, b in enumerate(bindings)]
        condition = head.when.binding if head.when else ()
        reads = dict.fromkeys(source for binding in (*bindings, condition) for source in binding)
        has_rule = head.when or body or head.for_each or head.batch or head.side_effects
        vertex = Vertex(
            index=0,
            stage=state,
            bindings=tuple(bindings),
            required=tuple(
                i for i, s in enumerate(state.slots) if s.required and s.binding in used
            ),
            when=head.when,
            reads=tuple(reads),
            keep=tuple(kept),
            kept_sources=tuple(sources),
            body=body,
            is_plain=not (has_rule or head.state or state.stays_open),
            modules=body.modules if body else frozenset(p for step in steps for p in step.parts),
            streams=streams,
            flat=flat,
            items_stream=bool(flat or head.signature.yields),
            runs_to_end=len(streams) < len(kept) or head.keeps_state,
            window=window,
            state_columns=tuple(
                (port, sources.index(source_of(head.name, each.output)))
                for port, each in head.state.items()
            ),
            unread=frozenset(at for at, source in enumerate(sources) if not self.is_read(source)),
        )
        self.note_reads(reads)
        for at in cursors:
            for source in filter(self.streams.__contains__, dict.fromkeys(bindings[at])):
                self.stream_readers.setdefault(source, []).append((vertex, at))
                self._batches[source] = max(self._batches[source], _largest_batch(state))
        return vertex

    def _counts(self, slot: Slot, body: Route) -> bool:
        """An input that nothing inside reads still counts if it decides whether, or how often."""
        source = source_of(INPUTS, slot.port)
        is_read = source in body.readers or list_of(source) in body.readers
        return is_read or slot.each or (slot.required and self._absent.issuperset(slot.binding))


def _reads_elements(state: StageState, slot: Slot) -> bool:
    """If not, the slot gets a stream as a list."""
    head = state.head
    if head.for_each:
        return slot.each
    return state.stage.body is not None or slot.port in head.iterate


def _largest_batch(state: StageState) -> int:
    own = state.head.batch.max_size if state.head.batch else 0
    return max([own, *map(_largest_batch, state.body)])
