"""A model as a list of ONNX nodes that can be cut, and the parts that are made from it.

Only nodes that depend on a request are in the list. Weights, and whatever is computed from weights
alone, are copied into each part that needs them and never cross a cut.
"""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import onnx_ir as ir
from google.protobuf.message import DecodeError

from ..scheduler.errors import InputError

# Two copies of one of these operators would give different results.
_RANDOM_OPS = {
    "Bernoulli",
    "Dropout",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}
_STANDARD_DOMAINS = ("", "ai.onnx", "com.microsoft")
# Shape inference reads small tensors, and cannot if they are external.
_SMALLEST_EXTERNAL_BYTES = 1024


class Model:
    """An ONNX model, indexed for cutting."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.whole = _load(path)
        graph = self.whole.graph
        self.inputs = [value for value in graph.inputs if not value.is_initializer()]
        self.outputs = list(graph.outputs)
        self._reads = {node: _outer_values(node, graph) for node in graph}
        self._order = {node: index for index, node in enumerate(graph)}
        # The position in `nodes` of each tensor's writer; -1 for an input.
        self.writers: dict[ir.Value, int] = dict.fromkeys(self.inputs, -1)
        self.readers: dict[ir.Value, list[int]] = {value: [] for value in self.inputs}
        self.nodes: list[ir.Node] = []
        for node in self.ancestors(self.outputs):
            if varying := [value for value in self._reads[node] if value in self.writers]:
                for value in varying:
                    self.readers[value].append(len(self.nodes))
            elif _is_repeatable(node):
                continue
            for value in filter(name_of, node.outputs):
                self.writers[value], self.readers[value] = len(self.nodes), []
            self.nodes.append(node)
        for value in self.writers.keys() & self.outputs:
            self.readers[value].append(len(self.nodes))
        self.external = _external_tensors(self.whole)

    def ancestors(
        self, values: Iterable[ir.Value], given: Collection[ir.Value] = ()
    ) -> list[ir.Node]:
        """The nodes that compute `values` from `given`, in order."""
        found: set[ir.Node] = set()
        pending = list(values)
        while pending:
            value = pending.pop()
            if value not in given and (node := value.producer()) is not None and node not in found:
                found.add(node)
                pending += self._reads[node]
        return sorted(found, key=self._order.__getitem__)

    def ports(self, positions: Collection[int]) -> tuple[list[ir.Value], list[ir.Value]]:
        """What the part made of these positions reads from others, and writes for them."""
        inside = set(positions)
        inputs, outputs = [], []
        for value, readers in self.readers.items():
            if self.writers[value] not in inside:
                if not inside.isdisjoint(readers):
                    inputs.append(value)
            elif not inside.issuperset(readers):
                outputs.append(value)
        if len(self.nodes) - 1 in inside:
            outputs += [value for value in dict.fromkeys(self.outputs) if value not in self.writers]
        return inputs, outputs

    def extract(self, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> ir.Model:
        """A model of its own, which shares the whole's weights."""
        whole, graph = self.whole, self.whole.graph
        nodes = self.ancestors(outputs, given=set(inputs))
        used = {*outputs, *(value for node in nodes for value in self._reads[node])}
        weights = [value for value in graph.initializers.values() if value in used]
        view = ir.GraphView(
            [*inputs, *(value for value in weights if value.is_graph_input())],
            outputs,
            nodes=nodes,
            initializers=weights,
            opset_imports=graph.opset_imports,
            name=graph.name or "part",
        )
        return ir.Model(
            view.clone(),
            ir_version=whole.ir_version,
            producer_name="stagewise",
            functions=[function.clone() for function in whole.functions.values()],
            metadata_props=dict(whole.metadata_props),
        )

    def save(self, part: ir.Model, path: Path) -> None:
        """External weights are copied from file to file, and never held in memory."""
        data = f"{path.name}.data" if _external_tensors(part) else None
        try:
            ir.save(
                part,
                path,
                external_data=data,
                size_threshold_bytes=_SMALLEST_EXTERNAL_BYTES,
                # So that a runtime can map them.
                alignment=65536,
            )
        except ValueError as error:
            raise InputError(f"cannot copy the weights of {self.path}: {error}") from None


def name_of(value: ir.Value) -> str:
    return value.name or ""


def _load(path: Path) -> ir.Model:
    try:
        model = ir.load(path.absolute(), format="protobuf")
        model.graph.sort()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (DecodeError, ValueError, ir.serde.SerdeError) as error:
        raise InputError(f"{path} is not an ONNX model: {error}") from None
    if not model.graph.outputs:
        raise InputError(f"{path} is not an ONNX model: it has no outputs")
    _follow_links(model, path)
    return model


def _follow_links(model: ir.Model, path: Path) -> None:
    """A model hub's cache links a model and its weights to files that lie side by side."""
    home = path.resolve().parent
    for graph in model.graphs():
        for value in graph.initializers.values():
            if isinstance(old := value.const_value, ir.ExternalTensor):
                real = Path(os.path.realpath(old.path))
                if real.is_relative_to(home):
                    value.const_value = ir.ExternalTensor(
                        str(real.relative_to(home)),
                        old.offset,
                        old.length,
                        old.dtype,
                        shape=old.shape,
                        name=old.name,
                        base_dir=home,
                    )


def _external_tensors(model: ir.Model) -> list[ir.ExternalTensor]:
    tensors = [
        value.const_value for graph in model.graphs() for value in graph.initializers.values()
    ]
    for node in model.graph.all_nodes():
        tensors += [attribute.value for attribute in node.attributes.values()]
    return [tensor for tensor in tensors if isinstance(tensor, ir.ExternalTensor)]


def _with_inner_nodes(node: ir.Node) -> Iterator[ir.Node]:
    return ir.traversal.RecursiveGraphIterator(ir.GraphView([], [], nodes=[node]))


def _outer_values(node: ir.Node, graph: ir.Graph) -> list[ir.Value]:
    """What a node reads from `graph`, including what the bodies of an If or a Loop do."""
    values = (value for inner in _with_inner_nodes(node) for value in inner.inputs)
    return list(dict.fromkeys(v for v in values if v is not None and v.graph is graph))


def _is_repeatable(node: ir.Node) -> bool:
    return all(
        inner.domain in _STANDARD_DOMAINS and inner.op_type not in _RANDOM_OPS
        for inner in _with_inner_nodes(node)
    )
