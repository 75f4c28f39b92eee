"""What Triton does to a tensor on its way into or out of a model. Pipeline files name these.

A `shape` includes the batch axis, if the model has one, and `dims` never do.
"""

from collections.abc import Sequence
from math import prod

import numpy as np

from ...executor.tensors.arrays import Array, conform
from ...scheduler.errors import InputError, RejectedError
from ...scheduler.signature import TensorType, format_shape
from .ports import can_match


def add_batch_axis(value: Array, dims: Sequence[int]) -> Array:
    """For a batching model: a tensor that has its `dims` is a batch of one."""
    return value[np.newaxis] if can_match(value.shape, dims) else value


def strip_batch_axis(value: Array, dims: Sequence[int], request: Array | None = None) -> Array:
    """From a batching model: a batch of one loses its axis, unless it has `dims` with it.

    A result may stray, so the batch is measured on `request`, one of that model's inputs.
    """
    is_one = request is None or len(request) == 1
    if is_one and value.shape[:1] == (1,) and not can_match(value.shape, dims):
        return value.reshape(value.shape[1:])
    return value


def admit(
    value: Array | None = None,
    *,
    label: str,
    expect: str | None = None,
    shape: Sequence[int] | None = None,
    optional: bool = False,
    reshape: Sequence[int] | None = None,
    dtype: str | None = None,
) -> Array | None:
    """`convert`, for an input that must first prove to have the dtype `expect` and `shape`."""
    if value is None:
        if optional:
            return None
        raise RejectedError(f"{label} is missing")
    try:
        conform(value, TensorType(expect, None if shape is None else tuple(shape)), label)
    except InputError as error:
        raise RejectedError(str(error)) from None
    return convert(value, shape or (), reshape, dtype)


def convert(
    value: Array,
    shape: Sequence[int] = (),
    reshape: Sequence[int] | None = None,
    dtype: str | None = None,
) -> Array:
    """A `reshape`, and text as `string` or as `bytes`.

    Each -1 in `reshape` takes the size of the next axis that is -1 in `shape`. Like Triton, it
    looks at no other axis.
    """
    if reshape is not None:
        free = iter([size for size, axis in zip(value.shape, shape, strict=False) if axis == -1])
        sizes = [next(free, -1) if axis == -1 else axis for axis in reshape]
        if -1 in sizes or prod(sizes) != value.size:
            raise ValueError(
                f"expected shape {format_shape(shape)}, to reshape to {format_shape(reshape)}, "
                f"but it is {format_shape(value.shape)}"
            )
        value = value.reshape(sizes)
    if dtype == "string":
        return np.array([item.decode() for item in value.flat], object).reshape(value.shape)
    if dtype == "bytes":
        items = [bytes(x) if isinstance(x, bytes) else str(x).encode() for x in value.flat]
        return np.array(items, object).reshape(value.shape)
    return value


class Join:
    """Under `for_each`, it puts the elements of several streams into one chunk."""

    inputs_are_optional = True

    def __call__(self, /, **values: Array | None) -> dict[str, Array | None]:
        return values
