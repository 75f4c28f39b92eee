"""The protocol's REST form: JSON, and then the bytes of any binary tensors."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec import Struct

from ...scheduler.errors import InputError
from ...scheduler.signature import TensorType, format_shape
from ..tensors.arrays import conform
from ..tensors.json_values import MAX_ELEMENTS, NOT_FINITE, parse_json
from ..tensors.raw import Piece, count_elements, numbers_from_bytes, raw_bytes
from .open_inference import DTYPES, RawTensor, join_texts, split_texts

T = TypeVar("T")

# How many bytes of a body are JSON, if binary tensors follow.
LENGTH_HEADER = "inference-header-content-length"
_SIZE = "binary_data_size"
_NAMES = {repr(number): name for name, number in NOT_FINITE.items()}

Parameters = dict[str, bool | int | float | str | None]


class JsonTensor(Struct):
    """An input of a request, or an output of a reply."""

    name: str
    datatype: str
    shape: list[int]
    parameters: Parameters | None = None
    data: Any = None


def split_body(body: bytes | bytearray | memoryview, length: str | None) -> tuple[bytes, Piece]:
    """The JSON, and a view of what follows it. `length` is the value of LENGTH_HEADER."""
    if length is None:
        return bytes(body), b""
    if not (length.isascii() and length.isdigit() and len(length) < 19) or int(length) > len(body):
        raise InputError(
            f"Inference-Header-Content-Length must be a number up to the body's {len(body)} "
            f"bytes, not {length[:40]!r}"
        )
    view = memoryview(body)
    return bytes(view[: int(length)]), view[int(length) :]


def read_json(text: bytes, kind: type[T]) -> T:
    if len(text) > MAX_ELEMENTS and sum(map(text.count, b",[{")) > MAX_ELEMENTS:
        raise InputError(
            f"the JSON has more than {MAX_ELEMENTS:,} commas and brackets; send binary tensors"
        )
    try:
        # Triton and its clients write a bare NaN.
        return msgspec.convert(parse_json(text, allow_nan=True), kind)
    except (ValueError, msgspec.ValidationError) as error:
        raise InputError(f"the JSON is not valid: {str(error)[:300]}") from None


def read_tensors(tensors: Iterable[JsonTensor], tail: Piece, what: str) -> list[Piece]:
    """The bytes of each tensor that is not in shared memory. Binary ones are views of `tail`."""
    raws, at = [], 0
    for tensor in tensors:
        parameters = tensor.parameters or {}
        size, is_shared = parameters.get(_SIZE), bool(parameters.get("shared_memory_region"))
        if (size is not None) + (tensor.data is not None) + is_shared != 1:
            raise InputError(
                f"{what} {tensor.name[:200]!r} must have exactly one of `data`, `{_SIZE}` "
                "and `shared_memory_region`"
            )
        if size is not None:
            if type(size) is not int or not 0 <= size <= len(tail) - at:
                raise InputError(
                    f"{what} {tensor.name[:200]!r} has a `{_SIZE}` of {size!r:.40}, but "
                    f"{len(tail) - at} bytes are left after the JSON"
                )
            raws.append(tail[at : at + size])
            at += size
        elif not is_shared:
            try:
                raws.append(_bytes_of(tensor))
            except InputError as error:
                raise InputError(f"{what} {tensor.name[:200]!r} {str(error).lstrip()}") from None
    if at < len(tail):
        raise InputError(f"{len(tail) - at} bytes of the body belong to no {what}")
    return raws


def write_tensor(tensor: RawTensor, binary: bool, what: str) -> dict[str, object]:
    """A binary one's bytes are the caller's to append."""
    name, datatype, shape, raw = tensor
    record: dict[str, object] = {"name": name, "datatype": datatype, "shape": shape}
    if binary:
        record["parameters"] = {_SIZE: len(raw)}
    else:
        record["data"] = elements_of(tensor, what)
    return record


def elements_of(tensor: RawTensor, what: str) -> Sequence[object]:
    """In row-major order, as JSON can hold them."""
    name, datatype, shape, raw = tensor
    if datatype == "BYTES":
        try:
            return [item.decode() for item in split_texts(raw, count_elements(shape))]
        except UnicodeDecodeError:
            text = "is not UTF-8, so it can travel only as a binary tensor"
            raise InputError(f"{what} {name!r} {text}") from None
    array = numbers_from_bytes(DTYPES[datatype], shape, raw).reshape(-1)
    items: list[object] = array.tolist()
    for index in np.flatnonzero(~np.isfinite(array)):
        items[index] = _NAMES[repr(items[index])]
    return items


def _bytes_of(tensor: JsonTensor) -> Piece:
    """The InputError's text follows the tensor's name."""
    if (dtype := DTYPES.get(tensor.datatype)) is None:
        shown = tensor.datatype[:40]
        raise InputError(f"has datatype {shown!r}, which is not one of {', '.join(DTYPES)}")
    count, nested = count_elements(tensor.shape), nested_array(tensor.data)
    if nested.size != count or (nested.ndim > 1 and list(nested.shape) != tensor.shape):
        found, stated = format_shape(nested.shape), format_shape(tensor.shape)
        raise InputError(f"has data of shape {found}, which does not fit its shape, {stated}")
    items = nested.reshape(-1).tolist()
    kinds = set(map(type, items))
    if dtype == "bytes":
        if kinds - {str}:
            raise InputError("is BYTES, so its elements must be strings")
        try:
            return join_texts(items)
        except UnicodeEncodeError:
            raise InputError("has a string with a lone surrogate") from None
    if kinds - {bool, int, float, str}:
        raise InputError(f"is {tensor.datatype}, but holds null, an object or uneven lists")
    if float in kinds:
        for infinity in NOT_FINITE["Infinity"], NOT_FINITE["-Infinity"]:
            # The parser makes another infinity of 1e999 than of the word.
            if infinity in items and any(x == infinity and x is not infinity for x in items):
                raise InputError("holds a number too large for float64")
    if str in kinds:
        items = [NOT_FINITE.get(item, item) for item in items]
    array = conform(items, TensorType(dtype, sequence=False), "")
    assert not isinstance(array, list)
    return raw_bytes(array)


def nested_array(data: object) -> np.ndarray[Any, np.dtype[Any]]:
    """JSON's lists as the axes of an array of objects."""
    try:
        return np.array(data, dtype=object)
    except ValueError:
        raise InputError("has lists of uneven lengths") from None
