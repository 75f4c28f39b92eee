"""Brings together the modules that can hand each other tensors on a device."""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from ..graph import ANY_DEVICE, Device, Module, Worker, share_a_device
from ..plan import Block, Plan, Stage
from .ancestry import producers_of
from .fusion import why_apart
from .merge import own_rule
from .workers import assign, free_name, needs_own_process, stages_by_worker


def mark_devices(plan: Plan, device_of: Callable[[Module, str], Device | None]) -> Plan:
    """`device_of` takes a module and its worker's device."""

    def mark(stage: Stage) -> Stage:
        worker = plan.workers[stage.worker] if stage.worker else Worker()
        if stage.body or not (device := device_of(stage.head, worker.device)):
            return stage
        module = replace(stage.head, tensor_device=device)
        return replace(stage, steps=(replace(stage.steps[0], module=module),))

    root = plan.root.rewrite(lambda block: replace(block, stages=tuple(map(mark, block.stages))))
    return replace(plan, root=root)


def place_device_neighbours(plan: Plan) -> Plan:
    """Moves only modules that have no worker, and only where they can then share a task."""
    pairs = [
        (maker.head, reader.head)
        for block in plan.blocks()
        for maker, reader, _, _ in _device_edges(block)
        if not (own_rule(maker.head) or own_rule(reader.head) or reader.head.when)
    ]
    worker_of = _follow_neighbours(plan, pairs)
    groups: dict[str, list[str]] = {}
    for pair in pairs:
        if not any(module.worker or module.name in worker_of for module in pair):
            first, second = (groups.setdefault(module.name, [module.name]) for module in pair)
            if first is not second:
                first += second
                groups |= dict.fromkeys(second, first)
    workers: dict[str, Worker] = {}
    for name, group in groups.items():
        if name == group[0]:
            workers[worker := free_name(name, {*plan.workers, *workers})] = Worker()
            worker_of |= dict.fromkeys(group, worker)
    reason = "{!r} is in worker {!r}, so that its tensors can stay on their device"
    return assign(plan, worker_of, workers).noting(*(reason.format(*x) for x in worker_of.items()))


def note_host_copies(plan: Plan) -> Plan:
    reasons = (
        f"{source!r} reaches {module.name!r} through the host: {why_apart(maker, reader, module)}"
        for block in plan.blocks()
        for maker, reader, source, module in _device_edges(block)
    )
    return plan.noting(*reasons)


def _follow_neighbours(plan: Plan, pairs: list[tuple[Module, Module]]) -> dict[str, str]:
    """A module that takes tensors from any device goes where the file has put its neighbour."""
    hosts = {
        name
        for name, stages in stages_by_worker(plan).items()
        if name not in plan.concurrency and not any(map(needs_own_process, stages))
    }
    worker_of: dict[str, str] = {}
    for neighbour, module in (*pairs, *(pair[::-1] for pair in reversed(pairs))):
        host = neighbour.worker or worker_of.get(neighbour.name)
        if host and host in hosts and not module.worker and module.tensor_device == ANY_DEVICE:
            worker_of.setdefault(module.name, host)
    return worker_of


def _device_edges(block: Block) -> Iterator[tuple[Stage, Stage, str, Module]]:
    """Between two stages: the maker's, the reader's, the source, and the module that reads it."""
    positions = producers_of(block)
    steps = [step for stage in block.stages for step in stage.steps if step.module.tensor_device]
    makers = {source: step.module for step in steps for source in step.outputs.values()}
    for stage in block.stages:
        for module in (step.module for step in stage.steps if step.module.tensor_device):
            for source in dict.fromkeys(s for binding in module.inputs.values() for s in binding):
                is_shared = source in makers and share_a_device(makers[source], module)
                if is_shared and (maker := block.stages[positions[source]]) is not stage:
                    yield maker, stage, source, module
