"""Joins the calls of a batch, and cuts the results apart again.

A port that has its rows on another axis than 0 is seen with that axis moved to the front.
"""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...scheduler.graph import Module
from ...scheduler.signature import rows_first
from ..tensors.arrays import Array, Data

_log = logging.getLogger("stagewise")


class NotSeparable(Exception):
    """A result does not show which part belongs to which call."""


class Joiner:
    """Joins one module's calls in a replica, and remembers what its results have shown."""

    def __init__(self, module: Module) -> None:
        assert module.batch is not None
        self.module = module
        self.batch = module.batch
        # False once an output has lacked a row for each input row. When the numbers agree after
        # that, it may be by chance.
        self.keeps_rows = True
        # By output and axis: a size that it had, and the shortest input that gave it. If a longer
        # input gives the same, the axis does not follow the length.
        self.seen_sizes: dict[tuple[str, int], tuple[int, int]] = {}

    def misfits(self, calls: list[dict[str, Data]]) -> list[int]:
        """The positions of the calls that cannot run with the first."""
        first = calls[0]
        whole = [port for port, data in first.items() if self.is_whole(port, data)]
        if self.keeps_rows and not whole:
            return []
        misfits = [
            position
            for position, call in enumerate(calls[1:], start=1)
            if not (self.keeps_rows and all(_equal(first[port], call[port]) for port in whole))
        ]
        # No call to a stateful module may overtake another.
        return list(range(misfits[0], len(calls))) if misfits and self.module.stateful else misfits

    def join(self, calls: list[dict[str, Data]]) -> "JoinedCalls":
        return JoinedCalls(self, calls)

    def is_whole(self, port: str, data: Data) -> bool:
        axis = self.module.spec.input_axes.get(port, 0)
        return port in self.batch.shared or isinstance(data, list) or data.ndim <= axis


