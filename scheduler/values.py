"""Tensors as the scheduler sees them: immutable descriptions that fit in a message.

Cutting a value into items, and joining results, only rewrites descriptions. The bytes in a
shared buffer are first touched by whoever reads the value.
"""

from collections.abc import Iterator
from math import prod

from msgspec import Struct

from .signature import ITEM_SIZES, TEXT_DTYPES

# Below this size a copy through the socket costs less than leasing a buffer.
INLINE_BYTES = 32 * 1024
# The most items of a `for_each`, and the most elements of a sequence.
MAX_ITEMS = 1_000_000
# What each element of a sequence counts as, beyond its data: the objects that describe it.
ELEMENT_BYTES = 256
_LONG_SEQUENCE = 256
# NumPy refuses even an empty array whose other axes overflow its byte count.
MAX_ELEMENTS = (1 << 63) // 16 - 1


class _Tensor(Struct, frozen=True, array_like=True, gc=False):
    dtype: str
    shape: tuple[int, ...]


class Inline(_Tensor, frozen=True, tag=0):
    """Numbers that ride in the message, in row-major order."""

    data: bytes


class Texts(_Tensor, frozen=True, tag=1):
    """Strings (as UTF-8) or bytes that ride in the message."""

    items: list[bytes]


class Stored(_Tensor, frozen=True, tag=2):
    """A tensor laid out `offset` bytes into a shared buffer, from its element `first` on."""

    buffer: int
    offset: int = 0
    first: int = 0


class Joined(_Tensor, frozen=True, tag=3):
    """Tensors that their reader concatenates on axis 0."""

    parts: "list[Tensor]"


Tensor = Inline | Texts | Stored | Joined


class TensorList(Struct, frozen=True, array_like=True, gc=False, tag=4):
    """A `sequence` value."""

    items: list[Tensor]
    # Its buffers, `size_of` and `inline_size_of`, if its maker has worked them out: walking a long
    # sequence would hold up the dispatcher.
    totals: tuple[tuple[int, ...], int, int] | None = None


Value = Tensor | TensorList


def buffers_of(value: Value | None) -> tuple[int, ...]:
    """The shared buffers that must stay leased while `value` is in use."""
    if type(value) is Stored:
        return (value.buffer,)
    if type(value) is TensorList and value.totals:
        return value.totals[0]
    if type(value) is Joined or type(value) is TensorList:
        pieces = value.parts if isinstance(value, Joined) else value.items
        buffers = {piece.buffer for piece in pieces if type(piece) is Stored}
        return tuple(buffers.union(*(buffers_of(p) for p in pieces if type(p) is Joined)))
    return ()


def size_of(value: Value) -> int:
    """About how many bytes `value` holds. Stored text counts only its table."""
    if isinstance(value, Inline):
        return len(value.data)
    if isinstance(value, Texts):
        return sum(map(len, value.items))
    if isinstance(value, Stored):
        return prod(value.shape) * ITEM_SIZES.get(value.dtype, 8)
    if isinstance(value, Joined):
        return sum(map(size_of, value.parts))
    if value.totals:
        return value.totals[1]
    return sum(map(size_of, value.items)) + ELEMENT_BYTES * len(value.items)


def inline_size_of(value: Value) -> int:
    """About how many bytes of `value` ride in a message."""
    if isinstance(value, TensorList) and value.totals:
        return value.totals[2]
    if isinstance(value, Joined | TensorList):
        return sum(map(inline_size_of, value.parts if isinstance(value, Joined) else value.items))
    return 0 if isinstance(value, Stored) else size_of(value)


def sequence_of(items: list[Tensor]) -> TensorList:
    """With its totals, if it is long."""
    plain = TensorList(items)
    if len(items) < _LONG_SEQUENCE:
        return plain
    return TensorList(items, (buffers_of(plain), size_of(plain), inline_size_of(plain)))


def count_items(value: Value) -> int | None:
    """How many calls `for_each` makes over `value`; None for a scalar."""
    if isinstance(value, TensorList):
        return len(value.items)
    return value.shape[0] if value.shape else None


def iterate_items(value: Value) -> Iterator[Tensor]:
    """The elements of a sequence, or the rows of a tensor, each kept as `[1, ...]`."""
    if isinstance(value, TensorList):
        yield from value.items
    elif isinstance(value, Joined):
        for part in value.parts:
            yield from iterate_items(part)
    else:
        shape = (1, *value.shape[1:])
        size = prod(shape)
        for row in range(value.shape[0]):
            yield _slice(value, shape, row * size, size)


def _slice(value: Inline | Texts | Stored, shape: tuple[int, ...], first: int, size: int) -> Tensor:
    if isinstance(value, Stored):
        return Stored(value.dtype, shape, value.buffer, value.offset, value.first + first)
    if isinstance(value, Texts):
        return Texts(value.dtype, shape, value.items[first : first + size])
    width = ITEM_SIZES[value.dtype]
    return Inline(value.dtype, shape, value.data[first * width : (first + size) * width])


def as_rows(tensor: Tensor) -> Tensor:
    """A scalar counts as one row."""
    if tensor.shape:
        return tensor
    assert not isinstance(tensor, Joined)
    return _slice(tensor, (1,), 0, 1)


def empty_tensor(dtype: str, shape: tuple[int, ...]) -> Tensor:
    return Texts(dtype, shape, []) if dtype in TEXT_DTYPES else Inline(dtype, shape, b"")


def holds_conditions(dtype: str, shape: tuple[int, ...]) -> bool:
    """Whether `when` may read the tensor or its rows. If so it rides in messages at any size."""
    return dtype == "bool" and prod(shape[1:]) == 1 and prod(shape) <= MAX_ITEMS


def truth_of(value: Value) -> bool | None:
    """The value of a one-element bool tensor; None for anything else."""
    if isinstance(value, Inline) and value.dtype == "bool" and len(value.data) == 1:
        return value.data != b"\0"
    return None
