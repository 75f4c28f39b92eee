"""Fills in what a configuration leaves to the model, as Triton's backends do when they load it.

Run as a program, it asks one Python model, whose imports then stay out of the importer.
"""

import json
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import onnx

from ...executor.backends.onnx import protos
from ...executor.backends.onnx.annotations import shape_of
from ...scheduler.errors import ConfigError
from ..draft import Draft
from .backend_utils import using_decoupled_model_transaction_policy
from .ports import DTYPES, Port, read_ports
from .repository import Model
from .runtimes import IrPorts
from .sequence_batching import hidden_ports
from .steps import ModelCode

# Triton's `default-max-batch-size`.
_DEFAULT_BATCH = 4
_LONGEST_S = 300


def complete(model: Model, draft: Draft) -> None:
    """Changes `model`. One whose file is elsewhere, or cannot be read, stays as it is."""
    if model.backend not in ("onnxruntime", "openvino", "python"):
        return
    try:
        path = model.file()
    except ConfigError:
        return  # A mistake only if the model is to run here, and reported then.
    try:
        if model.backend == "onnxruntime":
            _complete_onnx(model, path, draft)
        elif model.backend == "openvino":
            if not (model.inputs and model.outputs):
                ports = IrPorts(path)
                _complete_from(model, ports.inputs, ports.outputs, draft)
        elif b"auto_complete_config" in path.read_bytes():
            _complete_python(model, path)
    except ConfigError as error:
        model.why_incomplete = str(error)
        draft.lose(f"{model.name}: what the model adds to its configuration, since {error}")


def _complete_python(model: Model, path: Path) -> None:
    with tempfile.NamedTemporaryFile("r") as answer:
        command = [sys.executable, "-P", "-m", __spec__.name, str(path.absolute()), answer.name]
        try:
            ended = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_LONGEST_S
            )
        except subprocess.TimeoutExpired:
            raise ConfigError(f"auto_complete_config took over {_LONGEST_S} s") from None
        text = answer.read()
    if not text:
        cause = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ConfigError(f"auto_complete_config failed: {cause or f'status {ended.returncode}'}")
    config = json.loads(text)
    model.max_batch_size = config["max_batch_size"]
    model.inputs, model.outputs = read_ports(config, "input"), read_ports(config, "output")
    model.batches_dynamically = "dynamic_batching" in config
    model.is_decoupled = using_decoupled_model_transaction_policy(config)


def _complete_onnx(model: Model, path: Path, draft: Draft) -> None:
    is_stated = bool(model.inputs and model.outputs)
    try:
        proto = protos.parse(str(path))
    except ConfigError:
        if is_stated:
            return  # The load will say what is wrong with it.
        raise
    if not is_stated:
        with suppress(onnx.shape_inference.InferenceError):
            proto = onnx.shape_inference.infer_shapes(proto)
    hidden = {tensor.name for tensor in proto.graph.initializer}
    hidden |= hidden_ports(model)
    inputs = {each.name: _port(each) for each in proto.graph.input if each.name not in hidden}
    outputs = {each.name: _port(each) for each in proto.graph.output}
    if not model.outputs:
        outputs = {name: port for name, port in outputs.items() if name not in hidden_ports(model)}
    _complete_from(model, inputs, outputs, draft)


def _complete_from(
    model: Model, inputs: dict[str, Port], outputs: dict[str, Port], draft: Draft
) -> None:
    if not (model.inputs and model.outputs) and not model.has_sequences:
        _complete_batching(model, [*inputs.values(), *outputs.values()], draft)
    model.inputs = _complete_ports(model.inputs, inputs, model.max_batch_size > 0)
    model.outputs = _complete_ports(model.outputs, outputs, model.max_batch_size > 0)


def _port(info: onnx.ValueInfoProto) -> Port:
    if not info.type.HasField("tensor_type"):
        return Port()
    element, shape = info.type.tensor_type.elem_type, shape_of(info.type)
    name = onnx.helper.tensor_dtype_to_np_dtype(element).name if element else None
    dtype = "bytes" if element == onnx.TensorProto.STRING else name
    sizes = tuple(axis if isinstance(axis, int) and axis >= 0 else -1 for axis in shape or ())
    return Port(dtype if dtype in DTYPES.values() else None, None if shape is None else sizes)


def _complete_batching(model: Model, ports: list[Port], draft: Draft) -> None:
    if not all(port.shape and port.shape[0] == -1 for port in ports):
        return
    if model.max_batch_size > 0:
        model.batches_dynamically |= model.max_batch_size > 1
        return
    model.max_batch_size = _DEFAULT_BATCH
    if not model.batches_dynamically:
        # Nobody has said that the rows are independent, and Triton's guess can mix requests up.
        draft.lose(
            f"{model.name}: the dynamic batching that Triton turns on unasked. If its rows are "
            f"independent, add `batch: {{max_size: {_DEFAULT_BATCH}}}`"
        )


def _complete_ports(
    stated: dict[str, Port], found: dict[str, Port], batched: bool
) -> dict[str, Port]:
    if not stated:
        ports = {name: replace(port, batched=batched) for name, port in found.items()}
        # Triton has no empty `dims`.
        for name, port in ports.items():
            if port.dims == ():
                ports[name] = replace(port, shape=(*(port.shape or ()), 1), reshaped=port.shape)
        return ports
    ports = {}
    for name, port in stated.items():
        if batched and not port.batched:
            port = replace(
                port, shape=_as_batch(port.shape), reshaped=_as_batch(port.reshaped), batched=True
            )
        if found.get(name, Port()).shape == () and set(port.shape or ()) == {1}:
            port = replace(port, reshaped=())
        ports[name] = port
    return ports


def _as_batch(shape: tuple[int, ...] | None) -> tuple[int, ...] | None:
    return None if shape is None else (-1, *shape)


def _ask(path: str, answer: str) -> None:
    Path(answer).write_text(json.dumps(ModelCode(Path(path), strict=True).config))


if __name__ == "__main__":
    _ask(*sys.argv[1:])
