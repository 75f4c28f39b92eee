"""A split from start to finish: sample, profile, cut, write and check."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from ..executor.config.writer import format_pipeline
from ..executor.tensors.arrays import Array
from ..output_folder import PIPELINE_FILE, staged
from ..scheduler.errors import InputError
from ..scheduler.graph import INPUTS, source_of
from ..scheduler.signature import format_shape
from .cuts import balanced_parts, check_crossings, parts_at, transfer_seconds
from .layout import keep_blocked_layout
from .model import Model, name_of
from .profile import profile
from .sample import make_sample, port_type
from .tensors import learn_tensors
from .verify import check_parts, run_whole


@dataclass(frozen=True)
class Part:
    """One of the models that a split wrote, with its estimated costs."""

    name: str
    nodes: int
    inputs: list[ir.Value]
    outputs: list[ir.Value]
    compute_s: float
    transfer_s: float
    input_bytes: int

    @property
    def file(self) -> str:
        return f"{self.name}.onnx"


@dataclass(frozen=True)
class Split:
    """The result of a split."""

    parts: list[Part]
    # The largest difference from the whole model, as a share of that output's largest value.
    difference: float
    unchecked_outputs: tuple[str, ...]

    @property
    def speedup(self) -> float:
        """The throughput to expect with a core for each part, against the whole on one."""
        slowest = max(part.compute_s + part.transfer_s for part in self.parts)
        return sum(part.compute_s for part in self.parts) / slowest


def split_model(
    path: Path,
    folder: Path,
    *,
    stages: int = 2,
    at: Sequence[str] = (),
    shapes: Mapping[str, tuple[int, ...]] | None = None,
    given: Mapping[str, Array] | None = None,
    force: bool = False,
    progress: Callable[[str], object] = lambda text: None,
) -> Split:
    """Writes the parts and their pipeline file to `folder`. With `at`, `stages` is not used."""
    model = Model(path)
    _check_outputs(model)
    groups = parts_at(model, at) if at else None
    sample = make_sample(model.inputs, shapes or {}, given or {})
    described = ", ".join(f"{name} {format_shape(array.shape)}" for name, array in sample.items())
    sources = [path, *{Path(tensor.path) for tensor in model.external}]
    with staged(folder, force=force, sources=sources) as stage:
        progress(f"profiling on {described}")
        whole = run_whole(path, sample)
        sizes = learn_tensors(model, sample)
        if groups:
            check_crossings(model, groups, sizes)
        with tempfile.TemporaryDirectory(dir=stage) as scratch:
            costs = profile(model, sample, Path(scratch))
        parts = [
            _describe(model, f"part{number}", positions, sizes, costs.seconds)
            for number, positions in enumerate(
                groups or balanced_parts(model, sizes, costs, stages), 1
            )
        ]
        progress(f"writing {len(parts)} parts")
        for part in parts:
            extracted = model.extract(part.inputs, part.outputs)
            keep_blocked_layout(extracted)
            model.save(extracted, stage / part.file)
        progress("checking the parts against the whole")
        difference = check_parts([stage / part.file for part in parts], sample, whole)
        header = f"Written by `stagewise split` from {path.name}. Timed on one thread: {described}."
        notes = {
            part.name: [f"{part.nodes} nodes, {part.compute_s * 1e3:.2f} ms"] for part in parts
        }
        text = format_pipeline(_document(model, parts), header=[header], notes=notes)
        (stage / PIPELINE_FILE).write_text(text, encoding="utf-8")
    return Split(parts, difference, whole.random)


def _check_outputs(model: Model) -> None:
    if not model.nodes:
        raise InputError(f"{model.path} computes nothing from its inputs")
    for value in model.outputs:
        if value.type is not None and port_type(value) is None:
            raise InputError(f"output {value.name!r} is {value.type}, which split cannot check")


def _describe(
    model: Model,
    name: str,
    positions: list[int],
    sizes: Mapping[ir.Value, int],
    seconds: Sequence[float],
) -> Part:
    inputs, outputs = model.ports(positions)
    return Part(
        name,
        len(positions),
        inputs,
        outputs,
        compute_s=sum(seconds[position] for position in positions),
        transfer_s=sum(transfer_seconds(sizes.get(value, 0)) for value in (*inputs, *outputs)),
        input_bytes=sum(sizes[value] for value in inputs),
    )


def _document(model: Model, parts: list[Part]) -> dict[str, Any]:
    writers = dict.fromkeys(model.inputs, INPUTS)
    writers |= {value: part.name for part in parts for value in part.outputs}

    def bindings(values: list[ir.Value]) -> dict[str, str]:
        return {name_of(value): source_of(writers[value], name_of(value)) for value in values}

    return {
        INPUTS: {name_of(value): _declaration(value) for value in model.inputs},
        "modules": {
            part.name: {"onnx": part.file, "inputs": bindings(part.inputs), "worker": {}}
            for part in parts
        },
        "outputs": bindings(model.outputs),
    }


def _declaration(value: ir.Value) -> dict[str, Any]:
    """Axis names are left out: a pipeline would enforce them, and the whole model does not."""
    port = port_type(value)
    assert port is not None
    return {"dtype": port.dtype} | ({} if port.shape is None else {"shape": port.shape})
