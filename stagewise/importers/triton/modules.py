"""Decides how one Triton model runs here: its module kind, its worker and its batching."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...executor.config.writer import Verbatim
from ...output_folder import path_from
from ...scheduler.errors import ConfigError
from ...scheduler.graph import Limits
from ..draft import Draft
from . import steps
from .fit import missing_features
from .pbtxt import Message
from .repository import Model
from .runtimes import IrPorts, positions

ADDRESS_VARIABLE = "TRITON_ADDRESS"
ADAPTER = f"{steps.__name__}:{steps.PythonStep.__name__}"
DECOUPLED_ADAPTER = f"{steps.__name__}:{steps.DecoupledStep.__name__}"
# The module kind of each backend that runs a model file.
MODEL_KINDS = {"onnxruntime": "onnx", "openvino": "openvino", "pytorch": "torch"}
_THREAD_PARAMETERS = (
    "intra_op_thread_count",
    "INTRA_OP_THREAD_COUNT",
    "INFERENCE_NUM_THREADS",
    "CPU_THREADS_NUM",
)
_MICROSECONDS_PER_MS = 1000
# Calls of a decoupled model only wait for its responses, so every admitted request may have one.
_WAITING_CALLS = Limits().max_requests


@dataclass
class Template:
    """What every module made from one version of a model has in common."""

    kind: str
    # The kind's own keys, and `batch`.
    keys: dict[str, Any]
    worker: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)
    # The outputs of a nested ensemble that may be absent, or have another type than it declares.
    straying: set[str] = field(default_factory=set)
    # Its outputs are streams; it, or a model inside it, uses sequence batching.
    is_decoupled: bool = False
    has_sequences: bool = False
    # The module's names for ports, where they are not the configuration's.
    input_names: dict[str, str] = field(default_factory=dict)
    output_names: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Choices:
    # Where Triton serves the models that stay on it. None reads it from the environment.
    address: str | None = None
    python_is_remote: bool = False


def make_template(
    model: Model, wanted: int, folder: Path, choices: Choices, draft: Draft
) -> Template:
    """`wanted` is the step's `model_version`, and `folder` holds the pipeline file."""
    if reason := _why_remote(model, wanted, choices):
        template = _remote(model, wanted, reason, choices, draft)
    else:
        template = _local(model, wanted, folder, draft)
    template.is_decoupled = model.is_decoupled
    template.has_sequences = model.has_sequences
    if template.has_sequences and template.kind != "onnx":
        template.keys["stateful"] = "session"
    return template


def _local(model: Model, wanted: int, folder: Path, draft: Draft) -> Template:
    if model.has_sequences and model.max_batch_size > 1:
        draft.lose(f"{model.name}: batches across sequences; a call has one request")
    path = model.file(wanted)
    draft.sources.append(path)
    worker = _worker(model, draft)
    if model.backend == "python":
        _list_python_losses(model, draft)
        keys: dict[str, Any] = {"python": ADAPTER, "files": {"model": path_from(folder, path)}}
        if model.is_decoupled:
            keys |= {"python": DECOUPLED_ADAPTER, "concurrency": _WAITING_CALLS}
        # Triton gives each Python model processes of its own, and such code may rely on that.
        return Template("python", keys, worker or {})
    if threads := _threads(model, draft):
        worker = (worker or {}) | {"threads": threads}
    kind = MODEL_KINDS[model.backend]
    template = Template(kind, {kind: path_from(folder, path)} | _batch(model), worker)
    if kind == "torch":
        inputs = positions(model.inputs)
        template.keys["options"] = {"inputs": sorted(inputs, key=inputs.__getitem__)}
        template.output_names = {name: str(at) for name, at in positions(model.outputs).items()}
    elif kind == "openvino":
        with suppress(ConfigError):  # The load will say what is wrong.
            ports = IrPorts(path)
            template.input_names, template.output_names = ports.input_names, ports.output_names
    return template


def _why_remote(model: Model, wanted: int, choices: Choices) -> str | None:
    config = model.config
    if model.backend not in (*MODEL_KINDS, "python"):
        return f"its backend is {model.backend}"
    ragged = any(port.get("allow_ragged_batch", False) for port in config.all("input", Message))
    if "batch_input" in config or "batch_output" in config or ragged:
        return "it takes ragged batches"
    if config.child("sequence_batching").get("iterative_sequence", False):
        return "it uses iterative_sequence"
    if "model_operations" in config:
        return "it has custom operators"
    if model.backend != "python":
        if model.is_decoupled:
            return "it is decoupled"
        return None if model.backend == "onnxruntime" else _why_not_its_kind(model, wanted)
    if choices.python_is_remote:
        return "--python remote was given"
    if "EXECUTION_ENV_PATH" in _parameters(model):
        return "it has a Python environment of its own"
    if any(group.get("kind", "") == "KIND_GPU" for group in config.all("instance_group", Message)):
        return "it is a Python model on a GPU"
    missing = missing_features(
        model.file(wanted), decoupled=model.is_decoupled, sequence=model.has_sequences
    )
    return f"the adapter lacks {', '.join(missing)}" if missing else None


