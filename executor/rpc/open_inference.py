"""Tensors as the Open Inference Protocol carries them, for the server and for remote modules."""

import re
import struct
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ...proto import open_inference_pb2 as pb
from ...proto.wire import field_header
from ...scheduler.errors import InputError
from ...scheduler.signature import JSON, TensorType, format_shape
from ...scheduler.values import Inline
from ..tensors.arrays import NUMPY_DTYPES, Array, Data, dtype_name
from ..tensors.json_values import from_text
from ..tensors.raw import Piece, count_elements, numbers_from_bytes, raw_bytes

SERVICE_NAME = "inference.GRPCInferenceService"
# The ModelConfig parameter that holds the ports with Stagewise's own types.
SIGNATURE_PARAMETER = "stagewise_signature"
# On a request's last reply in a stream; and on a request that wants one even if it is empty.
FINAL_PARAMETER = "triton_final_response"
EMPTY_FINAL_PARAMETER = "triton_enable_empty_final_response"

DATATYPES = {
    "bool": "BOOL",
    "int8": "INT8",
    "int16": "INT16",
    "int32": "INT32",
    "int64": "INT64",
    "uint8": "UINT8",
    "uint16": "UINT16",
    "uint32": "UINT32",
    "uint64": "UINT64",
    "float16": "FP16",
    "bfloat16": "BF16",
    "float32": "FP32",
    "float64": "FP64",
    "json": "BYTES",
    "string": "BYTES",
    "bytes": "BYTES",
}
# BYTES is `bytes`, unless the port that takes it is `string` or `json`.
DTYPES = {datatype: dtype for dtype, datatype in DATATYPES.items()}

_CONTENTS_FIELDS = {
    "bool": "bool_contents",
    **dict.fromkeys(("int8", "int16", "int32"), "int_contents"),
    "int64": "int64_contents",
    **dict.fromkeys(("uint8", "uint16", "uint32"), "uint_contents"),
    "uint64": "uint64_contents",
    "float32": "fp32_contents",
    "float64": "fp64_contents",
    "bytes": "bytes_contents",
}
_LENGTH = struct.Struct("<I")
_NUMBER = re.compile("[1-9][0-9]{0,18}")
_ANY = TensorType()

Tensor = pb.ModelInferRequest.InferInputTensor | pb.ModelInferResponse.InferOutputTensor
# A name, a datatype, a shape, and the bytes.
RawTensor = tuple[str, str, tuple[int, ...], Piece]


def why_not_carried(port: TensorType) -> str | None:
    """Why the protocol cannot carry this type, as text to follow the port's name."""
    if port.sequence and not port.stream:
        return "is a sequence, which the Open Inference Protocol cannot carry"
    if port.dtype is not None and port.dtype not in DATATYPES:
        return f"is {port.dtype}, which the Open Inference Protocol cannot carry"
    return None


def sequence_id_of(session: str) -> int | str:
    """A number, if the session's id is the text of one that the protocol can carry."""
    return int(session) if _NUMBER.fullmatch(session) and int(session) < 1 << 63 else session


def raw_tensors(tensors: Mapping[str, Data | Inline], what: str) -> list[RawTensor]:
    """Large ones are views. Raises InputError, which calls the tensor a `what`."""
    raws: list[RawTensor] = []
    for name, array in tensors.items():
        if isinstance(array, list):
            raise InputError(f"{what} {name!r} {why_not_carried(TensorType(sequence=True))}")
        dtype = array.dtype if isinstance(array, Inline) else dtype_name(array)
        if (datatype := DATATYPES.get(dtype)) is None:
            raise InputError(f"{what} {name!r} {why_not_carried(TensorType(dtype))}")
        raw: Piece
        if isinstance(array, Inline):
            raw = array.data
        else:
            raw = join_texts(array.flat) if datatype == "BYTES" else raw_bytes(array)
        raws.append((name, datatype, array.shape, raw))
    return raws


def encode_tensors(tensors: Iterable[RawTensor], raw_field: int) -> list[Piece]:
    """Pieces that join into a request's inputs or a reply's outputs."""
    heads: list[Piece] = []
    contents: list[Piece] = []
    for name, datatype, shape, raw in tensors:
        heads.append(_head(name, datatype, shape))
        contents += (field_header(raw_field, len(raw)), raw)
    return heads + contents


