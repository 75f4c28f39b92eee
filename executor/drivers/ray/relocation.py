"""Finds the paths in a replica's setup: on the server to ship them, on a node to replace them."""

from msgspec.structs import replace

from ....scheduler.plan import Step
from ...backends.base import Move
from ...backends.registry import find_backend
from ...worker.setup import Setup


def relocate(setup: Setup, move: Move) -> Setup:
    def moved(step: Step) -> Step:
        module = step.module
        spec = find_backend(module.spec.kind).relocate(module.spec, module.signature, move)
        return replace(step, module=replace(module, spec=spec))

    stages = {n: replace(s, steps=tuple(map(moved, s.steps))) for n, s in setup.stages.items()}
    return replace(setup, stages=stages)
