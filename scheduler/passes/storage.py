"""Puts tensors whose lifetimes cannot overlap into the same storage group."""

from itertools import count

from msgspec.structs import replace

from ..graph import INPUTS, source_of
from ..plan import Block, Plan
from .ancestry import ancestors_of, readers_of

# Bounds the search, which would be quadratic in a very wide graph.
_CANDIDATES = 64


def separate_storage(plan: Plan) -> Plan:
    """A group for every tensor that leaves its stage."""
    sources = [source_of(INPUTS, name) for name in plan.root.inputs]
    for block in plan.blocks():
        leaving = readers_of(block).keys() | _outputs(block)
        stages = (stage for stage in block.stages if not stage.body)
        sources += [source for stage in stages for source in stage.writes if source in leaving]
    return replace(plan, storage={source: group for group, source in enumerate(sources)})


def share_storage(plan: Plan) -> Plan:
    """A tensor reuses a group if all readers of the group's last tensor end before it is made.

    Inputs, global outputs and state keep groups of their own: they also live while the request
    waits to start, to end or to be fetched.
    """
    storage = dict(plan.storage)
    for block in plan.blocks():
        ancestors, readers, outputs = ancestors_of(block), readers_of(block), _outputs(block)
        last_readers: dict[int, int] = {}
        for stage, before in zip(block.stages, ancestors, strict=True):
            for source in stage.writes:
                if source in storage and source not in outputs:
                    free = (group for group, mask in last_readers.items() if not mask & ~before)
                    storage[source] = group = next(free, storage[source])
                    last_readers[group] = readers[source]
                    if len(last_readers) > _CANDIDATES:
                        del last_readers[next(iter(last_readers))]
    numbers = dict(zip(dict.fromkeys(storage.values()), count(), strict=False))
    shared = replace(plan, storage={source: numbers[group] for source, group in storage.items()})
    if len(numbers) == len(storage):
        return shared
    return shared.noting(
        f"{len(storage)} tensors share {len(numbers)} storage groups: "
        "within a group, each is dead before the next is made"
    )


def _outputs(block: Block) -> set[str]:
    heads = (stage.head for stage in block.stages)
    state = {source_of(head.name, each.output) for head in heads for each in head.state.values()}
    return state.union(*block.outputs.values())
