"""Runs ONNX models."""

import os
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from ....scheduler.errors import ConfigError
from ....scheduler.graph import ModuleSpec
from ....scheduler.signature import Signature, TensorType
from ...arrays import Data
from ...files import resolve_file
from ..base import Backend, Call, Instance, Resources


class OnnxBackend(Backend):
    def locate(self, spec: ModuleSpec) -> ModuleSpec:
        return replace(spec, target=resolve_file(spec.target, spec.folder))

    def inspect(self, spec: ModuleSpec, resources: Resources) -> Signature:
        session = _open(spec, resources)
        return Signature(
            {port.name: _type(port) for port in session.get_inputs()},
            {port.name: _type(port) for port in session.get_outputs()},
            accepts_params=True,
        )

    def load(self, spec: ModuleSpec, signature: Signature, resources: Resources) -> Instance:
        return OnnxInstance(_open(spec, resources))


class OnnxInstance(Instance):
    def __init__(self, session: Any) -> None:
        self._session = session

    def run(self, inputs: Mapping[str, Data], call: Call) -> Mapping[str, Any]:
        return dict(zip(call.outputs, self._session.run(call.outputs, dict(inputs)), strict=False))


def _type(port: Any) -> TensorType:
    dtype = port.type.removeprefix("tensor(").removesuffix(")")
    dtype = {"float": "float32", "double": "float64"}.get(dtype, dtype)
    return TensorType(dtype, tuple(-1 if axis is None else axis for axis in port.shape), False)


def _open(spec: ModuleSpec, resources: Resources) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = resources.threads
    try:
        return onnxruntime.InferenceSession(spec.target, options, ["CPUExecutionProvider"])
    except Exception as error:
        raise ConfigError(f"cannot load {spec.target}: {error}") from None
