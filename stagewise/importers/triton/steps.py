"""Runs the Python models of an imported ensemble. Pipeline files name the classes here."""

import json
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ...executor.backends.python.imports import Folder
from ...executor.tensors.arrays import Array
from ...scheduler.errors import RejectedError
from . import backend_utils
from .backend_utils import Request, Tensor, TritonModelException
from .configuration import ModelConfig, read_config
from .edges import admit
from .edges import convert as convert  # Files from version 0.1 name it here.
from .failures import error_of
from .ports import Port, read_ports

UTILS_MODULE = "triton_python_backend_utils"


class ModelCode:
    """A model.py, imported, and its configuration once the model has completed it."""

    def __init__(self, path: Path, *, strict: bool) -> None:
        version, home = path.parent, path.parent.parent
        config = ModelConfig(home.name, read_config(home), strict=strict)
        sys.modules[UTILS_MODULE] = backend_utils
        backend_utils.model_folder.set(str(version))
        self.folder = Folder.at(str(version))
        # Triton lets a model import from its own folder as well as from its version's.
        if any(home.glob("*.py")) or any(home.glob("*/__init__.py")):
            sys.path.append(str(home))
            self.folder.added_paths = [str(home.resolve())]
        self.folder.acquire()
        self.cls = self.folder.import_file(path.name).TritonPythonModel
        if hasattr(self.cls, "auto_complete_config"):
            self.cls.auto_complete_config(config)
        self.config: dict[str, Any] = config.as_dict()


class PythonModel:
    """Runs an unchanged model.py on one request a call, with tensors just as they come.

    Files from version 0.1 name this class, and reshape in modules of their own.
    """

    _strict = False

    def __init__(self, model: str) -> None:
        self._version = Path(model).parent
        home = self._version.parent
        self._code = ModelCode(Path(model), strict=self._strict)
        self._requested: Collection[str] = [port["name"] for port in self._code.config["output"]]
        self._model = self._code.cls()
        if hasattr(self._model, "initialize"):
            self._model.initialize(
                {
                    "model_config": json.dumps(self._code.config),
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
        responses = self._model.execute([Request(tensors, self._requested)])
        if not isinstance(responses, list) or len(responses) != 1:
            raise TritonModelException(
                "execute must return a list with a response for each request"
            )
        if (error := responses[0].error()) is not None:
            raise error_of(error)
        outputs = {each.name(): each.as_numpy() for each in responses[0].output_tensors()}
        return {
            name: convert(array, dtype="bytes") if array.dtype.kind in "OSU" else array
            for name, array in outputs.items()
        }

    def close(self) -> None:
        backend_utils.model_folder.set(str(self._version))
        try:
            if hasattr(self._model, "finalize"):
                self._model.finalize()
        finally:
            self._code.folder.release()


class PythonStep(PythonModel):
    """Also does what Triton does around the model: checks the request, and applies reshapes."""

    # Or a step that lacks an input would be skipped, where Triton fails the request.
    inputs_are_optional = True
    _strict = True

    def __init__(self, model: str, requested: Collection[str] | None = None) -> None:
        """`requested` names the outputs that the ensemble maps, if that is not all of them."""
        super().__init__(model)
        self._inputs = read_ports(self._code.config, "input")
        self._outputs = read_ports(self._code.config, "output")
        self._requested = self._requested if requested is None else requested

    def __call__(self, /, **inputs: Array | None) -> dict[str, Array]:
        given = {name: array for name, array in inputs.items() if array is not None}
        admitted = {name: self._admit(name, array) for name, array in given.items()}
        self._check_whole(given)
        outputs = super().__call__(**admitted)
        for name in self._requested:
            port = self._outputs.get(name, Port())
            if name in outputs and port.reshaped is not None:
                outputs[name] = convert(outputs[name], port.reshaped, port.shape)
        return outputs

    def _admit(self, name: str, array: Array) -> Array | None:
        port, label = self._inputs.get(name, Port()), f"input {name!r}"
        return admit(array, label=label, expect=port.dtype, shape=port.shape, reshape=port.reshaped)

    def _check_whole(self, given: Mapping[str, Array]) -> None:
        required = [name for name, port in self._inputs.items() if not port.optional]
        # Triton only counts them.
        if len(given) < len(required):
            missing = next(name for name in required if name not in given)
            raise RejectedError(f"input {missing!r} is missing")
        if self._code.config["max_batch_size"] > 0:
            sizes = {name: len(array) for name, array in given.items() if name in self._inputs}
            if len(set(sizes.values())) > 1:
                listed = ", ".join(f"{size} in {name!r}" for name, size in sizes.items())
                raise RejectedError(f"the inputs' batch sizes differ: {listed}")
