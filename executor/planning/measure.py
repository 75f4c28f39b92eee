"""Decides which modules may be measured, and computes their costs from the timings."""

import hashlib
import os
import sysconfig
from collections.abc import Collection
from math import inf

from msgspec import msgpack
from msgspec.structs import replace

from ...scheduler.errors import ConfigError
from ...scheduler.graph import Graph
from ...scheduler.passes.costs import Cost, Measurements
from ...scheduler.passes.workers import unplaced
from ...scheduler.plan import Plan, Stage
from ...scheduler.redaction import Redactor
from ..backends.cache import Cache, key_of
from ..backends.registry import find_backend
from ..system.budget import describe_cpu
from ..system.helper import HelperDied, HelperLost
from .helper import PlanningHelper
from .messages import Began, Failed, Measure, Measured, Timed

# Raise it when modules are measured differently.
_FORMAT = 1
_LIMIT_VARIABLE = "STAGEWISE_MEASURE_S"
_MADE_UP_LIMIT_S = 2.0
# The workers will load the modules and run these samples anyway, however long that takes.
_WARMUP_LIMIT_S = 8.0
_LONGEST_REASON = 200


def measure(graph: Graph, plan: Plan, helper: PlanningHelper) -> Measurements:
    """Starts no process unless a module that has no worker can be measured."""
    seconds = _limit_s(_WARMUP_LIMIT_S if graph.warmup else _MADE_UP_LIMIT_S)
    free = [stage for stage in unplaced(plan) if not stage.head.side_effects]
    if not free:
        return Measurements()
    if not seconds or graph.ray_address:
        because = "the workers are on a cluster" if seconds else f"{_LIMIT_VARIABLE} is 0"
        return Measurements(notes=(f"nothing is measured: {because}",))
    notes = []
    if not graph.warmup and not all(stage.steps[0].is_model for stage in free):
        notes.append("there is no `warmup` sample, and only ONNX models are given made-up ones")
    allowed = {s.head.name for s in plan.root.walk() if _may_call(s, plan, bool(graph.warmup))}
    if allowed.isdisjoint(stage.head.name for stage in free):
        return Measurements(notes=tuple(notes))

    question, cache = Measure(plan.root, allowed, graph.warmup), Cache()
    key = _key_of(question, seconds, graph)
    if known := cache.recall(key, Measurements):
        return known
    # By module and sample.
    runs: dict[str, dict[int, list[Cost]]] = {}
    failed: set[str] = set()
    latest, request_bytes = "", 0
    try:
        for answer in helper.ask(question, seconds):
            if isinstance(answer, Began):
                latest = answer.module
            elif isinstance(answer, Timed):
                for name, cost in answer.costs.items():
                    runs.setdefault(name, {}).setdefault(answer.sample, []).append(cost)
            elif isinstance(answer, Failed):
                failed.add(answer.module)
                words = Redactor(graph.secrets).redact(answer.reason).split()
                reason = " ".join(words)[:_LONGEST_REASON]
                notes.append(f"{answer.module!r} is not measured: {reason}")
            elif isinstance(answer, Measured):
                request_bytes = answer.request_bytes
                break
    except HelperLost as loss:
        failed.add(latest)
        where = f", in {latest!r}" if latest else ""
        what = f"died{where}: it {loss}" if isinstance(loss, HelperDied) else f"{loss}{where}"
        notes.append(f"the process that measured {what}")
    samples = len({sample for by_sample in runs.values() for sample in by_sample})
    costs = {name: _typical(runs[name].values(), samples) for name in runs if name not in failed}
    measurements = Measurements(costs, request_bytes, tuple(notes))
    # What failed or ran out of time may do better at the next start.
    if not failed:
        cache.note(key, measurements)
    return measurements


def _key_of(question: Measure, seconds: float, graph: Graph) -> str:
    """Covers the modules with their code and models, the samples, and the machine."""
    facts: list[object] = [question.root.outputs, question.root.defaults]
    for stage in question.root.walk():
        module, body = stage.head, stage.body
        content = b"" if body else find_backend(module.spec.kind).content_of(module.signature)
        signature = replace(module.signature, snapshot=content)
        facts += [replace(module, signature=signature, body=None, location="")]
        facts += [body.outputs, body.defaults] if body else []
    # The folder of packages changes when one is installed or upgraded.
    paths = [sysconfig.get_path("purelib")]
    paths += [path for module in graph.leaves() for path in module.spec.files.values()]
    stamps = [os.path.exists(path) and os.stat(path).st_ctime_ns for path in paths]
    asked = hashlib.sha256(msgpack.encode((facts, question.samples))).hexdigest()
    return key_of(
        "costs", _FORMAT, asked, sorted(question.modules), seconds, stamps, describe_cpu()
    )


def _may_call(stage: Stage, plan: Plan, has_samples: bool) -> bool:
    module = stage.head
    if stage.body or module.side_effects:
        return False
    backend = find_backend(module.spec.kind)
    if module.calls_at_once > 1 or module.tensor_device:
        return False
    if backend.concurrency > 1 or backend.on_cpu(module.spec) != module.spec:
        return False
    worker = plan.workers[stage.worker] if stage.worker else None
    if worker and (worker.env or worker.device != "cpu"):
        return False
    return has_samples or module.traits.is_model


def _typical(runs: Collection[list[Cost]], samples: int) -> Cost:
    """The mean, over the samples, of each one's quickest run. A skipped module costs nothing."""
    best = [min(costs, key=lambda cost: cost.wall_s) for costs in runs]
    return Cost(
        cpu_s=sum(cost.cpu_s for cost in best) / samples,
        wait_s=sum(cost.wait_s for cost in best) / samples,
        read_bytes=sum(cost.read_bytes for cost in best) // samples,
        memory_bytes=max(cost.memory_bytes for costs in runs for cost in costs),
        is_guess=any(cost.is_guess for cost in best),
    )


def _limit_s(default: float) -> float:
    text = os.environ.get(_LIMIT_VARIABLE) or str(default)
    try:
        if 0 <= (seconds := float(text)) < inf:
            return seconds
    except ValueError:
        pass
    raise ConfigError(f"{_LIMIT_VARIABLE} must be a number of seconds, not {text!r}")
