"""What `stagewise bench` says of its measurements."""

from typing import Any

from ..executor.engine.engine import Engine
from ..scheduler.plan import Plan
from .load import Load

_PERCENTILES = (50, 90, 99)
_PARTS = ("queue", "transfer", "compute")
# A worker that computes for less of the time than this is not the bottleneck.
_SATURATED = 0.5


def busy_shares(plan: Plan, load: Load) -> dict[str, float]:
    """How much of the time each worker's replicas were computing."""
    shares = dict.fromkeys(plan.workers, 0.0)
    for stage in plan.root.walk():
        if (name := stage.worker) is not None:
            capacity = plan.workers[name].replicas * plan.concurrency.get(name, 1)
            shares[name] += load.stages[stage.name]["compute_s"] / load.seconds / capacity
    return shares


def report(engine: Engine, alone: Load, loaded: Load) -> dict[str, Any]:
    """JSON-ready. The stages' times are means for one task, under load."""
    plan, stages = engine.plan, {}
    for stage in plan.root.walk():
        if stage.worker is not None:
            counters = loaded.stages[stage.name]
            tasks = counters["tasks"] or 1
            stages[stage.name] = {
                "worker": stage.worker,
                "tasks": counters["tasks"],
                "batch": counters["calls"] / tasks,
                **{f"{part}_ms": counters[f"{part}_s"] / tasks * 1e3 for part in _PARTS},
            }
    shares = busy_shares(plan, loaded)
    bottleneck = None
    if shares:
        worker = max(shares, key=shares.__getitem__)
        own = (name for name, stage in stages.items() if stage["worker"] == worker)
        slowest = max(own, key=lambda name: loaded.stages[name]["compute_s"])
        bottleneck = {"stage": slowest, "worker": worker, "busy": shares[worker]}
    return {
        "pipeline": engine.name,
        "alone": _figures(alone),
        "loaded": _figures(loaded),
        "stages": stages,
        "bottleneck": bottleneck,
    }


def _figures(load: Load) -> dict[str, float]:
    return {
        "concurrency": load.concurrency,
        "requests": len(load.latencies_s),
        "throughput": load.throughput,
        **{f"p{percentile}_ms": load.latency_s(percentile) * 1e3 for percentile in _PERCENTILES},
    }


def format_report(figures: dict[str, Any]) -> str:
    keys = [f"p{percentile}_ms" for percentile in _PERCENTILES]
    loads = [["load", "in flight", "requests", "throughput /s", *map(_title, keys)]]
    for name in ("alone", "loaded"):
        load = figures[name]
        counts = str(load["concurrency"]), str(load["requests"]), f"{load['throughput']:.1f}"
        loads.append([name, *counts, *(f"{load[key]:.2f}" for key in keys)])
    keys = [f"{part}_ms" for part in _PARTS]
    stages = [["stage", "worker", "tasks", "batch", *map(_title, keys)]]
    for name, stage in figures["stages"].items():
        counts = stage["worker"], str(stage["tasks"]), f"{stage['batch']:.1f}"
        stages.append([name, *counts, *(f"{stage[key]:.3f}" for key in keys)])
    return "\n\n".join([_table(loads), _table(stages), _verdict(figures["bottleneck"])])


def _verdict(bottleneck: dict[str, Any] | None) -> str:
    if bottleneck is None:
        return "bottleneck: the dispatcher, since no module runs"
    stage, worker, busy = bottleneck["stage"], bottleneck["worker"], bottleneck["busy"]
    if busy >= _SATURATED:
        return f"bottleneck: stage {stage!r}; its worker {worker!r} computes {busy:.0%} of the time"
    return (
        "bottleneck: dispatch and transfer, or too few requests in flight; the busiest worker, "
        f"{worker!r}, computes {busy:.0%} of the time, most of it for stage {stage!r}"
    )


def _title(key: str) -> str:
    return key.replace("_", " ")


def _table(rows: list[list[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows
    )
