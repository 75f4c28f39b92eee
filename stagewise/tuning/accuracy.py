"""How far one result of a pipeline is from another."""

from math import inf
from typing import Any

import numpy as np

from ..executor.tensors.arrays import NUMPY_DTYPES, Array


def error_of(result: dict[str, Any], reference: dict[str, Any]) -> tuple[float, str]:
    """The largest relative L2 error of a row, and the output that has it.

    It is infinite if anything but floating-point values differs.
    """
    errors = ((_error(result.get(name), reference.get(name)), name) for name in reference | result)
    return max(errors, default=(0.0, ""))


def _error(given: Any, right: Any) -> float:
    if type(given) is not type(right):
        return inf
    if isinstance(right, list):
        return max(map(_error, given, right), default=0.0) if len(given) == len(right) else inf
    if not isinstance(right, np.ndarray):
        return 0.0 if given == right else inf
    if (given.dtype, given.shape) != (right.dtype, right.shape):
        return inf
    if right.size and (right.dtype.kind in "fc" or right.dtype == NUMPY_DTYPES["bfloat16"]):
        return _largest_row_error(given, right)
    return 0.0 if np.array_equal(given, right) else inf


def _largest_row_error(given: Array, right: Array) -> float:
    rows, wide = len(np.atleast_1d(right)), complex if right.dtype.kind == "c" else float
    given, right = (array.astype(wide).reshape(rows, -1) for array in (given, right))
    odd = ~(np.isfinite(given) & np.isfinite(right))
    if not np.array_equal(given[odd], right[odd], equal_nan=True):
        return inf
    given[odd] = right[odd] = 0
    distances, sizes = np.linalg.norm(given - right, axis=1), np.linalg.norm(right, axis=1)
    with np.errstate(divide="ignore"):
        return float((distances[distances > 0] / sizes[distances > 0]).max(initial=0))
