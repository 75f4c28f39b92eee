"""Turns what callers and modules hand over into NumPy arrays of a known type."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy import ndarray
from numpy.typing import NDArray

from ...scheduler.errors import InputError
from ...scheduler.signature import (
    ITEM_SIZES,
    JSON,
    MAX_RANK,
    TEXT_DTYPES,
    TensorType,
    fits,
    format_shape,
    suggestion,
)
from .json_values import from_python, is_json, is_null, to_python

Array = NDArray[Any]
# A tensor, or a sequence of them.
Data = Array | list[Array]

NUMPY_DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name) for name in ITEM_SIZES
}
DTYPE_NAMES = {dtype: name for name, dtype in NUMPY_DTYPES.items()}
# The kinds of Python literal that convert to each kind of dtype without losing their meaning.
_LITERAL_KINDS = {"b": "b", "i": "biu", "u": "biu", "f": "biuf", "V": "biuf", "c": "biufc"}
_SCALARS = {bool, int, float, complex, str, bytes}
_NUMPY_MAX_RANK = 64


def dtype_name(array: Array, expected: str | None = None) -> str:
    """The dtype of a conformed array. An empty object array is whichever text type is expected."""
    if name := DTYPE_NAMES.get(array.dtype):
        return name
    if array.size == 0:
        return expected if expected in TEXT_DTYPES else "string"
    if is_json(array):
        return JSON
    return "bytes" if isinstance(array.flat[0], bytes) else "string"


def from_npy(array: Array, port: TensorType) -> Array:
    """The .npy format has no name for bfloat16, which NumPy saves as two raw bytes."""
    is_raw = port.dtype == "bfloat16" and array.dtype == np.dtype("V2")
    return array.view(NUMPY_DTYPES["bfloat16"]) if is_raw else array


def is_numeric_array(value: object) -> bool:
    return type(value) is ndarray and value.dtype in DTYPE_NAMES and value.ndim <= MAX_RANK


def conform(value: object, port: TensorType, label: str) -> Data:
    """`value` as the port's type. Literals are converted; an array of another dtype is refused.

    Raises InputError, whose text starts with `label`.
    """
    if type(value) is ndarray and not port.sequence:
        return _conform_tensor(value, port, label)
    is_open = port.sequence is None and port.dtype != JSON
    if port.sequence or (is_open and _is_list_of_arrays(value)):
        if not isinstance(value, list | tuple):
            items = "json values" if port.dtype == JSON else "tensors"
            raise InputError(f"{label} must be a list of {items}, not {type(value).__name__}")
        return [_conform_tensor(item, port, f"{label} item {i}") for i, item in enumerate(value)]
    return _conform_tensor(value, port, label)


def conform_request(inputs: object, ports: Mapping[str, TensorType]) -> dict[str, Data]:
    """A request's inputs, checked against the pipeline's. None counts as left out."""
    if type(inputs) is not dict and not isinstance(inputs, Mapping):
        raise InputError(f"inputs must be a mapping by name, not {type(inputs).__name__}")
    conformed: dict[str, Data] = {}
    for name, value in inputs.items():
        if (port := ports.get(name)) is None:
            raise InputError(unknown_name("input", name, ports))
        if value is not None:
            conformed[name] = conform(value, port, f"input {name!r}")
            if port.dtype == JSON and is_null(conformed[name]):
                del conformed[name]
    if len(conformed) < len(ports):
        for name, port in ports.items():
            if name not in conformed and not port.optional:
                raise InputError(f"input {name!r} ({port}) is missing")
    _check_named_axes(conformed, ports)
    return conformed


def decode_json_inputs(inputs: dict[str, Any], ports: Iterable[tuple[str, TensorType]]) -> None:
    """Replaces the JSON among a module's inputs with Python data of its own."""
    for name, port in ports:
        data = inputs.get(name)
        if port.dtype == JSON and isinstance(data, ndarray | list):
            # An untyped output may have given it a tensor.
            inputs[name] = to_python(conform(data, port, f"input {name!r}"))
        elif data.dtype.hasobject if type(data) is ndarray else type(data) is list:
            inputs[name] = to_python(data)


def unknown_name(what: str, name: object, known: Mapping[str, object]) -> str:
    shown = str(name)[:200]
    text = f"there is no {what} {shown!r}; the pipeline has: {', '.join(known) or 'none'}"
    return text + suggestion(shown, known)


def _is_list_of_arrays(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, ndarray) for item in value)


def _conform_tensor(value: object, port: TensorType, label: str) -> Array:
    if port.dtype == JSON:
        try:
            return from_python(value)
        except InputError as error:
            raise InputError(f"{label} {error}") from None
    if type(value) is ndarray and value.dtype in DTYPE_NAMES:
        array = value
    elif isinstance(value, np.generic) or hasattr(value, "__array__"):
        array = _from_array(value, label)
    else:
        array = _from_literal(_plain(value, label), port.dtype, label)
    if port.dtype is not None and (dtype := dtype_name(array, port.dtype)) != port.dtype:
        raise InputError(f"{label} must be {port.dtype}, but is {dtype}")
    if array.ndim > MAX_RANK:
        raise InputError(f"{label} has {array.ndim} axes; the limit is {MAX_RANK}")
    if port.shape is not None and array.shape != port.shape and not fits(array.shape, port.shape):
        raise InputError(
            f"{label} must have shape {format_shape(port.shape)}, "
            f"but has {format_shape(array.shape)}"
        )
    return array


