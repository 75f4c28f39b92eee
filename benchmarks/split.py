"""ResNet-50 and MiniLM, each split in two on two cores, against the whole model.

Run: python benchmarks/split.py

Every placement runs as a pipeline that is kept full. They take turns, and each ratio is the
median over the rounds, so that a busy moment does not favour one of them.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections import deque
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from resnet import build_resnet

import stagewise
from stagewise.executor.config.writer import format_pipeline
from stagewise.split.splitter import split_model

TOKENS = 128
IN_FLIGHT = 8
BASELINE = "whole, one thread"
SPLIT = "split in two"
WORKERS = {
    BASELINE: {"threads": 1},
    "whole, two threads": {"threads": 2},
    "whole, two replicas": {"replicas": 2, "threads": 1},
}

Request = dict[str, np.ndarray]


def resnet50(folder: Path) -> tuple[Path, Request, str]:
    image = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)
    return build_resnet(folder / "resnet50.onnx"), {"image": image}, "logits"


def minilm(folder: Path) -> tuple[Path, Request, str]:
    ids = np.random.default_rng(0).integers(1000, 20000, (1, TOKENS))
    request = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    path = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    return path, request, "last_hidden_state"


MODELS = {"ResNet-50, one image": resnet50, f"MiniLM, {TOKENS} tokens": minilm}


def write_placements(model: Path, request: Request, output: str, folder: Path) -> dict[str, Path]:
    paths = {}
    for index, (name, worker) in enumerate(WORKERS.items()):
        inputs = {port: f"inputs.{port}" for port in request}
        module = {"onnx": str(model), "inputs": inputs, "worker": worker}
        document = {"modules": {"whole": module}, "outputs": {output: f"whole.{output}"}}
        paths[name] = folder / f"whole{index}.yaml"
        paths[name].write_text(format_pipeline(document))
    split_model(model, folder / "split", stages=2, given=request)
    # Next to the baseline in the order of turns, since the machine drifts between them.
    return {SPLIT: folder / "split/pipeline.yaml"} | paths


def throughput(pipeline: stagewise.Pipeline, request: Request, seconds: float) -> float:
    """Requests a second, leaving out the time that the pipeline takes to fill and to drain."""
    tickets = deque(pipeline.run(request) for _ in range(IN_FLIGHT))

    def finish_two() -> None:
        # Two replicas finish in pairs, so an odd count would be off by up to one request.
        for _ in range(2):
            pipeline.get_output(tickets.popleft())
            tickets.append(pipeline.run(request))

    finish_two()
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        finish_two()
        count += 2
    for ticket in tickets:
        pipeline.get_output(ticket)
    return count / elapsed


def compare(title: str, folder: Path, rounds: int, seconds: float) -> None:
    model, request, output = MODELS[title](folder)
    with ExitStack() as stack:
        pipelines = {
            name: stack.enter_context(stagewise.Pipeline(path))
            for name, path in write_placements(model, request, output, folder).items()
        }
        expected = pipelines[BASELINE].infer(request)[output]
        for pipeline in pipelines.values():
            np.testing.assert_allclose(pipeline.infer(request)[output], expected, atol=1e-3)
        rates: dict[str, list[float]] = {name: [] for name in pipelines}
        for _ in range(rounds):
            for name, pipeline in pipelines.items():
                rates[name].append(throughput(pipeline, request, seconds))
    print(f"{title:<24}{'requests/s':>12}{'ratio':>8}  range")
    for name, own in rates.items():
        ratios = [rate / base for rate, base in zip(own, rates[BASELINE], strict=True)]
        print(
            f"  {name:<22}{statistics.median(own):>12.1f}{statistics.median(ratios):>8.2f}"
            f"  {min(ratios):.2f}-{max(ratios):.2f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--seconds", type=float, default=0.6, help="the length of one turn")
    args = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    for title in MODELS:
        with tempfile.TemporaryDirectory() as folder:
            compare(title, Path(folder), args.rounds, args.seconds)


if __name__ == "__main__":
    main()
