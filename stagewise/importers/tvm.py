"""Imports the `pipeline_config` that TVM's pipeline executor exported.

It holds only the wiring. ONNX files stand in for the compiled modules, in `mod_idx` order.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from ..executor.backends.onnx import protos
from ..executor.config.writer import format_pipeline
from ..output_folder import PIPELINE_FILE, path_from
from ..scheduler.errors import ConfigError
from ..scheduler.graph import INPUTS, source_of
from ..scheduler.signature import suggestion
from .draft import Draft

# DLPack's numbers.
_CPU, _CUDA = 1, 2
_OTHER_DEVICES = {4: "OpenCL", 7: "Vulkan", 8: "Metal", 10: "ROCm", 12: "an extension device"}


class _Dependency(Struct):
    global_output_index: int | None = None
    mod_idx: int | None = None
    input_name: str | None = None


class _Output(Struct):
    output_idx: int
    dependencies: list[_Dependency] = []


class _Module(Struct):
    mod_idx: int
    output: list[_Output] = []
    dev: str = "1,0"
    cpu_affinity: str = ""


class _Input(Struct):
    global_interface_name: str
    mod_idx: int
    module_interface_name: str


class _ParamGroup(Struct):
    global_param_name: str
    mod_idx: int


class _Config(Struct):
    module_connection: list[_Module]
    input_connection: list[_Input]
    param_connection: list[_ParamGroup] = []


class _StandIn:
    """The ONNX file that takes a module's place, and the bindings made to it so far."""

    def __init__(self, index: int, path: Path) -> None:
        self.name, self.path = f"mod{index}", path
        graph = protos.parse(str(path)).graph
        self.inputs = [port.name for port in graph.input]
        self.weights = {tensor.name for tensor in graph.initializer}
        self.outputs = [port.name for port in graph.output]
        self.bindings: dict[str, str] = {}

    def __str__(self) -> str:
        return f"{self.name} ({self.path.name})"


def import_tvm(path: Path, models: Sequence[Path], folder: Path) -> Draft:
    draft = Draft(sources=[path, *models])
    config = _read(path, draft)
    modules = sorted(config.module_connection, key=lambda module: module.mod_idx)
    indices = [module.mod_idx for module in modules]
    if len(set(indices)) != len(indices):
        raise ConfigError(f"{path}: two modules have the same mod_idx")
    if len(models) != len(modules):
        raise ConfigError(
            f"{path} has {len(modules)} modules, but --models names {len(models)} files; "
            "give one for each, in the order of mod_idx"
        )
    wiring = _Wiring({i: _StandIn(i, model) for i, model in zip(indices, models, strict=True)})
    wiring.connect(config)
    entries = {}
    for module in modules:
        model = wiring.models[module.mod_idx]
        entries[model.name] = {
            "onnx": path_from(folder, model.path),
            "inputs": model.bindings,
            # TVM gave every module a thread of its own.
            "worker": _device(module, draft) | _affinity(module, wiring.problems),
        }
    if wiring.problems:
        raise ConfigError("\n".join(f"{path}: {problem}" for problem in wiring.problems))
    for model in wiring.models.values():
        if not model.weights:
            for group in [group for group, name in wiring.params.items() if name == model.name]:
                del wiring.params[group]
                draft.lose(f"parameter group {group!r}: {model} has no initializers to set")
    document = {
        INPUTS: list(dict.fromkeys(link.global_interface_name for link in config.input_connection)),
        "modules": entries,
        "outputs": {str(index): source for index, source in sorted(wiring.outputs.items())},
    } | ({"params": wiring.params} if wiring.params else {})
    header = draft.header(f"the TVM pipeline configuration {path.name}")
    draft.files[PIPELINE_FILE] = format_pipeline(document, header=header)
    return draft


