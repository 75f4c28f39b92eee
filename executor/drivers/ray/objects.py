"""The state machine's buffers, as objects in Ray's store.

The dispatcher owns every object, since each is its own `put` or the result of its own call. So an
object outlives the actor that made it, and is freed when the dispatcher drops its reference.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import ray
from msgspec.structs import replace

from ....scheduler.graph import INPUTS, source_of
from ....scheduler.plan import Block, Plan
from ....scheduler.values import Stored, TensorList, Value
from ...tensors.arrays import Array

Ref = Any


@dataclass(slots=True)
class Held:
    """A buffer's bytes: in the cluster, in this process, or both."""

    ref: Ref = None
    data: Array | None = None

    def share(self) -> Ref:
        """May block, while the store makes room."""
        if (ref := self.ref) is None:
            ref = self.ref = ray.put(self.data)
        return ref


class Objects:
    """The pipeline's buffers, by id."""

    def __init__(self) -> None:
        self.held: dict[int, Held] = {}

    def read(self, buffer: int) -> Array:
        """Only for a request's outputs, which were fetched before their task was committed."""
        held = self.held[buffer]
        assert held.data is not None
        # A result may be kept for minutes, and need not take up a node's store for so long.
        held.ref = None
        # Through a memoryview, so that arrays made from this one keep it alive, not its base.
        return np.frombuffer(held.data.data.toreadonly(), np.uint8)

    def write(self, buffer: int, size: int) -> Array:
        data = np.empty(size, np.uint8)
        self.held[buffer] = Held(data=data)
        return data

    def discard(self, buffer: int) -> None:
        self.held.pop(buffer, None)


def rename_buffers(value: Value | None, names: Mapping[int, int]) -> Value | None:
    """Gives the buffers in a task's result their ids. A result is never `Joined`."""
    if isinstance(value, Stored):
        return replace(value, buffer=names[value.buffer])
    if isinstance(value, TensorList):
        items = value.items
        return TensorList(
            [replace(v, buffer=names[v.buffer]) if isinstance(v, Stored) else v for v in items]
        )
    return value


def final_outputs(plan: Plan) -> set[tuple[int, int]]:
    """The outputs that can end in a result: a stage's number, and a position in its `writes`."""
    numbers = {id(stage): number for number, stage in enumerate(plan.root.walk())}
    found: set[tuple[int, int]] = set()

    def trace(block: Block, outputs: list[str]) -> set[str]:
        sources = {source for name in outputs for source in block.outputs[name]}
        # A session's state is kept by the dispatcher too.
        heads = (stage.head for stage in block.stages)
        sources |= {source_of(m.name, each.output) for m in heads for each in m.state.values()}
        for stage in reversed(block.stages):
            if stage.body is None:
                positions = (
                    position for position, source in enumerate(stage.writes) if source in sources
                )
                found.update((numbers[id(stage)], position) for position in positions)
                continue
            ports = [port for port, source in stage.steps[0].outputs.items() if source in sources]
            inner = trace(stage.body, ports)
            # A nested pipeline may hand an input straight on.
            for port, binding in stage.head.inputs.items():
                if source_of(INPUTS, port) in inner:
                    sources.update(binding)
        return sources

    trace(plan.root, list(plan.root.outputs))
    return found
