"""Gives every stage a worker, and every worker its threads, by rules that need no measurement."""

from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from ..graph import Worker
from ..plan import Block, Plan, Stage
from .costs import Measurements, counted, has_fixed_size

# One call of a model rarely gains from more threads.
_MOST_LONE_THREADS = 8
SERIAL_WORKER = "serial"
# More processes than this, beyond one for each core, cost more in memory than they can give.
_MOST_WORKERS = 16
_LIGHT_SHARE = 0.1


def assign(plan: Plan, worker_of: Mapping[str, str], workers: Mapping[str, Worker]) -> Plan:
    """Moves each stage whose first module is in `worker_of` to that worker, one of `workers`."""

    def move(block: Block) -> Block:
        stages = (replace(s, worker=worker_of.get(s.head.name, s.worker)) for s in block.stages)
        return replace(block, stages=tuple(stages))

    return replace(plan, root=plan.root.rewrite(move), workers={**plan.workers, **workers})


def unplaced(plan: Plan) -> list[Stage]:
    return [stage for stage in plan.root.walk() if stage.worker is None and stage.body is None]


def stages_by_worker(plan: Plan) -> dict[str, list[Stage]]:
    groups: dict[str, list[Stage]] = {}
    for stage in plan.root.walk():
        if stage.worker is not None:
            groups.setdefault(stage.worker, []).append(stage)
    return groups


def needs_own_process(stage: Stage) -> bool:
    """Whether it may kill its process, or would be harmed if another module there did."""
    return stage.head.side_effects or stage.head.timeout_s is not None


def stays_open(stage: Stage) -> bool:
    """Whether its calls last as long as a stream, and so run beside their sources or readers."""
    return stage.head.signature.yields or bool(stage.head.iterate)


def free_name(wanted: str, taken: Collection[str]) -> str:
    name, number = wanted, 1
    while name in taken:
        number += 1
        name = f"{wanted}-{number}"
    return name


def place_in_caller(plan: Plan, cores: int) -> Plan:
    """Serial mode. Of the file's workers only the devices remain."""

    def move(stage: Stage) -> Stage:
        if stage.body:
            return stage
        device = plan.workers[stage.worker].device if stage.worker else None
        steps = tuple(replace(s, module=replace(s.module, device=device)) for s in stage.steps)
        return Stage(steps, SERIAL_WORKER)

    root = plan.root.rewrite(lambda block: replace(block, stages=tuple(map(move, block.stages))))
    workers = {SERIAL_WORKER: Worker(threads=cores)} if any(s.worker for s in root.walk()) else {}
    plan = replace(plan, root=root, workers=workers)
    return plan.noting("the mode is serial: every module runs in the calling process")


def place_waiting_modules(plan: Plan, concurrency: Mapping[str, int]) -> Plan:
    """Modules that take many calls at once get workers of their own: one for each kind that waits.

    `concurrency` has each kind's default.
    """

    def with_default(stage: Stage) -> Stage:
        module = stage.head
        if stage.body or module.concurrency or module.stateful:
            return stage
        module = replace(module, calls_at_once=concurrency[module.spec.kind])
        return replace(stage, steps=(replace(stage.steps[0], module=module),))

    root = plan.root.rewrite(lambda b: replace(b, stages=tuple(map(with_default, b.stages))))
    plan = replace(plan, root=root)
    homes: dict[str, str] = {}
    names: dict[str, str] = {}
    workers: dict[str, Worker] = {}
    for head in (stage.head for stage in unplaced(plan) if stage.head.calls_at_once > 1):
        name = free_name(head.name, {*plan.workers, *workers})
        if concurrency[kind := head.spec.kind] > 1 and not head.traits.batches_steps:
            name = names.setdefault(kind, free_name(kind, {*plan.workers, *workers}))
        homes[head.name] = name
        workers[name] = Worker(threads=None if head.traits.batches_steps else 1)
    return assign(plan, homes, workers)


def count_concurrency(plan: Plan) -> Plan:
    """Each module with concurrency has its own calls, and the worker's others share one."""
    totals = {}
    for name, stages in stages_by_worker(plan).items():
        calls = [stage.head.calls_at_once for stage in stages]
        if max(calls) > 1:
            totals[name] = sum(each for each in calls if each > 1) + (1 in calls)
    batching = _batching_workers(plan)
    reasons = (
        f"worker {name!r} takes {total} calls at once: "
        + ("they share each step" if name in batching else "its modules wait, and hold no core")
        for name, total in totals.items()
    )
    return replace(plan, concurrency=totals).noting(*reasons)


