"""Packs arrays into the scheduler's values, and back.

In a shared buffer, numbers lie in row-major order. Text is a table of int64 offsets, one more
than there are elements and counted from the table's start, followed by the elements' bytes.
"""

from collections.abc import Callable
from itertools import pairwise
from math import prod

import numpy as np
from numpy import ndarray

from ...scheduler.errors import InputError
from ...scheduler.signature import ITEM_SIZES, JSON
from ...scheduler.values import (
    ELEMENT_BYTES,
    INLINE_BYTES,
    MAX_ITEMS,
    Inline,
    Joined,
    Stored,
    Tensor,
    TensorList,
    Texts,
    Value,
    holds_conditions,
    sequence_of,
)
from .arrays import DTYPE_NAMES, NUMPY_DTYPES, Array, Data, dtype_name
from .json_values import json_array
from .raw import Piece, raw_bytes

_ALIGNMENT = 64
_OFFSET_BYTES = 8

# Gives a buffer's memory as uint8.
View = Callable[[int], Array]


class Packer:
    """Data that has been measured, and waits to be packed."""

    __slots__ = ("_is_list", "_pieces", "cost", "data", "size")

    def __init__(self, data: Data, expected_dtype: str | None = None) -> None:
        self._is_list = isinstance(data, list)
        self._pieces: list[tuple[str, Array, list[bytes] | None, int]] = []
        self.data = data
        self.size = 0
        if isinstance(data, list) and len(data) > MAX_ITEMS:
            raise InputError(f"a sequence has {len(data):,} elements; the limit is {MAX_ITEMS:,}")
        for array in data if isinstance(data, list) else (data,):
            dtype = dtype_name(array, expected_dtype)
            texts = None if dtype in ITEM_SIZES else _encode_texts(array, dtype)
            self.size += -self.size % _ALIGNMENT
            self._pieces.append((dtype, array, texts, self.size))
            if texts is None:
                self.size += array.nbytes
            else:
                self.size += _OFFSET_BYTES * (len(texts) + 1) + sum(map(len, texts))
        # Its size as counted against the memory limit.
        self.cost = self.size + ELEMENT_BYTES * len(data) if self._is_list else self.size

    def pack(self) -> Value:
        """Copies the data into a value that needs no shared memory."""
        if not self._is_list:
            dtype, array, texts, _ = self._pieces[0]
            return _inline(dtype, array, texts)
        return sequence_of(
            [_inline(dtype, array, texts) for dtype, array, texts, _ in self._pieces]
        )

    def pack_into(self, buffer: int, memory: Array) -> Value:
        """Copies the data into a shared buffer, whose `memory` is given as writable uint8."""
        tensors: list[Tensor] = []
        for dtype, array, texts, offset in self._pieces:
            if holds_conditions(dtype, array.shape):
                tensors.append(_inline(dtype, array, texts))
            else:
                _write(memory[offset:], array, texts)
                tensors.append(Stored(dtype, array.shape, buffer, offset))
        return sequence_of(tensors) if self._is_list else tensors[0]

    def digest_into(self, update: Callable[[Piece], None]) -> None:
        """Updates a hash with everything that identifies this data."""
        update(repr((self._is_list, len(self._pieces))).encode())
        for dtype, array, texts, _ in self._pieces:
            update(repr((dtype, array.shape, [len(text) for text in texts or ()])).encode())
            update(raw_bytes(array) if texts is None else b"".join(texts))


class LatePacker(Packer):
    """For numbers that are read only when they are packed, and so straight into their buffer.

    `blank` has their dtype and shape. `fill` writes all of their bytes, or raises InputError.
    """

    __slots__ = ("_blank", "_fill")

    def __init__(self, blank: Array, fill: Callable[[memoryview], object]) -> None:
        super().__init__(blank)
        self._blank, self._fill = blank, fill

    def pack(self) -> Value:
        self._fill(self._blank.reshape(-1).view(np.uint8).data)
        return super().pack()

    def pack_into(self, buffer: int, memory: Array) -> Value:
        self._fill(memory[: self.size].data)
        return Stored(dtype_name(self._blank), self._blank.shape, buffer)


