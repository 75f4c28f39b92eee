"""Runs the passes that turn a dependency map into a plan."""

from ..scheduler.graph import Graph
from ..scheduler.passes.lower import lower
from ..scheduler.passes.merge import merge_stages
from ..scheduler.passes.storage import separate_storage, share_storage
from ..scheduler.passes.workers import (
    place_apart,
    place_in_caller,
    place_waiting_modules,
    share_threads,
)
from ..scheduler.plan import Plan
from .backends.registry import find_backend
from .budget import cpu_budget


def make_plan(graph: Graph, *, optimize: bool, scratch: str) -> Plan:
    """`scratch` names a folder, not yet made, that is removed when the plan is out of use."""
    cores = cpu_budget()
    plan = lower(graph)
    if graph.mode == "serial":
        plan = place_in_caller(plan, cores)
    else:
        kinds = {module.spec.kind for module in graph.leaves()}
        plan = place_waiting_modules(plan, {k: find_backend(k).concurrency for k in kinds})
        plan = share_threads(place_apart(plan, cores), cores)
    if optimize:
        plan = merge_stages(plan)
    plan = separate_storage(plan)
    return share_storage(plan) if optimize else plan
