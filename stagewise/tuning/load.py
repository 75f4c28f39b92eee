"""Keeps a number of requests in flight, and measures throughput and latency."""

import asyncio
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from math import ceil
from time import monotonic
from typing import Any

from ..executor.engine.engine import Engine
from ..executor.engine.inbox import call
from ..executor.engine.request import DONE, Request, SessionUse, new_ticket
from ..executor.engine.version import Version
from ..scheduler.errors import OverloadedError
from ..scheduler.graph import Mode

Requests = Sequence[Mapping[str, object]]
_COUNTERS = ("tasks", "calls", "queue_s", "transfer_s", "compute_s")
# The share of the time that is spent warming up before measuring.
_SETTLING_SHARE = 0.2


@dataclass(frozen=True)
class Load:
    """What was measured at one level of concurrency."""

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


@contextmanager
def running(
    path: str | os.PathLike[str], *, mode: Mode | None = None, optimize: bool = True
) -> Iterator[Engine]:
    """An engine on the background loop, where the load generator runs too."""
    engine: Engine = call(Engine.start, Version(path, mode=mode, optimize=optimize))
    try:
        yield engine
    finally:
        call(partial(engine.stop, drain=False))


def saturating_concurrency(engine: Engine, alone: Load, seconds: float) -> int:
    """Enough to keep the pipeline full, but no more than it can work off in about `seconds`."""
    replicas = sum(worker.replicas for worker in engine.plan.workers.values())
    affordable = max(2 * replicas, int(alone.throughput * seconds), 1)
    return min(engine.plan.depth(), affordable, engine.graph.limits.max_requests)


def apply_load(engine: Engine, requests: Requests, concurrency: int, seconds: float) -> Load:
    """Raises the error of the first request that fails.

    The time runs from an empty pipeline to an empty one, so that no work is counted twice or lost.
    """
    return call(_measure, engine, requests, concurrency, seconds)


async def _measure(engine: Engine, requests: Requests, concurrency: int, seconds: float) -> Load:
    settling_s = seconds * _SETTLING_SHARE
    await _keep_full(engine, requests, concurrency, settling_s, ramp_up=True)
    before, began = engine.stats()["stages"], monotonic()
    latencies_s = await _keep_full(engine, requests, concurrency, seconds, ramp_up=False)
    took_s, after = monotonic() - began, engine.stats()["stages"]
    stages = {name: _growth(before[name], counters) for name, counters in after.items()}
    return Load(concurrency, took_s, sorted(latencies_s), stages)


async def _keep_full(
    engine: Engine, requests: Requests, concurrency: int, seconds: float, *, ramp_up: bool
) -> list[float]:
    finished: asyncio.Queue[Request] = asyncio.Queue()
    callers, end = _Callers(engine, requests), monotonic() + seconds
    latencies_s: list[float] = []
    in_flight = 0
    while (is_sending := monotonic() < end or not (latencies_s or in_flight)) or in_flight:
        window = min(concurrency, 2 + len(latencies_s)) if ramp_up else concurrency
        while is_sending and in_flight < window:
            try:
                request = callers.submit()
            except OverloadedError:
                if not in_flight:
                    raise
                break
            request.watch(DONE, partial(finished.put_nowait, request))
            in_flight += 1
        request = await finished.get()
        in_flight -= 1
        engine.fetch(request).result()
        latencies_s.append(request.finished_at - request.accepted_at)
        callers.on_done(request)
    callers.end_idle()
    return latencies_s


class _Callers:
    """Sends the requests in turn. Where sessions are needed, each goes once through them all."""

    def __init__(self, engine: Engine, requests: Requests) -> None:
        self._engine = engine
        self._checker = engine.version.checker
        self._requests = requests
        self._inputs = cycle(requests)
        # Sessions between two requests, with how many each has made.
        self._idle: list[tuple[str, int]] = []
        self._busy: dict[Request, tuple[str, int]] = {}

    def submit(self) -> Request:
        if not self._engine.graph.needs_session:
            return self._engine.submit(self._checker.request(next(self._inputs)))
        id, made = self._idle[-1] if self._idle else (new_ticket(), 0)
        use = SessionUse(id, starts=not made)
        request = self._engine.submit(self._checker.request(self._requests[made], session=use))
        del self._idle[-1:]
        self._busy[request] = id, made + 1
        return request

    def on_done(self, request: Request) -> None:
        if session := self._busy.pop(request, None):
            if session[1] < len(self._requests):
                self._idle.append(session)
            else:
                self._end(session[0])

    def end_idle(self) -> None:
        while self._idle:
            self._end(self._idle.pop()[0])

    def _end(self, id: str) -> None:
        self._engine.submit(self._checker.empty_request(SessionUse(id, ends=True)))


def _growth(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, float]:
    return {key: after[key] - before[key] for key in _COUNTERS}
