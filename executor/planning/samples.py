"""Makes up inputs from their types."""

from math import prod

import numpy as np

from ...scheduler.signature import ITEM_SIZES, JSON, TensorType
from ..tensors.arrays import NUMPY_DTYPES, Data

# A variable axis gets size 1 if it is the first, and otherwise a short length.
_OPEN_AXIS = 32
_MOST_BYTES = 256 << 20
_TEXT = "The night train to the coast leaves at ten."


def make_up(port: TensorType) -> Data | None:
    """Ones, which suit masks, indices and divisors alike. None if the type says too little."""
    if port.dtype in (None, JSON):
        return None
    shape = [
        axis if isinstance(axis, int) and axis >= 0 else _OPEN_AXIS if position else 1
        for position, axis in enumerate((-1,) if port.shape is None else port.shape)
    ]
    if prod(shape) * ITEM_SIZES.get(port.dtype, 8) > _MOST_BYTES:
        return None
    if port.dtype in ITEM_SIZES:
        array = np.ones(shape, NUMPY_DTYPES[port.dtype])
    else:
        array = np.full(shape, _TEXT if port.dtype == "string" else _TEXT.encode(), object)
    return [array] if port.sequence else array