def pack_small(data: Data) -> Inline | None:
    """The fast path, without a Packer: a numeric array small enough to go inside a message."""
    if isinstance(data, list) or data.nbytes > INLINE_BYTES:
        return None
    dtype = DTYPE_NAMES.get(data.dtype)
    return Inline(dtype, data.shape, data.tobytes()) if dtype else None


def pack(data: Data, expected_dtype: str | None = None) -> Value:
    """A value that needs no shared memory."""
    return Packer(data, expected_dtype).pack()


def unpack(value: Value, view: View | None = None) -> Data:
    """Read-only arrays. Numeric ones are views of the message or of the shared buffer."""
    if isinstance(value, TensorList):
        return [unpack_tensor(item, view) for item in value.items]
    return unpack_tensor(value, view)


def unpack_tensor(tensor: Tensor, view: View | None = None) -> Array:
    if isinstance(tensor, Inline):
        return ndarray(tensor.shape, NUMPY_DTYPES[tensor.dtype], tensor.data)
    if isinstance(tensor, Joined):
        array: Array = np.concatenate([unpack_tensor(part, view) for part in tensor.parts])
    elif isinstance(tensor, Texts):
        array = _text_array(tensor, tensor.items)
    else:
        assert view is not None
        array = _read(tensor, view(tensor.buffer)[tensor.offset :])
    array.flags.writeable = False
    return array


def store(tensor: Tensor, memory: Array, view: View) -> None:
    """Writes numbers into a buffer, piece by piece."""
    offset = 0
    for piece in tensor.parts if isinstance(tensor, Joined) else (tensor,):
        array = unpack_tensor(piece, view)
        _write(memory[offset:], array, None)
        offset += array.nbytes


def _encode_texts(array: Array, dtype: str) -> list[bytes]:
    if dtype != "string":
        return [bytes(item) for item in array.flat]
    try:
        return [item.encode() for item in array.flat]
    except UnicodeEncodeError as error:
        raise InputError(f"a string is not valid Unicode: {error.reason}") from None


def _inline(dtype: str, array: Array, texts: list[bytes] | None) -> Tensor:
    if texts is None:
        return Inline(dtype, array.shape, array.tobytes())
    return Texts(dtype, array.shape, texts)


def _write(memory: Array, array: Array, texts: list[bytes] | None) -> None:
    if texts is None:
        np.copyto(ndarray(array.shape, array.dtype, memory), array)
        return
    table = np.cumsum([_OFFSET_BYTES * (len(texts) + 1), *map(len, texts)], dtype=np.int64)
    memory[: table.nbytes] = table.view(np.uint8)
    memory[table[0] : table[-1]] = np.frombuffer(b"".join(texts), np.uint8)


def _read(tensor: Stored, memory: Array) -> Array:
    count = prod(tensor.shape)
    if tensor.dtype not in ITEM_SIZES:
        table = memory[tensor.first * _OFFSET_BYTES :][: (count + 1) * _OFFSET_BYTES]
        bounds = pairwise(table.view(np.int64).tolist())
        return _text_array(tensor, [memory[start:end].tobytes() for start, end in bounds])
    dtype = NUMPY_DTYPES[tensor.dtype]
    start = tensor.first * dtype.itemsize
    return memory[start : start + count * dtype.itemsize].view(dtype).reshape(tensor.shape)


def _text_array(tensor: Tensor, items: list[bytes]) -> Array:
    if tensor.dtype == JSON:
        return json_array(items[0])
    array = np.empty(len(items), dtype=object)
    array[:] = items if tensor.dtype == "bytes" else [item.decode() for item in items]
    return array.reshape(tensor.shape)
