"""Drafts a pipeline from its file and those it includes. It finds files, but runs no user code."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from typing import Any

from msgspec.structs import replace

from ...scheduler.errors import ConfigError
from ...scheduler.graph import INPUTS, ModuleSpec, Worker
from ...scheduler.linking.draft import Draft, DraftModule
from ...scheduler.linking.report import Findings, KeyPath, did_you_mean, listing
from ..backends import registry
from ..backends.base import Backend
from ..system.files import MissingFile, names_in, resolve_file
from . import entries, schema
from .document import MAX_VALUES, Scalar
from .inspection import describe_failure
from .scalars import Variables
from .source_file import SourceFile, read_source_file

# Those of nested pipelines count, once for each use.
MAX_MODULES = 10_000
MAX_NESTING = 64

_PIPELINE = "pipeline"
_BACKEND_KEYS = ("args", "files", "options", "outputs")
_NEGATED = re.compile(r"not\s+(?=\S)")


@dataclass
class _Use:
    """One use of a file: as the root, or as the body of the module `outer`."""

    file: SourceFile
    outer: DraftModule | None
    # The files that lead here, this one last.
    chain: tuple[SourceFile, ...]
    prefix: str
    used_workers: set[str] = field(default_factory=set)


class Drafter:
    """Turns decoded files into drafts, which the linker checks."""

    def __init__(self, findings: Findings, variables: Variables) -> None:
        self._findings = findings
        self._variables = variables
        self._kinds = tuple(dict.fromkeys((*schema.KINDS, *registry.kinds())))
        self._files: dict[str, SourceFile | None] = {}
        self._names_in = cache(names_in)
        self._module_count = 0
        self._value_count = 0
        self.workers: dict[str, Worker] = {}
        # Each after those that it includes, so the root is last.
        self.drafts: list[tuple[Draft, SourceFile]] = []
        # The modules that are sound enough to be inspected.
        self.leaves: list[tuple[DraftModule, SourceFile]] = []

    def draft(self, path: str) -> tuple[Draft, SourceFile]:
        file = self._read(path, path)
        if file is None:
            raise ConfigError(str(self._findings))
        return self._draft(_Use(file, None, (file,), "")), file

    def _read(self, path: str, shown: str) -> SourceFile | None:
        key = os.path.abspath(path)
        if key not in self._files:
            file = read_source_file(path, shown, self._findings, self._variables, self._kinds)
            self._files[key] = file
        return self._files[key]

    def _draft(self, use: _Use) -> Draft:
        file, entry = use.file, use.file.entry
        file.report.begin_use()
        self._count(file)
        for name, worker in entry.workers.items():
            key_path = ("workers", name)
            if "/" in name:
                file.report.error(key_path, f"worker name {name!r} must not hold '/'", key=True)
            self.workers[use.prefix + name] = entries.read_worker(file, worker, key_path)
        modules = {name: self._module(use, name, module) for name, module in entry.modules.items()}
        for name in entry.workers:
            if name not in use.used_workers:
                file.report.warn(("workers", name), f"no module uses worker {name!r}")
                del self.workers[use.prefix + name]
        if not entry.outputs and file.report.is_sound(("modules",)):
            _check_has_effects(file, modules.values())
        inputs = None if entry.inputs is None else entries.read_ports(file, entry.inputs, (INPUTS,))
        outputs = entries.read_outputs(file)
        draft = Draft(file.name, use.prefix, file.report, inputs, modules, outputs, entry.params)
        self.drafts.append((draft, file))
        return draft

    def _count(self, file: SourceFile) -> None:
        self._module_count += len(file.entry.modules)
        self._value_count += file.value_count
        if self._module_count > MAX_MODULES or self._value_count > MAX_VALUES:
            too_many_modules = self._module_count > MAX_MODULES
            limit = f"{MAX_MODULES:,} modules" if too_many_modules else f"{MAX_VALUES:,} values"
            self._findings.add(
                file.report.locate(("modules",), key=True),
                f"the pipeline has more than the limit of {limit}",
                "a nested pipeline counts once for each use",
            )
            raise ConfigError(str(self._findings))

    def _module(self, use: _Use, name: str, entry: schema.Module) -> DraftModule:
        file, outer = use.file, use.outer
        key_path = ("modules", name)
        path = use.prefix + name
        if name == INPUTS or "." in name or "/" in name:
            advice = "a module's name cannot be 'inputs', nor hold '.' or '/'"
            file.report.error(key_path, f"{name!r} cannot name a module", advice, key=True)
        kind, target = self._kind(file, entry, key_path, path)
        outputs = entries.read_ports(file, entry.outputs, (*key_path, "outputs"))
        if not entry.check_outputs:
            if kind == _PIPELINE:
                text = "`check_outputs` belongs on the modules inside a nested pipeline"
                file.report.error((*key_path, "check_outputs"), text, key=True)
            outputs = {port: replace(each, optional=True) for port, each in outputs.items()}
        if entry.device_tensors and kind not in ("", "python"):
            text = "`device_tensors` is for Python modules; other kinds need no key"
            file.report.error((*key_path, "device_tensors"), text, key=True)
        stateful = entry.stateful is True or bool(outer and outer.stateful)
        per_session = entry.stateful == "session" or bool(outer and outer.per_session)
        side_effects = entry.side_effects or bool(entry.stateful or (outer and outer.side_effects))
        state = entries.read_state(file, entry, key_path)
        if stateful and (entry.concurrency or 1) > 1:
            text = f"module {path!r} is stateful, so it takes its calls one by one, in order"
            file.report.error((*key_path, "concurrency"), text, key=True)
        spec = ModuleSpec(
            path,
            kind,
            target,
            file.folder,
            entry.args,
            self._find_files(file, entry, key_path, path),
            entry.options,
            (*entry.inputs, *state),
            outputs if file.report.is_sound((*key_path, "outputs")) else {},
            side_effects,
            check_outputs=entry.check_outputs,
            device_tensors=entry.device_tensors,
        )
        spec = _with_engine(use, entry, spec, key_path)
        negated = _NEGATED.match(entry.when or "")
        outer_timeout_s = outer.timeout_s if outer else None
        module = DraftModule(
            spec,
            key_path,
            {port: entries.read_binding(sources) for port, sources in entry.inputs.items()}
            | dict.fromkeys(state, ()),
            worker=self._worker(use, entry, key_path, path),
            timeout_s=entry.timeout_ms / 1000 if entry.timeout_ms else outer_timeout_s,
            side_effects=side_effects,
            stateful=stateful,
            batch=entries.read_batch(file, entry.batch, (*key_path, "batch")),
            for_each=entries.read_binding(entry.for_each),
            when=entry.when[negated.end() :] if entry.when and negated else entry.when,
            when_expected=negated is None,
            iterate=entries.read_binding(entry.iterate),
            state=state,
            per_session=per_session,
            concurrency=None
            if stateful
            else entry.concurrency or (outer.concurrency if outer else None),
        )
        if kind == _PIPELINE:
            module.body = self._include(use, module, entry)
        elif kind:
            if backend := _backend_of(kind):
                module.traits = backend.traits
                if backend.traits.batches_steps and not stateful:
                    module.concurrency = module.concurrency or backend.concurrency
            self._check_replicas(file, module)
            self._locate(file, module)
        return module

    def _kind(
        self, file: SourceFile, entry: schema.Module, key_path: KeyPath, path: str
    ) -> tuple[str, Any]:
        """The module's kind and target; the kind is empty if a mistake hides it."""
        kinds = [
            kind
            for kind in self._kinds
            if (getattr(entry, kind) if kind in schema.KINDS else file.node((*key_path, kind)))
            is not None
        ]
        if len(kinds) != 1:
            if kinds or file.report.is_sound(key_path):
                found = f"is both {' and '.join(kinds)}" if kinds else "has no kind"
                advice = f"give it exactly one of these keys: {', '.join(self._kinds)}"
                file.report.error(key_path, f"module {path!r} {found}", advice, key=True)
            return "", None
        (kind,) = kinds
        at = (*key_path, kind)
        target = file.untyped(at, as_text=isinstance(file.node(at), Scalar))
        if isinstance(target, dict) and (backend := _backend_of(kind)):
            names = [key for key in backend.text_keys if target.get(key) is not None]
            target |= {key: file.untyped((*at, key), as_text=True) for key in names}
        return (kind, target) if file.report.is_sound(at) else ("", None)

    def _worker(self, use: _Use, entry: schema.Module, key_path: KeyPath, path: str) -> str | None:
        file, named = use.file, use.file.entry.workers
        if entry.worker is None:
            return use.outer.worker if use.outer else None
        if isinstance(entry.worker, schema.Worker):
            candidates = (path if number == 1 else f"{path}-{number}" for number in count(1))
            name = next(name for name in candidates if name not in self.workers)
            self.workers[name] = entries.read_worker(file, entry.worker, (*key_path, "worker"))
            return name
        if entry.worker in named:
            use.used_workers.add(entry.worker)
            return use.prefix + entry.worker
        if not file.report.is_damaged(("workers",)):
            file.report.error(
                (*key_path, "worker"),
                f"module {path!r} names worker {entry.worker!r}, which is not under `workers`",
                f"the workers are: {listing(named)}",
                did_you_mean(file.report.guess(entry.worker, named)),
            )
        return None

    def _find_files(
        self, file: SourceFile, entry: schema.Module, key_path: KeyPath, path: str
    ) -> dict[str, str]:
        found = {}
        for name, text in entry.files.items():
            at = (*key_path, "files", name)
            try:
                if not file.report.is_damaged(at):
                    found[name] = resolve_file(text, file.folder)
            except ConfigError as error:
                file.report.error(at, f"module {path!r} file {name!r}: {self._describe(error)}")
                file.report.damage(at)
        return found

    def _check_replicas(self, file: SourceFile, module: DraftModule) -> None:
        replicas = self.workers[module.worker].replicas if module.worker else 1
        if module.stateful and replicas > 1:
            file.report.error(
                (*module.key_path, "stateful"),
                f"module {module.name!r} is stateful, "
                f"but its worker {module.worker!r} has {replicas} replicas",
                "each replica would have a state of its own; give it a worker with one",
            )

    def _locate(self, file: SourceFile, module: DraftModule) -> None:
        if not all(file.report.is_sound((*module.key_path, key)) for key in _BACKEND_KEYS):
            return
        if file.report.is_damaged((*module.key_path, "inputs")):
            return
        try:
            backend = registry.find_backend(module.spec.kind)
            module.spec = backend.locate(module.spec)
            for warning in backend.warnings_for(module.spec):
                file.report.warn(module.key_path, f"module {module.name!r}: {warning}")
        except Exception as error:
            key_path = (*module.key_path, module.spec.kind)
            file.report.error(key_path, f"module {module.name!r}: {self._describe(error)}")
        else:
            self.leaves.append((module, file))

    def _describe(self, error: Exception) -> str:
        if isinstance(error, MissingFile):
            return error.describe(
                lambda name, folder: self._findings.guess(name, self._names_in(folder))
            )
        return describe_failure(error)

    def _include(self, use: _Use, module: DraftModule, entry: schema.Module) -> Draft | None:
        file, report = use.file, use.file.report
        key_path = (*module.key_path, _PIPELINE)
        for key in _BACKEND_KEYS:
            if getattr(entry, key):
                message = f"module {module.name!r} is a pipeline, which takes no `{key}`"
                report.error((*module.key_path, key), message, key=True)
        try:
            path = resolve_file(module.spec.target, file.folder)
        except ConfigError as error:
            report.error(key_path, f"module {module.name!r}: {self._describe(error)}")
            return None
        if not os.path.isfile(path):
            advice = did_you_mean(os.path.join(module.spec.target, "pipeline.yaml"))
            report.error(key_path, f"module {module.name!r}: {path} is not a file", advice)
            return None
        shown = os.path.normpath(os.path.join(os.path.dirname(file.shown), module.spec.target))
        shown = self._variables.redact(shown if os.path.exists(shown) else path)
        if any(os.path.samefile(path, outer.path) for outer in use.chain):
            loop = " -> ".join((*(outer.shown for outer in use.chain), shown))
            report.error(key_path, f"module {module.name!r} makes a file include itself: {loop}")
            return None
        if len(use.chain) > MAX_NESTING:
            report.error(key_path, f"pipelines are nested deeper than the limit of {MAX_NESTING}")
            return None
        inner = self._read(path, shown)
        if inner is None:
            return None
        return self._draft(_Use(inner, module, (*use.chain, inner), f"{module.name}/"))