def _plain(value: Any, label: str, depth: int = 0) -> Any:
    """`value` with plain arrays for all that NumPy would convert wrongly, or not at all."""
    if isinstance(value, list | tuple):
        if depth >= _NUMPY_MAX_RANK:
            raise InputError(f"{label} is not a tensor: its lists are nested too deeply")
        if _SCALARS.issuperset(map(type, value)):
            return value
        return [_plain(item, label, depth + 1) for item in value]
    if type(value) is ndarray or isinstance(value, np.generic) or not hasattr(value, "__array__"):
        return value
    try:
        array = from_torch(value) if is_torch(value) else np.asanyarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{label} is not a tensor: {error}") from None
    if type(array) is not ndarray and isinstance(array, np.ma.MaskedArray):
        raise InputError(
            f"{label} {'holds' if depth else 'is'} a masked array, whose mask would be lost; "
            "use its filled(), or pass its data and its mask as two tensors"
        )
    return array


def is_torch(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def from_torch(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    if tensor.dtype == torch.bfloat16:
        bits = tensor.detach().resolve_neg().view(torch.int16)
        return bits.numpy(force=True).view(ml_dtypes.bfloat16)
    return tensor.numpy(force=True)


def _from_array(value: object, label: str) -> Array:
    value = _plain(value, label)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{label} is not a tensor: {error}") from None
    if array.dtype.kind in "OUST":
        return _checked_texts(array.astype(object, copy=False), label)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype not in DTYPE_NAMES:
        raise InputError(f"{label} has dtype {array.dtype}, which is not supported")
    return array


def _checked_texts(array: Array, label: str) -> Array:
    kinds = set(map(type, array.flat))
    if not any(all(issubclass(kind, text) for kind in kinds) for text in (str, bytes)):
        found = ", ".join(sorted(kind.__name__ for kind in kinds))
        raise InputError(f"{label} must hold only str or only bytes, but holds {found}")
    return array


def _from_literal(value: object, dtype: str | None, label: str) -> Array:
    leaf = value
    for _ in range(MAX_RANK + 1):
        if not (isinstance(leaf, list | tuple) and leaf):
            break
        leaf = leaf[0]
    if hasattr(leaf, "ndim") and leaf.ndim and not isinstance(leaf, np.generic):
        # A list of arrays is not a literal: their dtype is kept.
        return _from_array(value, label)
    try:
        # NumPy's own text dtypes would drop trailing NULs.
        textual = dtype in TEXT_DTYPES or isinstance(leaf, str | bytes)
        array = np.array(value, dtype=object if textual else None)
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"{label} is not a tensor: {error}") from None
    if textual:
        return _checked_texts(array, label)
    if dtype is None:
        if array.dtype not in DTYPE_NAMES:
            advice = "; a port needs `dtype: json` for that" if isinstance(leaf, dict) else ""
            raise InputError(f"{label} is not a tensor: it holds {type(leaf).__name__}{advice}")
        return array
    return _convert_numbers(value, array, dtype, label)


def _convert_numbers(value: object, array: Array, dtype: str, label: str) -> Array:
    target = NUMPY_DTYPES[dtype]
    if array.size == 0:
        return array.astype(target)
    if target.kind in "iu" and array.dtype.kind in "iufO":
        # From the literal, not from `array`, which may have rounded large integers to floats.
        try:
            with np.errstate(invalid="ignore"):
                converted = np.array(value, dtype=target)
        except (OverflowError, ValueError, TypeError) as error:
            raise InputError(f"{label} must be {dtype}: {error}") from None
        if not np.array_equal(converted, array):
            raise InputError(f"{label} must be {dtype}, but holds values that {dtype} cannot")
        return converted
    if array.dtype.kind not in _LITERAL_KINDS[target.kind]:
        found = DTYPE_NAMES.get(array.dtype, "something other than numbers")
        raise InputError(f"{label} must be {dtype}, but is {found}")
    with np.errstate(over="ignore"):
        converted = array.astype(target)
    if np.any(np.isinf(converted) & ~np.isinf(array)):
        raise InputError(f"{label} holds a number too large for {dtype}")
    return converted


def _check_named_axes(inputs: Mapping[str, Data], ports: Mapping[str, TensorType]) -> None:
    sizes: dict[str, tuple[int, str]] = {}
    for name, data in inputs.items():
        declared = ports[name].shape
        # The elements of a sequence are free to differ.
        if not declared or isinstance(data, list) or not data.ndim:
            continue
        for axis, size in zip(declared, data.shape, strict=True):
            if isinstance(axis, str):
                first_size, first_name = sizes.setdefault(axis, (size, name))
                if size != first_size:
                    raise InputError(
                        f"axis {axis!r} is {first_size} in input {first_name!r} "
                        f"but {size} in input {name!r}"
                    )
