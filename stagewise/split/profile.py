"""Times a model as ONNX Runtime really runs it, and charges the times to the original nodes.

The runtime fuses nodes and changes layouts, which moves a good share of the cost, so an
unoptimised profile would balance the wrong model. Each optimised node is charged to the last
original node that it stands for. A cut after such a node breaks no fusion.
"""

import json
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from ..executor.arrays import Array
from . import runtime
from .model import Model, name_of

# A node's time is its fastest: other programs can only slow it down, and seldom in every run.
_FEWEST_RUNS = 5
_MOST_RUNS = 40
_BUDGET_S = 3.0
# The runtime stops recording at a million events, and reading them is slow long before.
_MOST_EVENTS = 60_000
_BLOCKED_SUFFIX = "_nchwc"


@dataclass(frozen=True)
class Profile:
    # For each place in the model's row.
    seconds: list[float]
    # The cuts that break no fusion.
    clean_cuts: set[int]


def profile(model: Model, sample: Mapping[str, Array], scratch: Path) -> Profile:
    path = scratch / "optimised.onnx"
    optimised = _optimise(model, path)
    nodes = list(optimised.graph.node)
    places = _Matcher(model).places_of(nodes)
    for index, node in enumerate(nodes):
        node.name = f"stagewise.{index}"
    onnx.save(optimised, path)
    fastest = _time_nodes(path, sample, len(nodes))
    seconds = [0.0] * len(model.row)
    for node, place in zip(nodes, places, strict=True):
        seconds[place] += fastest.get(node.name, 0.0)
    return Profile(seconds, {place + 1 for place in places} - {len(model.row)})


def _optimise(model: Model, path: Path) -> onnx.ModelProto:
    settings = runtime.options(mapped=True)
    settings.optimized_model_filepath = str(path)
    settings.add_session_config_entry(
        "session.optimized_model_external_initializers_file_name", "optimised.data"
    )
    runtime.open_session(model.path, settings, model.path)
    return onnx.load(path, load_external_data=False)


def _time_nodes(path: Path, sample: Mapping[str, Array], count: int) -> dict[str, float]:
    settings = runtime.options(optimize=False)
    settings.enable_profiling = True
    settings.profile_file_prefix = str(path.with_name("profile"))
    session = runtime.open_session(path, settings, "the optimised model")
    give_up = time.monotonic() + _BUDGET_S
    for runs in range(1, _MOST_RUNS + 1):
        runtime.run(session, sample)
        if runs >= _FEWEST_RUNS and (time.monotonic() > give_up or runs * count > _MOST_EVENTS):
            break
    text = Path(session.end_profiling()).read_text(errors="replace")
    events: list[dict[str, Any]] = json.loads(text, strict=False)
    times = defaultdict(list)
    for event in events:
        if event["cat"] == "Node":
            times[event["name"].removesuffix("_kernel_time")].append(event["dur"] / 1e6)
    return {name: min(seconds) for name, seconds in times.items()}


class _Matcher:
    """Finds the place in a model's row that each optimised node stands for."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._tensors: dict[str, ir.Value] = {name_of(value): value for value in model.writers}
        self._nodes = {node.name: place for place, node in enumerate(model.row) if node.name}

    def places_of(self, nodes: list[onnx.NodeProto]) -> list[int]:
        named = [self._by_name(node) for node in nodes]
        claimed = {
            place
            for node, place in zip(nodes, named, strict=True)
            if place is not None and node.op_type != "ReorderOutput"
        }
        written: dict[str, int] = {}
        places = []
        for node, place in zip(nodes, named, strict=True):
            after = max((written.get(name, 0) for name in node.input), default=0)
            if place is None:
                # Added by the runtime, such as a cast: it goes with what feeds it.
                place = after
            elif node.name.endswith(_BLOCKED_SUFFIX):
                place = self._end_of_fusion(place, claimed)
            places.append(place)
            written |= dict.fromkeys(filter(None, node.output), place)
        return places

    def _by_name(self, node: onnx.NodeProto) -> int | None:
        names = list(node.output)
        if node.name.endswith(_BLOCKED_SUFFIX):
            # A node moved to the blocked layout writes a new tensor, and takes the old one's name.
            names.append(node.name.removesuffix(_BLOCKED_SUFFIX))
        known = [self._model.writers[self._tensors[n]] for n in names if n in self._tensors]
        return max(known) if known else self._nodes.get(node.name)

    def _end_of_fusion(self, place: int, claimed: set[int]) -> int:
        """Such a node may then swallow the sum and the activation that follow, keeping its name."""
        row = self._model.row
        while len(readers := self._model.readers.get(row[place].outputs[0], ())) == 1:
            if readers[0] in claimed or readers[0] == len(row):
                break
            place = readers[0]
        return place
