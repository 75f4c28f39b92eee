"""Systems that are up at the same time and take turns, so that a slow minute hits them alike."""

import asyncio
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter

import numpy as np
from peers.setups import Setup
from peers.workload import Workload, WrongAnswer

from .connections import CallFailed
from .processes import BenchError, busy_seconds, cpu_seconds
from .results import Figures
from .running import Running, Server
from .systems import SYSTEMS, Launch, Site

FAULTS = (BenchError, CallFailed, WrongAnswer, OSError)


@dataclass(frozen=True)
class Turn:
    label: str
    concurrency: int
    seconds: float
    # Whether each request in flight has a connection of its own.
    apart: bool = False


@dataclass
class Entrant:
    """One system in one set-up, and the turns that it takes."""

    system: str
    setup: Setup
    turns: list[Turn]
    figures: Figures = field(default_factory=dict)
    running: Running | None = None
    failed: bool = False

    def note(self, label: str, **values: float) -> None:
        for measure, value in values.items():
            rounds = self.figures.setdefault(label, {}).setdefault(measure, [])
            rounds.append(float(f"{value:.4g}"))

    @contextmanager
    def awake(self) -> Iterator[Running]:
        """A fault in the block ends this entrant, and lets the others go on."""
        assert self.running
        self._pause_or_resume(signal.SIGCONT)
        try:
            yield self.running
        except* FAULTS as faults:
            reason = faults.exceptions[0]
            print(f"{self.system} ({self.setup}) failed: {reason!r}", file=sys.stderr)
            print(self.running.families[0].last_words(), file=sys.stderr)
            self.failed = True
            self.stop()
        finally:
            self._pause_or_resume(signal.SIGSTOP)

    def stop(self) -> None:
        if self.running:
            self.running.stop()
            self.running = None

    def _pause_or_resume(self, number: signal.Signals) -> None:
        # These are busy even when idle, and would take the cores during the others' turns.
        if self.running and SYSTEMS[self.system].environment in ("ray", "litserve"):
            self.running.families[0].signal(number)


class Contest:
    def __init__(self, site: Site, workload: Workload, entrants: Sequence[Entrant]) -> None:
        self._site, self._workload, self._entrants = site, workload, entrants

    async def __aenter__(self) -> "Contest":
        try:
            # One at a time, since Stagewise times its modules while it starts.
            for entrant in self._entrants:
                await self._start(entrant)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *error: object) -> None:
        await asyncio.gather(*(asyncio.to_thread(entrant.stop) for entrant in self._entrants))

    def standing(self) -> list[Entrant]:
        return [entrant for entrant in self._entrants if entrant.running]

    async def _start(self, entrant: Entrant) -> None:
        system = SYSTEMS[entrant.system]
        entrant.running = system.start(Launch(self._site, system, self._workload, entrant.setup))
        with entrant.awake() as running:
            await running.ready()
            for turn in entrant.turns:
                warm_up = 0 if self._workload.kind == "ocr" else min(turn.seconds, 0.3)
                await running.turn(min(turn.concurrency, self._workload.concurrency), warm_up)

    async def play(self, rounds: int) -> None:
        for number in range(rounds):
            # Back and forth, so that nobody always follows the same system.
            for entrant in self.standing()[:: -1 if number % 2 else 1]:
                with entrant.awake() as running:
                    # Pages of an idle system may have been reclaimed, and Ray's timers are overdue.
                    await running.turn(1, 0 if self._workload.kind == "ocr" else 0.15)
                    for turn in entrant.turns:
                        entrant.note(turn.label, **await measure(running, turn))

    async def watch_idle(self, seconds: float) -> None:
        """All at once, which is sound because each is charged only for its own time."""
        families = [
            (entrant, entrant.running.families) for entrant in self.standing() if entrant.running
        ]
        for _, own in families:
            own[0].signal(signal.SIGCONT)
        await asyncio.sleep(min(seconds, 1))
        pids = [[pid for family in own for pid in family.pids()] for _, own in families]
        before, start = [cpu_seconds(each) for each in pids], perf_counter()
        await asyncio.sleep(seconds)
        for (entrant, _), each, spent in zip(families, pids, before, strict=True):
            share = (cpu_seconds(each) - spent) / (perf_counter() - start)
            entrant.note("idle", cpu_percent=100 * max(share, 0))


async def measure(running: Running, turn: Turn) -> dict[str, float]:
    groups = running.pids(), [running.families[0].root.pid], [os.getpid()]
    start, before = perf_counter(), [*map(cpu_seconds, groups), busy_seconds()]
    timings = await running.turn(turn.concurrency, turn.seconds, apart=turn.apart)
    after, elapsed = [*map(cpu_seconds, groups), busy_seconds()], perf_counter() - start
    system, front, client, busy = (late - early for early, late in zip(before, after, strict=True))
    p50, p99 = np.percentile(timings.latencies, [50, 99]) * 1e3
    to_us = 1e6 / (len(timings.latencies) + timings.untimed_calls)
    figures = {
        "rate": timings.rate,
        "p50_ms": p50,
        "p99_ms": p99,
        # CPU time for each request: in all the system's processes, and in the first alone.
        "cpu_us": system * to_us,
        "front_us": front * to_us,
        # How many cores were doing something else, which tells a quiet machine from a busy one.
        "foreign_cores": max(busy - system - client, 0) / elapsed,
    }
    return figures | ({"client_us": client * to_us} if isinstance(running, Server) else {})
