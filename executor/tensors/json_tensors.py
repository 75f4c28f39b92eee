"""Tensors as JSON's nested lists, the same on the command line and over HTTP."""

import base64

import msgspec
import numpy as np

from ...scheduler.errors import InputError
from ...scheduler.signature import JSON, TensorType
from .arrays import dtype_name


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
    # Through text, float32's 0.1 is 0.1 and not 0.10000000149011612.
    numbers = (data.astype(str) if dtype == "float32" else data).astype(np.float64)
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


def _as_base64(data: bytes) -> dict[str, str]:
    return {"base64": base64.b64encode(data).decode()}
