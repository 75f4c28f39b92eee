"""Keeps a module from changing an input that someone else reads.

NumPy's read-only flag does not stop native code, such as `torch.from_numpy(x).zero_()`. So a
module gets a copy, which is compared with the original after the call. Shared memory needs none:
it is mapped read-only, and a write to it ends the process.
"""

from collections.abc import Iterable
from mmap import mmap
from typing import Any

from numpy import ndarray

from ...scheduler.errors import InputError
from ...scheduler.values import INLINE_BYTES
from ..tensors.arrays import Array, Data

# An input's name, the original, and the memory of its copy.
Copies = list[tuple[str, Array, bytes]]


def copy_inputs(inputs: dict[str, Data], ports: Iterable[str]) -> Copies:
    """Replaces these of `inputs` with read-only copies."""
    copies: Copies = []
    for port in ports:
        data = inputs.get(port)
        if type(data) is ndarray:
            inputs[port] = _copy(port, data, copies)
        elif data is not None:
            inputs[port] = [_copy(port, item, copies) for item in data]
    return copies


def check_unchanged(copies: Copies) -> None:
    original: Any
    for port, original, memory in copies:
        # One memcmp, where `==` would need another copy.
        if not memory.startswith(original):
            raise InputError(
                f"it wrote to its input {port!r}, which is read-only because others may read it; "
                f"copy it first, as in {port}.copy()"
            )


def _copy(port: str, array: Array, copies: Copies) -> Array:
    dtype = array.dtype
    if dtype.hasobject or (array.nbytes > INLINE_BYTES and _is_mapped_read_only(array)):
        return array
    memory = array.tobytes()
    if len(memory) == 1:
        memory += b"\0"  # Python has one object for each single byte, so that was no copy.
    copies.append((port, array if array.flags.c_contiguous else array.copy(), memory))
    return ndarray(array.shape, dtype, memory)


def _is_mapped_read_only(array: Array) -> bool:
    owner: object = array
    while isinstance(owner, ndarray):
        owner = owner.base
    return isinstance(owner, memoryview) and owner.readonly and isinstance(owner.obj, mmap)
