"""Joins the calls of a batch on axis 0, and cuts the results apart again."""

from collections.abc import Mapping

import numpy as np

from ...scheduler.graph import Module
from ..tensors.arrays import Array, Data


class NotSeparable(Exception):
    """A result does not show which part belongs to which call."""


class JoinedCalls:
    """Calls that the scheduler found compatible: no sequences, equal scalars, the same absences."""

    def __init__(self, module: Module, calls: list[dict[str, Array]]) -> None:
        assert module.batch is not None
        self._module = module
        self._rows: list[int] = []
        # For each padded axis name, every call's true size. None where the name is ambiguous.
        self._sizes: dict[str, list[int] | None] = {}
        self._padded_sizes: set[int] = set()
        self.inputs: dict[str, Array] = {}
        for port, first in calls[0].items():
            parts = [call[port] for call in calls]
            if first.ndim == 0:
                joined = first
            else:
                self._rows = [len(part) for part in parts]
                is_ragged = any(part.shape[1:] != first.shape[1:] for part in parts)
                joined = self._pad(port, parts, module.batch.pad) if is_ragged else np.concat(parts)
                joined.flags.writeable = False
            self.inputs[port] = joined

    def _pad(self, port: str, parts: list[Array], fillers: Mapping[str, object]) -> Array:
        others = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
        filler, dtype = fillers[port], parts[0].dtype
        if isinstance(filler, str) and any(isinstance(x, bytes) for p in parts for x in p.flat[:1]):
            filler = filler.encode()
        joined = np.empty((sum(self._rows), *others), dtype)
        joined.fill(filler)
        row = 0
        for part in parts:
            joined[(slice(row, row + len(part)), *map(slice, part.shape[1:]))] = part
            row += len(part)
        names = self._module.signature.inputs[port].shape or ()
        for axis, padded in enumerate(others, start=1):
            sizes = [part.shape[axis] for part in parts]
            if min(sizes) < padded:
                self._padded_sizes.add(padded)
                if axis < len(names) and isinstance(name := names[axis], str):
                    is_clear = self._sizes.setdefault(name, sizes) == sizes
                    self._sizes[name] = sizes if is_clear and names.count(name) == 1 else None
        return joined

    def separate(self, port: str, result: Data) -> list[Array]:
        total = sum(self._rows)
        if isinstance(result, list) or result.shape[:1] != (total,):
            raise NotSeparable(f"output {port!r} lacks a row for each of the {total} input rows")
        trims = [self._trim(port, result, axis) for axis in range(1, result.ndim)]
        parts, row = [], 0
        for call, rows in enumerate(self._rows):
            others = (slice(sizes[call] if sizes else None) for sizes in trims)
            parts.append(result[(slice(row, row + rows), *others)])
            row += rows
        return parts

    def _trim(self, port: str, result: Array, axis: int) -> list[int] | None:
        """Each call's size on an axis that holds padding; None for one that holds none."""
        shape = self._module.signature.outputs[port].shape
        if not self._padded_sizes:
            return None
        if shape is not None and len(shape) == result.ndim:
            name, size = shape[axis], result.shape[axis]
            if isinstance(name, str) and name in self._sizes:
                sizes = self._sizes[name]
                if sizes and max(sizes) == size:
                    return sizes
            elif name == size or size not in self._padded_sizes:
                return None
        raise NotSeparable(f"cannot tell the padding from the values in output {port!r}")
