"""The `onnx` kind. Importing it, and `locate`, leave ONNX Runtime unloaded."""

import os
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from msgspec.structs import replace

from ....scheduler.errors import ConfigError, InputError, ModuleError
from ....scheduler.graph import Device, ModuleSpec, Traits
from ....scheduler.signature import Signature
from ...system.files import HUB_PREFIX, fetch_siblings, resolve_file
from ...tensors.arrays import Array, Data
from ..base import Backend, Call, Instance, Move, Resources
from ..cache import Cache
from ..declared import refine
from ..devices import dlpack_device
from .caller import Caller, check_inputs
from .compiler import Compiler
from .engines import check_ports
from .lone import LoneCaller
from .model_file import ModelFile, check_file, external_locations
from .padding.cached import without_padding
from .rows.cached import row_proof
from .runtime import reason_of
from .settings import describe_unknown_keys, read_settings, settings_of, with_libraries


class OnnxBackend(Backend):
    """Finds, inspects and loads the model of an `onnx` module."""

    traits = Traits(is_model=True, can_fuse=True, has_engines=True)

    def locate(self, spec: ModuleSpec) -> ModuleSpec:
        if not isinstance(spec.target, str):
            raise ConfigError(f"`onnx` must be the path of a model, not {spec.target!r}")
        if spec.args or spec.files:
            raise ConfigError(
                "an ONNX module takes no `args` or `files`; its settings are `options`"
            )
        options = with_libraries(spec.options, lambda path: resolve_file(path, spec.folder))
        path = resolve_file(spec.target, spec.folder)
        is_ort_format = check_file(path)[4:8] == b"ORTM"
        if settings_of(spec).converts and is_ort_format:
            raise ConfigError("a model in ORT format takes no other `engine` or `precision`")
        if spec.target.startswith(HUB_PREFIX):
            fetch_siblings(spec.target, external_locations(path, Cache()))
        return replace(spec, target=path, options=options)

    def warnings_for(self, spec: ModuleSpec) -> list[str]:
        return describe_unknown_keys(read_settings(spec.options))

    def inspect(self, spec: ModuleSpec, resources: Resources) -> Signature:
        converter = compiler_for(spec, resources, Cache())
        # The ports are always those that ONNX Runtime finds in the model as it is.
        compiler = compiler_for(
            replace(spec, engine=None, precision=None), resources, converter.cache
        )
        file = ModelFile.at(os.path.join(spec.folder, spec.target), compiler.cache)
        signature = refine(compiler.signature(file), spec.outputs)
        rows = row_proof(spec, file, compiler)
        file, padding = without_padding(spec, file, compiler)
        if converter.settings.converts:
            check_ports(converter.open(file), signature, spec.inputs)
        return replace(signature, snapshot=file.snapshot(), rows=rows, padding=padding)

    def load(self, spec: ModuleSpec, signature: Signature, resources: Resources) -> Instance:
        compiler = compiler_for(spec, resources, Cache())
        return OnnxInstance(spec.name, signature, file_of(spec, signature), compiler, {})

    def tensor_device(self, spec: ModuleSpec, resources: Resources) -> Device | None:
        return dlpack_device(read_settings(spec.options, resources.device).device)

    def relocate(self, spec: ModuleSpec, signature: Signature, move: Move) -> ModuleSpec:
        options = with_libraries(spec.options, lambda path: move("data", path))
        return replace(spec, target=move("model", spec.target), options=options)

    def on_cpu(self, spec: ModuleSpec) -> ModuleSpec:
        if read_settings(spec.options).is_on_cpu:
            return spec
        return replace(spec, options={k: v for k, v in spec.options.items() if k != "providers"})


class OnnxInstance(Instance):
    """A loaded ONNX model."""

    gives_up_outputs = True

    def __init__(
        self,
        name: str,
        signature: Signature,
        file: ModelFile,
        compiler: Compiler,
        params: Mapping[str, Array],
    ) -> None:
        self._name = name
        self._signature = signature
        self._outputs = tuple(port for port in signature.outputs if port not in signature.refused)
        self._file = file
        self._compiler = compiler
        self._params = params
        session = compiler.open_with(file, params, name) if params else compiler.open(file)
        self._caller = Caller(session, signature)
        self._lone = LoneCaller(compiler, file.digest, signature)

    def run(self, inputs: Mapping[str, Data], call: Call) -> Mapping[str, Any]:
        caller = (call.lone_threads and self._lone.get(call.lone_threads)) or self._caller
        try:
            return caller.run(inputs, call.outputs or self._outputs, call)
        except Exception as error:
            reason = reason_of(error)
        try:
            # Unlike ONNX Runtime's message, this one names the input.
            check_inputs(inputs, self._signature.inputs)
        except InputError as error:
            reason = str(error)
        raise ModuleError(f"module {self._name!r} failed: {reason}", self._name)

    def set_params(self, params: Mapping[str, Array]) -> None:
        if self._file.ort_format:
            raise InputError(
                f"module {self._name!r} is in ORT format, whose initializers are fixed"
            )
        # Copied, since they are read again by the next change.
        merged = {**self._params, **deepcopy(dict(params))}
        try:
            session = self._compiler.open_with(self._file, merged, self._name)
        except ConfigError as error:
            raise InputError(f"module {self._name!r} cannot take the parameters: {error}") from None
        self._caller, self._params = Caller(session, self._signature), merged
        self._lone.close()

    def close(self) -> None:
        # Frees the weights and the threads now, even if something still refers to the instance.
        vars(self).pop("_caller", None)
        self._lone.close()


def compiler_for(spec: ModuleSpec, resources: Resources, cache: Cache) -> Compiler:
    return Compiler(settings_of(spec, resources.device), resources.threads, cache)


def file_of(spec: ModuleSpec, signature: Signature) -> ModelFile:
    return ModelFile.from_snapshot(signature.snapshot, os.path.join(spec.folder, spec.target))
