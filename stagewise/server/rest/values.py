"""JSON values and form fields as a pipeline's inputs, and its outputs as JSON."""

from collections.abc import Mapping
from math import inf

import numpy as np

from ...executor.tensors.arrays import NUMPY_DTYPES, Data, from_npy
from ...executor.tensors.json_tensors import as_json, from_base64, with_rank
from ...executor.tensors.json_values import NOT_FINITE
from ...scheduler.errors import InputError
from ...scheduler.signature import JSON, MAX_RANK, TEXT_DTYPES, TensorType
from .forms import Part

_NUMBERS = {bool, int, float}


def outputs_as_json(outputs: Mapping[str, Data]) -> dict[str, object]:
    """For msgspec to encode."""
    return {name: as_json(data) for name, data in outputs.items()}


def inputs_from_json(inputs: object, ports: Mapping[str, TensorType]) -> dict[str, object]:
    """For `checker.request`, which finds what else is wrong with them."""
    if not isinstance(inputs, dict):
        raise InputError("`inputs` must be an object, with a key for each input")
    return {
        name: from_json(value, ports[name], name) if name in ports else value
        for name, value in inputs.items()
    }


def from_json(value: object, port: TensorType, name: str) -> object:
    if port.dtype == JSON or value is None:
        return value
    return _resolve(value, port.dtype or _dtype_of(value), name, 0)


def from_parts(parts: list[Part], port: TensorType, name: str) -> object:
    """The parts of a form that have one name. Several are the rows, or the items, of the input."""
    values = [_from_part(part, port, name) for part in parts]
    if len(values) == 1 and isinstance(values[0], list):
        return values[0]
    if port.sequence:
        item = TensorType(port.dtype, port.shape)
        return [value if port.dtype == JSON else with_rank(value, item) for value in values]
    if len(values) == 1:
        return values[0] if port.dtype == JSON else with_rank(values[0], port)
    if port.dtype == JSON or port.shape == ():
        raise InputError(f"input {name!r} is given {len(values)} times")
    return [with_rank(value, TensorType(shape=(port.shape or ())[1:])) for value in values]


def _from_part(part: Part, port: TensorType, name: str) -> object:
    is_file = part.filename is not None
    if part.is_array and port.dtype != "bytes":
        array = part.array(f"input {name!r}", as_objects=port.dtype == JSON)
        return from_npy(array, port)
    if port.dtype == "bytes" or (is_file and port.dtype is None):
        return part.data
    if is_file and port.dtype == "uint8":
        return np.frombuffer(part.data, np.uint8)
    if port.dtype != "string":
        try:
            value = part.json(f"input {name!r}")
        except InputError:
            if port.dtype is not None:
                raise
        else:
            return from_json(value, port, name)
    try:
        return part.data.decode("utf-8-sig" if is_file else "utf-8")
    except UnicodeDecodeError:
        raise InputError(f"input {name!r} is a string, but its part is not UTF-8") from None


def _dtype_of(value: object) -> str:
    """For a port that takes any: what its first element suggests."""
    while isinstance(value, list) and value:
        value = next(
            (item for item in value if type(item) is not str or item not in NOT_FINITE), ""
        )
    return "bytes" if isinstance(value, dict) else "string" if type(value) is str else "float64"


def _resolve(value: object, dtype: str, name: str, depth: int) -> object:
    is_text = dtype in TEXT_DTYPES
    if type(value) is list:
        if depth > MAX_RANK:
            raise InputError(f"input {name!r} has more than {MAX_RANK} axes")
        if is_text or not _NUMBERS.issuperset(map(type, value)) or inf in value or -inf in value:
            return [_resolve(item, dtype, name, depth + 1) for item in value]
    elif type(value) is str:
        if not is_text:
            if value not in NOT_FINITE or NUMPY_DTYPES[dtype].kind in "biu":
                raise InputError(f"input {name!r} holds the text {value[:40]!r} among numbers")
            return NOT_FINITE[value]
        try:
            encoded = value.encode()
        except UnicodeEncodeError:
            raise InputError(f"input {name!r} is not valid Unicode") from None
        return encoded if dtype == "bytes" else value
    elif type(value) is dict:
        if dtype != "bytes" or value.keys() != {"base64"} or type(value["base64"]) is not str:
            raise InputError(
                f'input {name!r} holds an object, which must be {{"base64": TEXT}} for bytes; '
                "any other needs `dtype: json`"
            )
        return from_base64(value["base64"], name)
    elif value in (inf, -inf):
        raise InputError(f"input {name!r} holds a number too large for float64")
    return value
