"""Runs the passes that turn a dependency map into a plan."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from ...scheduler.graph import Device, Graph, Module
from ...scheduler.passes.costs import Budget, Measurements
from ...scheduler.passes.devices import mark_devices, note_host_copies, place_device_neighbours
from ...scheduler.passes.fusion import fuse_models
from ...scheduler.passes.lower import lower
from ...scheduler.passes.merge import merge_stages
from ...scheduler.passes.placement import place
from ...scheduler.passes.storage import separate_storage, share_storage
from ...scheduler.passes.workers import (
    count_concurrency,
    lend_cores,
    place_apart,
    place_in_caller,
    place_waiting_modules,
    share_threads,
)
from ...scheduler.plan import Plan
from ..backends.base import Resources
from ..backends.registry import find_backend
from ..system.budget import cpu_budget, memory_budget
from .helper import PlanningHelper, fuse_here
from .measure import measure


@contextmanager
def scratch_folder() -> Iterator[str]:
    """A folder that is made only if it is needed, so that a killed server rarely leaves one."""
    try:
        parent = tempfile.gettempdir()
    except FileNotFoundError:
        parent = os.curdir
    path = os.path.join(parent, f"stagewise-{secrets.token_hex(16)}")
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


def make_plan(graph: Graph, *, optimize: bool, scratch: str) -> Plan:
    """`scratch` names a folder, not yet made, that is removed when the plan is out of use."""
    *_, (_, plan) = run_passes(graph, optimize=optimize, scratch=scratch)
    return plan


def run_passes(graph: Graph, *, optimize: bool, scratch: str) -> Iterator[tuple[str, Plan]]:
    """Each pass's name, and the plan after it."""
    # The other half of the memory is for requests, and for the rest of the machine.
    budget = Budget(cpu_budget(), memory_budget() // 2)
    is_serial = graph.mode == "serial"
    # The server's cores, and what modules cost on them, say nothing about a cluster's nodes.
    if graph.ray_address is not None and not is_serial:
        budget = Budget(cores=1, memory_bytes=0)
    yield "lower", (plan := mark_devices(lower(graph), _tensor_device))
    with PlanningHelper() as helper:
        if is_serial:
            yield "place", (plan := count_concurrency(place_in_caller(plan, budget.cores)))
        else:
            kinds = {module.spec.kind for module in graph.leaves()}
            plan = place_waiting_modules(plan, {k: find_backend(k).concurrency for k in kinds})
            plan = count_concurrency(plan)
            plan = place_device_neighbours(plan) if optimize else plan
            measured = measure(graph, plan, helper) if optimize else Measurements()
            plan = place(plan, measured, budget) if optimize else place_apart(plan, budget.cores)
            yield "place", plan
            open_workers = [name for name, w in plan.workers.items() if w.threads is None]
            plan = share_threads(plan, budget.cores, measured)
            plan = lend_cores(plan, budget.cores, open_workers) if optimize else plan
            yield "threads", plan
        if optimize:
            yield "merge", (plan := note_host_copies(merge_stages(plan)))
            fuser = partial(fuse_here if is_serial else helper.fuse, folder=scratch)
            yield "fuse", (plan := fuse_models(plan, fuser))
    plan = separate_storage(plan)
    yield "storage", share_storage(plan) if optimize else plan


def _tensor_device(module: Module, device: str) -> Device | None:
    return find_backend(module.spec.kind).tensor_device(module.spec, Resources(device=device))
