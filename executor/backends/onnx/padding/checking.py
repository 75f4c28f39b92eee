"""Compares a rewritten model with its original, on made-up inputs.

The rewrite is exact unless the model lets padded positions reach real ones, which this shows.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
from onnx import ModelProto, helper

from ....tensors.arrays import Array
from ..annotations import shape_of
from ..rows.proof import Facts

# Of an output's largest value. Another order of summing costs float32 about a hundredth of this.
_TOLERANCE = 1e-4
_ROWS, _POSITIONS, _OTHER_AXIS = 6, 23, 3


def make_up_inputs(
    model: ModelProto, facts: Facts, bound: Collection[str], mask: str
) -> dict[str, Array]:
    rng, (rows, length) = np.random.default_rng(0), facts[mask].sizes
    tables = [node.input for node in model.graph.node if node.op_type == "Gather"]
    inputs = {}
    for port in (port for port in model.graph.input if port.name in bound):
        shape = [
            size
            if isinstance(size, int)
            else {rows: _ROWS, length: _POSITIONS}.get(size, _OTHER_AXIS)
            for size in facts[port.name].shape or ()
        ]
        if isinstance(fixed := (shape_of(port.type) or ("",))[0], int) and fixed > 0:
            shape[0] = fixed
        dtype = helper.tensor_dtype_to_np_dtype(facts[port.name].dtype)
        if port.name == mask:
            values = _make_up_mask(rng, *shape)
        elif dtype.kind == "f":
            values = rng.standard_normal(shape)
        else:
            sizes = (facts[table].sizes[0] for table, index in tables if index == port.name)
            limit = min((size for size in sizes if isinstance(size, int)), default=2)
            values = rng.integers(0, limit, shape)
        inputs[port.name] = np.asarray(values).astype(dtype)
    return inputs


def _make_up_mask(rng: np.random.Generator, rows: int, length: int) -> Array:
    """Rows with holes, padding on the right, on the left, nothing but padding, and none."""
    at = np.arange(length)
    kinds = [
        rng.random(length) < 0.5,
        at <= length // 3,
        at >= length // 2,
        at < 0,
        at >= 0,
        at < 1,
    ]
    return np.stack([kinds[row % len(kinds)] for row in range(rows)])


def differs(original: Any, rewritten: Any, mask: Array) -> bool:
    """Whether two values of an output differ, apart from padded positions and rounding."""
    original, rewritten = np.asarray(original), np.asarray(rewritten)
    if original.shape != rewritten.shape:
        return True
    if original.shape[:1] == mask.shape[:1] and mask.shape[1] in original.shape[1:]:
        axis = original.shape.index(mask.shape[1], 1)
        original, rewritten = (np.moveaxis(x, axis, 1)[mask != 0] for x in (original, rewritten))
    if original.dtype.kind != "f":
        return not np.array_equal(original, rewritten)
    if original.size and not np.isfinite(original).any():
        raise ValueError("an output has no finite value")
    share = max(_TOLERANCE, 4 * float(np.finfo(original.dtype).eps))
    # Row by row, since a filler such as -1e9 would excuse any error in the others.
    sizes = np.abs(np.nan_to_num(original, posinf=0, neginf=0))
    # A row may be near 0 by chance, but an output that is small everywhere has small errors too.
    least = min(1, sizes.max(initial=0))
    largest = sizes.max(tuple(range(1, original.ndim)), keepdims=True, initial=least)
    return not np.isclose(original, rewritten, 0, share * largest, equal_nan=True).all()