class JoinedCalls:
    """Calls with the same absences, and equal values for the inputs that are passed whole."""

    def __init__(self, joiner: Joiner, calls: list[dict[str, Any]]) -> None:
        self._joiner = joiner
        self._signature = joiner.module.signature
        self._output_axes = joiner.module.spec.output_axes
        self.count = len(calls)
        self._rows: tuple[int, ...] = ()
        self._row_counts: set[int] = set()
        # Every call's true size: on the input axes of each name, and on those that are padded.
        self._named: dict[str, set[tuple[int, ...]]] = {}
        self._padded: set[tuple[int, ...]] = set()
        # Of the axes that may be padded.
        self._longest = 0
        self.inputs: dict[str, Data] = dict(calls[0])
        for port, first in calls[0].items():
            if not joiner.is_whole(port, first):
                self.inputs[port] = self._join(port, [call[port] for call in calls])

    def _join(self, port: str, parts: list[Array]) -> Array:
        row_axis, first = self._joiner.module.spec.input_axes.get(port, 0), parts[0]
        if row_axis:
            parts = [np.moveaxis(part, row_axis, 0) for part in parts]
        shapes = [part.shape for part in parts]
        self._rows, *sizes_by_axis = zip(*shapes, strict=True)
        self._row_counts.add(sum(self._rows))
        names = rows_first(self._signature.inputs[port].shape or (), row_axis)
        shape = [sum(self._rows)]
        is_ragged = False
        for axis, sizes in enumerate(sizes_by_axis, start=1):
            shape.append(max(sizes))
            name = names[axis] if len(names) == parts[0].ndim else -1
            if min(sizes) < max(sizes):
                self._padded.add(sizes)
                is_ragged = True
            if port in self._joiner.batch.pad and name != max(sizes):
                self._longest = max(self._longest, *sizes)
            if isinstance(name, str) and name != "?":
                self._named.setdefault(name, set()).add(sizes)
        if len(parts) == 1:
            return first
        joined = _pad(parts, shape, self._joiner.batch.pad[port]) if is_ragged else np.concat(parts)
        if row_axis:
            joined = np.ascontiguousarray(np.moveaxis(joined, 0, row_axis))
        joined.flags.writeable = False
        return joined

    def observe(self, results: Mapping[str, Data | None]) -> None:
        """Learns from the results, those of a lone call too."""
        joiner = self._joiner
        # A call that could never be joined shows nothing about those that can.
        if len(self._row_counts) != 1 or not (total := sum(self._rows)):
            return
        for port, result in results.items():
            if result is None or isinstance(result, list):
                continue
            row_axis = self._output_axes.get(port, 0)
            has_rows = result.shape[row_axis : row_axis + 1] == (total,)
            if not has_rows and joiner.keeps_rows and joiner.batch.max_size > 1:
                joiner.keeps_rows = False
                _log.warning(
                    "module %r gave shape %s as %r for %d input rows, so it is no longer batched",
                    *(joiner.module.name, list(result.shape), port, total),
                )
            others = rows_first(result.shape, row_axis)[1:] if joiner.batch.pad else ()
            for axis, size in enumerate(others, start=1):
                earlier, length = joiner.seen_sizes.get((port, axis), (None, 0))
                if earlier != size or self._longest < length:
                    joiner.seen_sizes[port, axis] = size, self._longest

    def separate(self, port: str, result: Data) -> list[Array]:
        total, row_axis = sum(self._rows), self._output_axes.get(port, 0)
        if (
            isinstance(result, list)
            or result.shape[row_axis : row_axis + 1] != (total,)
            or not self._joiner.keeps_rows
        ):
            raise NotSeparable(f"an output lacks a row for each of the {total} input rows")
        if row_axis:
            result = np.moveaxis(result, row_axis, 0)
        trims = [self._trim(port, result, axis) for axis in range(1, result.ndim)]
        parts, row = [], 0
        for call, rows in enumerate(self._rows):
            part = result[row : row + rows]
            if self._padded:
                part = part[:, *(slice(sizes[call] if sizes else None) for sizes in trims)]
            parts.append(part)
            row += rows
        return [np.moveaxis(part, 0, row_axis) for part in parts] if row_axis else parts

    def _trim(self, port: str, result: Array, axis: int) -> tuple[int, ...] | None:
        """Each call's size on an axis that may hold padding; None for one that holds none."""
        if not self._padded:
            return None
        declared, size = self._signature.outputs[port].shape or (), result.shape[axis]
        shape = rows_first(declared, self._output_axes.get(port, 0))
        name = shape[axis] if len(shape) == result.ndim else None
        namesakes = self._named.get(name, set()) if isinstance(name, str) else set()
        matches = [sizes for sizes in namesakes if max(sizes) == size]
        if len(matches) == 1:
            return matches[0]
        if name == size:
            return None
        if self._padded.isdisjoint(namesakes):
            if size not in map(max, self._padded):
                if name is not None:
                    return None
            elif self._joiner.seen_sizes[port, axis][1] <= min(map(min, self._padded)):
                return None
        raise NotSeparable(f"cannot tell the padding from the values in output {port!r}")


def _pad(parts: list[Array], shape: list[int], filler: object) -> Array:
    if isinstance(filler, str) and any(isinstance(x, bytes) for p in parts for x in p.flat[:1]):
        filler = filler.encode()
    joined = np.empty(shape, parts[0].dtype)
    joined.fill(filler)
    row = 0
    for part in parts:
        joined[(slice(row, row + len(part)), *map(slice, part.shape[1:]))] = part
        row += len(part)
    return joined


def _equal(one: Data, other: Data) -> bool:
    """Bit for bit: NaN equals itself, and 0.0 is not -0.0. The dtypes and shapes are equal."""
    if isinstance(one, list) or isinstance(other, list):
        return all(map(_equal, one, other))
    if one.dtype == object:
        return np.array_equal(one, other)
    return np.array_equal(one.ravel().view(np.uint8), other.ravel().view(np.uint8))
