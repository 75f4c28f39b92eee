"""Makes an index that is out of range fail its call, where OpenVINO's Gather gives zeros.

The model gets a further output for each lookup: the size of the axis, and then the indexes.
"""

from typing import Any

from ....scheduler.errors import InputError
from ...tensors.arrays import Array

# Starts the names of those outputs.
_OURS = "stagewise.indexes/"


def expose(model: Any, ops: Any) -> None:
    """Modifies `model`. `ops` is one of OpenVINO's operator sets."""
    results: list[Any] = []
    for node in model.get_ordered_ops():
        if node.get_type_name() != "Gather":
            continue
        table, indexes, axis = node.input_values()
        if _is_constant(indexes) and _has_fixed_size(table, axis):
            continue
        size = ops.gather(ops.shape_of(table, "i32"), ops.reshape(axis, [1], False), 0)
        flat = ops.reshape(ops.convert(indexes, "i32"), [-1], False)
        joined = ops.concat([size, flat], 0)
        joined.output(0).set_names({f"{_OURS}{len(results)}/{node.get_friendly_name()}"})
        results.append(ops.result(joined))
    model.add_results(results)


def lookup_of(port: Any) -> str | None:
    """The name of the node that an output was added for, or None for one of the model's own."""
    return next((n.split("/", 2)[2] for n in port.get_names() if n.startswith(_OURS)), None)


def check(lookup: str, output: Array) -> None:
    size, indexes = int(output[0]), output[1:]
    for index in (int(indexes.min()), int(indexes.max())) if indexes.size else ():
        if not -size <= index < size:
            raise InputError(f"node {lookup!r} got the index {index}, for an axis of size {size}")


def _is_constant(value: Any) -> bool:
    return bool(value.get_node().get_type_name() == "Constant")


def _has_fixed_size(table: Any, axis: Any) -> bool:
    shape = table.get_partial_shape()
    if not (shape.rank.is_static and _is_constant(axis)):
        return False
    return bool(shape[int(axis.get_node().get_vector()[0])].is_static)
