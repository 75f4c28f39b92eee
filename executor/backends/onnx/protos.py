"""Reads, walks, edits and writes ONNX graphs. Imported late, since a cached load needs none."""

import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, NodeProto, StringStringEntryProto, TensorProto

from ....scheduler.errors import ConfigError, InputError
from ....scheduler.linking.report import listing
from ....scheduler.signature import TensorType, suggestion
from ...tensors.arrays import Array, conform

# Shape inference reads small tensors, and cannot when they are external.
LARGE_TENSOR_BYTES = 16 * 1024
_ALIGNMENT = 4096
_LISTED_NAMES = 20


def parse(path: str, data: bytes | None = None, shown: str = "") -> ModelProto:
    model = ModelProto()
    try:
        model.ParseFromString(Path(path).read_bytes() if data is None else data)
    except DecodeError:
        model.Clear()
    except OSError as error:
        raise ConfigError(f"cannot read model {path}: {error.strerror}") from None
    if not model.HasField("graph"):
        raise ConfigError(f"model {shown or path} is corrupt, cut short, or not an ONNX file")
    return model


def subgraphs_of(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def graphs_in(graph: GraphProto) -> Iterator[GraphProto]:
    """The graph, and its subgraphs at any depth."""
    yield graph
    for node in graph.node:
        for subgraph in subgraphs_of(node):
            yield from graphs_in(subgraph)


def nodes_in(graph: GraphProto) -> Iterator[NodeProto]:
    return (node for each in graphs_in(graph) for node in each.node)


def attribute_of(node: NodeProto, name: str, default: Any = None) -> Any:
    found = (onnx.helper.get_attribute_value(a) for a in node.attribute if a.name == name)
    return next(found, default)


def domain_of(entry: NodeProto | onnx.OperatorSetIdProto) -> str:
    """Empty for the standard domain, which has two names."""
    return "" if entry.domain == "ai.onnx" else entry.domain


def opsets_of(model: ModelProto) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in model.opset_import}


def tensors_in(model: ModelProto) -> Iterator[TensorProto]:
    nodes = [node for function in model.functions for node in function.node]
    roots = [model.graph, *(subgraph for node in nodes for subgraph in subgraphs_of(node))]
    for graph in (graph for root in roots for graph in graphs_in(root)):
        yield from graph.initializer
        for sparse in graph.sparse_initializer:
            yield from (sparse.values, sparse.indices)
        nodes.extend(graph.node)
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t
        yield from attribute.tensors


def location_entries(model: ModelProto) -> Iterator[StringStringEntryProto]:
    for tensor in tensors_in(model):
        if tensor.data_location == TensorProto.EXTERNAL:
            yield from (entry for entry in tensor.external_data if entry.key == "location")


def move_weights_out(model: ModelProto, path: Path) -> None:
    """Moves large inline initializers to the file `path`, since a graph must stay under 2 GB."""
    with open(path, "wb") as file:
        for tensor in (each for graph in graphs_in(model.graph) for each in graph.initializer):
            if len(data := tensor.raw_data) >= LARGE_TENSOR_BYTES:
                offset = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
                file.write(data)
                onnx.external_data_helper.set_external_data(tensor, str(path), offset, len(data))
                tensor.ClearField("raw_data")


def write(model: ModelProto, folder: Path) -> Path:
    """Writes a model whose external files are named by absolute path, and gathers them beside it.

    ONNX Runtime reads weights from no other folder.
    """
    names: dict[str, str] = {}
    for entry in location_entries(model):
        if entry.value not in names:
            names[entry.value] = name = f"linked-{len(names)}.bin"
            try:
                os.link(os.path.realpath(entry.value), folder / name)
            except OSError:
                shutil.copyfile(entry.value, folder / name)
        entry.value = names[entry.value]
    path = folder / "draft.onnx"
    path.write_bytes(model.SerializeToString())
    return path


def replace_initializers(model: ModelProto, params: Mapping[str, Array], module: str) -> None:
    """Raises InputError for a name, dtype or shape that the model does not have."""
    if not params:
        return
    tensors: dict[str, list[TensorProto]] = {}
    for graph in graphs_in(model.graph):
        for tensor in graph.initializer:
            tensors.setdefault(tensor.name, []).append(tensor)
    for name, value in params.items():
        if name not in tensors:
            shown, listed = name[:200], listing(tensors, most=_LISTED_NAMES)
            text = f"module {module!r} has no initializer {shown!r}; it has: {listed}"
            raise InputError(text + suggestion(shown, tensors))
        for tensor in tensors[name]:
            port = TensorType(_dtype_of(tensor), tuple(tensor.dims), sequence=False)
            array = conform(value, port, f"initializer {name!r} of module {module!r}")
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.asarray(array), name))


def _dtype_of(tensor: TensorProto) -> str:
    if tensor.data_type == TensorProto.STRING:
        return "string"
    return str(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).name)
