"""Chooses among replicas on different nodes of a cluster."""

from collections import Counter

from ..values import buffers_of, size_of
from .state import Call, Replica


def nearest(least_busy: Replica, calls: list[Call], homes: dict[int, str]) -> Replica:
    """Of the idle replicas, the one whose node holds most of the calls' inputs."""
    if least_busy.tasks:
        return least_busy
    held: Counter[str | None] = Counter()
    for call in calls:
        for value in filter(None, call.inputs):
            buffers = buffers_of(value)
            for buffer in buffers:
                held[homes.get(buffer)] += size_of(value) // len(buffers)
    if not held:
        return least_busy
    idle = (replica for replica in least_busy.worker.ready if not replica.tasks)
    return max(idle, key=lambda replica: held[replica.node])
