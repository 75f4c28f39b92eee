"""Makes one module, with one graph and one ONNX session, out of several."""

from collections.abc import Sequence

import msgspec

from ...scheduler.errors import ConfigError
from ...scheduler.graph import Binding, Module, ModuleSpec
from .base import Resources
from .onnx.fused import check_joinable
from .onnx.ports import unreturnable_bfloat16
from .onnx.recipe import Part, Recipe
from .onnx.settings import FLOAT32, ONNX_RUNTIME, read_settings
from .registry import FUSED_KIND, find_backend


def fuse(modules: Sequence[Module], outputs: Sequence[str], folder: str) -> Module:
    """One module that does the work of `modules`, which are in dependency order.

    Its inputs are named by the outside sources they read, and its outputs by `outputs`, the
    sources that others read. Its parameters are named MODULE.INITIALIZER. The fused model goes in
    the compile cache, or in `folder` if that is read-only. This loads ONNX Runtime and the models.
    The first module's `device` is that of them all. Raises ConfigError with the reason not to fuse.
    """
    for module in modules:
        _check_module(module, modules[0])
    parts = {
        module.name: Part(
            module.spec, module.signature, {port: s for port, (s,) in module.inputs.items()}
        )
        for module in modules
    }
    recipe = Recipe(parts, tuple(dict.fromkeys(outputs)), folder)
    _check_tensors(recipe)
    first = modules[0]
    spec = ModuleSpec(
        name="+".join(parts),
        kind=FUSED_KIND,
        target=msgspec.to_builtins(recipe),
        folder=first.spec.folder,
        options=first.spec.options,
    )
    signature = recipe.module_signature()
    if read_settings(spec.options, first.device or "cpu").is_on_cpu:
        # Proves that ONNX Runtime takes the graph, and leaves it in the cache for the replicas.
        find_backend(FUSED_KIND).load(spec, signature, Resources()).close()
    else:
        # Only a replica has the device, in its worker's `env` or on its node, to try it on.
        check_joinable(recipe)
    inputs: dict[str, Binding] = {source: (source,) for source in signature.inputs}
    return Module(spec, signature, inputs, worker=first.worker, location=first.location)


def _check_module(module: Module, first: Module) -> None:
    label = f"module {module.name!r}"
    if not find_backend(module.spec.kind).traits.can_fuse:
        raise ConfigError(f"{label} is not an ONNX model")
    keys = {
        "when": module.when,
        "for_each": module.for_each,
        "batch": module.batch,
        "timeout_ms": module.timeout_s,
        "stateful": module.stateful,
        "side_effects": module.side_effects,
        "engine": module.spec.engine not in (None, ONNX_RUNTIME),
        "precision": module.spec.precision not in (None, FLOAT32),
    }
    for key, value in keys.items():
        if value:
            raise ConfigError(f"{label} has `{key}`, which applies to it alone")
    for port, binding in module.inputs.items():
        if len(binding) != 1:
            raise ConfigError(f"input {port!r} of {label} chooses among sources")
    if read_settings(module.spec.options) != read_settings(first.spec.options):
        raise ConfigError(f"modules {first.name!r} and {module.name!r} have different `options`")


def _check_tensors(recipe: Recipe) -> None:
    if not recipe.outputs:
        raise ConfigError("nothing reads the outputs")
    passed = [source for _, source, _ in recipe.bindings() if recipe.is_inside(source)]
    for source in (*passed, *recipe.outputs):
        if recipe.output_type(source).optional:
            raise ConfigError(f"{source!r} may be absent")
    for source in passed:
        # On the CPU, ONNX Runtime computes in float32 and rounds only at the graph's edge.
        if recipe.output_type(source).dtype == "float16":
            raise ConfigError(f"{source!r} is float16, and one graph would round it differently")
    graph = recipe.graph_signature()
    for source, reason in unreturnable_bfloat16(graph.inputs, graph.outputs).items():
        raise ConfigError(f"{source!r} cannot leave the fused graph: {reason}")
