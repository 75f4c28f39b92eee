"""Inlines nested pipelines, so that the other passes see through them."""

from msgspec.structs import replace

from ..graph import INPUTS, Binding, Graph, Module, can_be_skipped, source_of


def flatten(graph: Graph) -> Graph:
    """A nested pipeline keeps its `body` only if it has state, may be skipped, or runs often."""
    absent = graph.sources_that_can_be_absent()
    aliases: dict[str, Binding] = {}
    modules: dict[str, Module] = {}
    defaults = dict(graph.defaults)
    for original in graph.modules.values():
        module = _rebind(original, aliases)
        body = flatten(module.body) if module.body else None
        if body is None or module.for_each or module.state or can_be_skipped(original, absent):
            modules[module.name] = replace(module, body=body)
            continue
        inner: dict[str, Binding] = {}
        for port in body.inputs:
            source = source_of(INPUTS, port)
            inner[source] = module.inputs.get(port, ())
            if source in body.defaults:
                inner[source] += (f"{module.name}/{source}",)
        for source, value in body.defaults.items():
            defaults[f"{module.name}/{source}" if source in inner else source] = value
        modules |= {name: _rebind(part, inner) for name, part in body.modules.items()}
        for port, binding in body.outputs.items():
            aliases[source_of(module.name, port)] = _expand(binding, inner)
    outputs = {name: _expand(binding, aliases) for name, binding in graph.outputs.items()}
    return replace(graph, modules=modules, outputs=outputs, defaults=defaults)


def _expand(binding: Binding, aliases: dict[str, Binding]) -> Binding:
    return tuple(real for source in binding for real in aliases.get(source, (source,)))


def _rebind(module: Module, aliases: dict[str, Binding]) -> Module:
    inputs = {port: _expand(binding, aliases) for port, binding in module.inputs.items()}
    when = module.when and replace(module.when, binding=_expand(module.when.binding, aliases))
    return replace(module, inputs=inputs, when=when)
