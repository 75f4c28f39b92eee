"""`for_each`: cuts a stage's inputs into items, and gathers the items' results."""

from collections.abc import Iterator
from itertools import repeat

from ..signature import TensorType
from ..values import (
    Tensor,
    TensorList,
    Value,
    concatenate,
    count_items,
    empty_tensor,
    iterate_items,
)
from .messages import Row
from .state import FanOut, Vertex


def fan_out_over(vertex: Vertex, inputs: Row) -> FanOut:
    """Raises ValueError if the inputs cannot be zipped."""
    slots = vertex.stage.slots
    named = {
        slot.port: value
        for slot, value in zip(slots, inputs, strict=True)
        if slot.each and value is not None
    }
    counts = {port: count_items(value) for port, value in named.items()}
    for port, size in counts.items():
        if size is None:
            raise ValueError(f"cannot run for each of {port!r}, which is a scalar")
    if len(set(counts.values())) > 1:
        sizes = ", ".join(f"{port!r} has {size}" for port, size in counts.items())
        raise ValueError(f"needs as many items in each `for_each` input, but {sizes}")
    columns: list[Iterator[Value | None]] = [
        iterate_items(named[slot.port]) if slot.each else repeat(value)
        for slot, value in zip(slots, inputs, strict=True)
    ]
    return FanOut(
        items=map(list, zip(*columns, strict=False)),
        results=[[]] * (next(iter(counts.values())) or 0),
        axes=_named_axes(vertex, inputs),
        as_sequence=any(isinstance(value, TensorList) for value in named.values()),
    )


def gather(vertex: Vertex, fan_out: FanOut) -> Row:
    """Raises ValueError if the results cannot be concatenated."""
    ports = list(vertex.stage.head.signature.outputs.items())
    gathered: Row = []
    for column, position in enumerate(vertex.keep):
        name, port = ports[position]
        port = vertex.stage.head.wanted.get(name, port)
        values = [value for row in fan_out.results if (value := row[column]) is not None]
        try:
            absent = bool(fan_out.results) and not values
            gathered.append(None if absent else _join(values, port, fan_out))
        except ValueError as error:
            raise ValueError(f"cannot concatenate output {name!r}: {error}") from None
    return gathered


def _named_axes(vertex: Vertex, inputs: Row) -> dict[str, int]:
    axes: dict[str, int] = {}
    for slot, value in zip(vertex.stage.slots, inputs, strict=True):
        if value is not None and not isinstance(value, TensorList):
            names = vertex.stage.head.signature.inputs[slot.port].shape or ()
            pairs = zip(names, value.shape, strict=False)
            axes |= {name: size for name, size in pairs if isinstance(name, str)}
    return axes


def _join(values: list[Value], port: TensorType, fan_out: FanOut) -> Value:
    as_sequence = fan_out.as_sequence
    tensors: list[Tensor] = []
    for value in values:
        if isinstance(value, TensorList):
            as_sequence = True
            tensors.extend(value.items)
        else:
            tensors.append(value)
    if as_sequence or port.sequence:
        return TensorList(tensors)
    if tensors:
        return concatenate(tensors)
    others = (
        max(axis, 0) if isinstance(axis, int) else fan_out.axes.get(axis, 0)
        for axis in (port.shape or ())[1:]
    )
    return empty_tensor(port.dtype or "float32", (0, *others))
