"""What is known about a value, or a module's ports, before anything runs."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import TypeVar

from msgspec import Struct

_Size = TypeVar("_Size")

MAX_RANK = 32

ITEM_SIZES = {
    "bool": 1,
    "int8": 1,
    "int16": 2,
    "int32": 4,
    "int64": 8,
    "uint8": 1,
    "uint16": 2,
    "uint32": 4,
    "uint64": 8,
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
    "complex64": 8,
    "complex128": 16,
}
TEXT_DTYPES = ("string", "bytes")
# One JSON value. It is always a scalar, and is packed as its text.
JSON = "json"
DTYPES = (*ITEM_SIZES, *TEXT_DTYPES, JSON)


class TensorType(Struct, frozen=True, omit_defaults=True):
    """The type of a port. `None` in a field means that anything goes."""

    dtype: str | None = None
    # An integer is fixed, -1 is free, and a name is variable.
    shape: tuple[int | str, ...] | None = None
    sequence: bool | None = None
    # An input that tolerates absence, or an output that may be absent.
    optional: bool = False
    # A sequence whose elements arrive one by one.
    stream: bool = False
    # A generator's output that is no stream, and is given once at its end.
    final: bool = False

    def __str__(self) -> str:
        text = self.dtype or "any"
        if self.shape is not None and self.dtype != JSON:
            text += f" {format_shape(self.shape)}"
        return f"{'stream' if self.stream else 'sequence'} of {text}" if self.sequence else text


class RowProof(Struct, frozen=True, omit_defaults=True):
    """What a backend has found out about its outputs, for a batch of `ModuleSpec.joined`."""

    # Outputs not shown to have each input row's result at that row of their own, with the reason.
    unproved: dict[str, str] = {}
    # Outputs whose values in one row depend on other rows, with the reason.
    mixed: dict[str, str] = {}
    # Outputs whose values depend on the filler of a padded input, with the reason.
    filled: dict[str, str] = {}


class Padding(Struct, frozen=True):
    """What a backend has made of `ModuleSpec.mask`."""

    is_skipped: bool
    # What is skipped, or why nothing is.
    reason: str
    # The outputs whose real positions were seen to change with the padding.
    affected: tuple[str, ...] = ()


class Signature(Struct, frozen=True, omit_defaults=True):
    """A module's ports, in their order."""

    inputs: dict[str, TensorType]
    outputs: dict[str, TensorType]
    # Ports that exist but cannot carry a tensor, each with the reason.
    refused: dict[str, str] = {}
    accepts_params: bool = False
    # The backend's own record of what it inspected, so that a later replica loads the same.
    snapshot: bytes = b""
    # None if the backend cannot look inside a module. Its `batch` is then taken at its word.
    rows: RowProof | None = None
    # `run` returns an iterator of results: an element of each stream, or last the final outputs.
    yields: bool = False
    # Its code is a coroutine, and so could take several calls at once.
    is_async: bool = False
    # None if the module has no mask, or its backend makes no use of one.
    padding: Padding | None = None


def format_shape(shape: Iterable[int | str]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def fits(shape: tuple[int | str, ...], declared: tuple[int | str, ...]) -> bool:
    """Whether `shape` has the declared rank, and each size that is declared fixed."""
    if len(shape) != len(declared):
        return False
    for size, axis in zip(shape, declared, strict=True):
        if size != axis and axis != -1 and not isinstance(axis, str):
            return False
    return True


def rows_first(shape: tuple[_Size, ...], axis: int) -> tuple[_Size, ...]:
    """The shape with `axis` moved to the front."""
    return (*shape[axis : axis + 1], *shape[:axis], *shape[axis + 1 :]) if axis else shape


def closest(name: str, known: Iterable[str]) -> str | None:
    """The known name that a mistyped one most likely meant."""
    return next(iter(get_close_matches(name, list(known), n=1, cutoff=0.5)), None)


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a message about a mistyped name. Empty if no known one is close."""
    guess = closest(name, known)
    return f"; did you mean {guess!r}?" if guess else ""
