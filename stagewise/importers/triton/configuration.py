"""A model's config.pbtxt, and the JSON form of it that a Python model is given and may complete."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ...scheduler.errors import ConfigError
from .pbtxt import Message, parse

CONFIG_FILE = "config.pbtxt"
# Without a schema, text format does not tell a list of one from a single value.
_REPEATED = {"input", "output", "dims", "shape", "instance_group", "gpus", "preferred_batch_size"}
_REPEATED |= {"control_input", "control", "state", "initial_state"}
_NO_TYPE = "TYPE_INVALID"
_ANY_PORT = {"data_type": _NO_TYPE, "dims": [], "is_shape_tensor": False}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "input": _ANY_PORT | {"format": "FORMAT_NONE", "allow_ragged_batch": False, "optional": False},
    "output": _ANY_PORT | {"label_filename": ""},
    "instance_group": {"kind": "KIND_CPU", "count": 1, "gpus": []},
}


def read_config(folder: Path, read: Callable[[Path], bytes] = Path.read_bytes) -> Message:
    """A model may have no configuration, and leave it to its backend."""
    path = folder / CONFIG_FILE
    try:
        return parse(read(path).decode("utf-8-sig", "replace"), str(path))
    except FileNotFoundError:
        return Message(str(path))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None


class ModelConfig:
    """What `auto_complete_config` gets. If `strict`, it may not contradict config.pbtxt."""

    def __init__(self, name: str, config: Message, *, strict: bool) -> None:
        self._strict = strict
        self._fields: dict[str, Any] = {
            "name": name,
            "platform": "",
            "backend": "python",
            "max_batch_size": 0,
            "default_model_filename": "model.py",
            "input": [],
            "output": [],
            "instance_group": [{"name": name}],
            "parameters": {},
        }
        self._fields |= to_json(config)
        for key, defaults in _DEFAULTS.items():
            self._fields[key] = [defaults | entry for entry in self._fields[key]]

    def as_dict(self) -> dict[str, Any]:
        return self._fields

    def add_input(self, input: Mapping[str, Any]) -> None:
        self._add("input", input)

    def add_output(self, output: Mapping[str, Any]) -> None:
        self._add("output", output)

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if (stated := self._fields["max_batch_size"]) > max_batch_size and self._strict:
            raise ValueError(f"{CONFIG_FILE} has max_batch_size {stated}, above {max_batch_size}")
        self._fields["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        self._fields.setdefault("dynamic_batching", {})

    def set_model_transaction_policy(self, transaction_policy_dict: Mapping[str, Any]) -> None:
        self._fields.setdefault("model_transaction_policy", {}).update(transaction_policy_dict)

    def _add(self, side: str, port: Mapping[str, Any]) -> None:
        stated = next((each for each in self._fields[side] if each["name"] == port["name"]), None)
        if stated is None:
            self._fields[side].append(_DEFAULTS[side] | dict(port))
            return
        for key, value in port.items():
            if stated.get(key, []) in (_NO_TYPE, []):
                stated[key] = value
            elif self._strict and stated[key] != (list(value) if key == "dims" else value):
                raise ValueError(
                    f"{side} {port['name']!r} has {key} {stated[key]} in {CONFIG_FILE}, not {value}"
                )


def to_json(message: Message) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, values in message.fields.items():
        items: list[Any] = [to_json(v) if isinstance(v, Message) else v for v in values]
        if name == "parameters":
            fields[name] = {pair.get("key", ""): pair.get("value", {}) for pair in items}
        else:
            fields[name] = items if name in _REPEATED or len(items) != 1 else items[0]
    return fields
