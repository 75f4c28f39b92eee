"""Keeps a number of requests in flight, and measures what comes of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from math import ceil
from queue import SimpleQueue
from time import monotonic
from typing import Any

from ..executor.engine.engine import Engine
from ..executor.engine.request import Request
from ..scheduler.errors import OverloadedError

Requests = Sequence[Mapping[str, object]]
_COUNTERS = ("tasks", "calls", "queue_s", "transfer_s", "compute_s")
# Of the time asked for, spent first on letting buffers and caches settle.
_SETTLING_SHARE = 0.2


@dataclass(frozen=True)
class Load:
    concurrency: int
    seconds: float
    # Of every request, in rising order.
    latencies_s: list[float]
    # What each stage's counters grew by.
    stages: dict[str, dict[str, float]]

    @property
    def throughput(self) -> float:
        return len(self.latencies_s) / self.seconds

    def latency_s(self, percentile: float) -> float:
        return self.latencies_s[ceil(len(self.latencies_s) * percentile / 100) - 1]


def saturating_concurrency(engine: Engine, alone: Load, seconds: float) -> int:
    """Enough to keep the pipeline full, but no more than it can work off in about `seconds`."""
    replicas = sum(worker.replicas for worker in engine.plan.workers.values())
    affordable = max(2 * replicas, int(alone.throughput * seconds), 1)
    return min(engine.plan.depth(), affordable, engine.graph.limits.max_requests)


def apply_load(engine: Engine, requests: Requests, concurrency: int, seconds: float) -> Load:
    """Raises the error of the first request that fails.

    The time runs from an empty pipeline to an empty one, so that no work is counted twice or lost.
    """
    settling_s = seconds * _SETTLING_SHARE
    _keep_full(engine, requests, concurrency, settling_s, ramp_up=True)
    before, began = engine.stats()["stages"], monotonic()
    latencies_s = _keep_full(engine, requests, concurrency, seconds, ramp_up=False)
    took_s, after = monotonic() - began, engine.stats()["stages"]
    stages = {name: _growth(before[name], counters) for name, counters in after.items()}
    return Load(concurrency, took_s, sorted(latencies_s), stages)


def _keep_full(
    engine: Engine, requests: Requests, concurrency: int, seconds: float, *, ramp_up: bool
) -> list[float]:
    finished: SimpleQueue[Request] = SimpleQueue()
    turns, end = cycle(requests), monotonic() + seconds
    latencies_s: list[float] = []
    in_flight = 0
    while (is_sending := monotonic() < end or not (latencies_s or in_flight)) or in_flight:
        window = min(concurrency, 2 + len(latencies_s)) if ramp_up else concurrency
        while is_sending and in_flight < window:
            try:
                engine.submit(next(turns), keep=False).add_done_callback(finished.put)
            except OverloadedError:
                if not in_flight:
                    raise
                break
            in_flight += 1
        request = finished.get()
        in_flight -= 1
        engine.fetch(request)
        latencies_s.append(request.finished_at - request.accepted_at)
    return latencies_s


def _growth(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, float]:
    return {key: after[key] - before[key] for key in _COUNTERS}
