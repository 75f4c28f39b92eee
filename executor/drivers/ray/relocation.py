"""Finds the paths in a replica's setup: on the server to ship them, on a node to replace them."""

import os
from collections.abc import Callable
from typing import Literal

import msgspec
from msgspec.structs import replace

from ....scheduler.graph import ModuleSpec
from ....scheduler.plan import Step
from ....scheduler.signature import Signature
from ...backends.onnx.recipe import Recipe
from ...backends.python.snapshot import Snapshot
from ...backends.registry import FUSED_KIND
from ...worker.setup import Setup

# A folder of stage files; a model with its external data; or a file or folder, just as it is.
Kind = Literal["code", "model", "data"]
# Gives the path to use in place of one on the server.
Move = Callable[[Kind, str], str]


def relocate(setup: Setup, move: Move) -> Setup:
    def moved(step: Step) -> Step:
        spec = _relocate(step.module.spec, step.module.signature, move)
        return replace(step, module=replace(step.module, spec=spec))

    stages = {n: replace(s, steps=tuple(map(moved, s.steps))) for n, s in setup.stages.items()}
    return replace(setup, stages=stages)


def _relocate(spec: ModuleSpec, signature: Signature, move: Move) -> ModuleSpec:
    spec = replace(spec, files={name: move("data", path) for name, path in spec.files.items()})
    if spec.kind == FUSED_KIND:
        # The node builds the fused model itself: what it compiles to depends on the processor.
        recipe = msgspec.convert(spec.target, Recipe)
        parts = {
            name: replace(part, spec=_relocate(part.spec, part.signature, move))
            for name, part in recipe.parts.items()
        }
        return replace(spec, target=msgspec.to_builtins(replace(recipe, parts=parts)))
    if spec.kind == "onnx":
        return replace(spec, target=move("model", spec.target))
    if spec.kind == "python":
        source = spec.target.rpartition(":")[0]
        if source.endswith(".py"):
            folder = os.path.dirname(source)
            return replace(spec, target=move("code", folder) + spec.target.removeprefix(folder))
        is_installed = not Snapshot.decode(signature.snapshot).sources
        return spec if is_installed else replace(spec, folder=move("code", spec.folder))
    if isinstance(spec.target, str) and os.path.isabs(spec.target):
        return replace(spec, target=move("data", spec.target))
    return spec
