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

from ..executor.tensors.arrays import Array
from . import runtime
from .model import Model, name_of

# Each node's fastest time is used, since other programs can only slow it down.
_FEWEST_RUNS = 5
_MOST_RUNS = 40
_BUDGET_S = 3.0
# The runtime stops recording at a million events, and reading them is slow long before.
_MOST_EVENTS = 60_000
_BLOCKED_SUFFIX = "_nchwc"
_CONVOLUTION_INPUTS = 3


@dataclass(frozen=True)
class Profile:
    """The measured time of each ONNX node, and where to cut."""

    # For each position in `Model.nodes`.
    seconds: list[float]
    # The cuts that break no fusion.
    clean_cuts: set[int]


def profile(model: Model, sample: Mapping[str, Array], scratch: Path) -> Profile:
    path = scratch / "optimised.onnx"
    optimised = _optimise(model, path)
    nodes = list(optimised.graph.node)
    positions = _positions_of(nodes, model)
    for index, node in enumerate(nodes):
        node.name = f"stagewise.{index}"
    onnx.save(optimised, path)
    fastest = _time_nodes(path, sample, len(nodes))
    seconds = [0.0] * len(model.nodes)
    written: dict[str, int] = {}
    for node, position in zip(nodes, positions, strict=True):
        if position is None:
            # A node that the runtime added, such as a cast, is charged to the one that feeds it.
            position = max((written.get(name, 0) for name in node.input), default=0)
        written |= dict.fromkeys(filter(None, node.output), position)
        seconds[position] += fastest.get(node.name, 0.0)
    return Profile(seconds, {position + 1 for position in positions if position is not None})


def _optimise(model: Model, path: Path) -> onnx.ModelProto:
    options = {
        "optimized_model_filepath": str(path),
        "session.optimized_model_external_initializers_file_name": "optimised.data",
    }
    runtime.open_session(model.path, runtime.MAPPED | options, model.path)
    return onnx.load(path, load_external_data=False)


def _time_nodes(path: Path, sample: Mapping[str, Array], count: int) -> dict[str, float]:
    options = {"enable_profiling": True, "profile_file_prefix": str(path.with_name("profile"))}
    session = runtime.open_session(path, runtime.UNOPTIMISED | options, "the optimised model")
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


def _positions_of(nodes: list[onnx.NodeProto], model: Model) -> list[int | None]:
    """Each optimised node's position in `Model.nodes`; None if the runtime added it."""
    by_tensor = {name_of(value): writer for value, writer in model.writers.items()}
    by_node = {node.name: position for position, node in enumerate(model.nodes) if node.name}
    positions: list[int | None] = []
    for node in nodes:
        # A node moved to the blocked layout writes a new tensor, and takes the old one's name.
        old_output = node.name.removesuffix(_BLOCKED_SUFFIX)
        if known := [by_tensor[name] for name in node.output if name in by_tensor]:
            positions.append(max(known))
        elif old_output != node.name and old_output in by_tensor:
            positions.append(_end_of_fusion(node, by_tensor[old_output], model))
        else:
            positions.append(by_node.get(node.name))
    return positions


def _end_of_fusion(node: onnx.NodeProto, position: int, model: Model) -> int:
    """A blocked convolution may absorb a sum and then an activation, and keep its name."""
    swallowed = [{"Add", "Sum"}] if len(node.input) > _CONVOLUTION_INPUTS else []
    swallowed += [{each.s.decode()} for each in node.attribute if each.name == "activation"]
    for op_types in swallowed:
        readers = model.readers.get(model.nodes[position].outputs[0], [])
        only_reader = readers[0] if len(readers) == 1 else len(model.nodes)
        if only_reader < len(model.nodes) and model.nodes[only_reader].op_type in op_types:
            position = only_reader
    return position
