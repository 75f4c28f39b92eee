"""Arrays and their types, to and from the protocol's messages."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from math import prod

import numpy as np

from ...proto import pipeline_executor_pb2 as pb
from ...proto.wire import Buffer, field_header, repeated_field, split_field
from ...scheduler.errors import InputError
from ...scheduler.signature import DTYPES, JSON, TensorType, format_shape
from ...scheduler.values import Inline
from ..tensors.arrays import NUMPY_DTYPES, Array, Data, dtype_name
from ..tensors.json_values import from_text
from ..tensors.raw import Piece, count_elements, numbers_from_bytes, raw_bytes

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


def encode_inline(field: int, name: str, tensor: Inline) -> bytes:
    """As `encode_tensors`, for one that need not become an array first."""
    return _numeric_head(field, name, tensor.dtype, tensor.shape) + tensor.data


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
    if dtype in NUMPY_DTYPES:
        return _numeric_head(field, name, dtype, array.shape), raw_bytes(array)
    tensor = pb.Tensor(name=name, dtype=dtype, shape=array.shape)
    try:
        (tensor.blobs if dtype == "bytes" else tensor.strings).extend(array.ravel().tolist())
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


def split_tensors(message: Buffer, field: int) -> tuple[bytes, Sequence[memoryview | None]]:
    """A message without the `data` of its large tensors, and for each tensor a view of that.

    Parsing the whole would copy the data twice.
    """
    rest, tensors = split_field(message, field)
    if not tensors:
        return bytes(message), ()
    parts = [split_field(tensor, pb.Tensor.DATA_FIELD_NUMBER) for tensor in tensors]
    views = [data[-1] if data else None for _, data in parts]
    if not any(views):
        return bytes(message), ()
    return bytes(rest) + repeated_field(field, (head for head, _ in parts)), views


def decode_tensors(
    tensors: Iterable[pb.Tensor], what: str, views: Sequence[memoryview | None] = ()
) -> dict[str, Data]:
    """Read-only arrays by name. Raises InputError, which calls the tensor a `what`."""
    decoded: dict[str, Data] = {}
    for index, tensor in enumerate(tensors):
        name = tensor.name
        try:
            if name in decoded:
                raise InputError("is given twice")
            decoded[name] = _decode(tensor, views[index] if views else None)
        except InputError as error:
            raise InputError(f"{what} {name[:200]!r} {error}") from None
    return decoded


def decode_inputs(
    tensors: Iterable[pb.Tensor],
    views: Sequence[memoryview | None],
    ports: Mapping[str, TensorType],
) -> dict[str, Data]:
    """A request's inputs. `conform` would take JSON text sent as `string` for a JSON string."""
    inputs = decode_tensors(tensors, "input", views)
    for name, data in inputs.items():
        if ports.get(name, _ANY).dtype != JSON:
            continue
        if isinstance(data, list) and not ports[name].sequence:
            raise InputError(f"input {name!r} must be json, but is a sequence")
        for array in data if isinstance(data, list) else (data,):
            if (dtype := dtype_name(array)) != JSON:
                raise InputError(f"input {name!r} must be json, but is {dtype}")
    return inputs


def _decode(tensor: pb.Tensor, view: memoryview | None) -> Data:
    data = view or tensor.data
    if not tensor.HasField("sequence"):
        return _decode_array(tensor, data)
    if tensor.shape or data or tensor.strings or tensor.blobs:
        raise InputError("is both a tensor and a sequence")
    items = []
    for index, item in enumerate(tensor.sequence.items):
        try:
            if item.HasField("sequence"):
                raise InputError("is a sequence, and sequences do not nest")
            items.append(_decode_array(item, item.data))
        except InputError as error:
            raise InputError(f"item {index} {error}") from None
    return items


def _decode_array(tensor: pb.Tensor, data: Piece) -> Array:
    dtype, shape = tensor.dtype, tensor.shape[:]
    if dtype in NUMPY_DTYPES:
        if tensor.strings or tensor.blobs:
            raise InputError(f"is {dtype}, so its elements belong in `data` alone")
        return numbers_from_bytes(dtype, shape, data)
    if dtype not in DTYPES:
        raise InputError(f"has dtype {dtype[:40]!r}, which is not one of {', '.join(DTYPES)}")
    field, other = ("blobs", "strings") if dtype == "bytes" else ("strings", "blobs")
    if data or getattr(tensor, other):
        raise InputError(f"is {dtype}, so its elements belong in `{field}` alone")
    texts, count = getattr(tensor, field), count_elements(shape)
    if len(texts) != count:
        raise InputError(f"has {len(texts)} elements, but {format_shape(shape)} takes {count}")
    if dtype == JSON:
        if shape:
            raise InputError(f"is json, so it must be a scalar, not {format_shape(shape)}")
        return from_text(texts[0])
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
            stream=port.stream,
            final=port.final,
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
            stream=port.stream,
            final=port.final,
        )
        for port in ports
    }