class _Wiring:
    """Checks every connection against the stand-ins, and gathers all the mistakes."""

    def __init__(self, models: dict[int, _StandIn]) -> None:
        self.models = models
        self.outputs: dict[int, str] = {}
        self.params: dict[str, str] = {}
        self.problems: list[str] = []

    def connect(self, config: _Config) -> None:
        for link in config.input_connection:
            source = source_of(INPUTS, link.global_interface_name)
            self._bind(source, link.mod_idx, link.module_interface_name)
        for module in config.module_connection:
            for output in module.output:
                self._connect_output(self.models[module.mod_idx], output)
        for group in config.param_connection:
            if model := self._find(group.mod_idx, f"parameter group {group.global_param_name!r}"):
                self.params[group.global_param_name] = model.name
        for model in self.models.values():
            for port in model.inputs:
                if port not in model.bindings and port not in model.weights:
                    self.problems.append(
                        f"nothing is connected to input {port!r} of {model}; if TVM took it as "
                        "a parameter, make it an initializer"
                    )
        if not self.outputs and not self.problems:
            self.problems.append("no dependency has a global_output_index")

    def _connect_output(self, model: _StandIn, output: _Output) -> None:
        if not 0 <= output.output_idx < len(model.outputs):
            self.problems.append(
                f"{model} has no output {output.output_idx}; it has: {', '.join(model.outputs)}"
            )
            return
        source = source_of(model.name, model.outputs[output.output_idx])
        for link in output.dependencies:
            if link.global_output_index is not None:
                first = self.outputs.setdefault(link.global_output_index, source)
                if first != source:
                    self.problems.append(
                        f"global output {link.global_output_index} is both {first} and {source}"
                    )
            elif link.mod_idx is not None and link.input_name is not None:
                self._bind(source, link.mod_idx, link.input_name)
            else:
                self.problems.append(
                    f"a dependency of {source} needs global_output_index, or mod_idx and input_name"
                )

    def _bind(self, source: str, index: int, port: str) -> None:
        if not (model := self._find(index, source)):
            return
        if port not in model.inputs:
            self.problems.append(
                f"{source} goes to input {port!r} of {model}, which has: {', '.join(model.inputs)}"
                + suggestion(port, model.inputs)
            )
        elif (first := model.bindings.setdefault(port, source)) != source:
            self.problems.append(f"input {port!r} of {model} gets both {first} and {source}")

    def _find(self, index: int, what: str) -> _StandIn | None:
        if index not in self.models:
            self.problems.append(f"{what} goes to mod_idx {index}, which does not exist")
        return self.models.get(index)


def _read(path: Path, draft: Draft) -> _Config:
    if path.is_dir():
        path = path / "pipeline_config"
    try:
        data = msgspec.json.decode(path.read_bytes())
        if isinstance(data, dict) and isinstance(data.get("pipeline_config"), str):
            # The `config` that export_library returned. Its paths are those of another machine.
            path = path.with_name(Path(data["pipeline_config"]).name)
            data = msgspec.json.decode(path.read_bytes())
        config = msgspec.convert(data, _Config)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise ConfigError(f"{path} is not a TVM pipeline_config: {error}") from None
    for key in _unknown_keys(data, config, ""):
        draft.lose(f"{key.lstrip('.')} is not a field that this importer knows")
    return config


def _unknown_keys(data: Any, parsed: Any, where: str) -> Iterator[str]:
    if isinstance(parsed, list):
        for index, item in enumerate(parsed):
            yield from _unknown_keys(data[index], item, f"{where}[{index}]")
    elif isinstance(parsed, Struct):
        for key, value in data.items():
            if key in parsed.__struct_fields__:
                yield from _unknown_keys(value, getattr(parsed, key), f"{where}.{key}")
            else:
                yield f"{where}.{key}"


def _device(module: _Module, draft: Draft) -> dict[str, str]:
    match = re.fullmatch(r"\s*([0-9]+)\s*,\s*([0-9]+)\s*", module.dev)
    kind = int(match[1]) if match else 0
    if match and kind == _CUDA:
        return {"device": f"cuda:{int(match[2])}"}
    if kind != _CPU:
        device = _OTHER_DEVICES.get(kind, "an unknown device")
        draft.lose(
            f"mod{module.mod_idx} ran on {device} (dev {module.dev}), and now runs on the CPU"
        )
    return {}


def _affinity(module: _Module, problems: list[str]) -> dict[str, list[int]]:
    cores = [core.strip() for core in module.cpu_affinity.split(",") if core.strip()]
    if not all(core.isascii() and core.isdigit() for core in cores):
        problems.append(
            f"cpu_affinity of mod{module.mod_idx} must be like '0,1', not {module.cpu_affinity!r}"
        )
        return {}
    return {"cpu_affinity": sorted(set(map(int, cores)))} if cores else {}
