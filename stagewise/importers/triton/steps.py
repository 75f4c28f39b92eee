"""The Python modules that an imported ensemble runs on. Pipeline files name them."""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...executor.backends.python.imports import Folder
from ...executor.tensors.arrays import Array
from . import backend_utils
from .backend_utils import Request, Tensor, TritonModelException
from .pbtxt import Message
from .repository import read_config

UTILS_MODULE = "triton_python_backend_utils"
# Without a schema, text format does not tell a list of one from a single value.
_REPEATED = {"input", "output", "dims", "shape", "instance_group", "gpus", "preferred_batch_size"}


class PythonModel:
    """Runs an unchanged model.py of Triton's Python backend, on one request a call."""

    def __init__(self, model: str) -> None:
        path = Path(model)
        self._version = path.parent
        home = self._version.parent
        config = _Configuration(home)
        sys.modules[UTILS_MODULE] = backend_utils
        backend_utils.model_folder.set(str(self._version))
        # Triton lets a model import from its own folder as well as from its version's.
        if any(home.glob("*.py")) or any(home.glob("*/__init__.py")):
            sys.path.append(str(home))
        self._code = Folder.at(str(self._version))
        self._code.acquire()
        cls = self._code.import_file(path.name).TritonPythonModel
        if hasattr(cls, "auto_complete_config"):
            cls.auto_complete_config(config)
        self._outputs = [port["name"] for port in config.as_dict()["output"]]
        self._model = cls()
        if hasattr(self._model, "initialize"):
            self._model.initialize(
                {
                    "model_config": json.dumps(config.as_dict()),
                    "model_instance_kind": "CPU",
                    "model_instance_name": f"{home.name}_0",
                    "model_instance_device_id": "0",
                    "model_repository": str(home),
                    "model_version": self._version.name,
                    "model_name": home.name,
                }
            )

    def __call__(self, /, **inputs: Array | None) -> dict[str, Array]:
        backend_utils.model_folder.set(str(self._version))
        # Copies, because Triton lets a model write to its inputs.
        tensors = [
            Tensor(name, array.copy()) for name, array in inputs.items() if array is not None
        ]
        responses = self._model.execute([Request(tensors, self._outputs)])
        if not isinstance(responses, list) or len(responses) != 1:
            raise TritonModelException(
                "execute must return a list with a response for each request"
            )
        if responses[0].has_error():
            raise TritonModelException(responses[0].error().message())
        outputs = {each.name(): each.as_numpy() for each in responses[0].output_tensors()}
        return {
            name: _to_bytes(array) if array.dtype.kind in "OSU" else array
            for name, array in outputs.items()
        }

    def close(self) -> None:
        backend_utils.model_folder.set(str(self._version))
        try:
            if hasattr(self._model, "finalize"):
                self._model.finalize()
        finally:
            self._code.release()


def convert(
    value: Array,
    shape: Sequence[int] = (),
    reshape: Sequence[int] | None = None,
    dtype: str | None = None,
) -> Array:
    """What Triton does at a model's edge: a `reshape`, and text as `string` or as `bytes`.

    Each -1 in `reshape` takes the size of the next axis that is -1 in `shape`.
    """
    if reshape is not None:
        if value.ndim != len(shape):
            raise ValueError(f"expected shape {list(shape)}, not {list(value.shape)}")
        free = (size for size, axis in zip(value.shape, shape, strict=True) if axis == -1)
        value = value.reshape([next(free) if axis == -1 else axis for axis in reshape])
    if dtype == "string":
        return np.array([item.decode() for item in value.flat], object).reshape(value.shape)
    return _to_bytes(value) if dtype == "bytes" else value


def _to_bytes(array: Array) -> Array:
    items = [bytes(item) if isinstance(item, bytes) else str(item).encode() for item in array.flat]
    return np.array(items, object).reshape(array.shape)


class _Configuration:
    """config.pbtxt in the JSON form that a model is given, and that it may complete."""

    def __init__(self, home: Path) -> None:
        self._fields: dict[str, Any] = {"name": home.name, "backend": "python", "max_batch_size": 0}
        self._fields |= {"parameters": {}} | _to_json(read_config(home))
        for side in ("input", "output"):
            self._fields.setdefault(side, [])
        for port in self._fields["input"]:
            port.setdefault("optional", False)

    def as_dict(self) -> dict[str, Any]:
        return self._fields

    def add_input(self, input: Mapping[str, Any]) -> None:
        self._add("input", input)

    def add_output(self, output: Mapping[str, Any]) -> None:
        self._add("output", output)

    def set_max_batch_size(self, max_batch_size: int) -> None:
        self._fields["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        self._fields.setdefault("dynamic_batching", {})

    def _add(self, side: str, port: Mapping[str, Any]) -> None:
        if all(known["name"] != port["name"] for known in self._fields[side]):
            self._fields[side].append(dict(port))


def _to_json(message: Message) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, values in message.fields.items():
        items: list[Any] = [_to_json(v) if isinstance(v, Message) else v for v in values]
        if name == "parameters":
            fields[name] = {pair.get("key", ""): pair.get("value", {}) for pair in items}
        else:
            fields[name] = items if name in _REPEATED or len(items) != 1 else items[0]
    return fields
