"""Runs models under ONNX Runtime, on one thread, and reports its refusals without a traceback."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ..executor.backends.onnx import runtime
from ..executor.backends.onnx.settings import read_settings
from ..executor.tensors.arrays import Data
from ..scheduler.errors import ConfigError, InputError

# External weights stay in their file, at some cost in speed.
MAPPED = {"session.disable_prepacking": "1"}
UNOPTIMISED = {"graph_optimization_level": "ORT_DISABLE_ALL"}


def open_session(
    source: Path | bytes, options: Mapping[str, object], label: object
) -> runtime.OnnxSession:
    """`options` are as under a module's `options.session`."""
    try:
        return runtime.open_session(source, read_settings({"session": options}), threads=1)
    except ConfigError as error:
        raise InputError(f"ONNX Runtime cannot load {label}: {error}") from None


def open_unoptimised(
    model: ir.Model, external: Sequence[ir.ExternalTensor], label: object
) -> runtime.OnnxSession:
    """An unoptimised ONNX session of a model that is held in memory."""
    options = MAPPED | UNOPTIMISED
    if external:
        options["session.model_external_initializers_file_folder_path"] = str(external[0].base_dir)
    return open_session(ir.to_proto(model).SerializeToString(), options, label)


def run(session: runtime.OnnxSession, tensors: Mapping[str, Data]) -> dict[str, Any]:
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