def _batching_workers(plan: Plan) -> set[str | None]:
    return {stage.worker for stage in plan.root.walk() if stage.head.traits.batches_steps}


def place_apart(plan: Plan, cores: int, stages: Sequence[Stage] | None = None) -> Plan:
    """A worker for each of `stages`; in a very large pipeline, for each run of them.

    By default, for all that have none.
    """
    stages = unplaced(plan) if stages is None else stages
    loners = {s.head.name: s for s in stages if needs_own_process(s) or stays_open(s)}
    sharers = [stage for stage in stages if stage.head.name not in loners]
    run = max(1, -(-len(sharers) // max(cores, _MOST_WORKERS)))
    groups = [sharers[start : start + run] for start in range(0, len(sharers), run)]
    groups += [[stage] for stage in loners.values()]
    worker_of: dict[str, str] = {}
    workers: dict[str, Worker] = {}
    for group in groups:
        name = free_name(group[0].head.name, {*plan.workers, *workers})
        workers[name] = Worker()
        worker_of |= {stage.head.name: name for stage in group}
    if run > 1:
        plan = plan.noting(f"{len(sharers)} processes are too many, so {run} modules share each")
    return assign(plan, worker_of, workers)


def share_threads(plan: Plan, cores: int, measured: Measurements | None = None) -> Plan:
    """Replicas with no thread count share the cores that the others leave."""
    workers, measured = plan.workers, measured or Measurements()
    budget = counted(cores, "core")
    if _server_is_the_limit(plan, measured):
        cores, budget = cores - 1, f"{budget}, less one for the server's own process"
    idle = (plan.concurrency.keys() - _batching_workers(plan)) | _light_workers(plan, measured)
    computing = [worker for name, worker in workers.items() if name not in idle]
    spoken_for = sum(worker.replicas * (worker.threads or 0) for worker in computing)
    sharers = sum(worker.replicas for worker in computing if worker.threads is None)
    share = (cores - spoken_for) // max(sharers, 1)

    chosen: dict[str, Worker] = {}
    reasons = []
    for name, worker in workers.items():
        if worker.threads is not None:
            continue
        if worker.cpu_affinity:
            fair, because = len(worker.cpu_affinity) // worker.replicas, "its share of its CPUs"
        elif name in idle:
            fair, because = 1, "it does little of the computing"
        else:
            fair, because = share, f"its share of {budget}"
        threads = max(fair, 1)
        chosen[name] = replace(worker, threads=threads)
        reasons.append(f"worker {name!r} has {counted(threads, 'thread')} a replica: {because}")
    return assign(plan, {}, chosen).noting(*reasons)


def lend_cores(plan: Plan, cores: int, open_workers: Collection[str]) -> Plan:
    """Lets models use the cores of idle replicas, in workers whose threads the planner chose."""
    threads = min(cores, _MOST_LONE_THREADS)
    lent = {
        name: threads
        for name, stages in stages_by_worker(plan).items()
        if name in open_workers
        and (worker := plan.workers[name]).device == "cpu"
        and not worker.cpu_affinity
        and (worker.threads or 1) < threads
        and any(step.is_model for stage in stages for step in stage.steps)
    }
    reason = "large models in worker {!r} use {} threads for a request that is alone"
    return replace(plan, lone_threads=lent).noting(*(reason.format(*x) for x in lent.items()))


def _server_is_the_limit(plan: Plan, measured: Measurements) -> bool:
    """Whether the server limits throughput for any request, so only with inputs of fixed size."""
    stages = list(plan.root.walk())
    return measured.total(stages).cpu_s < measured.server_s and all(
        measured.of(stage)
        and stage.steps[0].is_model
        and not stage.head.for_each
        and all(has_fixed_size(stage.head.signature.inputs[port]) for port in stage.head.inputs)
        for stage in stages
    )


def _light_workers(plan: Plan, measured: Measurements) -> set[str]:
    """Those that are known to need only a small part of a core."""
    groups = stages_by_worker(plan)
    costs = {name: measured.total(stages) for name, stages in groups.items()}
    most_s = max((cost.cpu_s for cost in costs.values()), default=0.0)
    return {
        name
        for name, cost in costs.items()
        if all(map(measured.of, groups[name])) and not cost.is_guess
        if cost.cpu_s < most_s * _LIGHT_SHARE
    }
