"""Three modules on one GPU, with their tensors kept there and with round trips through the host.

Run, with the `torch` extra: python benchmarks/device_chain.py [--kinds onnx torch python]

Each module doubles a tensor, so that moving it is most of the work. The pipelines take turns, with
one request at a time. An `onnx` module needs onnxruntime-gpu.
"""

import argparse
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnx.parser
import torch

import stagewise
from stagewise.executor.config.writer import format_pipeline

TARGETS = {"onnx": "double.onnx", "torch": "double.pt2", "python": "stages.py:double"}
GRAPH = '<ir_version: 10, opset_import: ["" : 18]> g (float[n] x) => (float[n] y) { y = Add(x, x) }'
STAGES = """
import stagewise
import torch

def double(x):
    x = torch.from_dlpack(x).to(stagewise.current_device())
    return x + x

def on_host(x):
    return x
"""
# Whether a module on the host stands between each two, whether the planner is on, and the copies.
WAYS = {
    "on the device": (False, True, 1),
    "through the host, in one task": (True, True, 3),
    "through the host, in three tasks": (False, False, 3),
}


class Double(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"y": x + x}


def write_models(folder: Path, x: np.ndarray) -> None:
    onnx.save(onnx.parser.parse_model(GRAPH), folder / "double.onnx")
    torch.export.save(torch.export.export(Double(), (torch.from_numpy(x),)), folder / "double.pt2")
    (folder / "stages.py").write_text(STAGES)


def write_pipeline(path: Path, kinds: list[str], device: str, detours: bool) -> Path:
    steps = []
    for kind in kinds:
        if steps and detours:
            steps.append({"python": "stages.py:on_host", "outputs": ["y"]})
        keys = {"outputs": ["y"], "device_tensors": True} if kind == "python" else {}
        steps.append({kind: TARGETS[kind], **keys})
    modules, source = {}, "inputs.x"
    for number, step in enumerate(steps):
        modules[f"m{number}"] = {**step, "inputs": {"x": source}, "worker": "gpu"}
        source = f"m{number}.y"
    workers = {"gpu": {"device": device}}
    document = {"workers": workers, "modules": modules, "outputs": {"y": source}}
    path.write_text(format_pipeline(document))
    return path


def latency_ms(pipeline: stagewise.Pipeline, x: np.ndarray, copies: int) -> float:
    before = pipeline.stats()["memory"]["device_to_host_copies"]
    began = time.perf_counter()
    y = pipeline.infer({"x": x})["y"]
    took = time.perf_counter() - began
    np.testing.assert_array_equal(y, x * 8)
    counted = pipeline.stats()["memory"]["device_to_host_copies"] - before
    assert counted == copies, f"{counted} copies to the host, not {copies}"
    return took * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs=3, choices=TARGETS, default=["torch"] * 3)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--megabytes", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=200)
    args = parser.parse_args()
    is_on_gpu = args.device != "cpu"
    if is_on_gpu and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    x = np.random.default_rng(0).random(args.megabytes << 18, np.float32)
    times: dict[str, list[float]] = {way: [] for way in WAYS}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_models(folder, x)
        pipelines = {}
        for number, (way, (detours, optimize, _)) in enumerate(WAYS.items()):
            path = write_pipeline(folder / f"chain{number}.yaml", args.kinds, args.device, detours)
            pipelines[way] = stack.enter_context(stagewise.Pipeline(path, optimize=optimize))
            pipelines[way].infer({"x": x})
        for _ in range(args.rounds):
            for way, (*_, copies) in WAYS.items():
                times[way].append(latency_ms(pipelines[way], x, copies if is_on_gpu else 0))
    name = torch.cuda.get_device_name(args.device) if is_on_gpu else "the CPU, which copies nothing"
    print(f"{', '.join(args.kinds)} on {name}; {args.megabytes} MB")
    print(f"{'':<34}{'p50 ms':>8}{'ratio':>8}")
    medians = {way: statistics.median(own) for way, own in times.items()}
    for way, median in medians.items():
        print(f"{way:<34}{median:>8.2f}{median / medians['on the device']:>8.2f}")


if __name__ == "__main__":
    main()
