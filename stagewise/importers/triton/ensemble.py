"""Turns an ensemble's steps and tensor maps into modules and bindings."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ...executor.config.writer import format_pipeline
from ...output_folder import PIPELINE_FILE, path_from
from ...scheduler.errors import ConfigError
from ...scheduler.graph import INPUTS, source_of
from ..draft import Draft
from .completion import complete
from .links import Links, Tensor, unique
from .modules import Choices, Template, make_template
from .ports import Port
from .repository import Model, Repository
from .schedule import Step, ordered_steps

_NESTED_FOLDER = "ensembles"


def import_triton(repository: Path, name: str, folder: Path, choices: Choices) -> Draft:
    """A model that is no ensemble becomes a pipeline of one step."""
    job = _Import(repository, folder, choices)
    root = _Pipeline(job, job.repository.find(name), folder, ())
    for version in job.repository.find(name).served_versions()[:-1]:
        job.draft.lose(f"{name}: version {version}; a pipeline has one version, here the newest")
    for model in job.repository.models.values():
        for field in model.config.unread():
            job.draft.lose(f"{model.name}: {field}")
    job.draft.files[PIPELINE_FILE] = root.text(job.draft.header(f"the Triton model {name}"))
    return job.draft


class _Import:
    """What the files of one import share."""

    def __init__(self, repository: Path, folder: Path, choices: Choices) -> None:
        self.folder, self.choices = folder, choices
        self.draft = Draft()
        self.repository = Repository(repository, partial(complete, draft=self.draft))
        self._nested: dict[str, str] = {}
        self._straying: dict[str, set[str]] = {}

    def nested(self, model: Model, parents: tuple[str, ...]) -> tuple[Path, set[str]]:
        """The ensemble's file, and those of its outputs that can stray."""
        if model.name in parents:
            raise ConfigError(f"an ensemble contains itself: {' > '.join([*parents, model.name])}")
        if model.name not in self._nested:
            pipeline = _Pipeline(self, model, self.folder / _NESTED_FOLDER, parents)
            self._nested[model.name] = unique(model.name, self._nested.values())
            self._straying[model.name] = {
                name
                for name, tensor in pipeline.outputs.items()
                if tensor.can_stray or tensor.port.optional
            }
            text = pipeline.text([f"Imported from the Triton model {model.name}."])
            self.draft.files[f"{_NESTED_FOLDER}/{self._nested[model.name]}.yaml"] = text
        path = self.folder / _NESTED_FOLDER / f"{self._nested[model.name]}.yaml"
        return path, self._straying[model.name]


