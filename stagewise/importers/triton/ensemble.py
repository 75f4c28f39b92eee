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
from .modules import MODEL_KINDS, Choices, Template, make_template
from .ports import Port
from .repository import Model, Repository
from .schedule import Step, ordered_steps
from .sequence_batching import idle_seconds, read_sequence_batching
from .sequences import Controls

_NESTED_FOLDER = "ensembles"


def import_triton(repository: Path, name: str, folder: Path, choices: Choices) -> Draft:
    """A model that is no ensemble becomes a pipeline of one step."""
    job = _Import(repository, folder, choices)
    root = _Pipeline(job, job.repository.find(name), folder, ())
    models = job.repository.models.values()
    if idle := [idle_seconds(model) for model in models if model.has_sequences]:
        # A sequence is of no use once any step has forgotten it.
        root.limits["session_ttl_s"] = min(idle)
    for version in job.repository.find(name).served_versions()[:-1]:
        job.draft.lose(f"{name}: version {version}; a pipeline has one version, here the newest")
    for model in models:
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
        self._nested: dict[str, tuple[Path, _Pipeline]] = {}

    def nested(self, model: Model, parents: tuple[str, ...]) -> "tuple[Path, _Pipeline]":
        """The ensemble's file, and what is in it."""
        if model.name in parents:
            raise ConfigError(f"an ensemble contains itself: {' > '.join([*parents, model.name])}")
        if model.name not in self._nested:
            pipeline = _Pipeline(self, model, self.folder / _NESTED_FOLDER, parents)
            stem = unique(model.name, [path.stem for path, _ in self._nested.values()])
            file = f"{_NESTED_FOLDER}/{stem}.yaml"
            text = pipeline.text([f"Imported from the Triton model {model.name}."])
            self.draft.files[file] = text
            self._nested[model.name] = self.folder / file, pipeline
        return self._nested[model.name]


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
        self.limits: dict[str, float] = {}
        self.has_sequences = False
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
        document |= {"limits": self.limits} if self.limits else {}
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
        subject = f"{self._model.config.location}: the outputs of {self._model.name!r}"
        return links.join(outputs) if _stream_of(outputs.values(), subject) else outputs

    def _add_step(self, step: Step, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns the tensors that the step writes."""
        model, template = step.model, self._template(step)
        name = unique(model.name, [INPUTS, *self._modules])
        # Holds the name while the modules that feed it are added.
        self._modules[name] = module = dict(template.keys)
        module[INPUTS], request = {}, None
        subject = f"{step.location}: the inputs of {model.name!r}"
        stream = _stream_of((tensors[mapped] for mapped in step.inputs.values()), subject)
        if stream and template.has_sequences:
            raise ConfigError(
                f"{subject} come from the decoupled step {stream!r}, and it uses "
                "sequence_batching; which of them start and end a sequence cannot be carried over"
            )
        self.has_sequences |= template.has_sequences
        for key, mapped in step.inputs.items():
            port, stem = model.inputs.get(key, Port()), f"{name}_{key}"
            tensor = self._links.match_batching(stem, tensors[mapped], port)
            if port.shape and not port.optional:
                request = request or tensor.source
            # The adapter checks and reshapes for itself.
            if template.kind != "python":
                label = f"input {key!r} of {model.name!r}"
                tensor = self._links.admit(stem, tensor, label, port, _as_seen(port, template))
            module[INPUTS][template.input_names.get(key, key)] = tensor.source
        outputs = {key: model.outputs.get(key, Port()) for key in step.outputs}
        module |= _output_keys(outputs, model, template)
        if stream:
            module["for_each"] = list(module[INPUTS])
            if template.kind == "python":
                module["args"] = module.get("args", {}) | {"reads_stream": True}
        if template.has_sequences and template.kind in ("python", "onnx"):
            self._add_sequence_keys(name, model, template)
        if template.worker is not None:
            # Steps of one model share its instances.
            module["worker"] = self._first_module.setdefault(model.name, name)
            self._workers[module["worker"]] = template.worker
        # Now in its place, after what it reads.
        self._modules[name], self._notes[name] = self._modules.pop(name), template.notes
        written, stream = {}, name if template.is_decoupled else stream
        for key, port in outputs.items():
            can_stray = model.backend == "python" or template.kind == "torch"
            can_stray |= key in template.straying
            source = source_of(name, template.output_names.get(key, key))
            tensor = Tensor(source, port, can_stray, None if stream else request, stream)
            seen = _as_seen(port, template)
            written[step.outputs[key]] = self._links.convert(f"{name}_{key}", tensor, seen, port)
        return written

    def _add_sequence_keys(self, name: str, model: Model, template: Template) -> None:
        module, job = self._modules[name], self._job
        batching = read_sequence_batching(model, job.folder, self._folder, job.draft)
        if batching.state and model.is_decoupled:
            text = "is decoupled and has implicit state; leave it on Triton with --python remote"
            raise ConfigError(f"{model.config.location}: {model.name!r} {text}")
        if batching.state:
            module["state"] = batching.state
        if template.kind == "python":
            # The adapter makes its own control inputs.
            declared = {key: port.declaration() for key, port in batching.outputs.items()}
            module["outputs"] = declared | module["outputs"]
        elif controls := batching.controls:
            for control in controls.values():
                control["dtype"] = "string" if control["dtype"] == "bytes" else control["dtype"]
            source = unique(f"{name}_controls", [INPUTS, *self._modules])
            self._modules[source] = {
                "python": f"{Controls.__module__}:{Controls.__name__}",
                "args": {"controls": controls, "batched": model.max_batch_size > 0},
                "stateful": "session",
                "outputs": {key: {"dtype": each["dtype"]} for key, each in controls.items()},
            }
            module[INPUTS] |= {key: source_of(source, key) for key in controls}

    def _template(self, step: Step) -> Template:
        job, model = self._job, step.model
        if model.backend == "ensemble":
            path, inner = job.nested(model, self._parents)
            outputs = inner.outputs.items()
            return Template(
                "pipeline",
                {"pipeline": path_from(self._folder, path)},
                straying={name for name, each in outputs if each.can_stray or each.port.optional},
                is_decoupled=any(each.stream for _, each in outputs),
                has_sequences=inner.has_sequences,
            )
        return make_template(model, step.version, self._folder, job.choices, job.draft)


def _stream_of(tensors: Iterable[Tensor], subject: str) -> str | None:
    """Like Triton, it refuses tensors that do not all follow the same decoupled step, or none."""
    streams = {tensor.stream for tensor in tensors}
    if len(streams) > 1:
        origins = sorted(repr(stream) if stream else "none" for stream in streams)
        raise ConfigError(f"{subject} follow different decoupled steps: {' and '.join(origins)}")
    return next(iter(streams), None)


def _as_seen(port: Port, template: Template) -> Port:
    """The port of the module. All but model files apply their own `reshape`, and take bytes."""
    if template.kind not in MODEL_KINDS.values():
        return port
    return replace(port.inside, dtype="string" if port.dtype == "bytes" else port.dtype)


def _output_keys(outputs: dict[str, Port], model: Model, template: Template) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    own = {template.output_names.get(name, name): port for name, port in outputs.items()}
    if template.kind == "torch":
        # TorchScript has no types, and Triton does not hold a result to its `dims`.
        seen = {name: _as_seen(port, template) for name, port in own.items()}
        keys["outputs"] = {name: port.declaration("batch") for name, port in seen.items()}
        keys["check_outputs"] = False
    elif template.kind in ("python", "remote"):
        # A remote module too, so that the pipeline can start before Triton has.
        keys["outputs"] = {name: port.declaration() for name, port in outputs.items()}
    elif "batch" in template.keys:
        # `max_batch_size` says that axis 0 is the batch, which the graph may not prove.
        shapes = {name: replace(port.inside, dtype=None) for name, port in own.items()}
        keys["outputs"] = {name: port.declaration("batch") for name, port in shapes.items()}
    if model.backend == "python":
        keys["check_outputs"] = False
    if template.kind == "python" and outputs.keys() != model.outputs.keys():
        keys["args"] = {"requested": list(outputs)}
    return keys
