"""Checks the items of a `for_each`, and gathers their results into a tensor or a sequence."""

from math import prod
from typing import Any

from ..plan import Stage
from ..signature import ITEM_SIZES, JSON, TensorType
from ..values import (
    INLINE_BYTES,
    MAX_ELEMENTS,
    MAX_ITEMS,
    Inline,
    Joined,
    Stored,
    Tensor,
    TensorList,
    Value,
    as_rows,
    buffers_of,
    count_items,
    empty_tensor,
    holds_conditions,
    inline_size_of,
    sequence_of,
    size_of,
)
from .events import Store
from .messages import Row
from .state import Shared, Vertex

# Results that ride in messages are held in the dispatcher's own memory.
_MOST_INLINE_BYTES = 1 << 30
# Copying more than this out of other buffers would hold up the dispatcher.
_MOST_MOVED_BYTES = 16 << 20


class Gathering:
    """The results of one `for_each`. Raises ValueError, whose text follows a module's name."""

    def __init__(self, vertex: Vertex, inputs: list[Any]) -> None:
        self._vertex = vertex
        stage = vertex.stage.stage
        self._axes = _named_axes(stage, inputs)
        pairs = zip(vertex.stage.slots, inputs, strict=True)
        as_sequence = any(slot.each and isinstance(value, TensorList) for slot, value in pairs)
        ports = list((stage.head.signature.outputs | stage.head.wanted).items())
        self._outputs = [_Output(*ports[position], as_sequence) for position in vertex.keep]
        self._is_empty = True
        self._inline_bytes = 0
        # A lease for each buffer of each result.
        self.buffers: list[int] = []

    def add(self, row: Row) -> None:
        self._is_empty = False
        for column, value in enumerate(row):
            self.buffers += buffers_of(value)
            if value is not None and column not in self._vertex.unread:
                self._outputs[column].add(value)
                self._inline_bytes += inline_size_of(value)
        if self._inline_bytes > _MOST_INLINE_BYTES:
            raise ValueError(f"has gathered over {_MOST_INLINE_BYTES >> 30} GB of small results")

    def finish(self, shared: Shared, ticket: str) -> tuple[Row, list[int]]:
        """The outputs, and the leases on the buffers that some have been moved to."""
        vertex, leases = self._vertex, []
        results: Row = [
            output.value(self._axes) if output.is_present or self._is_empty else None
            for output in self._outputs
        ]
        # A large tensor gets its own buffer, or every call that reads it would carry the pieces.
        for column, value in enumerate(
            results if shared.shares_memory and vertex.has_readers else ()
        ):
            if not isinstance(value, Inline | Joined) or value.dtype not in ITEM_SIZES:
                continue
            size = size_of(value)
            is_quick = size - inline_size_of(value) <= _MOST_MOVED_BYTES
            if size > INLINE_BYTES and is_quick and not holds_conditions(value.dtype, value.shape):
                leases.append(shared.pool.acquire(vertex.stage.groups[vertex.keep[column]], size))
                shared.commands.append(Store(leases[-1], value, ticket))
                results[column] = Stored(value.dtype, value.shape, leases[-1])
        return results, leases


class _Output:
    """One output's results so far: a sequence, or the rows of a tensor."""

    def __init__(self, name: str, port: TensorType, as_sequence: bool) -> None:
        self._name = name
        self._port = port
        self._is_sequence = as_sequence or bool(port.sequence) or port.dtype == JSON
        self._tensors: list[Tensor] = []
        self._rows = 0
        # The first tensor that cannot be concatenated with those before it.
        self._misfit: int | None = None
        self.is_present = False

    def add(self, value: Value) -> None:
        self.is_present = True
        tensors = self._tensors
        if isinstance(value, TensorList):
            self._is_sequence = True
            tensors += value.items
        else:
            self._is_sequence |= value.dtype == JSON
            head = tensors[0] if tensors else value
            if self._misfit is None and (value.dtype, value.shape[1:]) != (
                head.dtype,
                head.shape[1:],
            ):
                self._misfit = len(tensors)
            self._rows += value.shape[0] if value.shape else 1
            tensors.append(value)
        if len(tensors) > MAX_ITEMS:
            raise ValueError(f"gives more than {MAX_ITEMS:,} elements in output {self._name!r}")

    def value(self, axes: dict[str, int]) -> Value:
        """`axes` has the size of each named axis of the inputs, which types an empty result."""
        tensors, problem = self._tensors, f"cannot concatenate output {self._name!r}"
        if self._is_sequence:
            return sequence_of(tensors)
        if self._misfit is not None:
            head, misfit = tensors[0], tensors[self._misfit]
            raise ValueError(
                f"{problem}: item 0 gave {head.dtype} {list(head.shape)} "
                f"and item {self._misfit} gave {misfit.dtype} {list(misfit.shape)}"
            )
        declared = (self._port.shape or ())[1:]
        others = (max(a, 0) if isinstance(a, int) else axes.get(a, 0) for a in declared)
        shape = (self._rows, *(tensors[0].shape[1:] if tensors else others))
        if prod(filter(None, shape)) > MAX_ELEMENTS:
            raise ValueError(f"{problem}: its shape overflows, {list(shape)}")
        if not tensors:
            return empty_tensor(self._port.dtype or "float32", shape)
        if len(data := [part.data for part in tensors if type(part) is Inline]) == len(tensors):
            return Inline(tensors[0].dtype, shape, b"".join(data))
        parts = list(map(as_rows, tensors))
        return parts[0] if len(parts) == 1 else Joined(parts[0].dtype, shape, parts)


def check_counts(inputs: dict[str, Value]) -> None:
    counts = {port: count_items(value) for port, value in inputs.items()}
    for port, size in counts.items():
        if size is None:
            raise ValueError(f"cannot run for each of {port!r}, which is a scalar")
        if size > MAX_ITEMS:
            raise ValueError(
                f"cannot run for each of {size:,} items in {port!r}; the limit is {MAX_ITEMS:,}"
            )
    if len(set(counts.values())) > 1:
        sizes = ", ".join(f"{port!r} has {size}" for port, size in counts.items())
        raise ValueError(f"needs as many items in each `for_each` input, but {sizes}")


def _named_axes(stage: Stage, inputs: Row) -> dict[str, int]:
    axes: dict[str, int] = {}
    for slot, value in zip(stage.slots(), inputs, strict=True):
        if value is not None and not isinstance(value, TensorList):
            names = stage.head.signature.inputs[slot.port].shape or ()
            pairs = zip(names, value.shape, strict=False)
            axes |= {name: size for name, size in pairs if isinstance(name, str)}
    return axes
