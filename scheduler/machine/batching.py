"""Chooses which queued calls run together."""

from itertools import islice
from math import prod

from ..graph import Batch
from ..signature import rows_first
from ..values import Inline, TensorList, Texts, Value
from .state import Call, StageState

# How far into the queue to look, in batches, so that a long queue costs no more than a short one.
_SCAN_BATCHES = 8
# A padded input may grow to `ratio * its own length + slack`. Padding is wasted compute,
# but someone who sets `max_wait_ms` has said that full batches are worth a price.
_TIGHT_FIT = (1.15, 2)
_LOOSE_FIT = (4.0, 8)
# Where a model skips its padding, that costs only the work across positions, such as attention.
_SKIPPED_FIT = (1.5, 32)


def classify(call: Call, batch: Batch) -> None:
    """Sets the call's key, rows and lengths. A call that cannot be joined keeps no key."""
    stage = call.vertex.stage
    kind: list[object] = [call.vertex.keep]
    for value in call.inputs:
        if type(value) is not Inline or not value.shape or batch.shared:
            _classify(call, batch)
            return
        kind += value.dtype, value.shape
    # Only types matter here, and most calls have those of the call before.
    if kind != stage.last_kind:
        _classify(call, batch)
        stage.last_kind, stage.last_class = (
            kind,
            (call.batch_key, call.rows, call.padded, call.length),
        )
    call.batch_key, call.rows, call.padded, call.length = stage.last_class


def _classify(call: Call, batch: Batch) -> None:
    stage = call.vertex.stage
    key: list[object] = [call.vertex.keep]
    rows = set()
    padded = []
    for slot, value in zip(stage.slots, call.inputs, strict=True):
        if value is None:
            key.append(None)
        elif slot.port in batch.shared:
            key.append(_visible_part(value))
        elif isinstance(value, TensorList):
            return
        elif not value.shape:
            key.append(_visible_part(value))
        else:
            shape = value.shape
            if row_axis := stage.head.spec.input_axes.get(slot.port, 0):
                if row_axis >= len(shape):
                    return
                shape = rows_first(shape, row_axis)
            rows.add(shape[0])
            others = shape[1:]
            if slot.port in batch.pad:
                declared = stage.head.signature.inputs[slot.port].shape
                if declared is None or len(declared) != len(value.shape):
                    declared = (-1,) * len(value.shape)
                pairs = list(zip(others, rows_first(declared, row_axis)[1:], strict=True))
                others = tuple(size if size == axis else -1 for size, axis in pairs)
                padded.append(tuple(size for size, axis in pairs if size != axis))
            key.append((value.dtype, others))
    if len(rows) == 1 and 0 < (size := rows.pop()) <= batch.max_size:
        call.batch_key, call.rows = key, size
        call.padded, call.length = tuple(padded), max(map(prod, padded)) if padded else 0


def _visible_part(value: Value) -> object:
    """Of a value that is passed whole. The replica compares what lies in shared memory."""
    if isinstance(value, TensorList):
        return [_visible_part(item) for item in value.items]
    return value if isinstance(value, Inline | Texts) else (value.dtype, value.shape)


def choose(
    stage: StageState, batch: Batch, idle: int, running: list[int], now: float
) -> list[Call] | float:
    """The next batch, or the time until which it should be left to fill.

    It always holds the oldest call, so none waits for ever. `idle` replicas share what is there,
    also with those that are `running` batches of so many rows.
    """
    head = next(iter(stage.queue))
    if head.batch_key is None:
        return [head]
    in_order = stage.head.stateful
    joinable = []
    for call in islice(stage.queue, _SCAN_BATCHES * batch.max_size):
        if call.batch_key == head.batch_key:
            joinable.append(call)
        elif in_order:
            break
    rows = sum(call.rows for call in joinable)
    due = head.queued_at + batch.max_wait_s
    if rows < batch.max_size and now < due and not head.skips_wait:
        return due

    share = -(-rows // max(idle, 1))
    if running and not batch.max_wait_s:
        # Or a replica would end a small batch and find nothing, while another has taken all.
        share = min(share, -(-(rows + sum(running)) // (max(idle, 1) + len(running))))
    room = min(batch.max_size, share) - head.rows
    others = joinable[1:]
    if batch.pad and not in_order:
        others.sort(key=lambda call: abs(call.length - head.length))
    ratio, slack = _LOOSE_FIT if batch.max_wait_s else _TIGHT_FIT
    if (padding := stage.head.signature.padding) and padding.is_skipped:
        ratio, slack = max(ratio, _SKIPPED_FIT[0]), max(slack, _SKIPPED_FIT[1])
    chosen, shapes = [head], {head.padded}
    for call in others:
        # The lengths alone rule most calls out, and cost less than the shapes.
        is_near = call.length <= ratio * head.length + slack and (
            head.length <= ratio * call.length + slack
        )
        if (
            call.rows <= room
            and is_near
            and (call.padded in shapes or _fit(shapes | {call.padded}, ratio, slack))
        ):
            chosen.append(call)
            room -= call.rows
            shapes.add(call.padded)
        elif in_order or room <= 0:
            break
    if idle > 1:
        for call in others:
            call.skips_wait = True
    return chosen


def _fit(calls: set[tuple[tuple[int, ...], ...]], ratio: float, slack: int) -> bool:
    """Whether each input of these calls, padded on all its axes, stays near its own size."""
    for shapes in map(set, zip(*calls, strict=True)):
        # An empty axis does not make the others free: outputs may have them without it.
        padded = prod(max(1, *sizes) for sizes in zip(*shapes, strict=True))
        if len(shapes) > 1 and padded > ratio * min(map(prod, shapes)) + slack:
            return False
    return True
