"""The `openvino` kind. Importing it, and `locate`, leave OpenVINO unloaded."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from ....scheduler.errors import ConfigError, ModuleError
from ....scheduler.graph import ModuleSpec, Traits
from ....scheduler.signature import Signature
from ...system.files import resolve_file
from ...tensors.arrays import Data
from ..base import Backend, Call, Instance, Resources
from ..cache import Cache
from ..declared import refine
from ..models import check_unchanged, locate_model, reading
from . import runtime

_WEIGHTS = "weights"


class OpenVinoBackend(Backend):
    """Finds, inspects and loads the IR model of an `openvino` module."""

    traits = Traits(is_model=True)

    def locate(self, spec: ModuleSpec) -> ModuleSpec:
        if not isinstance(spec.target, str) or not spec.target.endswith(".xml"):
            raise ConfigError(f"`openvino` must be the path of an .xml model, not {spec.target!r}")
        # OpenVINO itself checks the options.
        located = locate_model(spec, tuple(spec.options))
        # As one of `files`, the weights follow the model to a cluster's nodes.
        weights = resolve_file(spec.target.removesuffix("xml") + "bin", spec.folder)
        return replace(located, files={_WEIGHTS: weights})

    def inspect(self, spec: ModuleSpec, resources: Resources) -> Signature:
        digests = " ".join(map(Cache().digest, _paths_of(spec)))
        signature = _compile(spec, resources).signature
        return replace(refine(signature, spec.outputs), snapshot=digests.encode())

    def load(self, spec: ModuleSpec, signature: Signature, resources: Resources) -> Instance:
        try:
            runner = _compile(spec, resources)
        finally:
            for path, digest in zip(_paths_of(spec), signature.snapshot.split(), strict=True):
                check_unchanged(path, digest.decode())
        return OpenVinoInstance(spec.name, runner)


class OpenVinoInstance(Instance):
    """A loaded IR model."""

    gives_up_outputs = True

    def __init__(self, name: str, runner: runtime.Runner) -> None:
        signature = runner.signature
        self._name = name
        self._outputs = tuple(port for port in signature.outputs if port not in signature.refused)
        self._runner = runner

    def run(self, inputs: Mapping[str, Data], call: Call) -> Mapping[str, Any]:
        try:
            return self._runner.run(inputs, call.outputs or self._outputs)
        except Exception as error:
            reason = runtime.reason_of(error)
        raise ModuleError(f"module {self._name!r} failed: {reason}", self._name)

    def close(self) -> None:
        vars(self).pop("_runner", None)


def _compile(spec: ModuleSpec, resources: Resources) -> runtime.Runner:
    if resources.device != "cpu":
        raise ConfigError(
            f"OpenVINO runs on the CPU, and the worker's device is {resources.device}"
        )
    changes = {
        key: ("YES" if value else "NO") if isinstance(value, bool) else str(value)
        for key, value in spec.options.items()
    }
    with reading(spec.target, runtime.reason_of):
        model = runtime.core().read_model(*_paths_of(spec))
        if model.get_variables():
            raise ConfigError(
                f"{spec.target} keeps state between calls, so one request would see another's; "
                "export it with that state as inputs and outputs, and use `state`"
            )
        properties = runtime.properties_for(resources.threads, changes)
        return runtime.Runner(runtime.compiling(model, properties))


def _paths_of(spec: ModuleSpec) -> tuple[str, str]:
    return spec.target, spec.files[_WEIGHTS]
