"""Whether a device is there and sound, and which one the Python module in hand was given."""

import ctypes
import os
from contextvars import ContextVar
from functools import cache

from ...scheduler.errors import ConfigError, ModuleError
from ...scheduler.graph import Device

_DRIVER = "libcuda.so.1"
_NO_DEVICE = 100
_DLPACK_CUDA = 2
# After one of these, such as 700 for an illegal address, all CUDA work in the process fails.
_FATAL_ERRORS = {214, 220, 226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911}

# Serial mode runs modules of several devices in one process.
module_device: ContextVar[str] = ContextVar("device")
_process_device = "cpu"


def current_device() -> str:
    """For a Python module: the device of its worker, "cpu" or "cuda:N"."""
    return module_device.get(_process_device)


def share_with_threads(device: str) -> None:
    """Threads that a module starts do not inherit its context."""
    global _process_device
    _process_device = device


def dlpack_device(device: str) -> Device | None:
    """DLPack's name for a worker's device. None for the CPU."""
    return None if device == "cpu" else (_DLPACK_CUDA, int(device.partition(":")[2] or 0))


def synchronize(device: Device) -> None:
    """Waits for the work that any library has queued on a GPU. They share its primary context."""
    if device[0] != _DLPACK_CUDA:
        return
    driver, context = _primary_context(device[1])
    _check(driver.cuCtxPushCurrent_v2(context))
    status = driver.cuCtxSynchronize()
    driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))
    _check(status)


@cache
def _primary_context(number: int) -> tuple[ctypes.CDLL, ctypes.c_void_p]:
    driver, handle, context = ctypes.CDLL(_DRIVER), ctypes.c_int(), ctypes.c_void_p()
    _check(driver.cuDeviceGet(ctypes.byref(handle), number))
    _check(driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), handle))
    return driver, context


def _check(status: int) -> None:
    if status:
        raise ModuleError(f"the CUDA driver reports error {status}")


def fatal_cuda_error() -> int | None:
    """Asks the driver, since a library above it may report the error as one of its own."""
    try:
        driver = ctypes.CDLL(_DRIVER, mode=os.RTLD_NOLOAD)
    except OSError:
        return None  # Nothing in this process uses CUDA.
    status: int = driver.cuCtxSynchronize()
    return status if status in _FATAL_ERRORS else None


def check_device(device: str) -> None:
    if device == "cpu":
        return
    missing = f"device {device} is not there"
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        raise ConfigError(f"{missing}: the CUDA driver ({_DRIVER}) is not installed") from None
    count = ctypes.c_int(0)
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status not in (0, _NO_DEVICE):
        raise ConfigError(f"{missing}: the CUDA driver failed with error {status}")
    if int(device.partition(":")[2] or 0) >= count.value:
        seen = f"{count.value} GPU{'s' * (count.value != 1)}"
        raise ConfigError(f"{missing}: the CUDA driver sees {seen}, numbered from 0")
