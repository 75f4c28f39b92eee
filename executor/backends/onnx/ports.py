"""Reads a signature from a model, and refines it with what the pipeline file declares."""

import re
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from ....scheduler.signature import DTYPES, Signature, TensorType
from .model_file import ModelFile
from .runtime import OnnxSession

_TYPE = re.compile(r"(?:optional\()?(?P<sequence>seq\()?tensor\((?P<element>\w+)\)+")
_NUMPY_NAMES = {"float": "float32", "double": "float64"}


def read_signature(session: OnnxSession, file: ModelFile) -> Signature:
    """Refused ports stay listed, so that indexes hold and a required input stays required."""
    refused: dict[str, str] = {}

    def read(ports: list[Any], *, have_defaults: bool = False) -> dict[str, TensorType]:
        types = {}
        for port in ports:
            if isinstance(kind := port_type(port), str):
                refused[port.name], kind = kind, TensorType()
            optional = have_defaults or port.type.startswith("optional")
            types[port.name] = replace(kind, optional=optional)
        return types

    inputs = read(session.get_inputs())
    inputs |= read(session.get_overridable_initializers(), have_defaults=True)
    outputs = read(session.get_outputs())
    signature = Signature(inputs, outputs, refused | unreturnable_bfloat16(inputs, outputs))
    return signature if file.ort_format else _with_graph_facts(signature, file)


def port_type(port: Any) -> TensorType | str:
    """The type of an ONNX session's input or output, or why it cannot carry a tensor."""
    match = _TYPE.fullmatch(port.type)
    if not match:
        hint = "; export the model without ZipMap" if "seq(map" in port.type else ""
        return f"it is {port.type}, and modules pass only tensors and sequences of them{hint}"
    dtype = _NUMPY_NAMES.get(match["element"], match["element"])
    sequence = bool(match["sequence"])
    if dtype not in DTYPES or dtype.startswith("complex") or (sequence and dtype == "bfloat16"):
        return f"it is {port.type}, which ONNX Runtime cannot exchange with NumPy"
    # ONNX Runtime gives [] for a scalar and for an unknown rank alike.
    shape = tuple(max(axis, -1) if isinstance(axis, int) else axis or -1 for axis in port.shape)
    return TensorType(dtype, shape or None, sequence)


def unreturnable_bfloat16(
    inputs: Mapping[str, TensorType], outputs: Mapping[str, TensorType]
) -> dict[str, str]:
    """ONNX Runtime cannot return bfloat16 from a call that has strings or sequences."""
    if not any(kind.dtype == "string" for kind in inputs.values()) and not any(
        kind.sequence for kind in (*inputs.values(), *outputs.values())
    ):
        return {}
    reason = "it is bfloat16, which ONNX Runtime cannot return beside string inputs or sequences"
    return {name: reason for name, kind in outputs.items() if kind.dtype == "bfloat16"}


def _with_graph_facts(signature: Signature, file: ModelFile) -> Signature:
    from .annotations import derive_output_shapes, reconcile, shape_of
    from .protos import graphs_in

    model = file.read()
    scalar_inputs = {port.name for port in model.graph.input if shape_of(port.type) == ()}
    scalar_outputs = {port.name for port in model.graph.output if shape_of(port.type) == ()}
    accepts_params = any(graph.initializer for graph in graphs_in(model.graph))
    derived = derive_output_shapes(model)
    inputs = {
        name: replace(kind, shape=()) if name in scalar_inputs else kind
        for name, kind in signature.inputs.items()
    }
    input_axes = {axis for kind in inputs.values() for axis in kind.shape or ()}
    outputs = {}
    for name, kind in signature.outputs.items():
        annotated = () if name in scalar_outputs else kind.shape
        outputs[name] = replace(kind, shape=reconcile(annotated, derived.get(name), input_axes))
    return Signature(inputs, outputs, signature.refused, accepts_params)
