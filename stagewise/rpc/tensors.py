"""Arrays and their types, to and from the protocol's messages."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from math import prod

import numpy as np

from ..executor.arrays import NUMPY_DTYPES, Array, Data, dtype_name
from ..proto import pipeline_executor_pb2 as pb
from ..proto.wire import field_header
from ..scheduler.errors import InputError
from ..scheduler.signature import DTYPES, MAX_RANK, TEXT_DTYPES, TensorType, format_shape

Piece = bytes | memoryview

# Below this size, copying an array out costs less than making a view of its bytes.
_SMALL_BYTES = 16 * 1024
# NumPy refuses even an empty array whose other axes overflow its byte count.
_MAX_ELEMENTS = sys.maxsize // 16
_ANY = TensorType()


def encode_tensors(
    field: int, tensors: Mapping[str, Data], types: Mapping[str, TensorType]
) -> list[Piece]:
    """Pieces that join into a `repeated Tensor` field. Large ones are views of the arrays."""
    pieces: list[Piece] = []
    for name, data in tensors.items():
        expected = types.get(name, _ANY).dtype
        if isinstance(data, list):
            pieces += _encode_sequence(field, name, data, expected)
        else:
            pieces += _encode_tensor(field, name, data, expected)
    return pieces


def raw_bytes(array: Array) -> Piece:
    """A numeric array's bytes in row-major order, not copied if it is large and contiguous."""
    if array.nbytes < _SMALL_BYTES:
        return array.tobytes()
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _encode_sequence(
    field: int, name: str, items: list[Array], expected: str | None
) -> list[Piece]:
    pieces: list[Piece] = []
    for item in items:
        pieces += _encode_tensor(pb.Sequence.ITEMS_FIELD_NUMBER, "", item, expected)
    size = sum(map(len, pieces))
    head = pb.Tensor(name=name).SerializeToString()
    head += field_header(pb.Tensor.SEQUENCE_FIELD_NUMBER, size)
    return [field_header(field, len(head) + size), head, *pieces]


def _encode_tensor(
    field: int, name: str, array: Array, expected: str | None
) -> tuple[Piece, Piece]:
    dtype = dtype_name(array, expected)
    if dtype not in TEXT_DTYPES:
        return _numeric_head(field, name, dtype, array.shape), raw_bytes(array)
    tensor = pb.Tensor(name=name, dtype=dtype, shape=array.shape)
    try:
        (tensor.strings if dtype == "string" else tensor.blobs).extend(array.ravel().tolist())
    except UnicodeError:
        raise InputError("a string is not valid Unicode: surrogates not allowed") from None
    message = tensor.SerializeToString()
    return field_header(field, len(message)), message


@lru_cache(maxsize=1024)
def _numeric_head(field: int, name: str, dtype: str, shape: tuple[int, ...]) -> bytes:
    size = prod(shape) * NUMPY_DTYPES[dtype].itemsize
    head = pb.Tensor(name=name, dtype=dtype, shape=shape).SerializeToString()
    head += field_header(pb.Tensor.DATA_FIELD_NUMBER, size)
    return field_header(field, len(head) + size) + head


def decode_tensors(tensors: Iterable[pb.Tensor], what: str) -> dict[str, Data]:
    """Read-only arrays by name. Raises InputError, which calls the tensor a `what`."""
    decoded: dict[str, Data] = {}
    for tensor in tensors:
        name = tensor.name
        try:
            if name in decoded:
                raise InputError("is given twice")
            decoded[name] = _decode(tensor)
        except InputError as error:
            raise InputError(f"{what} {name[:200]!r} {error}") from None
    return decoded


def count_elements(shape: Sequence[int]) -> int:
    """Checks a shape that a client sent. The InputError's text follows the tensor's name."""
    if len(shape) > MAX_RANK:
        raise InputError(f"has {len(shape)} axes; the limit is {MAX_RANK}")
    if shape and min(shape) < 0:
        raise InputError(f"has a negative size in its shape, {format_shape(shape)}")
    count = prod(shape)
    if (count or prod(filter(None, shape))) > _MAX_ELEMENTS:
        raise InputError(f"has a shape that overflows, {format_shape(shape)}")
    return count


def numbers_from_bytes(dtype: str, shape: Sequence[int], data: Piece) -> Array:
    """A view of bytes that a client sent. The InputError's text follows the tensor's name."""
    numpy_dtype = NUMPY_DTYPES[dtype]
    size = count_elements(shape) * numpy_dtype.itemsize
    if size != len(data):
        raise InputError(f"has {len(data)} bytes, but {dtype} {format_shape(shape)} takes {size}")
    array: Array = np.ndarray(shape, numpy_dtype, data)
    if dtype == "bool" and size and np.frombuffer(data, np.uint8).max() > 1:
        raise InputError("is bool, but holds a byte other than 0 and 1")
    return array


def _decode(tensor: pb.Tensor) -> Data:
    if not tensor.HasField("sequence"):
        return _decode_array(tensor)
    if tensor.shape or tensor.data or tensor.strings or tensor.blobs:
        raise InputError("is both a tensor and a sequence")
    items = []
    for index, item in enumerate(tensor.sequence.items):
        try:
            if item.HasField("sequence"):
                raise InputError("is a sequence, and sequences do not nest")
            items.append(_decode_array(item))
        except InputError as error:
            raise InputError(f"item {index} {error}") from None
    return items


def _decode_array(tensor: pb.Tensor) -> Array:
    dtype, shape = tensor.dtype, tensor.shape[:]
    if dtype in NUMPY_DTYPES:
        if tensor.strings or tensor.blobs:
            raise InputError(f"is {dtype}, so its elements belong in `data` alone")
        return numbers_from_bytes(dtype, shape, tensor.data)
    if dtype not in TEXT_DTYPES:
        raise InputError(f"has dtype {dtype[:40]!r}, which is not one of {', '.join(DTYPES)}")
    field, other = ("strings", "blobs") if dtype == "string" else ("blobs", "strings")
    if tensor.data or getattr(tensor, other):
        raise InputError(f"is {dtype}, so its elements belong in `{field}` alone")
    texts, count = getattr(tensor, field), count_elements(shape)
    if len(texts) != count:
        raise InputError(f"has {len(texts)} elements, but {format_shape(shape)} takes {count}")
    array = np.empty(count, dtype=object)
    array[:] = texts[:]
    array.flags.writeable = False
    return array.reshape(shape)


def encode_ports(types: Mapping[str, TensorType]) -> list[pb.Port]:
    return [
        pb.Port(
            name=name,
            dtype=port.dtype,
            shape=None if port.shape is None else pb.Shape(axes=map(_encode_axis, port.shape)),
            sequence=port.sequence,
            optional=port.optional,
        )
        for name, port in types.items()
    ]


def _encode_axis(axis: int | str) -> pb.Axis:
    return pb.Axis(size=-1, name=axis) if isinstance(axis, str) else pb.Axis(size=axis)


def decode_ports(ports: Iterable[pb.Port]) -> dict[str, TensorType]:
    return {
        port.name: TensorType(
            dtype=port.dtype or None,
            shape=(
                tuple(axis.name or axis.size for axis in port.shape.axes)
                if port.HasField("shape")
                else None
            ),
            sequence=port.sequence if port.HasField("sequence") else None,
            optional=port.optional,
        )
        for port in ports
    }
