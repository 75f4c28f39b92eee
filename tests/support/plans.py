"""Plans made by hand, for testing passes with no file, process or clock."""

from stagewise.executor.backends.registry import find_backend
from stagewise.scheduler.graph import Graph, Module, ModuleSpec
from stagewise.scheduler.passes.lower import lower
from stagewise.scheduler.signature import Signature, TensorType


def module(name, *sources, kind="python", shape=None, **keys):
    """Has one output, `y`. A source is a module's name, `x` for the input, or a tuple of them."""

    def source(text):
        return f"inputs.{text}" if text in ("x", "maybe") else f"{text}.y"

    inputs = {
        f"in{number}": tuple(map(source, item if isinstance(item, tuple) else (item,)))
        for number, item in enumerate(sources)
    }
    signature = Signature(dict.fromkeys(inputs, TensorType(shape=shape)), {"y": TensorType()})
    spec = ModuleSpec(name, kind, name, ".")
    return Module(spec, signature, inputs, traits=find_backend(kind).traits, **keys)


def chain(names, **keys):
    return [
        module(name, before, **keys) for before, name in zip(["x", *names], names, strict=False)
    ]


def plan_of(*modules, outputs=None, workers=None):
    """The output is by default the last module's."""
    bindings = {name: (f"{name}.y",) for name in outputs or [modules[-1].name]}
    graph = Graph(
        "test",
        {"x": TensorType(), "maybe": TensorType(optional=True)},
        {module.name: module for module in modules},
        bindings,
        dict.fromkeys(bindings, TensorType()),
        workers=workers or {},
    )
    return lower(graph)


def stage_names(plan):
    return ["+".join(stage.modules) for stage in plan.root.walk()]


def layout(plan):
    """The replicas of each worker, by its modules."""
    members = {}
    for stage in plan.root.walk():
        members.setdefault(stage.worker, []).extend(stage.modules)
    return {"+".join(names): plan.workers[worker].replicas for worker, names in members.items()}


def says(plan, *words):
    return any(all(word in reason for word in words) for reason in plan.reasons)
