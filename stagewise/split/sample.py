"""The request that a model is profiled and checked on."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ..executor.tensors.arrays import Array, conform
from ..scheduler.errors import InputError
from ..scheduler.signature import ITEM_SIZES, TensorType, format_shape, suggestion
from .model import name_of

_IMAGE_SIDE = 224
_SEQUENCE_LENGTH = 64


def port_type(value: ir.Value) -> TensorType | None:
    """How a value travels between modules; None if it cannot."""
    kind, sequence = value.type, isinstance(value.type, ir.SequenceType)
    if isinstance(kind, ir.SequenceType) and isinstance(kind.elem_type, ir.TensorType):
        kind = kind.elem_type
    if not isinstance(kind, ir.TensorType) or kind.dtype == ir.DataType.UNDEFINED:
        return None
    dtype = "string" if kind.dtype == ir.DataType.STRING else kind.dtype.numpy().name
    # ONNX Runtime's `run`, which checks the parts, takes no bfloat16.
    if dtype not in (*ITEM_SIZES, "string") or dtype == "bfloat16":
        return None
    if value.shape is None or sequence:
        return TensorType(dtype, None, sequence)
    shape = tuple(axis if isinstance(axis, int) and axis >= 0 else -1 for axis in value.shape)
    return TensorType(dtype, shape, sequence)


def read_sample(path: Path) -> dict[str, Array]:
    try:
        with path.open("rb") as file:
            # NumPy assumes that any other file is a pickle, and advises loading it as one.
            if not zipfile.is_zipfile(file):
                raise ValueError("it is not an archive of named arrays, as numpy.savez writes")
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return dict(archive)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read {path} as a .npz file: {error}") from None


def make_sample(
    inputs: Sequence[ir.Value],
    shapes: Mapping[str, tuple[int, ...]],
    given: Mapping[str, Array],
) -> dict[str, Array]:
    """A tensor for every input: the given one, or one made up."""
    by_name = {name_of(value): value for value in inputs}
    shapes = {**shapes, **{name: array.shape for name, array in given.items()}}
    axes: dict[str, int] = {}
    for name, shape in shapes.items():
        if name not in by_name:
            raise InputError(
                f"the model has no input {name!r}; it has: {', '.join(by_name)}"
                + suggestion(name, by_name)
            )
        axes |= _named_axes(by_name[name], shape)
    random = np.random.default_rng(0)
    sample = {}
    for name, value in by_name.items():
        port = port_type(value)
        if port is None or port.sequence or port.dtype is None:
            raise InputError(f"input {name!r} is {value.type}, and split needs a plain tensor")
        if name in given:
            sample[name] = np.asarray(conform(given[name], port, f"input {name!r} of the sample"))
            continue
        shape = shapes[name] if name in shapes else _guess_shape(value, axes)
        try:
            sample[name] = _fill(name, port.dtype, shape, random)
        except (MemoryError, ValueError):
            raise InputError(f"input {name!r} of {format_shape(shape)} is too large") from None
    return sample


def _named_axes(value: ir.Value, shape: tuple[int, ...]) -> dict[str, int]:
    if value.shape is None:
        return {}
    pairs = list(zip(value.shape, shape, strict=False))
    if len(shape) != len(value.shape) or any(
        isinstance(axis, int) and axis not in (size, -1) for axis, size in pairs
    ):
        raise InputError(
            f"input {value.name!r} has shape {format_shape(map(str, value.shape))}, "
            f"which {format_shape(shape)} does not fit"
        )
    return {axis.value: size for axis, size in pairs if not isinstance(axis, int) and axis.value}


def _guess_shape(value: ir.Value, axes: dict[str, int]) -> tuple[int, ...]:
    if value.shape is None:
        raise InputError(f"input {value.name!r} has no shape; give one: --shape {value.name}=1x8")
    sizes = []
    for index, axis in enumerate(value.shape):
        guess = 1 if index == 0 else _IMAGE_SIDE if len(value.shape) == 4 else _SEQUENCE_LENGTH
        if isinstance(axis, int):
            sizes.append(axis if axis >= 0 else guess)
        elif axis.value and axis.value != "?":
            sizes.append(axes.setdefault(axis.value, guess))
        else:
            sizes.append(guess)
    return tuple(sizes)


def _fill(name: str, dtype: str, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    if dtype == "string":
        return np.full(shape, "sample", dtype=object)
    if "mask" in name.lower() or dtype == "bool" or all(size == 1 for size in shape):
        return np.ones(shape, dtype)
    if np.dtype(dtype).kind in "iu":
        # Integers are most likely indices, and 0 and 1 are valid in any table.
        return random.integers(0, 2, shape).astype(dtype)
    return random.random(shape).astype(dtype)
