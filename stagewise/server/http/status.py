"""What the page draws: each pipeline's stages, what feeds them, and their running totals."""

from collections.abc import Iterable
from time import monotonic
from typing import Any

from ...executor.engine.engine import Engine
from ...scheduler.graph import INPUTS, source_of
from ...scheduler.plan import Block
from ..catalog import Catalog

# The stages, by name, that a value comes from. None stands for the pipeline's inputs.
Origins = list[str | None]


def status_of(catalog: Catalog) -> dict[str, Any]:
    pipelines = [_pipeline(catalog, name) for name in catalog.names]
    return {"time": monotonic(), "ready": catalog.healthy, "pipelines": pipelines}


def _pipeline(catalog: Catalog, name: str) -> dict[str, Any]:
    engine = catalog.running.get(name)
    return catalog.status(name) | (_running(engine) if engine else {})


def _running(engine: Engine) -> dict[str, Any]:
    plan, stats = engine.plan, engine.stats()
    feeders: dict[str, Origins] = {}
    given: dict[str, Origins] = {source_of(INPUTS, name): [None] for name in plan.root.inputs}
    outputs = _trace(plan.root, given, [], feeders)
    return {
        "problem": engine.problem,
        "inputs": list(plan.root.inputs),
        "outputs": list(outputs),
        "outputs_from": _merged(outputs.values()),
        "requests": stats["requests"],
        "request_seconds": stats["request_seconds"],
        "memory": stats["memory"],
        "streams": stats["streams"],
        "sessions": stats["sessions"],
        # Lists, since a script's objects reorder some keys and give others a meaning.
        "stages": [
            {"name": name, "from": origins, **stats["stages"][name]}
            for name, origins in feeders.items()
            # A reload may have come between the plan and the stats.
            if name in stats["stages"]
        ],
        "workers": [
            {"name": name, "concurrency": plan.concurrency.get(name, 1), **worker}
            for name, worker in stats["workers"].items()
        ],
    }


def _trace(
    block: Block, given: dict[str, Origins], conditions: Origins, feeders: dict[str, Origins]
) -> dict[str, Origins]:
    """Notes what feeds each stage, through nested pipelines. Returns what feeds each output."""
    known = dict(given)

    def origins_of(sources: Iterable[str]) -> Origins:
        return _merged(known.get(source, []) for source in sources)

    for stage in block.stages:
        starts_block = all(source in given for source in stage.reads)
        inherited = conditions if starts_block else []
        if stage.body is None:
            feeders[stage.name] = _merged([origins_of(stage.reads), inherited])
            known |= {source: [stage.name] for source in stage.writes}
            continue
        head = stage.head
        inner = {source_of(INPUTS, port): origins_of(bound) for port, bound in head.inputs.items()}
        guards = _merged([inherited, origins_of(head.when.binding if head.when else ())])
        results = _trace(stage.body, inner, guards, feeders)
        known |= {source: results.get(port, []) for port, source in stage.steps[0].outputs.items()}
    return {name: origins_of(binding) for name, binding in block.outputs.items()}


def _merged(lists: Iterable[Origins]) -> Origins:
    return list(dict.fromkeys(origin for origins in lists for origin in origins))
