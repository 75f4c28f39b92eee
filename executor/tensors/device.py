"""A tensor in a device's memory, whichever library owns it. DLPack is how it is lent."""

import ctypes
import sys
from collections.abc import Callable
from copy import deepcopy
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_void_p
from typing import Any

import numpy as np

from ...scheduler.errors import InputError
from ...scheduler.graph import Device
from ...scheduler.signature import TensorType
from .arrays import NUMPY_DTYPES, Array, conform, from_torch, is_torch

# DLPack's device types that are the host's memory: the CPU's, and pinned for CUDA or ROCm.
_HOST_TYPES = {1, 3, 11}
_TYPE_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
    )


class DeviceTensor:
    """What a module gets for an input that is on its device: pass it to a `from_dlpack`."""

    def __init__(self, tensor: Any, count_copy: Callable[[int], None]) -> None:
        if isinstance(tensor, DeviceTensor):
            tensor = tensor._tensor
        elif is_torch(tensor):
            tensor = tensor.detach().resolve_conj().resolve_neg().contiguous()
        self._tensor: Any = tensor
        self._count_copy = count_copy
        self._host: Array | None = None
        kind, number = tensor.__dlpack_device__()
        self.device: Device = int(kind), int(number)
        # Libraries spell types and shapes in their own ways, and DLPack's header in one.
        capsule = self.__dlpack__()
        header = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
        name = f"{_TYPE_CODES.get(header.code)}{header.bits}".replace("bool8", "bool")
        if name not in NUMPY_DTYPES or header.lanes != 1:
            raise InputError(f"DLPack type {header.code} of {header.bits} bits is not supported")
        self.dtype: np.dtype[Any] = NUMPY_DTYPES[name]
        self.shape: tuple[int, ...] = tuple(header.shape[: header.ndim])
        self.is_contiguous = not header.strides or _is_row_major(self.shape, header.strides)
        self._address: int | None = header.data

    def __dlpack_device__(self) -> Device:
        return self.device

    def __dlpack__(self, **options: Any) -> Any:
        if not is_torch(self._tensor):
            return self._tensor.__dlpack__(**options)
        # torch exports only from its current GPU.
        with sys.modules["torch"].cuda.device_of(self._tensor):
            return self._tensor.__dlpack__(**options)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """The copy on the host, which is made and counted once."""
        if self._host is None:
            self._host = _to_host(self._tensor)
            self._count_copy(self._host.nbytes)
        return np.array(self._host, dtype, copy=copy)

    def __repr__(self) -> str:
        return f"DeviceTensor({self.dtype}, {list(self.shape)}, device={self.device})"

    def outline(self) -> Array:
        """An array of this dtype and shape that takes no memory, for checks."""
        return np.broadcast_to(np.zeros((), self.dtype), self.shape)

    def copy(self) -> "DeviceTensor":
        """A copy on the same device."""
        tensor = self._tensor.clone() if is_torch(self._tensor) else deepcopy(self._tensor)
        copy = DeviceTensor(tensor, self._count_copy)
        if copy._address == self._address and all(self.shape):
            raise InputError(f"copy.deepcopy of a {type(tensor).__name__} must copy its memory")
        return copy


def conform_input(data: Any, port: TensorType, name: str) -> Any:
    """As `conform`, but a device tensor is checked where it is."""
    if type(data) is not DeviceTensor:
        return conform(data, port, f"input {name!r}")
    conform(data.outline(), port, f"input {name!r}")
    return data


def is_on_a_device(value: Any) -> bool:
    return (
        not isinstance(value, np.ndarray)
        and hasattr(value, "__dlpack_device__")
        and value.__dlpack_device__()[0] not in _HOST_TYPES
    )


def _to_host(tensor: Any) -> Array:
    if is_torch(tensor):
        return np.asarray(from_torch(tensor))
    # ONNX Runtime and TVM have this, and not DLPack's later way to ask for a copy.
    if hasattr(tensor, "numpy"):
        return np.asarray(tensor.numpy())
    return np.from_dlpack(tensor, device="cpu")


def _is_row_major(shape: tuple[int, ...], strides: Any) -> bool:
    expected = 1
    for axis in reversed(range(len(shape))):
        if shape[axis] > 1 and strides[axis] != expected:
            return not all(shape)
        expected *= shape[axis]
    return True
