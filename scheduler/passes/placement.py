"""Chooses workers and replicas for the modules that have none, from what they cost.

The rules:
- A module that was not measured, that waits, or that needs its own process, gets its own worker.
- So does a generator or a reader with `iterate`, given several cores: on one replica, a source and
  its reader would take turns.
- Modules that compute share one worker, whose replicas each run them all: on identical cores
  that balances itself. Only if memory allows too few replicas do they get a worker each.
- A worker gets the replicas it needs to keep up with whatever else limits the pipeline.
"""

from math import ceil

from msgspec.structs import replace

from ..graph import Worker
from ..plan import Block, Plan, Stage
from .ancestry import producers_of
from .costs import PROCESS_BYTES, Budget, Measurements, counted, milliseconds
from .inline import inline_cheap_modules
from .workers import (
    assign,
    free_name,
    needs_own_process,
    place_apart,
    stages_by_worker,
    stays_open,
    unplaced,
)

SHARED_WORKER = "main"
# A replica that would be idle for more of the time than this is not worth its memory.
_MOST_IDLE = 0.75
# Estimates are rough, so a worker for each module must be clearly better to be chosen.
_CLEARLY_BETTER = 0.9


def place(plan: Plan, measured: Measurements, budget: Budget) -> Plan:
    given = set(plan.workers)
    plan = _place_unmeasured_models(plan.noting(*measured.notes), measured)
    loners = [stage for stage in unplaced(plan) if not _shares(stage, measured, budget)]
    plan = place_apart(plan, budget.cores, loners)
    plan = plan.noting(*(_why_alone(stage, measured) for stage in loners))

    whole, whole_s = _replicate(_together(plan, measured), given, measured, budget)
    apart, apart_s = _replicate(_stage_wise(plan, measured, budget), given, measured, budget)
    if apart_s < whole_s * _CLEARLY_BETTER:
        return apart.noting(
            "modules that compute have a worker each: too few replicas of them all fit in memory"
        )
    return whole


def _shares(stage: Stage, measured: Measurements, budget: Budget) -> bool:
    if stays_open(stage) and budget.cores > 1:
        return False
    cost = measured.of(stage)
    return cost is not None and not measured.waits(cost) and not needs_own_process(stage)


def _why_alone(stage: Stage, measured: Measurements) -> str:
    head, cost = stage.head, measured.of(stage)
    if head.stateful or head.per_session:
        reason = "it is stateful, and a neighbour's crash must not lose its state"
    elif head.timeout_s is not None:
        reason = "its timeout_ms ends its process, which must not hit a neighbour"
    elif head.side_effects:
        reason = "it has side effects, so a call that a neighbour's crash hits is not retried"
    elif stays_open(stage):
        reason = "a stream's source and its readers run at once only in different replicas"
    elif cost:
        reason = f"it waits for {milliseconds(cost.wait_s)}, which needs a process but no core"
    else:
        reason = "its cost is not known, and apart it overlaps with the others"
    return f"{head.name!r} is kept apart: {reason}"


def _place_unmeasured_models(plan: Plan, measured: Measurements) -> Plan:
    """A model only computes, and has threads to do it with, so a chain of them is best fused."""
    worker_of: dict[str, str] = {}
    workers: dict[str, Worker] = {}
    for chain in (chain for block in plan.blocks() for chain in _chains_of_models(block)):
        if not all(map(measured.of, chain)):
            name = free_name(chain[0].head.name, {*plan.workers, *workers})
            workers[name] = Worker()
            worker_of |= {stage.head.name: name for stage in chain}
    reason = "worker {!r} has one replica of a chain of ONNX models whose cost is not known"
    return assign(plan, worker_of, workers).noting(*map(reason.format, workers))


