"""Runs the Python models of an imported ensemble. Pipeline files name the classes here."""

import json
import sys
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from contextvars import copy_context
from pathlib import Path
from typing import Any

from ...executor.backends.python.imports import Folder
from ...executor.backends.python.snapshot import kept_folders
from ...executor.tensors.arrays import Array
from ...scheduler.errors import RejectedError
from . import backend_utils
from .backend_utils import InferenceResponse, Request, Tensor, TritonModelException
from .configuration import CONFIG_FILE, ModelConfig, read_config
from .edges import admit
from .edges import convert as convert  # Files from version 0.1 name it here.
from .failures import error_of
from .ports import Port, read_ports
from .responses import Responses, ResponseSender
from .sequences import Controls, Slots, read_controls

UTILS_MODULE = "triton_python_backend_utils"


class ModelCode:
    """A model.py, imported, and its configuration once the model has completed it."""

    def __init__(self, path: Path, *, strict: bool) -> None:
        version, home = path.parent, path.parent.parent
        kept = kept_folders.get({})
        above = Folder.at(str(home), kept.get("home"))
        message = read_config(home, lambda file: above.read(f"{above.path}/{file.name}"))
        config = ModelConfig(home.name, message, strict=strict)
        sys.modules[UTILS_MODULE] = backend_utils
        backend_utils.model_folder.set(str(version))
        self.folder = Folder.at(str(version), kept.get("version"))
        # Triton lets a model import from its own folder as well as from its version's.
        if above not in self.folder.parts:
            self.folder.add_part(above)
        self.folder.acquire()
        # Inside it, a process that the model spawns finds those files. That costs at each call.
        self.running = self.folder if _shared_files(home) else nullcontext()
        self.cls = self.folder.import_file(path.name).TritonPythonModel
        if hasattr(self.cls, "auto_complete_config"):
            self.cls.auto_complete_config(config)
        self.config: dict[str, Any] = config.as_dict()


def _shared_files(home: Path) -> list[str]:
    """The modules and packages that lie beside a model's versions."""
    return [str(f.relative_to(home)) for p in ("*.py", "*/__init__.py") for f in home.glob(p)]


class PythonModel:
    """Runs an unchanged model.py on one request a call, with tensors just as they come.

    Files from version 0.1 name this class, and reshape in modules of their own.
    """

    _strict = False

    def __init__(self, model: str) -> None:
        self._version = Path(model).parent
        self._code = ModelCode(Path(model), strict=self._strict)
        self._requested: Collection[str] = [port["name"] for port in self._code.config["output"]]
        self._models: list[Any] = []
        self._model = self._new_model()

    @staticmethod
    def _kept_files(given: Mapping[str, Any]) -> dict[str, tuple[str, list[str]]]:
        """What the Python backend reads at load, so that every replica runs the same."""
        if "model" not in given:
            return {}
        path = Path(given["model"])
        home = path.parent.parent
        return {
            "version": (str(path.parent), [path.name]),
            "home": (str(home), [CONFIG_FILE, *_shared_files(home)]),
        }

    def _new_model(self) -> Any:
        home, model = self._version.parent, self._code.cls()
        if hasattr(model, "initialize"):
            arguments = {
                "model_config": json.dumps(self._code.config),
                "model_instance_kind": "CPU",
                "model_instance_name": f"{home.name}_{len(self._models)}",
                "model_instance_device_id": "0",
                "model_repository": str(home),
                "model_version": self._version.name,
                "model_name": home.name,
            }
            with self._code.running:
                model.initialize(arguments)
        self._models.append(model)
        return model

    def __call__(self, /, **inputs: Array | None) -> dict[str, Array]:
        model, request = self._prepare(inputs)
        with self._code.running:
            responses = model.execute([request])
        if not isinstance(responses, list) or len(responses) != 1:
            raise TritonModelException(
                "execute must return a list with a response for each request"
            )
        return self._outputs_of(responses[0])

    def _prepare(self, inputs: Mapping[str, Array | None]) -> tuple[Any, Request]:
        """The model object that is to execute the request, and the request."""
        backend_utils.model_folder.set(str(self._version))
        # Copies, because Triton lets a model write to its inputs.
        tensors = [
            Tensor(name, array.copy()) for name, array in inputs.items() if array is not None
        ]
        return self._model, Request(tensors, self._requested)

    def _outputs_of(self, response: InferenceResponse) -> dict[str, Array]:
        if (error := response.error()) is not None:
            raise error_of(error)
        outputs = {each.name(): each.as_numpy() for each in response.output_tensors()}
        return {
            name: convert(array, dtype="bytes") if array.dtype.kind in "OSU" else array
            for name, array in outputs.items()
        }

    def close(self) -> None:
        backend_utils.model_folder.set(str(self._version))
        try:
            for model in self._models:
                if hasattr(model, "finalize"):
                    model.finalize()
        finally:
            self._code.folder.release()