def decode_tensors(
    tensors: Iterable[Tensor], raws: Sequence[Piece], ports: Mapping[str, TensorType], what: str
) -> dict[str, Data]:
    """Arrays by name, as views of `raws`. Raises InputError, which calls the tensor a `what`."""
    decoded: dict[str, Data] = {}
    unused = iter(raws)
    for tensor in tensors:
        name = tensor.name
        try:
            if name in decoded:
                raise InputError("is given twice")
            is_typed = not raws or (tensor.HasField("contents") and tensor.contents.ListFields())
            raw = None if is_typed else next(unused, None)
            if raw is None and not is_typed:
                raise InputError("has neither `contents` nor an entry of raw contents")
            decoded[name] = _decode(tensor, raw, ports.get(name, _ANY))
        except InputError as error:
            raise InputError(f"{what} {name[:200]!r} {error}") from None
    if next(unused, None) is not None:
        raise InputError(f"there are more entries of raw contents than {what}s without `contents`")
    return decoded


@lru_cache(maxsize=1024)
def _head(name: str, datatype: str, shape: tuple[int, ...]) -> bytes:
    """It serves as a reply's output too, which has the same layout and field number."""
    request = pb.ModelInferRequest()
    request.inputs.add(name=name, datatype=datatype, shape=shape)
    return request.SerializeToString()


def join_texts(items: Iterable[str | bytes]) -> bytes:
    pieces: list[bytes] = []
    for item in items:
        text = item.encode() if isinstance(item, str) else item
        pieces += (_LENGTH.pack(len(text)), text)
    return b"".join(pieces)


def _decode(tensor: Tensor, raw: Piece | None, port: TensorType) -> Array:
    if (dtype := DTYPES.get(tensor.datatype)) is None:
        shown = tensor.datatype[:40]
        raise InputError(f"has datatype {shown!r}, which is not one of {', '.join(DTYPES)}")
    if port.sequence and not port.stream:
        raise InputError(why_not_carried(port))
    shape = tensor.shape[:]
    if port.dtype == JSON and (dtype != "bytes" or count_elements(shape) != 1):
        found = f"{tensor.datatype} {format_shape(shape)}"
        raise InputError(f"is json, so it must be one element of BYTES, not {found}")
    if raw is not None and dtype != "bytes":
        return numbers_from_bytes(dtype, shape, raw)
    count = count_elements(shape)
    items = _typed_items(tensor, dtype, count) if raw is None else split_texts(raw, count)
    if len(items) != count:
        raise InputError(f"has {len(items)} elements, but {format_shape(shape)} takes {count}")
    if dtype != "bytes":
        try:
            return np.array(items, NUMPY_DTYPES[dtype]).reshape(shape)
        except OverflowError:
            raise InputError(f"holds a number that {tensor.datatype} cannot") from None
    if port.dtype == JSON:
        return from_text(items[0])
    array = np.empty(count, dtype=object)
    try:
        array[:] = [item.decode() for item in items] if port.dtype == "string" else items
    except UnicodeDecodeError:
        raise InputError("must be string, but is not valid UTF-8") from None
    return array.reshape(shape)


def _typed_items(tensor: Tensor, dtype: str, count: int) -> list[Any]:
    field = _CONTENTS_FIELDS.get(dtype)
    others = [found for found, _ in tensor.contents.ListFields() if found.name != field]
    if others or (field is None and count):
        where = f"`{field}`" if field else "raw contents"
        raise InputError(f"is {tensor.datatype}, so its elements belong in {where}")
    return getattr(tensor.contents, field)[:] if field else []


def split_texts(raw: Piece, count: int) -> list[bytes]:
    items: list[bytes] = []
    data, at = bytes(raw), 0
    while at < len(data):
        if len(items) == count:
            raise InputError(f"has bytes left over after the {count} elements that its shape takes")
        start = at + _LENGTH.size
        at = start + int.from_bytes(data[at:start], "little")
        if at > len(data):
            raise InputError(f"is cut short in element {len(items)}")
        items.append(data[start:at])
    return items
