"""Turns an ensemble's steps and tensor maps into modules and bindings."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...executor.config.writer import format_pipeline
from ...output_folder import PIPELINE_FILE, path_from
from ...scheduler.errors import ConfigError
from ...scheduler.graph import INPUTS, source_of
from ..draft import Draft
from . import steps
from .modules import Choices, Template, make_template
from .pbtxt import Message
from .repository import Model, Port, Repository

_NESTED_FOLDER = "ensembles"
_SUBCLASS_FILE = "optional_inputs.py"
_SUBCLASS_HEAD = f'''"""An input may be absent only where its parameter has a default."""

from {steps.__name__} import PythonModel
'''
_SUBCLASS = """

class {name}(PythonModel):
    def __call__(self, /, {defaults}, **required):
        return super().__call__({passed}, **required)
"""
_CONVERT = f"{steps.__name__}:{steps.convert.__name__}"
_UNKNOWN_PORT = Port(None, None, None, batched=False, optional=False)


@dataclass(frozen=True)
class _Step:
    model: Model
    version: int
    # The ensemble's tensor for each of the model's ports.
    inputs: dict[str, str]
    outputs: dict[str, str]
    location: str


def import_triton(repository: Path, name: str, folder: Path, choices: Choices) -> Draft:
    """A model that is no ensemble becomes a pipeline of one step."""
    job = _Import(Repository(repository), folder, choices)
    root = _Pipeline(job, job.repository.find(name), folder, ())
    for model in job.repository.models.values():
        for field in model.config.unread():
            job.draft.lose(f"{model.name}: {field}")
    job.draft.files[PIPELINE_FILE] = root.text(job.draft.header(f"the Triton model {name}"))
    return job.draft


class _Import:
    """What the files of one import share."""

    def __init__(self, repository: Repository, folder: Path, choices: Choices) -> None:
        self.repository, self.folder, self.choices = repository, folder, choices
        self.draft = Draft()
        self._nested: dict[str, str] = {}
        self._subclasses: dict[str, str] = {}

    def nested_file(self, model: Model, parents: tuple[str, ...]) -> Path:
        if model.name in parents:
            raise ConfigError(f"an ensemble contains itself: {' > '.join([*parents, model.name])}")
        if model.name not in self._nested:
            pipeline = _Pipeline(self, model, self.folder / _NESTED_FOLDER, parents)
            self._nested[model.name] = _unique(model.name, self._nested.values())
            text = pipeline.text([f"Imported from the Triton model {model.name}."])
            self.draft.files[f"{_NESTED_FOLDER}/{self._nested[model.name]}.yaml"] = text
        return self.folder / _NESTED_FOLDER / f"{self._nested[model.name]}.yaml"

    def subclass(self, model: Model, optional: list[str]) -> str:
        """The name of an adapter that takes the model's optional inputs."""
        if model.name not in self._subclasses:
            words = "".join(re.findall("[A-Za-z0-9]+", model.name.title()))
            name = self._subclasses[model.name] = _unique(f"Step{words}", self._subclasses.values())
            files = self.draft.files
            files[_SUBCLASS_FILE] = files.get(_SUBCLASS_FILE, _SUBCLASS_HEAD) + _SUBCLASS.format(
                name=name,
                defaults=", ".join(f"{port}=None" for port in optional),
                passed=", ".join(f"{port}={port}" for port in optional),
            )
        return self._subclasses[model.name]


