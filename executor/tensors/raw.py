"""Numeric arrays as the raw bytes that every protocol carries them in."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from ...scheduler.errors import InputError
from ...scheduler.signature import MAX_RANK, format_shape
from ...scheduler.values import MAX_ELEMENTS
from .arrays import NUMPY_DTYPES, Array

Piece = bytes | memoryview

# Below this size, copying an array out costs less than making a view of its bytes.
_SMALL_BYTES = 16 * 1024


def raw_bytes(array: Array) -> Piece:
    """A numeric array's bytes in row-major order, not copied if it is large and contiguous."""
    if array.nbytes < _SMALL_BYTES:
        return array.tobytes()
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def count_elements(shape: Sequence[int]) -> int:
    """Checks a shape that a client sent. The InputError's text follows the tensor's name."""
    if len(shape) > MAX_RANK:
        raise InputError(f"has {len(shape)} axes; the limit is {MAX_RANK}")
    if shape and min(shape) < 0:
        raise InputError(f"has a negative size in its shape, {format_shape(shape)}")
    count = prod(shape)
    if (count or prod(filter(None, shape))) > MAX_ELEMENTS:
        raise InputError(f"has a shape that overflows, {format_shape(shape)}")
    return count


@lru_cache(maxsize=1024)
def _layout(dtype: str, shape: tuple[int, ...]) -> tuple[np.dtype[Any], int]:
    return NUMPY_DTYPES[dtype], count_elements(shape) * NUMPY_DTYPES[dtype].itemsize


def numbers_from_bytes(dtype: str, shape: Sequence[int], data: Piece) -> Array:
    """A view of bytes that a client sent. The InputError's text follows the tensor's name."""
    numpy_dtype, size = _layout(dtype, tuple(shape))
    if size != len(data):
        raise InputError(f"has {len(data)} bytes, but {dtype} {format_shape(shape)} takes {size}")
    array: Array = np.ndarray(shape, numpy_dtype, data)
    if dtype == "bool" and size and np.frombuffer(data, np.uint8).max() > 1:
        raise InputError("is bool, but holds a byte other than 0 and 1")
    return array
