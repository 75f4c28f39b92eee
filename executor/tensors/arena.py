"""The shared memory of one pipeline: a sparse file with no name.

It lies outside `/dev/shm`, whose size Docker limits, and the kernel frees it when the last
process that has it ends, however that happens.
"""

import mmap
import os
import tempfile
from contextlib import suppress

import numpy as np

from ...scheduler.machine.buffers import ADDRESS_SPACE, capacity_of, offset_of
from .arrays import Array

# Buffers are aligned to their capacity, so one that fits in a window lies in just one.
_WINDOW = 1 << 28


def nameless_file(size: int) -> int:
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("stagewise")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return descriptor


class Arena:
    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = nameless_file(ADDRESS_SPACE) if descriptor is None else descriptor
        self._windows: dict[tuple[int, int, int], mmap.mmap] = {}

    def read(self, buffer: int) -> Array:
        """The buffer through a mapping that not even C code can write to.

        Every array made from the result keeps it alive, so a weak reference to it tells whether
        anyone still looks at the buffer.
        """
        return self._view(buffer, mmap.ACCESS_READ)

    def write(self, buffer: int, size: int | None = None) -> Array:
        view = self._view(buffer, mmap.ACCESS_WRITE)
        return view if size is None else view[:size]

    def discard(self, buffer: int) -> None:
        if hasattr(mmap, "MADV_REMOVE"):
            window, start = self._window(buffer, mmap.ACCESS_WRITE)
            # Some sandboxes refuse; the pages then stay until the buffer's place is used again.
            with suppress(OSError):
                window.madvise(mmap.MADV_REMOVE, start, capacity_of(buffer))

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
