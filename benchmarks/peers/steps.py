"""The steps of each workload, shared by all peers so that they do the same work.

A step is built once in each process. It takes the tensors of one or more requests, and returns
those of each.
"""

import os
import runpy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from . import converted
from .setups import Setup
from .workload import Array, Workload

Tensors = dict[str, Array]
Function = Callable[[list[Tensors]], list[Tensors]]
# By name: the Open Inference datatype, and the shape after the batch axis.
Ports = dict[str, tuple[str, list[int]]]

EMBED_EXAMPLE = str(Path(__file__).parents[2] / "configs/embed/stages.py")
TOKENS: Ports = {name: ("INT64", [-1]) for name in ("ids", "mask", "types")}


@dataclass(frozen=True)
class Step:
    build: Callable[[], Function]
    inputs: Ports
    outputs: Ports
    instances: int = 1
    batch: int = 1


def steps_of(workload: Workload, setup: Setup) -> list[Step]:
    model_step = partial(Step, instances=setup.instances, batch=setup.batch)
    if workload.kind == "chain":
        row = ("FP32", [-1])
        return [
            model_step(partial(build_add, model, setup), {"x": row}, {"x": row})
            for model in workload.files.values()
        ]
    hidden: Ports = {"hidden": ("FP32", [-1, 384])}
    return [
        Step(
            partial(build_tokenize, workload.files["vocabulary"]), {"text": ("BYTES", [1])}, TOKENS
        ),
        model_step(partial(build_encode, workload.files["model"], setup), TOKENS, hidden),
        Step(build_pool, hidden | {"mask": TOKENS["mask"]}, {"embedding": ("FP32", [384])}),
    ]


def from_body(workload: Workload, body: bytes) -> Tensors:
    """Over HTTP a request is its raw bytes, the cheapest encoding that there is."""
    if workload.kind == "chain":
        return {"x": np.frombuffer(body, np.float32).reshape(1, -1)}
    return {"text": np.array([body.decode()], object)}


def only(tensors: Tensors) -> Array:
    (array,) = tensors.values()
    return array


def open_session(model: str, setup: Setup) -> Callable[[Tensors], Array]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = setup.threads
    # A pool that spins between calls would take the cores of the other steps.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if setup.instances > 1:
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(model, options)
    return lambda feeds: session.run(None, feeds)[0]


def open_encoder(model: str, setup: Setup) -> Callable[[Tensors], Array]:
    """With BENCH_CONVERTED, the model that `stagewise tune` left in that folder."""
    if "BENCH_CONVERTED" not in os.environ:
        return open_session(model, setup)
    folder = Path(os.environ["BENCH_CONVERTED"])
    if (folder / converted.PROPERTIES).exists():
        return converted.open_with_openvino(folder, setup.threads)
    return open_session(str(folder / converted.GRAPH), setup)


def build_add(model: str, setup: Setup) -> Function:
    run = open_session(model, setup)

    def add(requests: list[Tensors]) -> list[Tensors]:
        if len(requests) == 1:
            return [{"x": run(requests[0])}]
        joined = np.concatenate([request["x"] for request in requests])
        return [{"x": row} for row in run({"x": joined})[:, None]]

    return add


def build_tokenize(vocabulary: str) -> Function:
    tokenizer = runpy.run_path(EMBED_EXAMPLE)["Tokenize"](vocabulary, 256)
    return lambda requests: [
        dict(zip(TOKENS, tokenizer(request["text"]), strict=True)) for request in requests
    ]


def build_encode(model: str, setup: Setup) -> Function:
    run = open_encoder(model, setup)

    def encode(requests: list[Tensors]) -> list[Tensors]:
        lengths = [request["ids"].shape[1] for request in requests]
        ids, mask, types = np.zeros((3, len(requests), max(lengths)), np.int64)
        for row, (request, length) in enumerate(zip(requests, lengths, strict=True)):
            ids[row, :length], mask[row, :length] = request["ids"], request["mask"]
        hidden = run({"input_ids": ids, "attention_mask": mask, "token_type_ids": types})
        return [
            {"hidden": hidden[row : row + 1, :length], "mask": requests[row]["mask"]}
            for row, length in enumerate(lengths)
        ]

    return encode


def build_pool() -> Function:
    pool = runpy.run_path(EMBED_EXAMPLE)["pool"]
    return lambda requests: [{"embedding": pool(**request)} for request in requests]
