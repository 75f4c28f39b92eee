"""Opens ONNX sessions. The only file that imports ONNX Runtime, and only when first needed."""

import os
import re
import secrets
import sys
import threading
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any

from ....scheduler.errors import ConfigError
from ....scheduler.signature import suggestion
from ...system.budget import describe_cpu
from ...system.telemetry import switch_off_telemetry
from .builds import clash
from .session_keys import ATTRIBUTES
from .settings import NVIDIA, Settings

# An onnxruntime.InferenceSession. The library ships no types.
OnnxSession = Any

_DEFAULT_ENTRIES = {
    # A pool that spins while it waits takes the core of the next module, or of the next worker.
    "session.intra_op.allow_spinning": "0",
    "session.inter_op.allow_spinning": "0",
}
_FATAL_ONLY = 4
_WEIGHTS = "weights.bin"
# The seed is global to the process, and an ONNX session reads it while it opens.
_SEED_LOCK = threading.Lock()


@cache
def library() -> Any:
    switch_off_telemetry()
    try:
        import onnxruntime

        # Fails if an uninstall has left an empty folder, which Python imports all the same.
        from onnxruntime import disable_telemetry_events
    except (ImportError, AttributeError) as error:
        raise ConfigError(f"cannot import ONNX Runtime: {error}{clash(is_broken=True)}") from None
    if os.environ["ORT_DISABLE_TELEMETRY"] == "1":
        disable_telemetry_events()
    return onnxruntime


@cache
def machine() -> tuple[str, ...]:
    """Describes this machine, as far as an optimised model depends on it."""
    return (library().__version__, library().get_build_info(), *describe_cpu())


@cache
def _preload_cuda() -> None:
    """Loads CUDA and cuDNN from NVIDIA's pip packages, where the system's loader does not look."""
    # It prints its warnings, and standard output is for results.
    with redirect_stdout(sys.stderr):
        library().preload_dlls()


def can_save_packed() -> bool:
    """Older versions can crash on a model that they saved with its weights packed."""
    return tuple(map(int, library().__version__.split(".")[:2])) >= (1, 32)


def check_providers(settings: Settings) -> None:
    if any(name in NVIDIA for name, _ in settings.providers):
        _preload_cuda()
    available = library().get_available_providers()
    for name, _ in settings.providers:
        if name not in available:
            text = f"{name} is not available; this ONNX Runtime has: {', '.join(available)}"
            if cure := clash():
                text += cure
            elif name.startswith(("CUDA", "Tensorrt")):
                text += "; a CUDA device needs onnxruntime-gpu in place of onnxruntime"
            else:
                text += suggestion(name, available)
            raise ConfigError(text)


def open_session(
    model: str | bytes | Path,
    settings: Settings,
    threads: int,
    *,
    ort_format: bool = False,
    optimized: bool = False,
    save_to: Path | None = None,
) -> OnnxSession:
    """`save_to` writes the optimised model, to be opened later with `optimized`.

    Raises ConfigError, with the reason alone.
    """
    check_providers(settings)
    runtime = library()
    options = runtime.SessionOptions()
    # The second pool exists only with `execution_mode: ORT_PARALLEL`.
    options.intra_op_num_threads = options.inter_op_num_threads = threads
    # Errors reach the user as exceptions, so the log would only repeat them.
    options.log_severity_level = _FATAL_ONLY
    entries = {**_DEFAULT_ENTRIES, "session.load_model_format": "ORT" if ort_format else "ONNX"}
    attributes = dict(settings.attributes)
    if optimized:
        attributes["graph_optimization_level"] = "ORT_DISABLE_ALL"
    if save_to:
        options.optimized_model_filepath = str(save_to)
        entries["session.optimized_model_external_initializers_file_name"] = _WEIGHTS
        if can_save_packed():
            entries["session.save_external_prepacked_constant_initializers"] = "1"
    try:
        for key, text in (entries | settings.entries).items():
            options.add_session_config_entry(key, text)
        for name, value in attributes.items():
            _set_attribute(options, name, value)
        for path in settings.libraries:
            options.register_custom_ops_library(path)
        with _SEED_LOCK:
            # Otherwise every ONNX session in this process would draw the same random numbers.
            runtime.set_seed(secrets.randbits(32))
            session = runtime.InferenceSession(
                model, options, settings.providers, enable_fallback=0
            )
    except Exception as error:  # Its exceptions have no common base.
        raise ConfigError(reason_of(error)) from None
    session.disable_fallback()
    for name, _ in settings.providers:
        if name not in session.get_providers():
            text = f"{name} did not start: its device or its libraries are missing"
            raise ConfigError(text + clash())
    return session


def _set_attribute(options: Any, name: str, value: bool | int | str) -> None:
    if isinstance(ATTRIBUTES[name], dict):
        value = getattr(type(getattr(options, name)), str(value))
    setattr(options, name, value)


def reason_of(error: Exception) -> str:
    """ONNX Runtime's message, without its status codes and source locations."""
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
    text = re.sub(r"Load model from .* failed:", "", text)
    text = re.sub(
        r"/\S+\.(?:cc|h):\d+ [^()]*?::[^()]*\((?:[^()]|\([^()]*\))*\)(?: const)? ", "", text
    )
    text = re.sub(
        r"Non-zero status code returned while running (\w+) node\. Name:'(.*?)' Status Message:",
        lambda match: f"{match[1]} node {match[2]!r}:" if match[2] else f"{match[1]} node:",
        text,
    )
    return " ".join(text.split()) or type(error).__name__
