"""Reads a model's `sequence_batching`: control inputs, implicit state and the idle limit."""

import io
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from ...executor.rpc.open_inference import DATATYPES, decode_tensors
from ...executor.tensors.arrays import NUMPY_DTYPES, Array
from ...output_folder import path_from
from ...proto import open_inference_pb2 as pb
from ...scheduler.errors import ConfigError, InputError
from ...scheduler.signature import TensorType
from ..draft import Draft
from .configuration import to_json
from .links import unique
from .pbtxt import Message
from .ports import DTYPES, Port
from .repository import Model
from .sequences import read_controls

_STATE_FOLDER = "initial_state"
_USUAL_IDLE_US = 1_000_000
_MOST_ELEMENTS = 1 << 26


@dataclass
class SequenceBatching:
    """What a module needs of it."""

    controls: dict[str, dict[str, Any]]
    # The module's `state`, and the outputs that give it.
    state: dict[str, dict[str, Any]]
    outputs: dict[str, Port]


def idle_seconds(model: Model) -> float:
    batching = model.config.child("sequence_batching")
    return (batching.get("max_sequence_idle_microseconds", 0) or _USUAL_IDLE_US) / 1e6


def hidden_ports(model: Model) -> set[str]:
    """The inputs and outputs that the batcher serves, and not the caller."""
    batching = model.config.child("sequence_batching")
    names = {entry.get("name", "") for entry in batching.all("control_input", Message)}
    states = batching.all("state", Message)
    return names | {state.get(key, "") for state in states for key in ("input_name", "output_name")}


def read_sequence_batching(
    model: Model, root: Path, folder: Path, draft: Draft
) -> SequenceBatching:
    """Files of first values go under `root`, and `folder` holds the pipeline file."""
    batching = model.config.child("sequence_batching")
    # Reading these lists their settings as losses, and not the strategy itself.
    for strategy in ("direct", "oldest"):
        batching.child(strategy)
    batching.dismiss("control_input", "iterative_sequence")
    try:
        found = SequenceBatching(read_controls(to_json(batching)), {}, {})
    except ConfigError as error:
        raise ConfigError(f"{batching.location}: {error}") from None
    batch = (1,) if model.max_batch_size > 0 else ()
    for state in batching.all("state", Message):
        name, output = state.get("input_name", ""), state.get("output_name", "")
        dtype, dims = DTYPES.get(state.get("data_type", "")), state.all("dims", int)
        if not (name and output and dtype):
            text = "a state needs an input_name, an output_name and a data_type"
            raise ConfigError(f"{state.location}: {text}")
        first = _first_value(model, state, dtype, draft)
        first = first.reshape((*batch, *first.shape))
        if dtype == "bytes":
            initial = first.tolist()
        else:
            np.save(content := io.BytesIO(), first)
            stem = unique(f"{model.name}_{name}", [Path(path).stem for path in draft.binary_files])
            draft.binary_files[path := f"{_STATE_FOLDER}/{stem}.npy"] = content.getvalue()
            initial = {"file": path_from(folder, root / path)}
        found.state[name] = {"from": output, "initial": initial}
        found.outputs[output] = Port(dtype, (*(-1 for _ in batch), *dims), batched=bool(batch))
    return found


def _first_value(model: Model, state: Message, dtype: str, draft: Draft) -> Array:
    """With no `initial_state`, Triton gives any contents, with 1 on each free axis."""
    initial = state.child("initial_state")
    initial.dismiss("name", "data_type", "zero_data")
    shape = initial.all("dims", int) or [abs(axis) for axis in state.all("dims", int)]
    if min(shape, default=0) < 0 or prod(shape) > _MOST_ELEMENTS:
        text = f"a first state needs fixed dims, of at most {_MOST_ELEMENTS:,} elements"
        raise ConfigError(f"{initial.location}: {text}")
    if not (name := initial.get("data_file", "")):
        return (
            np.full(shape, "", object) if dtype == "bytes" else np.zeros(shape, NUMPY_DTYPES[dtype])
        )
    path = model.folder / _STATE_FOLDER / name
    draft.sources.append(path)
    # The file has a tensor's bytes as the protocol carries them.
    tensor = pb.ModelInferRequest.InferInputTensor(
        name=name, datatype=DATATYPES[dtype], shape=shape
    )
    port = TensorType("string" if dtype == "bytes" else dtype)
    try:
        return np.asarray(decode_tensors([tensor], [path.read_bytes()], {name: port}, "file")[name])
    except OSError as error:
        raise ConfigError(f"{initial.location}: cannot read {path}: {error.strerror}") from None
    except InputError as error:
        raise ConfigError(f"{initial.location}: {error}") from None
