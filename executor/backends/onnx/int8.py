"""Rewrites a graph's dense layers to multiply 8-bit integers.

Each column of weights has its own scale, and so has each row of an input, found as it runs. So it
needs no calibration, and a row's result does not depend on the others in its batch.
"""

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ...system.budget import describe_cpu
from ...tensors.arrays import Array
from .protos import attribute_of, graphs_in, nodes_in, opsets_of
from .settings import OPENVINO

_DOMAIN = "com.microsoft"
# The first in which an axis may count from the end.
_LEAST_OPSET = 11


def dense_layers(model: ModelProto) -> Iterator[tuple[NodeProto, TensorProto]]:
    """Each product with a constant float32 matrix, outside subgraphs, and that matrix."""
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {n.output[0]: n.attribute[0].t for n in graph.node if n.op_type == "Constant"}
    for port in graph.input:
        constants.pop(port.name, None)
    for node in graph.node if opsets_of(model).get("", 0) >= _LEAST_OPSET else ():
        if node.op_type in ("MatMul", "Gemm") and not node.domain:
            weights = constants.get(node.input[1])
            if (
                weights is not None
                and (weights.data_type, len(weights.dims)) == (TensorProto.FLOAT, 2)
                and 0 not in weights.dims
                and attribute_of(node, "alpha", 1) == attribute_of(node, "beta", 1) == 1
                and not attribute_of(node, "transA")
            ):
                yield node, weights


def quantize(model: ModelProto, engine: str) -> None:
    """External weights must be named by absolute path."""
    graph, layers = model.graph, {node.output[0]: w for node, w in dense_layers(model)}
    # Without VNNI, x86 adds pairs of products in 16 bits, which 8-bit weights can overflow.
    cpu = " ".join(describe_cpu())
    most = 63 if "avx" in cpu and "vnni" not in cpu else 127
    writer = _Writer(model)
    for node in graph.node:
        if not node.output or node.output[0] not in layers:
            writer.nodes.append(node)
            continue
        weights = _read(layers[node.output[0]])
        weights = weights.T if attribute_of(node, "transB") else weights
        scales = np.maximum(np.abs(weights).max(0) / most, np.finfo(np.float32).tiny)
        multiply = writer.for_openvino if engine == OPENVINO else writer.for_onnx_runtime
        result = multiply(node.input[0], np.rint(weights / scales).astype(np.int8), scales)
        if any(node.input[2:]):
            writer.add("Add", result, node.input[2])
        writer.nodes[-1].output[0] = node.output[0]
    nodes = [NodeProto.FromString(node.SerializeToString()) for node in writer.nodes]
    del graph.node[:]
    graph.node.extend(nodes)
    read = {name for node in nodes_in(graph) for name in node.input}
    read.update(port.name for g in graphs_in(graph) for port in (*g.input, *g.output))
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in read:
            del graph.initializer[index]
    if all(each.domain != _DOMAIN for each in model.opset_import):
        model.opset_import.add(domain=_DOMAIN, version=1)
    # Older models must list each initializer as an input.
    model.ir_version = max(model.ir_version, 4)


class _Writer:
    def __init__(self, model: ModelProto) -> None:
        self.nodes: list[NodeProto] = []
        self._model = model
        # Layers that read one value share its integers and scales.
        self._rounded: dict[str, tuple[str, str]] = {}

    def add(self, operator: str, *inputs: str | Array, **attributes: Any) -> str:
        name, names = f".int8.{len(self.nodes)}", []
        for index, value in enumerate(inputs):
            names.append(value if isinstance(value, str) else f"{name}.{index}")
            if not isinstance(value, str):
                self._model.graph.initializer.append(numpy_helper.from_array(value, names[-1]))
        self.nodes.append(helper.make_node(operator, names, [name], **attributes))
        return name

    def for_openvino(self, x: str, weights: Array, scales: Array) -> str:
        """It sees that these weights are integers, and then rounds the input itself."""
        floats = self.add("Cast", np.ascontiguousarray(weights.T), to=TensorProto.FLOAT)
        scaled = self.add("Mul", floats, scales[:, None])
        return self.add("MatMul", x, self.add("Transpose", scaled, perm=[1, 0]))

    def for_onnx_runtime(self, x: str, weights: Array, scales: Array) -> str:
        one, zero = np.array(1, np.float32), np.array(128, np.uint8)
        if x not in self._rounded:
            if opsets_of(self._model)[""] >= 18:
                largest = self.add("ReduceMax", self.add("Abs", x), np.array([-1]))
            else:
                largest = self.add("ReduceMax", self.add("Abs", x), axes=[-1])
            scale = self.add("Add", self.add("Div", largest, one * 127), one * np.float32(1e-30))
            rounded = self.add("QuantizeLinear", self.add("Div", x, scale), one, zero)
            self._rounded[x] = rounded, scale
        rounded, scale = self._rounded[x]
        operands = rounded, weights, one, scales, zero
        return self.add("Mul", self.add("MatMulIntegerToFloat", *operands, domain=_DOMAIN), scale)


def _read(tensor: TensorProto) -> Array:
    if tensor.data_location != TensorProto.EXTERNAL:
        return numpy_helper.to_array(tensor)
    where = {entry.key: entry.value for entry in tensor.external_data}
    count, offset = prod(tensor.dims), int(where.get("offset", 0))
    return np.fromfile(where["location"], np.float32, count, offset=offset).reshape(tensor.dims)
