"""What `for_each` gives where there are no items, or where some items give nothing."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from ..graph import INPUTS, Graph, Module, source_of
from ..signature import TensorType
from .tensor_types import UNKNOWN, is_fixed, without_axis_names


def with_wanted_types(graph: Graph) -> Graph:
    """Fills `Module.wanted`, so that an empty output has a type that its readers take."""
    return _pass_back(graph, {})[0]


def _pass_back(
    graph: Graph, of_outputs: Mapping[str, TensorType]
) -> tuple[Graph, dict[str, TensorType]]:
    """The graph, and what is wanted of its inputs, given what is wanted of its outputs."""
    wanted: dict[str, TensorType] = {}

    def want(binding: Iterable[str], port: TensorType) -> None:
        for source in binding:
            wanted[source] = _narrowed(wanted.get(source, UNKNOWN), port)

    for name, binding in graph.outputs.items():
        want(binding, of_outputs.get(name, UNKNOWN))
    modules = dict(graph.modules)
    for module in reversed(graph.modules.values()):
        outputs = {
            port: _narrowed(own, wanted.get(source_of(module.name, port), UNKNOWN))
            for port, own in module.signature.outputs.items()
        }
        body, inner = _pass_back(module.body, outputs) if module.body else (None, {})
        for port, binding in module.inputs.items():
            want(binding, _narrowed(module.signature.inputs[port], inner.get(port, UNKNOWN)))
        modules[module.name] = replace(module, body=body, wanted=outputs if module.for_each else {})
    inputs = {name: wanted.get(source_of(INPUTS, name), UNKNOWN) for name in graph.inputs}
    return replace(graph, modules=modules), inputs


def _narrowed(port: TensorType, other: TensorType) -> TensorType:
    """`port`, with the dtype and the sizes that it leaves open taken from `other`."""
    # Another module's axis names mean nothing here.
    shape = without_axis_names(other).shape if port.shape is None else port.shape
    if shape and other.shape and len(shape) == len(other.shape):
        pairs = zip(shape, other.shape, strict=True)
        shape = tuple(b if is_fixed(b) and not is_fixed(a) else a for a, b in pairs)
    return replace(port, dtype=port.dtype or other.dtype, shape=shape)


def filtered_outputs(module: Module) -> list[str]:
    """The outputs that can be absent for some items and present for others."""
    if not module.for_each:
        return []
    if module.body is None:
        return [name for name, port in module.signature.outputs.items() if port.optional]
    body = module.body
    # Sources that differ from item to item, and those of them whose presence may differ too.
    varying = {source_of(INPUTS, port) for port in module.for_each}
    uneven: set[str] = set()
    for inner in body.modules.values():
        if varying.isdisjoint(inner.reads):
            continue
        varying.update(inner.writes)
        decides = inner.when is not None and not varying.isdisjoint(inner.when.binding)
        for source, port in zip(inner.writes, inner.signature.outputs.values(), strict=True):
            if decides or port.optional or not uneven.isdisjoint(inner.reads):
                uneven.add(source)
    return [
        name
        for name, binding in body.outputs.items()
        if body.output_types[name].optional and not uneven.isdisjoint(binding)
    ]
