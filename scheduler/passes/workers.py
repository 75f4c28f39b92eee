"""Gives every stage a worker, and every worker its threads, without any measurement."""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from ..graph import Worker
from ..plan import Block, Plan, Stage

SERIAL_WORKER = "serial"
# More processes than this, beyond one for each core, cost more in memory than they can give.
_MOST_WORKERS = 16


def assign(plan: Plan, homes: Mapping[str, str], workers: Mapping[str, Worker]) -> Plan:
    """Moves each stage whose first module is in `homes` to that worker, one of `workers`."""

    def move(block: Block) -> Block:
        stages = (replace(s, worker=homes.get(s.head.name, s.worker)) for s in block.stages)
        return replace(block, stages=tuple(stages))

    return replace(plan, root=plan.root.rewrite(move), workers={**plan.workers, **workers})


def unplaced(plan: Plan) -> list[Stage]:
    return [stage for stage in plan.root.walk() if stage.worker is None and stage.body is None]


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
        steps = tuple(replace(step, device=device) for step in stage.steps)
        return Stage(steps, SERIAL_WORKER)

    root = plan.root.rewrite(lambda block: replace(block, stages=tuple(map(move, block.stages))))
    workers = {SERIAL_WORKER: Worker(threads=cores)} if any(s.worker for s in root.walk()) else {}
    return replace(plan, root=root, workers=workers)


def place_waiting_modules(plan: Plan, concurrency: Mapping[str, int]) -> Plan:
    """Kinds that wait instead of computing take many calls at once, in a worker of their own."""
    homes: dict[str, str] = {}
    names: dict[str, str] = {}
    for stage in unplaced(plan):
        kind = stage.head.spec.kind
        if concurrency[kind] > 1 and not stage.head.stateful:
            homes[stage.head.name] = names.setdefault(kind, free_name(kind, plan.workers))
    plan = assign(plan, homes, dict.fromkeys(names.values(), Worker(threads=1)))
    least: dict[str, int] = {}
    for stage in plan.root.walk():
        if stage.worker is not None:
            calls = 1 if stage.head.stateful else concurrency[stage.head.spec.kind]
            least[stage.worker] = min(calls, least.get(stage.worker, calls))
    plan = replace(plan, concurrency={name: calls for name, calls in least.items() if calls > 1})
    reason = "worker {!r} takes {} calls at once: its modules wait, and hold no core"
    return plan.noting(*(reason.format(*entry) for entry in plan.concurrency.items()))


def place_apart(plan: Plan, cores: int) -> Plan:
    """A worker for each module that has none; in a very large pipeline, for each run of them."""
    stages = unplaced(plan)
    run = -(-len(stages) // max(cores, _MOST_WORKERS))
    homes: dict[str, str] = {}
    workers: dict[str, Worker] = {}
    name = ""
    for place, stage in enumerate(stages):
        if place % run == 0:
            name = free_name(stage.head.name, {*plan.workers, *workers})
            workers[name] = Worker()
        homes[stage.head.name] = name
    return assign(plan, homes, workers)


def share_threads(plan: Plan, cores: int) -> Plan:
    """Replicas with no thread count share the cores that the others leave."""
    workers = plan.workers
    computing = [worker for name, worker in workers.items() if name not in plan.concurrency]
    spoken_for = sum(worker.replicas * (worker.threads or 0) for worker in computing)
    sharers = sum(worker.replicas for worker in computing if worker.threads is None)
    share = (cores - spoken_for) // max(sharers, 1)

    def budget(worker: Worker) -> Worker:
        fair = len(worker.cpu_affinity) // worker.replicas if worker.cpu_affinity else share
        return replace(worker, threads=worker.threads or max(fair, 1))

    return replace(plan, workers={name: budget(worker) for name, worker in workers.items()})