def _chains_of_models(block: Block) -> list[list[Stage]]:
    """Only one consumer continues a chain, so that branches still run at once."""
    producers = producers_of(block)
    # By the position of the last stage.
    chains: dict[int, list[Stage]] = {}
    for position, stage in enumerate(block.stages):
        if stage.worker is None and stage.steps[0].is_model and not needs_own_process(stage):
            ends = (end for source in stage.reads if (end := producers.get(source, -1)) in chains)
            options = stage.head.spec.options
            alike = (end for end in ends if block.stages[end].head.spec.options == options)
            chains[position] = [*chains.pop(max(alike, default=-1), ()), stage]
    return list(chains.values())


def _costly(plan: Plan, measured: Measurements) -> list[Stage]:
    return [stage for stage in unplaced(plan) if (cost := measured.of(stage)) and not cost.is_cheap]


def _together(plan: Plan, measured: Measurements) -> Plan:
    name = free_name(SHARED_WORKER, plan.workers)
    if stages_by_worker(plan):
        # A cheap module follows its neighbour, which may be in one of the other workers.
        plan = inline_cheap_modules(_gather(plan, _costly(plan, measured), name), measured)
    plan = _gather(plan, unplaced(plan), name)
    if len(stages := stages_by_worker(plan).get(name, [])) < 2:
        return plan
    times = (f"{s.head.name!r} {milliseconds(measured.total([s]).wall_s)}" for s in stages)
    return plan.noting(
        f"each replica of worker {name!r} runs all of these, which saves hops and balances "
        f"itself: {', '.join(times)}"
    )


def _stage_wise(plan: Plan, measured: Measurements, budget: Budget) -> Plan:
    plan = inline_cheap_modules(place_apart(plan, budget.cores, _costly(plan, measured)), measured)
    return _gather(plan, unplaced(plan), free_name(SHARED_WORKER, plan.workers))


def _gather(plan: Plan, stages: list[Stage], name: str) -> Plan:
    worker_of = {stage.head.name: name for stage in stages}
    return assign(plan, worker_of, {name: Worker()} if worker_of else {})


def _replicate(
    plan: Plan, given: set[str], measured: Measurements, budget: Budget
) -> tuple[Plan, float]:
    """Also returns the estimated time between results, which grows only if memory is short."""
    groups = stages_by_worker(plan)
    costs = {name: measured.total(stages) for name, stages in groups.items()}
    replicas = {name: plan.workers[name].replicas for name in groups}
    sizes = {name: PROCESS_BYTES + cost.memory_bytes for name, cost in costs.items()}
    free = [
        name
        for name, stages in groups.items()
        if name not in given and not measured.waits(costs[name]) and all(map(measured.of, stages))
    ]

    def period_s(name: str) -> float:
        cost, threads = costs[name], plan.workers[name].threads or 1
        return (cost.wait_s + cost.cpu_s / threads) / replicas[name]

    work_s = measured.server_s + sum(cost.cpu_s for cost in costs.values())
    limits = {f"worker {name!r}": period_s(name) for name in groups if name not in free}
    limits["the server's own process"] = measured.server_s
    limits[f"the budget of {counted(budget.cores, 'core')}"] = work_s / budget.cores
    limit = max(limits, key=limits.__getitem__)
    wanted = {
        name: min(budget.cores, ceil(costs[name].wall_s / limits[limit] - 1 + _MOST_IDLE))
        for name in free
    }
    room = budget.memory_bytes - sum(sizes[name] * replicas[name] for name in groups)
    while short := [n for n in free if replicas[n] < wanted[n] and sizes[n] <= room]:
        slowest = max(short, key=period_s)
        replicas[slowest] += 1
        room -= sizes[slowest]

    reasons = []
    for name in free:
        because = f"more would be held up by {limit}"
        if replicas[name] < wanted[name]:
            because = f"each needs {sizes[name] >> 20} MB, and no more fit in memory"
        reasons.append(
            f"worker {name!r} has {counted(replicas[name], 'replica')} for "
            f"{milliseconds(costs[name].wall_s)} of work a request: {because}"
        )
    workers = {name: replace(plan.workers[name], replicas=replicas[name]) for name in free}
    starved = (period_s(name) for name in free if replicas[name] < wanted[name])
    return assign(plan, {}, workers).noting(*reasons), max([limits[limit], *starved])
