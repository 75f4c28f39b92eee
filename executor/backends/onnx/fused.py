"""Runs a fused module: as one ONNX session if possible, otherwise part by part.

A call runs part by part when an input is absent, when only some parts are needed, and when the
fused ONNX session has failed. So such calls, and all errors, are the same as without fusion. Every
call runs that way on a device that accepts the parts but refuses the fused graph.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from ....scheduler.errors import ConfigError, InputError, ModuleError
from ....scheduler.graph import Device, ModuleSpec, source_of, split_source
from ....scheduler.signature import Signature, TensorType, fits
from ...tensors.arrays import Array, Data, conform
from ..base import Backend, Call, Instance, Move, Resources
from ..cache import Cache, key_of
from .backend import OnnxBackend, OnnxInstance, compiler_for, file_of
from .caller import Caller
from .lone import LoneCaller
from .model_file import ModelFile
from .recipe import Recipe, shape_output
from .runtime import OnnxSession

_log = logging.getLogger("stagewise")

_Params = Mapping[str, Mapping[str, Array]]
_REMEMBERED_SUBSETS = 256


class FusedBackend(Backend):
    """Loads fused modules. `spec.target` is a recipe, from which the graph can be rebuilt."""

    def inspect(self, spec: ModuleSpec, resources: Resources) -> Signature:
        return msgspec.convert(spec.target, Recipe).module_signature()

    def load(self, spec: ModuleSpec, signature: Signature, resources: Resources) -> Instance:
        recipe = msgspec.convert(spec.target, Recipe)
        return FusedInstance(recipe, spec, resources)

    def tensor_device(self, spec: ModuleSpec, resources: Resources) -> Device | None:
        return OnnxBackend().tensor_device(spec, resources)

    def relocate(self, spec: ModuleSpec, signature: Signature, move: Move) -> ModuleSpec:
        # Each cluster node builds the fused model itself, since the result depends on its CPU.
        recipe = msgspec.convert(spec.target, Recipe)
        parts = {
            name: replace(part, spec=OnnxBackend().relocate(part.spec, part.signature, move))
            for name, part in recipe.parts.items()
        }
        target = msgspec.to_builtins(replace(recipe, parts=parts))
        return replace(spec, target=target, options=next(iter(parts.values())).spec.options)


class FusedInstance(Instance):
    """A loaded fused module."""

    gives_up_outputs = True

    def __init__(self, recipe: Recipe, spec: ModuleSpec, resources: Resources) -> None:
        self._recipe = recipe
        self._cache = Cache(recipe.spare_folder)
        self._compiler = compiler_for(spec, resources, self._cache)
        self._files = {name: file_of(p.spec, p.signature) for name, p in recipe.parts.items()}
        self._params: _Params = {}
        self._parts: dict[str, OnnxInstance] = {}
        self._signature = recipe.graph_signature()
        self._input_count = len(self._signature.inputs)
        self._checks = {shape_output(s): shapes for s, shapes in recipe.shape_checks().items()}
        self._check_names = tuple(self._checks)
        self._live_parts = live = recipe.needed_for(recipe.outputs)
        self._needs_all_parts = lru_cache(_REMEMBERED_SUBSETS)(
            lambda outputs: recipe.needed_for(outputs) == live
        )

        facts = [
            (name, self._files[name].digest, part.inputs) for name, part in recipe.parts.items()
        ]
        digest = key_of(facts, recipe.outputs, self._signature, self._check_names)
        size = sum(file.size for file in self._files.values())
        self._lone = LoneCaller(self._compiler, digest, self._signature)
        self._caller: Caller | None = None
        try:
            session = self._compiler.cached(digest, size, lambda path: self._build({}, path))
        except ConfigError as error:
            if self._compiler.settings.is_on_cpu:
                raise
            self._parts = {name: self._open_part(name, {}) for name in self._live_parts}
            _log.warning("%r runs module by module: as one graph, %s", spec.name, error)
        else:
            self._caller = Caller(session, self._signature)

    def run(self, inputs: Mapping[str, Data], call: Call) -> Mapping[str, Any]:
        names = call.outputs or self._recipe.outputs
        if self._needs_all_parts(names) and self._caller and len(inputs) == self._input_count:
            caller = (call.lone_threads and self._lone.get(call.lone_threads)) or self._caller
            try:
                outputs = caller.run(inputs, names + self._check_names, call)
            except Exception:
                pass  # Only running the parts alone can show which one fails.
            else:
                if not self._checks or self._passes_checks(outputs):
                    return outputs
        return self._run_parts(inputs, names, call)

    def set_params(self, params: Mapping[str, Array]) -> None:
        merged = {name: dict(values) for name, values in self._params.items()}
        changed = {split_source(key)[0] for key in params}
        for key, value in params.items():
            name, initializer = split_source(key)
            if name not in self._files:
                raise InputError(f"{key!r} names none of the modules {', '.join(self._files)}")
            merged.setdefault(name, {})[initializer] = deepcopy(value)
        try:
            unfused = changed.difference(self._live_parts) if self._caller else changed
            parts = {name: self._open_part(name, merged[name]) for name in unfused}
            caller = self._caller and Caller(self._build(merged, None), self._signature)
        except ConfigError as error:
            modules = ", ".join(map(repr, sorted(changed)))
            raise InputError(f"module {modules} cannot take the parameters: {error}") from None
        self._caller, self._params = caller, merged
        self._lone.close()
        for name in changed:
            self._parts.pop(name, None)
        if not caller:
            self._parts |= parts

    def close(self) -> None:
        self._caller = None
        self._lone.close()
        self._parts.clear()

    def _build(self, params: _Params, save_to: Path | None) -> OnnxSession:
        files = {
            name: self._files[name].readable(self._cache, keep=save_to is None)
            for name in self._live_parts
        }
        with _merged(self._recipe, files, params, self._cache) as draft:
            session = self._compiler.open_draft(draft, save_to)
        for file in files.values():
            file.check_unchanged(self._cache)
        return session

    def _passes_checks(self, outputs: dict[str, Any]) -> bool:
        for name, shapes in self._checks.items():
            found = tuple(outputs.pop(name).tolist())
            if not all(fits(found, shape) for shape in shapes):
                return False
        return True

    def _run_parts(
        self, inputs: Mapping[str, Data], names: tuple[str, ...], call: Call
    ) -> dict[str, Any]:
        values = dict(inputs)
        needed = self._recipe.needed_for(names)
        read = {*names, *(s for name in needed for s in self._recipe.parts[name].inputs.values())}
        for name in needed:
            part = self._recipe.parts[name]
            ports = part.signature
            if any(
                s not in values and not ports.inputs[p].optional for p, s in part.inputs.items()
            ):
                continue
            feed = {port: values[s] for port, s in part.inputs.items() if s in values}
            wanted = tuple(port for port in ports.outputs if source_of(name, port) in read)
            part_call = Call(wanted)
            part_call.device = call.device
            for port, value in self._part(name).run(feed, part_call).items():
                if port in part.spec.outputs:
                    _check_declared(value, ports.outputs[port], name, port)
                values[source_of(name, port)] = value
        return {source: values.get(source) for source in names}

    def _part(self, name: str) -> OnnxInstance:
        if name not in self._parts:
            try:
                self._parts[name] = self._open_part(name, self._params.get(name, {}))
            except ConfigError as error:
                raise ModuleError(f"module {name!r} failed: {error}", name) from None
        return self._parts[name]

    def _open_part(self, name: str, params: Mapping[str, Array]) -> OnnxInstance:
        signature = self._recipe.parts[name].signature
        return OnnxInstance(name, signature, self._files[name], self._compiler, params)


def check_joinable(recipe: Recipe) -> None:
    """Raises ConfigError if the parts cannot form one graph. Opens no ONNX session."""
    cache = Cache(recipe.spare_folder)
    files = {
        name: file_of(part.spec, part.signature).readable(cache, keep=False)
        for name, part in recipe.parts.items()
    }
    with _merged(recipe, files, {}, cache):
        pass


@contextmanager
def _merged(
    recipe: Recipe, files: Mapping[str, ModelFile], params: _Params, cache: Cache
) -> Iterator[Path]:
    from .merge import write_merged

    try:
        with cache.scratch() as folder:
            yield write_merged(recipe, files, params, folder)
    except OSError as error:
        raise ConfigError(f"cannot write the fused model: {error}") from None


def _check_declared(value: object, kind: TensorType, module: str, port: str) -> None:
    try:
        conform(value, kind, f"output {port!r}")
    except InputError as error:
        raise ModuleError(f"module {module!r} failed: {error}", module) from None
