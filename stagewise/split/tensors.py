"""Asks ONNX Runtime for the type and size of every tensor that might cross a cut."""

import re
from collections.abc import Mapping
from math import prod

import onnx_ir as ir

from ..executor.tensors.arrays import Array
from . import runtime
from .model import Model, name_of
from .sample import port_type

_TENSOR_TYPE = re.compile(r"tensor\((\w+)\)")
_STRING_BYTES = 32


def learn_tensors(model: Model, sample: Mapping[str, Array]) -> dict[ir.Value, int]:
    """The bytes, on `sample`, of each tensor that can cross a cut. Sets their types in `model`."""
    inner = [value for value, writer in model.writers.items() if writer >= 0]
    plain = _infer_types(model, inner)
    extracted = model.extract(model.inputs, inner)
    by_name = {name_of(value): value for value in extracted.graph.outputs}
    # Only the shapes come out, so that the run does not hold every tensor at once.
    extracted.graph.outputs.clear()
    extracted.graph.opset_imports.setdefault("", 13)
    for index, value in enumerate(plain):
        shape = ir.Value(name=f"stagewise.shape.{index}")
        extracted.graph.append(ir.Node("", "Shape", [by_name[name_of(value)]], outputs=[shape]))
        extracted.graph.outputs.append(shape)
    sizes = {value: sample[name_of(value)].nbytes for value in model.inputs}
    if plain:
        shapes = runtime.run(
            runtime.open_unoptimised(extracted, model.external, model.path), sample
        )
        for value, shape in zip(plain, shapes.values(), strict=True):
            assert value.dtype is not None
            width = _STRING_BYTES if value.dtype == ir.DataType.STRING else value.dtype.itemsize
            sizes[value] = int(prod(shape.tolist()) * width)
    return sizes


def _infer_types(model: Model, inner: list[ir.Value]) -> list[ir.Value]:
    """Those of `inner` that are plain tensors.

    The shapes that a file records for its inner tensors are often stale, such as a batch of 1
    from before the model was made dynamic. A runtime ignores that inside a model, but enforces
    it on an input. So only shapes that follow from the model's inputs are kept.
    """
    extracted = model.extract(model.inputs, inner)
    for node in extracted.graph:
        for value in node.outputs:
            value.shape = None
            if value.type is not None and not isinstance(value.type, ir.TensorType):
                value.type = None
    session = runtime.open_unoptimised(extracted, model.external, model.path)
    inferred = {port.name: port for port in session.get_outputs()}
    plain = []
    for value in inner:
        port = inferred[value.name]
        if not (match := _TENSOR_TYPE.fullmatch(port.type)):
            continue
        if not value.is_graph_output():
            value.type = ir.TensorType(ir.DataType[match[1].upper()])
            # The runtime gives no axes for a scalar and for an unknown rank alike.
            value.shape = ir.Shape(port.shape) if port.shape else None
        if port_type(value):
            plain.append(value)
    return plain
