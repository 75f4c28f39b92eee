"""`for_each`: cuts a stage's inputs into items, and gathers the items' results."""

from collections.abc import Iterator
from itertools import repeat
from math import prod

from ..plan import Stage
from ..signature import JSON, TensorType
from ..values import (
    MAX_ELEMENTS,
    MAX_ITEMS,
    Inline,
    Joined,
    Tensor,
    TensorList,
    Value,
    as_rows,
    count_items,
    empty_tensor,
    iterate_items,
)
from .messages import Row

# Results that wait for a slow one before them are gathered this many at a time.
_ROWS_PER_STEP = 8


class FanOut:
    """The calls of one `for_each`. Raises ValueError, whose text follows a module's name."""

    def __init__(self, stage: Stage, keep: tuple[int, ...], inputs: Row) -> None:
        slots = stage.slots()
        named = {
            slot.port: value
            for slot, value in zip(slots, inputs, strict=True)
            if slot.each and value is not None
        }
        self.total = _count(named)
        columns: list[Iterator[Value | None]] = [
            iterate_items(named[slot.port]) if slot.each else repeat(value)
            for slot, value in zip(slots, inputs, strict=True)
        ]
        self._items = map(list, zip(*columns, strict=False))
        self._axes = _named_axes(stage, inputs)
        as_sequence = any(isinstance(value, TensorList) for value in named.values())
        ports = list((stage.head.signature.outputs | stage.head.wanted).items())
        self._outputs = [_Output(*ports[position], as_sequence) for position in keep]
        self._out_of_order: dict[int, Row] = {}
        self._gathered = 0
        self.issued = 0
        self.returned = 0
        self.has_ended = False
        # A lease for each buffer of each result.
        self.leases: list[int] = []

    def next_item(self) -> tuple[int, Row]:
        self.issued += 1
        return self.issued - 1, next(self._items)

    def add(self, item: int, results: Row) -> None:
        self._out_of_order[item] = results
        self.returned += 1

    def collect(self) -> bool:
        """Gathers some of the results that are next in order. Whether more are ready."""
        for _ in range(_ROWS_PER_STEP):
            if (row := self._out_of_order.pop(self._gathered, None)) is None:
                return False
            self._gathered += 1
            for output, value in zip(self._outputs, row, strict=True):
                if value is not None:
                    output.add(value)
        return self._gathered in self._out_of_order

    def finish(self) -> Row | None:
        """The gathered outputs, once every item has returned."""
        if self._gathered < self.total:
            return None
        self.has_ended = True
        return [
            output.value(self._axes) if output.is_present or not self.total else None
            for output in self._outputs
        ]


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
            return TensorList(tensors)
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


def _count(inputs: dict[str, Value]) -> int:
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
    return next(iter(counts.values())) or 0


def _named_axes(stage: Stage, inputs: Row) -> dict[str, int]:
    axes: dict[str, int] = {}
    for slot, value in zip(stage.slots(), inputs, strict=True):
        if value is not None and not isinstance(value, TensorList):
            names = stage.head.signature.inputs[slot.port].shape or ()
            pairs = zip(names, value.shape, strict=False)
            axes |= {name: size for name, size in pairs if isinstance(name, str)}
    return axes
