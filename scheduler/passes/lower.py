"""The first plan: a stage for each module that is needed."""

from collections.abc import Collection

from msgspec.structs import replace

from ..graph import Graph, Module
from ..plan import Block, Plan, Stage, Step
from ..signature import Padding
from .flatten import flatten


def lower(graph: Graph) -> Plan:
    dropped: list[str] = []
    root = _block(flatten(graph), set(graph.params.values()), dropped)
    used = {stage.worker for stage in root.walk()}
    workers = {name: worker for name, worker in graph.workers.items() if name in used}
    reasons = (f"{name!r} is dropped: it feeds nothing and has no side effects" for name in dropped)
    masked = (s.head for s in root.walk() if s.head.spec.mask and not s.body)
    return Plan(root, workers).noting(*reasons, *map(_use_of_mask, masked))


def _use_of_mask(module: Module) -> str:
    padding = module.signature.padding or Padding(False, "its kind cannot be rewritten")
    verb = "skips" if padding.is_skipped else "computes on"
    return f"{module.name!r} {verb} its padding: {padding.reason}"


def _block(graph: Graph, with_params: Collection[str], dropped: list[str]) -> Block:
    read = {source for binding in graph.outputs.values() for source in binding}
    stages = []
    for module in reversed(graph.modules.values()):
        # A module in a parameter group is loaded even if it never runs, to take `set_params`.
        has_params = any(leaf.name in with_params for leaf in module.leaves())
        if read.isdisjoint(module.writes) and not module.always_runs and not has_params:
            dropped.append(module.name)
            continue
        read.update(module.reads)
        if module.body:
            body = _block(module.body, with_params, dropped)
            stages.append(Stage((Step.of(replace(module, body=None)),), body=body))
        else:
            stages.append(Stage((Step.of(module),), module.worker))
    return Block(graph.inputs, tuple(reversed(stages)), graph.outputs, graph.defaults)