def _backend_of(kind: str) -> Backend | None:
    """None for a nested pipeline, and for a plug-in that does not load, which `_locate` reports."""
    try:
        return registry.find_backend(kind)
    except ConfigError:
        return None


def _with_engine(use: _Use, entry: schema.Module, spec: ModuleSpec, at: KeyPath) -> ModuleSpec:
    """A nested pipeline hands both keys down to the models inside it that have neither."""
    backend = _backend_of(spec.kind) if spec.kind != _PIPELINE else None
    if backend and not backend.traits.has_engines:
        for key in ("engine", "precision"):
            if getattr(entry, key):
                text = f"`{key}` is for ONNX models, and module {spec.name!r} is `{spec.kind}`"
                use.file.report.error((*at, key), text, key=True)
        return spec
    source = entry if entry.engine or entry.precision or not use.outer else use.outer.spec
    return replace(spec, engine=source.engine, precision=source.precision)


def _check_has_effects(file: SourceFile, modules: Iterable[DraftModule]) -> None:
    if not any(
        module.side_effects or module.state or module.spec.kind == _PIPELINE for module in modules
    ):
        advice = "add `outputs: {NAME: MODULE.OUTPUT}`, or give a module `side_effects: true`"
        file.report.error(("outputs",), "the pipeline has no outputs", advice, key=True)
