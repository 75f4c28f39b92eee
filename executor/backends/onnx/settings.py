"""Reads an ONNX module's `options`, `engine` and `precision`, without importing ONNX Runtime."""

import re
from collections.abc import Callable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ....scheduler.errors import ConfigError
from ....scheduler.graph import ModuleSpec
from ....scheduler.signature import suggestion
from .session_keys import ATTRIBUTES, ENTRIES, LIBRARIES, OPEN_FAMILIES

ONNX_RUNTIME, OPENVINO = "onnxruntime", "openvino"
FLOAT32, BFLOAT16, INT8 = "float32", "bfloat16", "int8"
CPU = "CPUExecutionProvider"
_CUDA = "CUDAExecutionProvider"
NVIDIA = (_CUDA, "TensorrtExecutionProvider", "NvTensorRTRTXExecutionProvider")
_KEYS = ("providers", "session")
# These take a bool as "True". Other providers, and configuration entries, compare it with "1".
_BOOLS_AS_WORDS = (
    "TensorrtExecutionProvider",
    "DmlExecutionProvider",
    "OpenVINOExecutionProvider",
)
_BOOLS = {"1": True, "true": True, "0": False, "false": False}
# As CUDA, TensorRT, TensorRT RTX and ROCm spell it.
_GRAPH_CAPTURE = re.compile(r"enable_(cuda|hip)_graph$|_cuda_graph_enable$")


class Settings(Struct, frozen=True):
    """All that decides what a model compiles to, apart from the model and the machine."""

    # In order of preference, each with its own settings.
    providers: tuple[tuple[str, dict[str, str]], ...]
    # Of SessionOptions: its configuration entries, its attributes, and custom operator libraries.
    entries: dict[str, str]
    attributes: dict[str, bool | int | str]
    libraries: tuple[str, ...]
    engine: str = ONNX_RUNTIME
    precision: str = FLOAT32

    @property
    def converts(self) -> bool:
        """Whether anything but ONNX Runtime, on the model as it is, does the work."""
        return (self.engine, self.precision) != (ONNX_RUNTIME, FLOAT32)

    @property
    def is_on_cpu(self) -> bool:
        return all(name == CPU for name, _ in self.providers)

    @property
    def device(self) -> str:
        """The GPU that the first provider computes on, or else "cpu"."""
        name, entries = self.providers[0]
        number = entries.get("device_id", "0")
        return f"cuda:{number}" if name in NVIDIA and number.isdecimal() else "cpu"


def settings_of(spec: ModuleSpec, device: str = "cpu") -> Settings:
    engine, precision = spec.engine or ONNX_RUNTIME, spec.precision or FLOAT32
    if precision == BFLOAT16 and engine != OPENVINO:
        raise ConfigError("ONNX Runtime does not compute in bfloat16; add `engine: openvino`")
    if engine == OPENVINO and spec.options:
        raise ConfigError("`options` are ONNX Runtime's, and `engine: openvino` takes none")
    settings = replace(read_settings(spec.options, device), engine=engine, precision=precision)
    if settings.converts and not settings.is_on_cpu:
        raise ConfigError(f"`engine: {engine}` with `precision: {precision}` runs only on the CPU")
    return settings


def read_settings(options: dict[str, Any], device: str = "cpu") -> Settings:
    for key in options:
        if key not in _KEYS:
            raise ConfigError(
                f"`options` has no key {key!r}; an ONNX module's are `providers` and `session`"
                + suggestion(str(key), _KEYS)
            )
    listed = options.get("providers", [])
    if not isinstance(listed, list | tuple):
        raise ConfigError(f"`options.providers` must be a list, not {listed!r}")
    providers = dict(map(_read_provider, listed))
    session, libraries = options.get("session", {}), []
    if isinstance(session, dict) and LIBRARIES in session:
        session = dict(session)
        libraries = _read_libraries(session.pop(LIBRARIES))
    entries, attributes = {}, {}
    for key, text in _read_entries(session, "`options.session`").items():
        if (name := key.removeprefix("session.")) in ATTRIBUTES:
            attributes[name] = _read_attribute(name, text)
        else:
            entries[key] = text
    on_device = tuple(_on_device(providers, device).items())
    return Settings(on_device, entries, attributes, tuple(libraries))