class _Pipeline:
    """One pipeline file. Between its modules, text is always `bytes`, as it is in Triton."""

    def __init__(self, job: _Import, model: Model, folder: Path, parents: tuple[str, ...]) -> None:
        self._job, self._model, self._folder = job, model, folder
        self._parents = (*parents, model.name)
        self._modules: dict[str, dict[str, Any]] = {}
        self._links = Links(self._modules)
        self._notes: dict[str, list[str]] = {}
        self._workers: dict[str, dict[str, Any]] = {}
        self._first_module: dict[str, str] = {}
        if not model.inputs or not model.outputs:
            because = f", since {model.why_incomplete}" if model.why_incomplete else ""
            raise ConfigError(
                f"{model.config.location}: {model.name!r} must list inputs and outputs{because}"
            )
        given = {name: Tensor(source_of(INPUTS, name), port) for name, port in model.inputs.items()}
        if model.backend == "ensemble":
            self.outputs = self._add_ensemble(given)
        else:
            inputs, outputs = ({name: name for name in side} for side in (given, model.outputs))
            step = Step(model, -1, inputs, outputs, model.config.location)
            self.outputs = self._add_step(step, given)

    def text(self, header: Iterable[str]) -> str:
        inputs = {name: port.declaration("batch") for name, port in self._model.inputs.items()}
        outputs = {name: tensor.source for name, tensor in self.outputs.items()}
        document: dict[str, Any] = {"name": self._model.name, INPUTS: inputs}
        if (version := self._model.served_versions()[-1]) != 1:
            document["model_version"] = version
        document |= {"workers": self._workers} if self._workers else {}
        document |= {"modules": self._modules, "outputs": outputs}
        return format_pipeline(document, header=header, notes=self._notes)

    def _add_ensemble(self, given: dict[str, Tensor]) -> dict[str, Tensor]:
        steps, links = ordered_steps(self._model, self._job.repository), self._links
        tensors = {
            name: links.convert(f"{name}_reshape", tensor, tensor.port, tensor.port.inside)
            for name, tensor in given.items()
        }
        for step in steps:
            tensors |= self._add_step(step, tensors)
        outputs = {}
        for name, port in self._model.outputs.items():
            tensor = links.match_batching(name, tensors[name], port.inside)
            outputs[name] = links.convert(f"{name}_reshape", tensor, port.inside, port)
        return outputs

    def _add_step(self, step: Step, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns the tensors that the step writes."""
        model, template = step.model, self._template(step)
        name = unique(model.name, [INPUTS, *self._modules])
        # Holds the name while the modules that feed it are added.
        self._modules[name] = module = dict(template.keys)
        module[INPUTS], request = {}, None
        for key, mapped in step.inputs.items():
            port, stem = model.inputs.get(key, Port()), f"{name}_{key}"
            tensor = self._links.match_batching(stem, tensors[mapped], port)
            if port.shape and not port.optional:
                request = request or tensor.source
            # The adapter checks and reshapes for itself.
            if template.kind != "python":
                label = f"input {key!r} of {model.name!r}"
                tensor = self._links.admit(stem, tensor, label, port, _as_seen(port, template))
            module[INPUTS][key] = tensor.source
        outputs = {key: model.outputs.get(key, Port()) for key in step.outputs}
        module |= _output_keys(outputs, model, template)
        if template.worker is not None:
            # Steps of one model share its instances.
            module["worker"] = self._first_module.setdefault(model.name, name)
            self._workers[module["worker"]] = template.worker
        # Now in its place, after what it reads.
        self._modules[name], self._notes[name] = self._modules.pop(name), template.notes
        written = {}
        for key, port in outputs.items():
            can_stray = model.backend == "python" or key in template.straying
            tensor = Tensor(source_of(name, key), port, can_stray, request)
            seen = _as_seen(port, template)
            written[step.outputs[key]] = self._links.convert(f"{name}_{key}", tensor, seen, port)
        return written

    def _template(self, step: Step) -> Template:
        job, model = self._job, step.model
        if model.backend == "ensemble":
            path, straying = job.nested(model, self._parents)
            keys = {"pipeline": path_from(self._folder, path)}
            return Template("pipeline", keys, straying=straying)
        return make_template(model, step.version, self._folder, job.choices, job.draft)


def _as_seen(port: Port, template: Template) -> Port:
    """The port of the module. All but an ONNX model apply their own `reshape`, and take bytes."""
    if template.kind != "onnx":
        return port
    return replace(port.inside, dtype="string" if port.dtype == "bytes" else port.dtype)


def _output_keys(outputs: dict[str, Port], model: Model, template: Template) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    if template.kind in ("python", "remote"):
        # A remote module too, so that the pipeline can start before Triton has.
        keys["outputs"] = {name: port.declaration() for name, port in outputs.items()}
    elif "batch" in template.keys:
        # `max_batch_size` says that axis 0 is the batch, which the graph may not prove.
        shapes = {name: replace(port.inside, dtype=None) for name, port in outputs.items()}
        keys["outputs"] = {name: port.declaration("batch") for name, port in shapes.items()}
    if model.backend == "python":
        keys["check_outputs"] = False
    if template.kind == "python" and outputs.keys() != model.outputs.keys():
        keys["args"] = {"requested": list(outputs)}
    return keys
