"""Finds the backend of a module kind. A backend's code is imported when it is first asked for."""

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from ...scheduler.errors import ConfigError
from ...scheduler.signature import suggestion
from ..system.telemetry import switch_off_telemetry
from .base import Backend

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUP = "stagewise.backends"
# The kind of the modules that fusion makes. No pipeline file can name it.
FUSED_KIND = "_fused"

_BUILT_IN = {
    "onnx": (".onnx.backend", "OnnxBackend"),
    "python": (".python.backend", "PythonBackend"),
    "remote": (".remote.backend", "RemoteBackend"),
    FUSED_KIND: (".onnx.fused", "FusedBackend"),
}
# Kinds that need an extra. A plug-in of the same name outranks them, as it may be older.
_EXTRAS = {
    "generate": (".generate.backend", "GenerateBackend"),
    "openvino": (".openvino.backend", "OpenVinoBackend"),
    "torch": (".torch.backend", "TorchBackend"),
    "tvm": (".tvm.backend", "TvmBackend"),
}


def kinds() -> tuple[str, ...]:
    """The keys that can give a module its kind, apart from `pipeline`."""
    return tuple(kind for kind in {**_BUILT_IN, **_EXTRAS, **_entry_points()} if kind != FUSED_KIND)


@cache
def find_backend(kind: str) -> Backend:
    # Any kind's code may import a runtime.
    switch_off_telemetry()
    if kind not in _BUILT_IN and (kind not in _EXTRAS or kind in _entry_points()):
        return _load_plugin(kind)
    module, name = (_BUILT_IN | _EXTRAS)[kind]
    backend: Backend = getattr(import_module(module, __package__), name)()
    return backend


def _entry_points() -> "dict[str, EntryPoint]":
    # Slow to import, and a worker with built-in kinds never needs it.
    from importlib.metadata import entry_points

    return {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}


def _load_plugin(kind: str) -> Backend:
    point = _entry_points().get(kind)
    if point is None:
        known = kinds()
        message = f"there is no module kind {kind!r}; the installed ones are: {', '.join(known)}"
        raise ConfigError(message + suggestion(kind, known))
    label = f"the backend of kind {kind!r} ({point.value})"
    try:
        backend = point.load()()
    except Exception as error:
        raise ConfigError(f"{label} does not load: {type(error).__name__}: {error}") from error
    if not isinstance(backend, Backend):
        raise ConfigError(f"{label} is not a subclass of stagewise.backends.Backend")
    return backend
