"""ONNX Runtime's values on a device, to and from DLPack."""

from typing import Any

import numpy as np

from ....scheduler.graph import Device
from ...tensors.device import DeviceTensor
from .runtime import library

# Older versions lend bool as uint8, and do not know bfloat16.
DLPACK_DTYPES = {
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64"),
}


class DeviceValue:
    """An output that stays on its device."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __dlpack_device__(self) -> Device:
        kind, number = self._value.__dlpack_device__()
        return kind, number

    def __dlpack__(self, *, stream: int | None = None) -> Any:
        return self._value.__dlpack__(stream=stream)

    def __deepcopy__(self, memo: object) -> "DeviceValue":
        value, number = self._value, self.__dlpack_device__()[1]
        copy = library().OrtValue.ortvalue_from_shape_and_type(
            value.shape(), value.element_type(), value.device_name(), number
        )
        if all(value.shape()):
            copy.update_inplace(value)
        return DeviceValue(copy)

    def numpy(self) -> Any:
        return self._value.numpy()


def as_input(data: Any) -> Any:
    """An OrtValue over a device tensor's memory. Anything else is left as it is."""
    if type(data) is not DeviceTensor:
        return data
    if data.dtype.name not in DLPACK_DTYPES:
        return np.asarray(data)
    return library().OrtValue.from_dlpack(data)