def _why_not_its_kind(model: Model, wanted: int) -> str | None:
    """For the PyTorch and OpenVINO backends."""
    if model.has_sequences:
        return f"it uses sequence_batching on the {model.backend} backend"
    if model.config.get("runtime", "").endswith(".py"):
        return "its runtime is Python code"
    parameters = _parameters(model)
    for key in ("CPU_EXTENSION_PATH", "RESHAPE_IO_LAYERS", "ENABLE_BATCH_PADDING"):
        if parameters.get(key, "NO").upper() != "NO":
            return f"it sets {key}"
    try:
        path = model.file(wanted)
    except ConfigError:
        return "it has no TorchScript or IR file here"
    if model.backend == "pytorch":
        return "it is compiled ahead of time" if path.suffix == ".pt2" else None
    if path.suffix != ".xml":
        return "its file is no IR model"
    with suppress(ConfigError):  # The load will say what is wrong.
        ports = IrPorts(path)
        if ports.keeps_state:
            return "it keeps state between calls"
        fixed = any(port.shape and port.shape[0] != -1 for port in ports.inputs.values())
        if fixed and model.max_batch_size > 1:
            return "it takes batches, and its file has a fixed size on axis 0"
    return None


def _remote(model: Model, wanted: int, reason: str, choices: Choices, draft: Draft) -> Template:
    address = choices.address or Verbatim(f"${{{ADDRESS_VARIABLE}}}")
    draft.lose(f"{model.name}: stays on Triton, at {address}, because {reason}")
    # Triton goes on applying all of it.
    model.config.dismiss(*model.config.fields)
    target: dict[str, Any] = {"target": address, "model": model.name}
    if model.is_decoupled:
        target["decoupled"] = True
    if wanted != -1:
        target["version"] = str(wanted)
    return Template("remote", {"remote": target}, notes=[f"REMOTE: {reason}."])


def _worker(model: Model, draft: Draft) -> dict[str, Any] | None:
    """A worker has one device, so the first device named stands for all."""
    replicas: dict[str, int] = {}
    for group in model.config.all("instance_group", Message):
        group.dismiss("name")
        kind, gpus = group.get("kind", "KIND_AUTO"), group.all("gpus", int)
        devices = [f"cuda:{gpu}" for gpu in gpus] or ["cuda:0" if kind == "KIND_GPU" else "cpu"]
        if kind == "KIND_GPU" and not gpus:
            draft.lose(f"{model.name}: instances on every GPU; they are now on cuda:0")
        elif kind != "KIND_CPU" and not gpus:
            draft.lose(f"{model.name}: {kind} may have chosen a GPU; it now runs on the CPU")
        # Triton's own default for this backend on a CPU.
        usual = 2 if kind == "KIND_CPU" and model.backend == "onnxruntime" else 1
        for device in devices:
            replicas[device] = replicas.get(device, 0) + (max(group.get("count", 0), 0) or usual)
    if not replicas:
        return None
    (device, count), *others = replicas.items()
    for other, lost in others:
        draft.lose(f"{model.name}: its {lost} instance(s) on {other}; a worker has one device")
    return {"replicas": count} | ({} if device == "cpu" else {"device": device})


def _batch(model: Model) -> dict[str, Any]:
    if not model.batches_dynamically or model.max_batch_size < 1:
        return {}
    batch: dict[str, float] = {"max_size": model.max_batch_size}
    if delay := model.config.child("dynamic_batching").get("max_queue_delay_microseconds", 0):
        whole, rest = divmod(delay, _MICROSECONDS_PER_MS)
        batch["max_wait_ms"] = delay / _MICROSECONDS_PER_MS if rest else whole
    return {"batch": batch}


def _parameters(model: Model) -> dict[str, str]:
    return {
        entry.get("key", ""): entry.child("value").get("string_value", "")
        for entry in model.config.all("parameters", Message)
    }


def _threads(model: Model, draft: Draft) -> int:
    threads = 0
    for key, value in _parameters(model).items():
        if key in _THREAD_PARAMETERS and value.isdecimal():
            threads = int(value)
        else:
            draft.lose(f"{model.name}: parameter {key} = {value}")
    return threads


def _list_python_losses(model: Model, draft: Draft) -> None:
    # The adapter hands these to the model.
    model.config.dismiss("parameters", "dynamic_batching")
    if model.has_sequences and "oldest" not in model.config.child("sequence_batching"):
        draft.lose(
            f"{model.name}: the direct strategy's fixed slots. Each live sequence has a model "
            "object of its own, and these share global variables; `limits.max_sessions` bounds them"
        )
    if model.batches_dynamically and model.is_decoupled:
        draft.lose(f"{model.name}: dynamic_batching; execute gets one request a call")
    elif model.batches_dynamically:
        # Joining rows would break the many models that read row 0 of each request.
        draft.lose(
            f"{model.name}: dynamic_batching; execute gets one request a call. If it handles any "
            f"number of rows, add `batch: {{max_size: {model.max_batch_size}}}`"
        )