class PythonStep(PythonModel):
    """Also does what Triton does around the model: checks the request, and applies reshapes."""

    # Or a step that lacks an input would be skipped, where Triton fails the request.
    inputs_are_optional = True
    _strict = True

    def __init__(
        self, model: str, requested: Collection[str] | None = None, reads_stream: bool = False
    ) -> None:
        """`requested` names the outputs that the ensemble maps, if that is not all of them."""
        super().__init__(model)
        self._inputs = read_ports(self._code.config, "input")
        self._outputs = read_ports(self._code.config, "output")
        self._requested = self._requested if requested is None else requested
        self._reads_stream = reads_stream
        config, self._controls, self._slots = self._code.config, None, None
        if (batching := config.get("sequence_batching")) is not None:
            self._controls = Controls(read_controls(batching), config["max_batch_size"] > 0)
            if "oldest" not in batching:
                self._slots = Slots(self._model, self._new_model)

    def __call__(self, /, **inputs: Array | None) -> dict[str, Array]:
        return {} if self._is_gap(inputs) else super().__call__(**inputs)

    def _is_gap(self, inputs: Mapping[str, Array | None]) -> bool:
        """Whether a decoupled step's response had nothing for this one."""
        return self._reads_stream and all(array is None for array in inputs.values())

    def _prepare(self, inputs: Mapping[str, Array | None]) -> tuple[Any, Request]:
        given = {name: array for name, array in inputs.items() if array is not None}
        admitted = {name: self._admit(name, array) for name, array in given.items()}
        self._check_whole(given)
        model, request = super()._prepare(admitted)
        if self._controls is None:
            return model, request
        model = self._slots.take() if self._slots else model
        sequence, flags, controls = self._controls.advance()
        tensors = [*request.inputs(), *(Tensor(*each) for each in controls.items())]
        return model, Request(tensors, self._requested, sequence, flags)

    def _outputs_of(self, response: InferenceResponse) -> dict[str, Array]:
        outputs = super()._outputs_of(response)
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
        if len(given.keys() & self._inputs.keys()) < len(required):
            missing = next(name for name in required if name not in given)
            raise RejectedError(f"input {missing!r} is missing")
        if self._code.config["max_batch_size"] > 0:
            sizes = {name: len(array) for name, array in given.items() if name in self._inputs}
            if len(set(sizes.values())) > 1:
                listed = ", ".join(f"{size} in {name!r}" for name, size in sizes.items())
                raise RejectedError(f"the inputs' batch sizes differ: {listed}")


class DecoupledStep(PythonStep):
    """Yields each response. As in Triton, one `execute` runs at a time, but senders outlive it."""

    def __init__(
        self, model: str, requested: Collection[str] | None = None, reads_stream: bool = False
    ) -> None:
        super().__init__(model, requested, reads_stream)
        self._thread = ThreadPoolExecutor(1, "stagewise-execute")

    def __call__(self, /, **inputs: Array | None) -> Iterator[dict[str, Array]]:  # type: ignore[override]
        if self._is_gap(inputs):
            return
        responses = Responses(self._outputs_of)
        try:
            self._thread.submit(copy_context().run, self._execute, inputs, responses)
            yield from responses
        finally:
            responses.cancel()

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        super().close()

    def _execute(self, inputs: Mapping[str, Array | None], responses: Responses) -> None:
        if responses.is_cancelled:
            return
        try:
            model, request = self._prepare(inputs)
            request.sender = ResponseSender(responses)
            with self._code.running:
                returned = model.execute([request])
            if returned is not None:
                raise TritonModelException("the execute of a decoupled model must return None")
        except BaseException as error:
            responses.end(error)
