"""Joins consecutive stages of one worker into one task, which saves a trip to the dispatcher."""

from collections.abc import Collection

from msgspec.structs import replace

from ..graph import Module, share_a_device
from ..plan import Block, Plan, Stage
from .ancestry import ancestors_of, producers_of


def merge_stages(plan: Plan) -> Plan:
    merged = replace(plan, root=plan.root.rewrite(lambda block: _merge(block, plan)))
    return merged.noting(
        *(
            f"{stage.name!r} is one task: its modules follow each other in {stage.worker!r}"
            for stage in merged.root.walk()
            if len(stage.steps) > 1
        )
    )


def _merge(block: Block, plan: Plan) -> Block:
    """A stage joins the task of its latest producer, if that makes nothing else wait.

    It joins even then if the two hold tensors on one device.
    """
    stages, producers, ancestors = block.stages, producers_of(block), ancestors_of(block)
    absent, streams = block.sources_that_can_be_absent(), block.streams()
    # These wait for a stream's end, which the rest of a task must not have to.
    gathers = [not streams.isdisjoint(stage.reads) for stage in stages]
    consumers: list[list[int]] = [[] for _ in stages]
    for position, stage in enumerate(stages):
        for source in stage.reads:
            if source in producers:
                consumers[producers[source]].append(position)

    # By first member: the members, and the stages outside that read from them.
    tasks: dict[int, tuple[list[int], set[int]]] = {}
    first_of: list[int] = []

    def reads_on_device(position: int, members: Collection[int]) -> bool:
        module = stages[position].head
        makers = (producers[s] for s in module.reads if producers.get(s) in members)
        return any(share_a_device(stages[maker].head, module) for maker in makers)

    def are_siblings(firsts: set[int], position: int) -> bool:
        """Whether these tasks start together, always run, and share one process anyway."""
        members = {member for first in firsts for member in tasks[first][0]}
        readers = {reader for first in firsts for reader in tasks[first][1]}
        return (
            len({ancestors[first] for first in firsts}) == 1
            and not any(gathers[member] for member in (*firsts, position))
            and all(_may_share_a_task(stages[first], stages[position], plan) for first in firsts)
            and (
                plan.workers[stages[position].worker or ""].replicas == 1
                or all(reads_on_device(position, tasks[first][0]) for first in firsts)
            )
            and all(_always_runs(stages[member], absent) for member in (*members, position))
            and _runs_with_task(stages[position], members, producers, absent)
            and all(reader == position or ancestors[reader] >> position & 1 for reader in readers)
        )

    for position, stage in enumerate(stages):
        before = {first_of[producers[s]] for s in stage.reads if s in producers}
        if len(before) > 1 and are_siblings(before, position):
            eldest, *others = sorted(before)
            for other in others:
                members, readers = tasks.pop(other)
                tasks[eldest][0].extend(members)
                tasks[eldest][1].update(readers)
                for member in members:
                    first_of[member] = eldest
            before = {eldest}
        first = max(before, default=position)
        joins = (
            first != position
            and not gathers[position]
            and _may_share_a_task(stages[first], stage, plan)
            and _runs_with_task(stage, set(tasks[first][0]), producers, absent)
            # All else that it reads is there before the task starts.
            and all(ancestors[first] >> other & 1 for other in before - {first})
            and (
                all(_can_wait(r, position, stages, ancestors, plan) for r in tasks[first][1])
                or reads_on_device(position, tasks[first][0])
            )
        )
        first_of.append(first if joins else position)
        members, readers = tasks.setdefault(first_of[position], ([], set()))
        members.append(position)
        readers.discard(position)
        readers.update(consumers[position])
    joined = (
        replace(
            stages[first], steps=tuple(s for position in members for s in stages[position].steps)
        )
        for first, (members, _) in tasks.items()
    )
    return replace(block, stages=tuple(joined))


def own_rule(module: Module) -> str | None:
    """The key, if any, that keeps a module from sharing a task."""
    keys = {
        "for_each": module.for_each,
        "batch": module.batch,
        "stateful": module.stateful,
        "side_effects": module.side_effects,
        "timeout_ms": module.timeout_s,
        "yield": module.signature.yields,
        "iterate": module.iterate,
        "state": module.state,
        "concurrency": module.calls_at_once > 1,
    }
    return next((key for key, value in keys.items() if value), None)


def _is_plain(stage: Stage) -> bool:
    return own_rule(stage.head) is None and stage.body is None


def _always_runs(stage: Stage, absent: dict[str, bool]) -> bool:
    bindings = stage.head.inputs.values()
    return not stage.head.when and all(len(b) == 1 and b[0] not in absent for b in bindings)


def _may_share_a_task(first: Stage, stage: Stage, plan: Plan) -> bool:
    return (
        first.worker == stage.worker
        and stage.worker not in plan.concurrency
        and _is_plain(first)
        and _is_plain(stage)
    )


def _runs_with_task(
    stage: Stage, members: set[int], producers: dict[str, int], absent: dict[str, bool]
) -> bool:
    """Whether the stage runs exactly when the task does."""
    module = stage.head
    if module.when or any(len(binding) != 1 for binding in module.inputs.values()):
        return False
    needs_the_task = False
    for port, (source,) in module.inputs.items():
        if producers.get(source) in members:
            if absent.get(source):
                return False
            needs_the_task |= not module.signature.inputs[port].optional
        elif source in absent:
            return False
    return needs_the_task


def _can_wait(
    reader: int, position: int, stages: tuple[Stage, ...], ancestors: list[int], plan: Plan
) -> bool:
    """Whether another reader of the task loses nothing if the stage at `position` joins it."""
    if reader == position or ancestors[reader] >> position & 1:
        return True
    worker = stages[position].worker
    return stages[reader].worker == worker and plan.workers[worker or ""].replicas == 1
