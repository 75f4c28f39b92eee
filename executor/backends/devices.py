"""Whether a device is there and sound, and which one the Python module in hand was given."""

import ctypes
import os
from contextvars import ContextVar

from ...scheduler.errors import ConfigError

_DRIVER = "libcuda.so.1"
_NO_DEVICE = 100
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
