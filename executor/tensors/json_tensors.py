"""Tensors as JSON's nested lists, the same on the command line and over HTTP."""

import base64

import msgspec
import numpy as np

from ...scheduler.errors import InputError
from ...scheduler.signature import JSON, TensorType
from .arrays import Array, dtype_name

# Below this, the calls to NumPy cost more than going through text.
_FEW_NUMBERS = 128


def as_json(data: object) -> object:
    """An output, for msgspec to encode."""
    if isinstance(data, list):
        return [as_json(item) for item in data]
    if not isinstance(data, np.ndarray):
        return data
    dtype = dtype_name(data)
    if dtype == JSON:
        return msgspec.Raw(bytes(data.item()))
    if dtype == "bytes":
        return np.asarray(np.frompyfunc(_as_base64, 1, 1)(data), object).tolist()
    if data.dtype.kind == "c":
        return as_json(np.stack([data.real, data.imag], axis=-1))
    if "float" not in dtype:
        return data.tolist()
    numbers = _shortest(data) if dtype == "float32" else data.astype(np.float64)
    if np.isfinite(numbers).all():
        return numbers.tolist()
    plain = numbers.astype(object)
    # JSON has no such numbers. These are protobuf's words for them.
    plain[np.isnan(numbers)] = "NaN"
    plain[numbers == np.inf] = "Infinity"
    plain[numbers == -np.inf] = "-Infinity"
    return plain.tolist()


def from_base64(text: str, name: str) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except ValueError as error:
        raise InputError(f"input {name!r} is not base64: {error}") from None


def with_rank(value: object, port: TensorType) -> object:
    """A lone word, file or number stands for a tensor of one element, whatever the rank."""
    if isinstance(value, list | np.ndarray):
        return value
    for _ in range(len(port.shape or ()) + bool(port.sequence)):
        value = [value]
    return value


def _shortest(data: Array) -> Array:
    """As float64 with the fewest digits that give it back: 0.1, and not 0.10000000149011612."""
    if data.size < _FEW_NUMBERS:
        return data.astype(str).astype(np.float64)
    with np.errstate(all="ignore"):
        exact = data.astype(np.float64)
        # Only up to 1e22 are powers of ten exact, so very small and large numbers go through text.
        is_usual = (abs(exact) > 1e-13) & (abs(exact) < 1e6)
        scale = 10.0 ** (8 - np.floor(np.log10(np.where(is_usual, abs(exact), 1))))
        numbers = exact
        for _ in range(4):  # From nine digits down to six.
            rounded = np.rint(exact * scale) / scale
            numbers = np.where(rounded.astype(np.float32) == data, rounded, numbers)
            scale /= 10
        others = ~is_usual & (exact != 0)
        numbers[others] = data[others].astype(str).astype(np.float64)
    return numbers


def _as_base64(data: bytes) -> dict[str, str]:
    return {"base64": base64.b64encode(data).decode()}