def with_libraries(options: dict[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    """The options, with the path of each custom operator library passed through `change`."""
    if not (paths := read_settings(options).libraries):
        return options
    return options | {"session": options["session"] | {LIBRARIES: list(map(change, paths))}}


def describe_unknown_keys(settings: Settings) -> list[str]:
    warnings = []
    for key in settings.entries:
        if key not in ENTRIES and not key.startswith(OPEN_FAMILIES):
            text = f"{key!r} in `options.session` is no known option of ONNX Runtime"
            advice = suggestion(key, (*ATTRIBUTES, LIBRARIES, *ENTRIES))
            warnings.append(f"{text}, which ignores those it does not know{advice}")
    return warnings


def _read_libraries(value: Any) -> list[str]:
    paths = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(path, str) for path in paths):
        raise ConfigError(f"`{LIBRARIES}` must be a path or a list of paths, not {value!r}")
    return paths


def _read_attribute(name: str, text: str) -> bool | int | str:
    """An enum's member is given by its name."""
    kind = ATTRIBUTES[name]
    if isinstance(kind, dict):
        for member, number in kind.items():
            short = member.removeprefix("ORT_")
            if text.upper() in (member, short, short.removeprefix("ENABLE_"), str(number)):
                return member
        wanted = f"one of {', '.join(kind)}"
    elif kind is bool:
        if text.lower() in _BOOLS:
            return _BOOLS[text.lower()]
        wanted = "true or false"
    elif kind is int:
        if re.fullmatch(r"-1|[0-9]{1,4}", text):
            return int(text)
        wanted = "a whole number below 10,000"
    else:
        return text
    raise ConfigError(f"{name!r} in `options.session` must be {wanted}, not {text!r}")


def _read_provider(item: object) -> tuple[str, dict[str, str]]:
    if isinstance(item, dict) and len(item) == 1:
        item = next(iter(item.items()))
    match item:
        case str(name):
            return name, {}
        case [str(name), entries]:
            label = f"the settings of {name}"
            return name, _read_entries(entries or {}, label, bools_as_words=name in _BOOLS_AS_WORDS)
    raise ConfigError(f"a provider must be NAME or NAME: {{SETTING: VALUE}}, not {item!r}")


def _read_entries(entries: object, label: str, *, bools_as_words: bool = False) -> dict[str, str]:
    if not isinstance(entries, dict):
        raise ConfigError(f"{label} must be a mapping, not {entries!r}")
    for key, value in entries.items():
        if not isinstance(value, str | int | float):
            raise ConfigError(f"{key!r} in {label} must be text or a number, not {value!r}")
        if _GRAPH_CAPTURE.search(str(key)) and _BOOLS.get(str(value).lower(), True):
            raise ConfigError(
                f"{key!r} in {label} is not supported: a captured graph replays on the buffers of "
                "the call that it recorded, and each call here brings its own"
            )
    return {
        str(key): str(int(value) if isinstance(value, bool) and not bools_as_words else value)
        for key, value in entries.items()
    }


def _on_device(providers: dict[str, dict[str, str]], device: str) -> dict[str, dict[str, str]]:
    if device == "cpu":
        return providers or {CPU: {}}
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", device)):
        raise ConfigError(f"device {device!r} must be cpu or cuda:N")
    number = match[1] or "0"
    providers = providers or {_CUDA: {}}
    if next(iter(providers)) not in NVIDIA:
        raise ConfigError(
            f"the worker's device is {device}, but `options.providers` starts with "
            f"{next(iter(providers))}, which does not run there"
        )
    for name, entries in providers.items():
        if name in NVIDIA and entries.setdefault("device_id", number) != number:
            raise ConfigError(
                f"the worker's device is {device}, but {name} has device_id {entries['device_id']}"
            )
    return providers
