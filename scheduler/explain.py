"""A plan as data, as text and as a drawing."""

from collections.abc import Iterator
from typing import Any

from .describe import describe_worker
from .graph import INPUTS, source_of
from .linking.report import printable
from .passes.costs import counted
from .passes.workers import stages_by_worker
from .plan import Block, Plan, Stage

# A drawing's boxes by identifier: the label, and the worker that it stands in.
_Boxes = dict[str, tuple[str, str | None]]
# The sources on each arrow, by its tail, its head and whether they are streams.
_Arrows = dict[tuple[str, str, bool], list[str]]


def explain(plan: Plan) -> dict[str, Any]:
    """JSON-ready. A worker's `env` may hold secrets, and is left out."""
    groups: dict[int, list[str]] = {}
    for source, group in plan.storage.items():
        groups.setdefault(group, []).append(source)
    nested = {s.name: own for s in plan.root.walk() if s.body and (own := _streams_and_state(s))}
    return {
        "stages": [_explain_stage(stage) for stage in plan.root.walk() if not stage.body],
        "workers": {name: describe_worker(worker) for name, worker in plan.workers.items()},
        **({"pipelines": nested} if nested else {}),
        "storage_groups": [{"tensors": tensors} for tensors in groups.values()],
        "reasons": list(plan.reasons),
    }


def _explain_stage(stage: Stage) -> dict[str, Any]:
    return {
        "name": stage.name,
        "modules": list(stage.modules),
        "worker": stage.worker,
        "sessions": sum(step.is_model for step in stage.steps),
        "steps": [list(step.parts) for step in stage.steps],
        **_streams_and_state(stage),
    }


def _streams_and_state(stage: Stage) -> dict[str, Any]:
    """Only what the stage has. Such a stage is never merged, so its first module is all."""
    head = stage.head
    yielded = head.signature.outputs if head.signature.yields else {}
    found = {
        "streams": list(head.streams),
        "final": [name for name, port in yielded.items() if port.final],
        "iterate": list(head.iterate),
        "state": {port: state.output for port, state in head.state.items()},
        "stateful": head.per_session and not stage.body and "session",
        "concurrency": head.concurrency,
    }
    return {key: value for key, value in found.items() if value}


def _notes(stage: Stage) -> str:
    notes = []
    for key, value in _streams_and_state(stage).items():
        text = ", ".join(value) if isinstance(value, list | dict) else value
        notes.append(f"{key}: {text}")
    return f" ({'; '.join(notes)})" if notes else ""


def format_plan(plan: Plan, *, reasons_from: int = 0) -> str:
    stages = [
        f"{_steps(stage)}{_notes(stage)}  in {stage.worker or '(no worker yet)'}"
        for stage in plan.root.walk()
        if not stage.body
    ]
    groups = explain(plan)["storage_groups"]
    sections = {
        "stages": stages,
        "pipelines": [s.name + _notes(s) for s in plan.root.walk() if s.body and _notes(s)],
        "workers": [_worker(plan, name) for name in plan.workers],
        "storage groups": [f"{n}: {', '.join(group['tensors'])}" for n, group in enumerate(groups)],
        "reasons": [f"- {reason}" for reason in plan.reasons[reasons_from:]],
    }
    return "\n".join(
        "\n  ".join([f"{title}:", *map(printable, lines)])
        for title, lines in sections.items()
        if lines
    )


def to_mermaid(plan: Plan) -> str:
    boxes, arrows = _drawing(plan)
    lines = [f'{key}(["{_mermaid(label)}"])' for key, label in _boxes_in(boxes, None)]
    for number, name in enumerate(stages_by_worker(plan)):
        lines.append(f'subgraph w{number}["{_mermaid(_worker(plan, name))}"]')
        lines += [f'  {key}["{_mermaid(label)}"]' for key, label in _boxes_in(boxes, name)]
        lines.append("end")
    for (tail, head, is_stream), sources in arrows.items():
        arrow = "==>" if is_stream else "-->"
        lines.append(f'{tail} {arrow}|"{_mermaid(", ".join(sources))}"| {head}')
    return "\n  ".join(["flowchart LR", *lines])


def to_dot(plan: Plan) -> str:
    boxes, arrows = _drawing(plan)
    lines = ["rankdir=LR;", "node [shape=box];"]
    lines += [f"{key} [label={_dot(label)}, shape=oval];" for key, label in _boxes_in(boxes, None)]
    for number, name in enumerate(stages_by_worker(plan)):
        lines += [f"subgraph cluster_{number} {{", f"  label={_dot(_worker(plan, name))};"]
        lines += [f"  {key} [label={_dot(label)}];" for key, label in _boxes_in(boxes, name)]
        lines.append("}")
    for (tail, head, is_stream), sources in arrows.items():
        style = ", style=bold" if is_stream else ""
        lines.append(f"{tail} -> {head} [label={_dot(', '.join(sources))}{style}];")
    return "\n  ".join(["digraph plan {", *lines]) + "\n}"


def _drawing(plan: Plan) -> tuple[_Boxes, _Arrows]:
    """Identifiers are numbers, so that names only ever stand in labels."""
    boxes: _Boxes = {}
    arrows: _Arrows = {}

    def box(label: str, worker: str | None = None) -> str:
        boxes[key := f"n{len(boxes)}"] = label, worker
        return key

    def draw(block: Block, makers: dict[str, str], ends: dict[str, str]) -> None:
        streams = block.streams()

        def connect(sources: tuple[str, ...], head: str) -> None:
            for source in sources:
                if source in makers:
                    arrows.setdefault((makers[source], head, source in streams), []).append(source)

        for stage in block.stages:
            if stage.body:
                first, last = (
                    box(f"start of {stage.name}"),
                    box(f"end of {stage.name}{_notes(stage)}"),
                )
                inner = {source_of(INPUTS, name): first for name in stage.body.inputs}
                draw(stage.body, inner, dict.fromkeys(stage.body.outputs, last))
            else:
                first = last = box(_steps(stage) + _notes(stage), stage.worker)
            connect(stage.reads, first)
            makers |= dict.fromkeys(stage.writes, last)
            for state in stage.head.state.values():
                connect((source_of(stage.head.name, state.output),), first)
        for name, binding in block.outputs.items():
            connect(binding, ends[name])

    inputs = {source_of(INPUTS, name): box(name) for name in plan.root.inputs}
    draw(plan.root, inputs, {name: box(name) for name in plan.root.outputs})
    return boxes, arrows


def _boxes_in(boxes: _Boxes, worker: str | None) -> Iterator[tuple[str, str]]:
    return ((key, label) for key, (label, home) in boxes.items() if home == worker)


def _steps(stage: Stage) -> str:
    return ", ".join(
        f"fused({', '.join(step.parts)})" if len(step.parts) > 1 else step.parts[0]
        for step in stage.steps
    )


def _worker(plan: Plan, name: str) -> str:
    worker = plan.workers[name]
    threads = f" of {counted(worker.threads, 'thread')}" if worker.threads else ""
    return f"{name}: {counted(worker.replicas, 'replica')}{threads} on {worker.device}"


def _mermaid(text: str) -> str:
    return "".join(
        char if char.isalnum() or char in " _.,/()+-:" else f"#{ord(char)};"
        for char in printable(text)
    )


def _dot(text: str) -> str:
    # Graphviz reads character entities in plain labels too.
    text = printable(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
    return f'"{text}"'
