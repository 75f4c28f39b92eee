"""Chooses which queued calls run together."""

from itertools import islice
from math import prod

from ..graph import Batch
from ..values import Inline, TensorList, Texts
from .state import Call, StageState

# How far into the queue to look, in batches, so that a long queue costs no more than a short one.
_SCAN_BATCHES = 8
# A padded batch's longest call may be `ratio * shortest + slack` long. Padding is wasted compute,
# but someone who sets `max_wait_ms` has said that full batches are worth a price.
_TIGHT_FIT = (1.15, 2)
_LOOSE_FIT = (4.0, 8)


def classify(call: Call, batch: Batch) -> None:
    """Sets the call's key, rows and length. A call that cannot be joined keeps no key."""
    stage = call.vertex.stage
    key: list[object] = [call.vertex.keep]
    rows = set()
    for slot, value in zip(stage.slots, call.inputs, strict=True):
        if value is None:
            key.append(None)
        elif isinstance(value, TensorList):
            return
        elif not value.shape:
            if not isinstance(value, Inline | Texts):
                return
            key.append((value.dtype, value.data if isinstance(value, Inline) else value.items))
        else:
            rows.add(value.shape[0])
            others = value.shape[1:]
            if slot.port in batch.pad:
                declared = stage.head.signature.inputs[slot.port].shape
                if declared is None or len(declared) != len(value.shape):
                    declared = (-1,) * len(value.shape)
                pairs = list(zip(others, declared[1:], strict=True))
                others = tuple(size if size == axis else -1 for size, axis in pairs)
                call.length = max(call.length, prod(size for size, axis in pairs if size != axis))
            key.append((value.dtype, others))
    if len(rows) == 1 and 0 < (size := rows.pop()) <= batch.max_size:
        call.batch_key, call.rows = key, size


def choose(stage: StageState, batch: Batch, idle: int, now: float) -> list[Call] | float:
    """The next batch, or the time until which it should be left to fill.

    It always holds the oldest call, so none waits for ever. `idle` replicas share what is there.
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

    room = min(batch.max_size, -(-rows // max(idle, 1))) - head.rows
    others = joinable[1:]
    if batch.pad and not in_order:
        others.sort(key=lambda call: abs(call.length - head.length))
    ratio, slack = _LOOSE_FIT if batch.max_wait_s else _TIGHT_FIT
    chosen, shortest, longest = [head], head.length, head.length
    for call in others:
        low, high = min(shortest, call.length), max(longest, call.length)
        if call.rows <= room and high <= ratio * low + slack:
            chosen.append(call)
            room -= call.rows
            shortest, longest = low, high
        elif in_order or room <= 0:
            break
    if idle > 1:
        for call in others:
            call.skips_wait = True
    return chosen
