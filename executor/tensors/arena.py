"""The shared memory of one pipeline: a sparse file with no name.

It lies outside `/dev/shm`, whose size Docker limits, and the kernel frees it when the last
process that has it ends, however that happens.
"""

import ctypes
import mmap
import os
import tempfile

import numpy as np

from ...scheduler.machine.buffers import ADDRESS_SPACE, capacity_of, offset_of
from .arrays import Array

# Buffers are aligned to their capacity, so one that fits in a window lies in just one.
_WINDOW = 1 << 28
# Called directly, because conda-forge's and uv's Pythons are built without `os.memfd_create`.
_LIBC = ctypes.CDLL(None)
_MFD_CLOEXEC = 1
_PUNCH_HOLE_AND_KEEP_SIZE = 3


def nameless_file(size: int) -> int:
    """The descriptor of `size` zero bytes: in memory if the system can, else on disk."""
    descriptor = -1
    if hasattr(_LIBC, "memfd_create"):
        descriptor = _LIBC.memfd_create(b"stagewise", _MFD_CLOEXEC)
    if descriptor < 0:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    try:
        os.ftruncate(descriptor, size)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


class Arena:
    """One process's mappings of the pipeline's shared memory."""

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = nameless_file(ADDRESS_SPACE) if descriptor is None else descriptor
        self._windows: dict[tuple[int, int, int], mmap.mmap] = {}

    def read(self, buffer: int) -> Array:
        """The buffer, through a mapping that not even C code can write to.

        Every array made from the result keeps it alive, so a weak reference to it tells whether the
        buffer is still in use.
        """
        return self._view(buffer, mmap.ACCESS_READ)

    def write(self, buffer: int, size: int | None = None) -> Array:
        view = self._view(buffer, mmap.ACCESS_WRITE)
        return view if size is None else view[:size]

    def discard(self, buffer: int) -> None:
        """Frees the buffer's pages. If a sandbox refuses, the next buffer there reuses them."""
        if hasattr(_LIBC, "fallocate"):
            extent = map(ctypes.c_int64, (offset_of(buffer), capacity_of(buffer)))
            _LIBC.fallocate(self.descriptor, _PUNCH_HOLE_AND_KEEP_SIZE, *extent)

    def close(self) -> None:
        """Views that are still in use stay valid."""
        self._windows.clear()
        os.close(self.descriptor)
        self.descriptor = -1

    def _view(self, buffer: int, access: int) -> Array:
        window, start = self._window(buffer, access)
        return np.frombuffer(window, np.uint8, capacity_of(buffer), start)

    def _window(self, buffer: int, access: int) -> tuple[mmap.mmap, int]:
        length = max(_WINDOW, capacity_of(buffer))
        start = offset_of(buffer) % length
        key = (offset_of(buffer) - start, length, access)
        if (window := self._windows.get(key)) is None:
            window = mmap.mmap(self.descriptor, length, access=access, offset=key[0])
            self._windows[key] = window
        return window, start
