"""Compiles a plan into what the machine walks for every request."""

from collections import Counter
from collections.abc import Iterator
from itertools import count

from ..graph import INPUTS, source_of
from ..plan import Block, Plan
from ..values import Value
from .state import Route, StageState, Vertex, WorkerState

# With `pad`, lengths can only be matched from a choice of several batches' worth.
_PAD_CHOICE = 4


def build_stages(plan: Plan, workers: dict[str, WorkerState]) -> list[StageState]:
    """The root block's stages, numbered as `Block.walk` does."""
    return _build_block(plan, plan.root, workers, count())


def _build_block(
    plan: Plan, block: Block, workers: dict[str, WorkerState], numbers: Iterator[int]
) -> list[StageState]:
    states = []
    for stage in block.stages:
        worker = workers[stage.worker] if stage.worker is not None else None
        groups = tuple(plan.storage.get(source, -1) for source in stage.writes)
        state = StageState(
            next(numbers), stage, stage.name, stage.head, stage.slots(), groups, worker, []
        )
        if stage.body:
            state.body = _build_block(plan, stage.body, workers, numbers)
            for inner in state.body:
                inner.outer = state
            widest = max((inner.window for inner in state.body), default=1)
            state.window = 1 if stage.head.stateful else widest + len(state.body)
        elif worker:
            worker.stages.append(state)
            if batch := stage.head.batch:
                state.max_overtakes = batch.max_size * (_PAD_CHOICE if batch.pad else 1)
            state.window = 2 * worker.size * worker.concurrency * max(2, state.max_overtakes)
        states.append(state)
    return states


def build_route(block: Block, stages: list[StageState], outputs: tuple[str, ...]) -> Route:
    bindings = {name: block.outputs[name] for name in outputs}
    readers = Counter({source for binding in bindings.values() for source in binding})
    absent = set(block.sources_that_can_be_absent())
    vertices: list[Vertex] = []
    for state in reversed(stages):
        if vertex := _build_vertex(state, readers, absent):
            readers.update(vertex.reads)
            vertices.append(vertex)
    vertices.reverse()

    producers = {source: vertex for vertex in vertices for source in vertex.kept_sources}
    waits = []
    for index, vertex in enumerate(vertices):
        vertex.index = index
        before = dict.fromkeys(producers[source] for source in vertex.reads if source in producers)
        for producer in before:
            producer.successors.append(vertex)
        waits.append(len(before))

    presets: dict[str, Value | None] = {source_of(INPUTS, name): None for name in block.inputs}
    return Route(
        vertices=vertices,
        roots=[vertex for vertex in vertices if not waits[vertex.index]],
        stateful=[vertex.stage for vertex in vertices if vertex.stage.head.stateful],
        waits=waits,
        readers=dict(readers),
        presets=presets | block.defaults,
        outputs=bindings,
        modules=frozenset().union(*(vertex.modules for vertex in vertices)),
    )


def _build_vertex(state: StageState, readers: Counter[str], absent: set[str]) -> Vertex | None:
    stage = state.stage
    kept = {position: source for position, source in enumerate(stage.writes) if source in readers}
    steps = stage.steps_for(set(kept.values()))
    if not steps:
        return None
    body = None
    if stage.body:
        ports = list(stage.steps[0].outputs)
        body = build_route(stage.body, state.body, tuple(ports[position] for position in kept))
        # An input that nothing inside reads still counts if it decides whether, or how often.
        used = {
            slot.binding
            for slot in state.slots
            if source_of(INPUTS, slot.port) in body.readers
            or slot.each
            or (slot.required and absent.issuperset(slot.binding))
        }
    else:
        used = {binding for step in steps for binding in step.module.inputs.values()}
    bindings = tuple(slot.binding if slot.binding in used else () for slot in state.slots)
    when = stage.head.when
    reads = [source for binding in (*bindings, when.binding if when else ()) for source in binding]
    head = stage.head
    has_rule = when or body or head.for_each or head.batch or head.side_effects
    return Vertex(
        index=0,
        stage=state,
        bindings=bindings,
        required=tuple(i for i, s in enumerate(state.slots) if s.required and s.binding in used),
        when=when,
        reads=tuple(dict.fromkeys(reads)),
        keep=tuple(kept),
        kept_sources=tuple(kept.values()),
        body=body,
        is_plain=not has_rule,
        modules=body.modules if body else frozenset(p for step in steps for p in step.parts),
    )
