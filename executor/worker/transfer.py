"""Brings one task's inputs out of shared memory, and puts its outputs in."""

import gc
import weakref
from collections.abc import Callable, Iterable, Mapping
from math import prod

from numpy import ndarray

from ...scheduler.errors import InputError
from ...scheduler.machine.buffers import ADDRESS_SPACE, capacity_of
from ...scheduler.machine.messages import Report, Row, RunTask
from ...scheduler.signature import ITEM_SIZES
from ...scheduler.values import INLINE_BYTES, Inline, Stored, Value, holds_conditions
from ..backends.base import Call
from ..tensors.arrays import DTYPE_NAMES, NUMPY_DTYPES, Array, Data
from ..tensors.packing import Packer, pack_small, unpack
from .context import TaskContext
from .program import Result

_LARGEST_BYTES = ADDRESS_SPACE >> 6


class Transfer(Call):
    """It is also the `Call` that backends get, since their outputs may go straight to a buffer."""

    deadline = None
    # The running step's outputs that leave the stage, and their positions in its `writes`.
    leaving: Mapping[str, int]

    def __init__(self, context: TaskContext, task: RunTask, report: Report) -> None:
        self._context = context
        self._task = task
        self._report = report
        self._inputs: dict[int, Array] = {}
        # The outputs that a backend computes straight into a buffer.
        self._direct: dict[int, tuple[Array, int]] = {}
        self.views: list[tuple[int, weakref.ref[Array]]] = []
        self.lone_threads = task.lone_threads
        if task.seconds_left is not None:
            self.deadline = report.started_at + task.seconds_left

    def unpack(self, row: Row) -> list[Data | None]:
        cells: list[Data | None] = []
        for value in row:
            if type(value) is Inline:
                cells.append(ndarray(value.shape, NUMPY_DTYPES[value.dtype], value.data))
            else:
                cells.append(None if value is None else unpack(value, self._view))
        return cells

    def allocate(self, output: str, dtype: str, shape: tuple[int, ...]) -> Array | None:
        size, position = prod(shape) * ITEM_SIZES.get(dtype, 0), self.leaving.get(output)
        is_alone = len(self._task.calls) == 1
        if (
            position is None
            or size <= INLINE_BYTES
            or holds_conditions(dtype, shape)
            or not (is_alone and self._context.shares_memory)
        ):
            return None
        buffer, memory = self._buffer_for(position, size)
        self.views.append((buffer, weakref.ref(memory)))
        array: Array = ndarray(shape, NUMPY_DTYPES[dtype], memory)
        self._direct[position] = array, buffer
        return array

    def cancelled(self) -> bool:
        return self._context.look_for_revoke(self._task.task)

    def on_cancel(self, callback: Callable[[], object]) -> None:
        self._context.on_revoke(self._task.task, callback)

    def pack_row(self, kept: Iterable[tuple[int, Result]], cells: list[Data | None]) -> Row:
        row: Row = []
        for output, result in kept:
            data = cells[result.cell]
            row.append(None if data is None else self.pack(output, data, result.type.dtype))
        return row

    def pack(self, output: int, data: Data, dtype: str | None) -> Value:
        if inline := pack_small(data):
            return inline
        if (direct := self._direct.get(output)) and data is direct[0]:
            return Stored(DTYPE_NAMES[direct[0].dtype], direct[0].shape, direct[1])
        if (
            type(data) is ndarray
            and data.dtype in DTYPE_NAMES
            and not holds_conditions(DTYPE_NAMES[data.dtype], data.shape)
            and (buffer := self._context.adopt(output, data)) is not None
        ):
            self._report.sizes[output] = data.nbytes
            return Stored(DTYPE_NAMES[data.dtype], data.shape, buffer)
        packer = Packer(data, dtype)
        if packer.size <= INLINE_BYTES or not self._context.shares_memory:
            return packer.pack()
        self._report.copies += 1
        self._report.bytes_moved += packer.size
        return packer.pack_into(*self._buffer_for(output, packer.size))

    def close(self, unpin: Callable[[int], None]) -> None:
        """Reports the buffers that a module has kept an array of, and watches for their release."""
        self._inputs.clear()
        self._direct.clear()
        if self._report.failure and any(reference() is not None for _, reference in self.views):
            # An exception's frames often form a cycle, and an idle replica would never collect it.
            gc.collect()
        for buffer, reference in self.views:
            if (view := reference()) is not None:
                self._report.pinned.append(buffer)
                weakref.finalize(view, unpin, buffer)

    def _view(self, buffer: int) -> Array:
        if (view := self._inputs.get(buffer)) is None:
            view = self._inputs[buffer] = self._context.read(buffer)
            self.views.append((buffer, weakref.ref(view)))
        return view

    def _buffer_for(self, output: int, size: int) -> tuple[int, Array]:
        # Such as a broadcast view, whose buffer would use up the pipeline's address space.
        if size > _LARGEST_BYTES:
            raise InputError(
                f"an output takes {size >> 30} GB; the limit is {_LARGEST_BYTES >> 30}"
            )
        buffer = self._task.grants.pop(output, None)
        if buffer is None or capacity_of(buffer) < size:
            buffer = self._context.ask_for_buffer(self._task.task, output, size)
        self._report.sizes[output] = size
        return buffer, self._context.write(buffer)
