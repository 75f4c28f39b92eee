"""Checks the written parts against the whole model. One of them is in memory at a time."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..executor.tensors.arrays import Array, Data
from ..scheduler.errors import InputError, StagewiseError
from . import runtime

# As a share of an output's largest value. A cut can undo a fusion, which rounds differently.
_TOLERANCE = 1e-3
_HALF_TOLERANCE = 2e-2


@dataclass(frozen=True)
class Reference:
    """The whole model's outputs on the sample."""

    outputs: dict[str, Data]
    # Outputs that differ from run to run, and so cannot be compared.
    random: tuple[str, ...]


def run_whole(path: Path, sample: Mapping[str, Array]) -> Reference:
    session = runtime.open_session(path, runtime.MAPPED, path)
    first, second = runtime.run(session, sample), runtime.run(session, sample)
    return Reference(first, tuple(name for name in first if difference(first[name], second[name])))


def check_parts(paths: Iterable[Path], sample: Mapping[str, Array], whole: Reference) -> float:
    """The largest difference found. Raises StagewiseError if it is more than rounding."""
    tensors: dict[str, Any] = dict(sample)
    for path in paths:
        try:
            tensors |= runtime.run(runtime.open_session(path, runtime.MAPPED, path.name), tensors)
        except InputError as error:
            reason = str(error).splitlines()[0]
            raise StagewiseError(
                f"{path.name} does not run, so nothing was written: {reason}"
            ) from None
    largest = 0.0
    for name, expected in whole.outputs.items():
        if name in whole.random:
            continue
        found = difference(expected, tensors[name])
        half = any(getattr(array, "dtype", None) == np.float16 for array in tensors.values())
        if found > (_HALF_TOLERANCE if half else _TOLERANCE):
            raise StagewiseError(
                f"output {name!r} of the parts differs from the whole model's by {found:.3g} of "
                "its largest value, so nothing was written; try another cut with --at"
            )
        largest = max(largest, found)
    return largest


def difference(expected: Data, found: Data) -> float:
    """As a share of the largest expected value; infinite where no rounding could be the cause."""
    if isinstance(expected, list) or isinstance(found, list):
        if len(expected) != len(found):
            return np.inf
        return max(map(difference, expected, found), default=0.0)
    if (expected.dtype, expected.shape) != (found.dtype, found.shape):
        return np.inf
    if expected.dtype.kind != "f":
        return 0.0 if np.array_equal(expected, found) else np.inf
    finite = np.isfinite(expected) & np.isfinite(found)
    if not np.array_equal(expected[~finite], found[~finite], equal_nan=True):
        return np.inf
    wanted = expected[finite].astype(np.float64)
    error = float(np.abs(wanted - found[finite]).max(initial=0.0))
    return error / (float(np.abs(wanted).max(initial=0.0)) or 1.0)