class _Pipeline:
    """One pipeline file. Between its modules, text is always `bytes`, as it is in Triton."""

    def __init__(self, job: _Import, model: Model, folder: Path, parents: tuple[str, ...]) -> None:
        self._job, self._model, self._folder = job, model, folder
        self._parents = (*parents, model.name)
        self._modules: dict[str, dict[str, Any]] = {}
        self._notes: dict[str, list[str]] = {}
        self._workers: dict[str, dict[str, Any]] = {}
        self._first_module: dict[str, str] = {}
        self._sources = {name: source_of(INPUTS, name) for name in model.inputs}
        if not model.inputs or not model.outputs:
            raise ConfigError(
                f"{model.config.location}: {model.name!r} must list inputs and outputs"
            )
        waiting = self._steps()
        while waiting:
            ready = [s for s in waiting if all(t in self._sources for t in s.inputs.values())]
            if not ready:
                raise ConfigError(self._explain_unready(waiting))
            self._add_step(ready[0])
            waiting.remove(ready[0])
        self._outputs = {name: self._output(name) for name in model.outputs}

    def text(self, header: Iterable[str]) -> str:
        inputs = {name: port.declaration("batch") for name, port in self._model.inputs.items()}
        document = {"name": self._model.name, INPUTS: inputs}
        document |= {"workers": self._workers} if self._workers else {}
        document |= {"modules": self._modules, "outputs": self._outputs}
        return format_pipeline(document, header=header, notes=self._notes)

    def _steps(self) -> list[_Step]:
        model = self._model
        if model.backend != "ensemble":
            inputs = {name: name for name in model.inputs}
            outputs = {name: self._tensor_of(name) for name in model.outputs}
            return [_Step(model, -1, inputs, outputs, model.config.location)]
        return [
            _Step(
                self._job.repository.find(step.get("model_name", ""), step.location),
                step.get("model_version", -1),
                step.pairs("input_map"),
                step.pairs("output_map"),
                step.location,
            )
            for step in model.config.child("ensemble_scheduling").all("step", Message)
        ]

    def _tensor_of(self, output: str) -> str:
        # A lone model may give an input and an output the same name.
        return output if self._model.backend == "ensemble" else f"output {output}"

    def _output(self, name: str) -> str:
        if (tensor := self._tensor_of(name)) not in self._sources:
            raise ConfigError(f"{self._model.config.location}: no step writes the output {name!r}")
        return self._sources[tensor]

    def _explain_unready(self, waiting: list[_Step]) -> str:
        written = {*self._sources, *(t for step in waiting for t in step.outputs.values())}
        return "\n".join(
            f"{step.location}: step {step.model.name!r} reads {tensor!r}, which nothing writes"
            for step in waiting
            for tensor in step.inputs.values()
            if tensor not in written
        ) or (
            f"{waiting[0].location}: these steps wait on a cycle: "
            + ", ".join(step.model.name for step in waiting)
        )

    def _add_step(self, step: _Step) -> None:
        model = step.model
        _check_ports(step)
        template = self._template(step)
        name = _unique(model.name, [INPUTS, *self._modules])
        module = dict(template.keys)
        module[INPUTS] = {
            port: self._convert(name, port, self._sources[tensor], model.inputs, template, True)
            for port, tensor in step.inputs.items()
        }
        outputs = {port: model.outputs.get(port, _UNKNOWN_PORT) for port in step.outputs}
        if template.kind == "python":
            module["outputs"] = {key: _inside(port).declaration() for key, port in outputs.items()}
        elif template.kind == "remote":
            # So that the pipeline can start before Triton has.
            module["outputs"] = {key: port.declaration() for key, port in outputs.items()}
        if template.worker is not None:
            # Steps of one model share its instances.
            module["worker"] = self._first_module.setdefault(model.name, name)
            self._workers[module["worker"]] = template.worker
        self._modules[name], self._notes[name] = module, template.notes
        for port, tensor in step.outputs.items():
            if tensor in self._sources:
                raise ConfigError(f"{step.location}: {tensor!r} is written twice")
            source = source_of(name, port)
            self._sources[tensor] = self._convert(
                name, port, source, model.outputs, template, False
            )

    def _template(self, step: _Step) -> Template:
        job, model = self._job, step.model
        if model.backend == "ensemble":
            path = job.nested_file(model, self._parents)
            return Template("pipeline", {"pipeline": path_from(self._folder, path)})
        template = make_template(model, step.version, self._folder, job.choices, job.draft)
        optional = [name for name, port in model.inputs.items() if port.optional]
        if template.kind == "python" and optional:
            file = path_from(self._folder, job.folder / _SUBCLASS_FILE)
            template.keys["python"] = f"{file}:{job.subclass(model, optional)}"
        return template

    def _convert(
        self,
        module: str,
        name: str,
        source: str,
        ports: dict[str, Port],
        template: Template,
        inward: bool,
    ) -> str:
        """`source`, through a module of its own if the model sees the tensor in another form."""
        outer = ports.get(name, _UNKNOWN_PORT)
        inner = _inside(outer)
        if template.kind == "onnx" and outer.dtype == "bytes":
            inner = replace(inner, dtype="string")
        before, after = (outer, inner) if inward else (inner, outer)
        args: dict[str, Any] = {}
        if before.shape != after.shape:
            args |= {"shape": before.shape, "reshape": after.shape}
        if before.dtype != after.dtype:
            args["dtype"] = after.dtype
        if not args or template.kind not in ("onnx", "python"):
            return source
        converter = _unique(f"{module}_{name}", [module, *self._modules])
        self._modules[converter] = {
            "python": _CONVERT,
            "args": args,
            INPUTS: {"value": source},
            "outputs": {"value": replace(after, optional=False).declaration()},
        }
        return source_of(converter, "value")


def _inside(port: Port) -> Port:
    return port if port.reshaped is None else replace(port, shape=port.reshaped)


def _check_ports(step: _Step) -> None:
    model, problems = step.model, []
    for side, mapped, ports in (
        ("input", step.inputs, model.inputs),
        ("output", step.outputs, model.outputs),
    ):
        # A configuration that lists none leaves them to the backend.
        for name in mapped if ports else ():
            if name not in ports:
                problems.append(f"has no {side} {name!r}; it has: {', '.join(ports)}")
    for name, port in model.inputs.items():
        if name not in step.inputs and not port.optional:
            problems.append(f"needs its input {name!r} in input_map")
    if problems:
        raise ConfigError("\n".join(f"{step.location}: {model.name!r} {text}" for text in problems))


def _unique(name: str, taken: Collection[str]) -> str:
    """`name`, made fit for a module or a file."""
    stem = name = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    number = 1
    while name in taken:
        number += 1
        name = f"{stem}_{number}"
    return name
