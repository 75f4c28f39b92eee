"""Runs models under ONNX Runtime, on one thread, and reports its refusals without a traceback."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ..executor.tensors.arrays import Data
from ..scheduler.errors import InputError

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime as ort

_ONLY_FATAL_LOGS = 4


def options(*, optimize: bool = True, mapped: bool = False) -> ort.SessionOptions:
    """With `mapped`, external weights stay in their file, at some cost in speed."""
    settings = ort.SessionOptions()
    settings.intra_op_num_threads = 1
    settings.log_severity_level = _ONLY_FATAL_LOGS
    if not optimize:
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if mapped:
        settings.add_session_config_entry("session.disable_prepacking", "1")
    return settings


def open_session(
    source: Path | bytes, settings: ort.SessionOptions, label: object
) -> ort.InferenceSession:
    try:
        return ort.InferenceSession(
            source, settings, providers=["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception as error:  # The runtime's errors have no base class of their own.
        raise InputError(f"ONNX Runtime cannot load {label}: {str(error).strip()}") from None


def open_unoptimised(
    model: ir.Model, external: Sequence[ir.ExternalTensor], label: object
) -> ort.InferenceSession:
    """An unoptimised ONNX session of a model that is held in memory."""
    settings = options(optimize=False, mapped=True)
    if external:
        settings.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(external[0].base_dir)
        )
    return open_session(ir.to_proto(model).SerializeToString(), settings, label)


def run(session: ort.InferenceSession, tensors: Mapping[str, Data]) -> dict[str, Any]:
    """All outputs by name. `tensors` may hold more than the ONNX session needs."""
    feed = {port.name: tensors[port.name] for port in session.get_inputs()}
    names = [port.name for port in session.get_outputs()]
    try:
        return dict(zip(names, session.run(names, feed), strict=True))
    except Exception as error:
        raise InputError(
            f"the model fails on the sample request: {str(error).strip()}\n"
            "give the inputs' shapes with --shape, or a real request with --sample"
        ) from None
