"""Joins the graphs of a recipe's parts into one."""

from collections.abc import Mapping
from pathlib import Path

from onnx import GraphProto, ModelProto, TensorProto, TypeProto, ValueInfoProto, helper, inliner

from ....scheduler.errors import ConfigError
from ....scheduler.graph import source_of
from ...tensors.arrays import Array
from . import hazards, opsets, protos
from .model_file import ModelFile
from .recipe import Part, Recipe, shape_output

# The first IR version in which an initializer need not also be an input.
_LEAST_IR_VERSION = 4
_GRAPH_LIMIT_BYTES = 2**31 - 2**20


def write_merged(
    recipe: Recipe,
    files: Mapping[str, ModelFile],
    params: Mapping[str, Mapping[str, Array]],
    folder: Path,
) -> Path:
    """Writes the fused model into `folder`. Raises ConfigError if the parts do not go together."""
    models = {
        name: _read_part(name, files[name], params.get(name, {}), folder / f"part-{index}.bin")
        for index, name in enumerate(recipe.needed_for(recipe.outputs))
    }
    if sum(model.ByteSize() for model in models.values()) > _GRAPH_LIMIT_BYTES:
        raise ConfigError("together the graphs hold over 2 GB of constants")
    hazards.check(recipe, models)
    versions = _common_versions(models)
    merged = ModelProto(ir_version=max(_LEAST_IR_VERSION, *(m.ir_version for m in models.values())))
    merged.opset_import.extend(helper.make_opsetid(*entry) for entry in versions.items())
    merged.graph.name = "fused"
    types: dict[str, TypeProto] = {}
    for name, model in models.items():
        _add_prefix(model.graph, source_of(name, ""))
        opsets.convert(model, versions, name)
        _append(merged.graph, name, recipe.parts[name], model.graph, types)
    _add_ports(merged.graph, recipe, types)
    return protos.write(merged, folder)


def _read_part(
    name: str, file: ModelFile, params: Mapping[str, Array], weights: Path
) -> ModelProto:
    if file.ort_format:
        raise ConfigError(f"module {name!r} is in ORT format, whose graph cannot be edited")
    model = file.read()
    protos.replace_initializers(model, params, name)
    protos.move_weights_out(model, weights)
    if not model.functions:
        # A copy, since a message keeps the memory of its cleared fields.
        return ModelProto.FromString(model.SerializeToString())
    # Inlined functions cannot clash by name, or need an opset of their own.
    model = inliner.inline_local_functions(model)
    if model.functions:
        raise ConfigError(
            f"function {model.functions[0].name!r} of module {name!r} cannot be inlined"
        )
    return model


def _common_versions(models: Mapping[str, ModelProto]) -> dict[str, int]:
    versions: dict[str, int] = {}
    for model in models.values():
        own = protos.opsets_of(model)
        used = set(map(protos.domain_of, protos.nodes_in(model.graph)))
        # Exporters list domains that they never use. Our own operators need the default one.
        for domain in sorted(used | ({""} & own.keys())):
            versions[domain] = max(versions.get(domain, 1), own.get(domain, 1))
    versions.setdefault("", 14)
    return versions


def _add_prefix(root: GraphProto, prefix: str) -> None:
    """Prefixes the names of values, ONNX nodes and axes in all subgraphs, so scopes still hold."""
    for graph in protos.graphs_in(root):
        for value in (*graph.input, *graph.output, *graph.value_info):
            value.name = prefix + value.name
            for axis in _tensor_type(value.type).shape.dim:
                if axis.dim_param:
                    axis.dim_param = prefix + axis.dim_param
        for tensor in (*graph.initializer, *(each.values for each in graph.sparse_initializer)):
            tensor.name = prefix + tensor.name
        for node in graph.node:
            node.name = node.name and prefix + node.name
            # An empty name is an optional input or output left out.
            node.input[:] = [name and prefix + name for name in node.input]
            node.output[:] = [name and prefix + name for name in node.output]


def _tensor_type(kind: TypeProto) -> TypeProto.Tensor:
    if kind.HasField("optional_type"):
        return _tensor_type(kind.optional_type.elem_type)
    if kind.HasField("sequence_type"):
        return _tensor_type(kind.sequence_type.elem_type)
    return kind.tensor_type


def _without_shape(kind: TypeProto) -> TypeProto:
    bare = TypeProto()
    bare.CopyFrom(kind)
    if _tensor_type(bare).HasField("shape"):
        _tensor_type(bare).ClearField("shape")
    return bare


def _append(
    merged: GraphProto, name: str, part: Part, graph: GraphProto, types: dict[str, TypeProto]
) -> None:
    bound = {source_of(name, port): source for port, source in part.inputs.items()}
    for value in graph.input:
        if value.type.HasField("optional_type"):
            raise ConfigError(f"input {value.name!r} has an optional type")
        if source := bound.get(value.name):
            types.setdefault(source, _without_shape(value.type))
            # The optimiser removes it again.
            merged.node.append(helper.make_node("Identity", [source], [value.name]))
    merged.node.extend(graph.node)
    # An overridable initializer is replaced by its binding, or else becomes a constant.
    merged.initializer.extend(each for each in graph.initializer if each.name not in bound)
    merged.sparse_initializer.extend(
        each for each in graph.sparse_initializer if each.values.name not in bound
    )
    # Shapes are inferred afresh: a wrong annotation, harmless at the end of its own model, would
    # be folded into the next one as a constant.
    for value in graph.value_info:
        merged.value_info.append(ValueInfoProto(name=value.name, type=_without_shape(value.type)))
    types.update((value.name, _without_shape(value.type)) for value in graph.output)


def _add_ports(merged: GraphProto, recipe: Recipe, types: Mapping[str, TypeProto]) -> None:
    for source, kind in recipe.graph_signature().inputs.items():
        value = merged.input.add(name=source, type=types[source])
        if kind.shape is not None and not kind.sequence:
            element = value.type.tensor_type.elem_type
            value.type.CopyFrom(helper.make_tensor_type_proto(element, kind.shape))
    for source in recipe.outputs:
        merged.output.add(name=source, type=types[source])
    for source in recipe.shape_checks():
        name = shape_output(source)
        merged.node.append(helper.make_node("Shape", [source], [name]))
        merged.output.append(helper.make_tensor_value_info(name, TensorProto.INT64, None))
