"""Reads an ONNX module's `options`, without importing ONNX Runtime."""

import re
from typing import Any

from msgspec import Struct

from ....scheduler.errors import ConfigError
from ....scheduler.signature import closest

CPU = "CPUExecutionProvider"
_CUDA = "CUDAExecutionProvider"
_NVIDIA = (_CUDA, "TensorrtExecutionProvider", "NvTensorRTRTXExecutionProvider")
_KEYS = ("providers", "session")


class Settings(Struct, frozen=True):
    """All that decides what a model compiles to, apart from the model and the machine."""

    # In order of preference, each with its own settings.
    providers: tuple[tuple[str, dict[str, str]], ...]
    session: dict[str, str]


def read_settings(options: dict[str, Any], device: str = "cpu") -> Settings:
    for key in options:
        if key not in _KEYS:
            guess = closest(str(key), _KEYS)
            raise ConfigError(
                f"`options` has no key {key!r}; an ONNX module's are `providers` and `session`"
                + (f"; did you mean {guess!r}?" if guess else "")
            )
    listed = options.get("providers", [])
    if not isinstance(listed, list | tuple):
        raise ConfigError(f"`options.providers` must be a list, not {listed!r}")
    providers = dict(map(_read_provider, listed))
    session = _read_entries(options.get("session", {}), "`options.session`")
    return Settings(tuple(_on_device(providers, device).items()), session)


def _read_provider(item: object) -> tuple[str, dict[str, str]]:
    if isinstance(item, dict) and len(item) == 1:
        item = next(iter(item.items()))
    match item:
        case str(name):
            return name, {}
        case [str(name), entries]:
            return name, _read_entries(entries or {}, f"the settings of {name}")
    raise ConfigError(f"a provider must be NAME or NAME: {{SETTING: VALUE}}, not {item!r}")


def _read_entries(entries: object, label: str) -> dict[str, str]:
    if not isinstance(entries, dict):
        raise ConfigError(f"{label} must be a mapping, not {entries!r}")
    for key, value in entries.items():
        if not isinstance(value, str | int | float):
            raise ConfigError(f"{key!r} in {label} must be text or a number, not {value!r}")
    # ONNX Runtime compares with "1", and would take "True" for off.
    return {str(key): str(int(v) if isinstance(v, bool) else v) for key, v in entries.items()}


def _on_device(providers: dict[str, dict[str, str]], device: str) -> dict[str, dict[str, str]]:
    if device == "cpu":
        return providers or {CPU: {}}
    if not (match := re.fullmatch(r"cuda(?::(\d+))?", device)):
        raise ConfigError(f"device {device!r} must be cpu or cuda:N")
    number = match[1] or "0"
    providers = providers or {_CUDA: {}}
    if next(iter(providers)) not in _NVIDIA:
        raise ConfigError(
            f"the worker's device is {device}, but `options.providers` starts with "
            f"{next(iter(providers))}, which does not run there"
        )
    for name, entries in providers.items():
        if name in _NVIDIA and entries.setdefault("device_id", number) != number:
            raise ConfigError(
                f"the worker's device is {device}, but {name} has device_id {entries['device_id']}"
            )
    return providers
