"""Tries placements one after another: a few that differ widely, then variations of the best."""

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from ..executor.engine.engine import Engine
from ..executor.engine.inbox import call
from ..executor.pipeline import Pipeline
from ..executor.planning.meter import private_bytes
from ..executor.planning.planner import make_plan, scratch_folder
from ..executor.system.budget import cpu_budget, memory_budget
from ..scheduler.errors import InputError, StagewiseError
from ..scheduler.graph import Graph
from ..scheduler.passes.costs import counted
from .engines import Choices, EngineSearch
from .load import Load, Requests, apply_load, running, saturating_concurrency
from .placements import Placement, Placements, modules_to_place
from .report import busy_shares
from .rewrite import PipelineFile

# A later placement must beat the best by more than the noise.
_MARGIN = 1.03


@dataclass(frozen=True)
class Goal:
    """How long to search, and the bound on latency."""

    seconds: float
    trials: int
    p99_s: float | None = None


@dataclass(frozen=True)
class Trial:
    """One placement, and how it performed."""

    placement: Placement
    # The best load within the bound; if there is none, that of one request at a time.
    load: Load | None = None
    is_within_bound: bool = False
    busy: dict[str, float] = field(default_factory=dict)
    # The private memory of its largest replica, and of them all.
    replica_bytes: tuple[int, int] = (0, 0)
    error: StagewiseError | None = None

    @property
    def score(self) -> float:
        return self.load.throughput if self.load and self.is_within_bound else 0.0

    def __str__(self) -> str:
        what = ", ".join(map(str, self.placement)) or "the file's own workers"
        if self.load is None:
            return f"failed: {what}: {str(self.error).splitlines()[0]}"
        return (
            f"{self.load.throughput:.1f} requests a second, "
            f"p99 {self.load.latency_s(99) * 1e3:.1f} ms with {self.load.concurrency} in flight"
            f"{'' if self.is_within_bound else ' (over the bound)'}: {what}"
        )


class Tuner:
    """Searches for the placement with the highest throughput."""

    def __init__(self, config: Path, graph: Graph, output: Path, *, replace_workers: bool) -> None:
        if output.exists() and output.samefile(config):
            raise InputError(f"{output} is the file being tuned; choose another for the output")
        self._config = config
        self._graph = graph
        self._output = output
        self._file = PipelineFile(config, graph.name, output.parent)
        modules = modules_to_place(graph, replace_workers=replace_workers)
        kept = {leaf.worker for leaf in graph.leaves()} - {m.worker for m in modules.values()}
        taken = {name for name in kept if name}
        self._placements = Placements(modules, taken, cpu_budget())
        self._choices: Choices = {}
        self._report: list[str] = []

    def choose_engines(
        self, requests: Requests, tolerance: float, seconds: float, say: Callable[[str], None]
    ) -> list[str]:
        """Decides the engines and precisions that `tune` then uses, and returns their report."""
        placement = next(self._placements.starting_points())

        def start(choices: Choices) -> Pipeline:
            with self._draft(placement, [], choices) as draft:
                return Pipeline(draft, optimize=False)

        search = EngineSearch(self._graph, start, requests, tolerance, seconds, say)
        self._choices, self._report = search.run()
        return self._report

    def tune(self, requests: Requests, goal: Goal, show: Callable[[Trial], None]) -> Trial:
        """Writes the best placement to the output, and returns its trial."""
        with scratch_folder() as scratch:
            plan = make_plan(self._graph, optimize=True, scratch=scratch)
        waiting = [self._placements.like(plan), *self._placements.starting_points()]
        trials: dict[Placement, Trial] = {}
        best: Trial | None = None
        while len(trials) < goal.trials:
            if best:
                waiting = waiting or self._variations(best, trials)
            if not waiting:
                break
            if (placement := waiting.pop(0)) in trials:
                continue
            trial = trials[placement] = self._try(placement, requests, goal)
            if trial.error and best is None:
                raise trial.error
            show(trial)
            if placement == self._placements.apart():
                waiting.append(self._placements.balanced(placement, trial.busy))
            if best is None or _is_better(trial, best):
                best = trial
        assert best is not None
        if not best.is_within_bound:
            raise StagewiseError(f"no placement keeps the bound; the nearest gave {best}")
        with self._draft(best.placement, self._header(goal, best, list(trials.values()))) as draft:
            draft.replace(self._output)
        return best

    def _variations(self, best: Trial, tried: dict[Placement, Trial]) -> list[Placement]:
        largest, total = best.replica_bytes
        room = memory_budget() // 2 - total
        for placement in self._placements.variations(best.placement, best.busy):
            added = sum(g.replicas for g in placement) - sum(g.replicas for g in best.placement)
            if placement not in tried and added * largest <= max(room, 0):
                return [placement]
        return []

    def _try(self, placement: Placement, requests: Requests, goal: Goal) -> Trial:
        try:
            with ExitStack() as stack:
                with self._draft(placement, []) as draft:
                    engine = stack.enter_context(running(draft))
                load, is_within_bound = _best_load(engine, requests, goal)
                workers = call(engine.stats)["workers"].values()
                sizes = [private_bytes(pid) for worker in workers for pid in worker["pids"]]
                memory = max(sizes, default=0), sum(sizes)
        except StagewiseError as error:
            return Trial(placement, error=error)
        return Trial(placement, load, is_within_bound, busy_shares(engine.plan, load), memory)

    @contextmanager
    def _draft(
        self, placement: Placement, header: list[str], choices: Choices | None = None
    ) -> Iterator[Path]:
        """Writes beside the output, so that relative paths are the same as in the final file."""
        path = self._output.with_name(f".tuning-{secrets.token_hex(4)}.yaml")
        try:
            path.write_text(self._file.format(placement, header, choices or self._choices), "utf-8")
            yield path
        finally:
            path.unlink(missing_ok=True)

    def _header(self, goal: Goal, best: Trial, trials: list[Trial]) -> list[str]:
        aim = f" with a p99 of at most {goal.p99_s * 1e3:g} ms" if goal.p99_s else ""
        source = os.path.relpath(self._config, self._output.parent)
        others = sorted((t for t in trials if t is not best and t.load), key=lambda t: -t.score)
        return [
            f"Written by `stagewise tune` from {source}, for throughput{aim} "
            f"on {counted(cpu_budget(), 'core')}.",
            f"- {best}",
            *(["Also tried:"] if others else []),
            *(f"- {trial}" for trial in others),
            *self._report,
        ]


def _best_load(engine: Engine, requests: Requests, goal: Goal) -> tuple[Load, bool]:
    """Under a bound, the requests in flight double for as long as the bound holds."""
    best = apply_load(engine, requests, 1, goal.seconds / (2 if goal.p99_s else 10))
    most = saturating_concurrency(engine, best, goal.seconds)
    if goal.p99_s is None:
        return apply_load(engine, requests, most, goal.seconds), True
    if best.latency_s(99) > goal.p99_s:
        return best, False
    concurrency = 1
    while concurrency < most:
        concurrency = min(2 * concurrency, most)
        load = apply_load(engine, requests, concurrency, goal.seconds / 2)
        if load.latency_s(99) > goal.p99_s:
            break
        best = max(best, load, key=lambda load: load.throughput)
    return best, True


def _is_better(trial: Trial, best: Trial) -> bool:
    if trial.load and best.load and not trial.is_within_bound and not best.is_within_bound:
        return trial.load.latency_s(99) < best.load.latency_s(99)
    return trial.score > best.score * _MARGIN
