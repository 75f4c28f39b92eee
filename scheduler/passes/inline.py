"""Moves modules that cost less than a hop into a neighbour's worker."""

from collections.abc import Iterator

from ..plan import Block, Plan, Stage
from .ancestry import producers_of
from .costs import Measurements, milliseconds
from .workers import assign, needs_own_process, stages_by_worker


def inline_cheap_modules(plan: Plan, measured: Measurements) -> Plan:
    """Tries producers before consumers. A module that has moved can attract its own neighbours."""
    hosts = {name for name, own in stages_by_worker(plan).items() if _can_host(plan, name, own)}
    worker_of: dict[str, str] = {}
    reasons = []
    for block in plan.blocks():
        for stage, neighbour in _neighbours(block):
            cost, name = measured.of(stage), stage.head.name
            host = neighbour.worker or worker_of.get(neighbour.head.name)
            if stage.worker or name in worker_of or needs_own_process(stage):
                continue
            # Requests that skip the neighbour should not have to queue behind it.
            if cost and cost.is_cheap and host and host in hosts and not neighbour.head.when:
                worker_of[name] = host
                reasons.append(
                    f"{name!r} runs beside {neighbour.head.name!r}, in worker {host!r}: it takes "
                    f"{milliseconds(cost.wall_s)}, and a hop about {milliseconds(cost.hop_s)}"
                )
    return assign(plan, worker_of, {}).noting(*reasons)


def _can_host(plan: Plan, name: str, stages: list[Stage]) -> bool:
    """Whether a module moved there gives the same results, and cannot harm or be harmed."""
    worker = plan.workers[name]
    is_ordinary = worker.device == "cpu" and not worker.env and not worker.resources
    return is_ordinary and name not in plan.concurrency and not any(map(needs_own_process, stages))


def _neighbours(block: Block) -> Iterator[tuple[Stage, Stage]]:
    """Each stage with its producers, first stage first; then with its consumers, last first."""
    producers = producers_of(block)
    edges = [
        (stage, block.stages[position])
        for stage in block.stages
        for position in sorted({producers[s] for s in stage.reads if s in producers}, reverse=True)
    ]
    yield from edges
    yield from ((producer, consumer) for consumer, producer in reversed(edges))
