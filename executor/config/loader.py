"""Loads a pipeline file: read, draft, inspect, link. Every step goes on past a mistake."""

import os

from msgspec.structs import replace

from ...scheduler.errors import ConfigError
from ...scheduler.graph import Graph, Mode, ModuleSpec, Worker
from ...scheduler.linking.apis import link_apis
from ...scheduler.linking.batch_settings import settle_batches
from ...scheduler.linking.inputs import infer_inputs
from ...scheduler.linking.link import link
from ...scheduler.linking.report import Findings
from ..backends.registry import find_backend
from .drafting import Drafter
from .entries import read_limits
from .inspection import inspect_all
from .samples import read_defaults, read_initial_state, read_warmup
from .scalars import Variables
from .source_file import read_source_file


def load_graph(path: str | os.PathLike[str], *, mode: Mode | None = None) -> Graph:
    """The checked dependency map, or a ConfigError that lists every mistake.

    `mode` overrides the file's. In parallel mode no user code runs in this process.
    """
    if mode not in (None, "parallel", "serial"):
        raise ConfigError(f"mode must be 'parallel' or 'serial', not {mode!r}")
    findings = Findings()
    variables = Variables()
    drafter = Drafter(findings, variables)
    root, root_file = drafter.draft(os.fspath(path))
    entry = root_file.entry
    mode = mode or entry.mode

    settle_batches(root)
    _inspect(drafter, mode, on_cluster=mode == "parallel" and entry.cluster is not None)
    for draft, file in drafter.drafts:
        infer_inputs(draft)
        draft.defaults = read_defaults(file, draft)
        read_initial_state(file, draft)
    graph = link(root)
    apis = link_apis(entry.api, graph, root.report)
    warmup = read_warmup(root_file, root)
    if findings.errors:
        raise ConfigError(str(findings))
    return replace(
        graph,
        workers=drafter.workers,
        mode=mode,
        model_version=entry.model_version,
        apis=apis,
        limits=read_limits(entry.limits),
        warmup=warmup,
        ray_address=entry.cluster.ray if entry.cluster else None,
        warnings=tuple(findings.warnings),
        serious_warnings=tuple(text for text, serious in findings.warnings.items() if serious),
        secrets=variables.secrets,
    )


def pipeline_name(path: str | os.PathLike[str]) -> str:
    """The pipeline's name. Loads no module, and ignores mistakes that do not hide the name."""
    findings = Findings()
    file = read_source_file(os.fspath(path), os.fspath(path), findings, Variables(), ())
    if file is None or not file.report.is_sound(("name",)):
        raise ConfigError(str(findings))
    return file.name


def _inspect(drafter: Drafter, mode: Mode, *, on_cluster: bool) -> None:
    questions = [
        (module.spec, drafter.workers[module.worker] if module.worker else Worker())
        for module, _ in drafter.leaves
    ]
    if on_cluster:
        questions = [_without_devices(*question) for question in questions]
    answers = inspect_all(questions, isolated=mode == "parallel")
    for (module, file), answer in zip(drafter.leaves, answers, strict=True):
        if isinstance(answer, str):
            key_path = (*module.key_path, module.spec.kind)
            file.report.error(key_path, f"module {module.name!r}: {answer}")
            file.report.damage(key_path)
        else:
            module.signature = answer


def _without_devices(spec: ModuleSpec, worker: Worker) -> tuple[ModuleSpec, Worker]:
    """The server need not have the cluster's devices. Each node checks its own at load."""
    return find_backend(spec.kind).on_cpu(spec), replace(worker, device="cpu")
