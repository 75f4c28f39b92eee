"""Brings one task's inputs out of shared memory, and puts its outputs in."""

import gc
import weakref
from collections.abc import Callable
from math import prod

import numpy as np

from ...scheduler.machine.buffers import capacity_of
from ...scheduler.machine.messages import Report, RunTask
from ...scheduler.signature import ITEM_SIZES
from ...scheduler.values import INLINE_BYTES, Inline, Stored, Value
from ..arrays import NUMPY_DTYPES, Array, Data, dtype_name
from ..packing import Parcel
from .surroundings import Surroundings


class Transfer:
    __slots__ = ("_direct", "_inputs", "_place", "_report", "_task", "_views")

    def __init__(self, place: Surroundings, task: RunTask, report: Report) -> None:
        self._place = place
        self._task = task
        self._report = report
        self._inputs: dict[int, Array] = {}
        # The outputs that a backend computes straight into a buffer.
        self._direct: dict[int, tuple[Array, int]] = {}
        self._views: list[tuple[int, weakref.ref[Array]]] = []

    def view(self, buffer: int) -> Array:
        if (view := self._inputs.get(buffer)) is None:
            view = self._inputs[buffer] = self._place.read(buffer)
            self._views.append((buffer, weakref.ref(view)))
        return view

    def allocate(self, output: int, dtype: str, shape: tuple[int, ...]) -> Array | None:
        size = prod(shape) * ITEM_SIZES.get(dtype, 0)
        if size <= INLINE_BYTES or not self._place.shares_memory:
            return None
        buffer, memory = self._buffer_for(output, size)
        self._views.append((buffer, weakref.ref(memory)))
        array: Array = np.ndarray(shape, NUMPY_DTYPES[dtype], memory)
        self._direct[output] = array, buffer
        return array

    def pack(self, output: int, data: Data, dtype: str | None) -> Value:
        if not isinstance(data, list):
            direct = self._direct.get(output)
            if direct and data is direct[0]:
                return Stored(dtype_name(data), data.shape, direct[1])
            if data.nbytes <= INLINE_BYTES and data.dtype.kind != "O":
                return Inline(dtype_name(data), data.shape, data.tobytes())
        parcel = Parcel(data, dtype)
        if parcel.size <= INLINE_BYTES or not self._place.shares_memory:
            return parcel.pack()
        self._report.copies += 1
        self._report.bytes_moved += parcel.size
        return parcel.pack_into(*self._buffer_for(output, parcel.size))

    def close(self, unpin: Callable[[int], None]) -> None:
        """Reports the buffers that a module has kept an array of, and watches for their release."""
        self._inputs.clear()
        self._direct.clear()
        if self._report.failure and any(reference() is not None for _, reference in self._views):
            # An exception's frames often form a cycle, and an idle replica would never collect it.
            gc.collect()
        for buffer, reference in self._views:
            if (view := reference()) is not None:
                self._report.pinned.append(buffer)
                weakref.finalize(view, unpin, buffer)

    def _buffer_for(self, output: int, size: int) -> tuple[int, Array]:
        buffer = self._task.grants.pop(output, None)
        if buffer is None or capacity_of(buffer) < size:
            buffer = self._place.ask_for_buffer(self._task.task, output, size)
        self._report.sizes[output] = size
        return buffer, self._place.write(buffer)
