"""Small ONNX models for tests. Each builder writes `path` and returns it."""

from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET = 18


def element_type(dtype):
    if dtype == "string":
        return onnx.TensorProto.STRING
    return helper.np_dtype_to_tensor_dtype(np.dtype(getattr(ml_dtypes, str(dtype), dtype)))


def port(name, dtype="float32", shape=None):
    """A tensor input or output. `shape=None` is any rank; a string is a variable axis."""
    return helper.make_tensor_value_info(name, element_type(dtype), shape)


def save_model(path, nodes, inputs, outputs, weights=None, *, opset=OPSET, external=False):
    """`weights` maps initializer names to arrays; `external` puts them in PATH.data."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    tensors = [numpy_helper.from_array(np.asarray(v), k) for k, v in (weights or {}).items()]
    graph = helper.make_graph(nodes, path.stem, inputs, outputs, tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    if external:
        path.with_name(f"{path.name}.data").unlink(missing_ok=True)
    onnx.save(
        model, path, save_as_external_data=external, location=f"{path.name}.data", size_threshold=0
    )
    return path


def text_model(path, text):
    """A model written in ONNX's text syntax: `g (float[n] x) => (float[n] y) { y = Neg(x) }`."""
    if not text.lstrip().startswith("<"):
        text = f'<ir_version: 10, opset_import: ["" : {OPSET}]>\n{text}'
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(onnx.parser.parse_model(text), path)
    return Path(path)


def unary_model(path, op="Identity", *, dtype="float32", shape=None, input="x", output="y", **save):
    """y = op(x)"""
    ports = [port(input, dtype, shape)], [port(output, dtype, shape)]
    return save_model(path, [helper.make_node(op, [input], [output])], *ports, **save)


def binary_model(path, op="Add", *, dtype="float32", shape=None, **save):
    """y = op(a, b)"""
    ports = [port("a", dtype, shape), port("b", dtype, shape)], [port("y", dtype, shape)]
    return save_model(path, [helper.make_node(op, ["a", "b"], ["y"])], *ports, **save)


def add_model(path, value=1.0, *, op="Add", dtype="float32", shape=None, **save):
    """y = x + w, where the initializer `w` holds `value` (a scalar, unless `value` is an array)."""
    ports = [port("x", dtype, shape)], [port("y", dtype, shape)]
    nodes = [helper.make_node(op, ["x", "w"], ["y"])]
    return save_model(path, nodes, *ports, {"w": np.asarray(value, dtype)}, **save)


def matmul_model(path, weights, **save):
    """y = x @ w, for x of shape [n, rows of w]."""
    rows, columns = weights.shape
    ports = [port("x", weights.dtype, ["n", rows])], [port("y", weights.dtype, ["n", columns])]
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    return save_model(path, nodes, *ports, {"w": weights}, **save)


def lookup_model(path, table=(10.0, 20.0, 30.0), **save):
    """y = w[x], for int64 x of shape [n]. It fails at run time on an index out of range."""
    ports = [port("x", "int64", ["n"])], [port("y", "float32", ["n"])]
    nodes = [helper.make_node("Gather", ["w", "x"], ["y"])]
    return save_model(path, nodes, *ports, {"w": np.asarray(table, np.float32)}, **save)
