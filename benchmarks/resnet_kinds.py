"""ResNet-18 for each kind that needs an extra: its file, its pipeline, and a direct call of it.

    python benchmarks/resnet_kinds.py build FOLDER
    python benchmarks/resnet_kinds.py measure FOLDER ROUNDS SECONDS    # prints JSON

Run it with the Python of `make test-torch`.
"""

import json
import multiprocessing
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import numpy as np
import onnx
import torch
import tvm
import yaml
from resnet import BLOCKS, build_resnet, read_weights
from torch import nn
from tvm.relax.frontend.onnx import from_onnx

import stagewise
from stagewise.executor.backends.openvino.runtime import library as load_openvino

# By the name of its pipeline file: the kind, and the model's file.
MODELS = {
    "torch": ("torch", "resnet.pt2"),
    "torchscript": ("torch", "resnet.pt"),
    "openvino": ("openvino", "resnet.xml"),
    "tvm": ("tvm", "resnet.so"),
}
IMAGE = (1, 3, 224, 224)


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> tuple[nn.Module, nn.Module]:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = _convolution(inputs, outputs, 3, stride)
        self.conv2, self.bn2 = _convolution(outputs, outputs, 3, 1)
        self.downsample = nn.Sequential(
            *(_convolution(inputs, outputs, 1, 2) if stride > 1 else ())
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = _convolution(3, 64, 7, 2)
        for layer in range(1, len(BLOCKS[18]) + 1):
            width = 32 << layer
            blocks = Block(max(64, width // 2), width), Block(width, width)
            self.add_module(f"layer{layer}", nn.Sequential(*blocks))
        self.fc = nn.Linear(512, 1000)
        self.load_state_dict({name: torch.tensor(w) for name, w in read_weights(18).items()})

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        x = torch.max_pool2d(self.bn1(self.conv1(image)).relu(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def build(folder: Path) -> None:
    """Also leaves `resnet.onnx`. All but TVM's library take any number of images."""
    source, network = build_resnet(folder / "resnet.onnx", 18), ResNet18().eval()
    two, rows = torch.zeros(2, 3, 224, 224), {0: torch.export.Dim("rows")}
    exported = torch.export.export(network, (two,), dynamic_shapes=(rows,))
    torch.export.save(exported, folder / "resnet.pt2")
    torch.jit.script(network).save(folder / "resnet.pt")
    openvino = load_openvino()
    converted = openvino.Core().read_model(source)
    openvino.save_model(converted, folder / "resnet.xml", compress_to_fp16=False)
    graph = from_onnx(onnx.load(source), shape_dict={"image": list(IMAGE)})
    graph = tvm.relax.transform.DecomposeOpsForInference()(graph)
    tvm.compile(graph, target="llvm").export_library(str(folder / "resnet.so"))
    for name, (kind, file) in MODELS.items():
        module = {kind: file, "inputs": {"image": "inputs.image"}, "worker": {"threads": 1}}
        module["outputs"] = {"logits": {"dtype": "float32", "shape": ["batch", 1000]}}
        pipeline = {"modules": {"classify": module}, "outputs": {"logits": "classify.logits"}}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(pipeline))


def direct_call(name: str, path: Path) -> Callable[[np.ndarray], np.ndarray]:
    """As the runtime's own manual would have it, on one thread, in float32."""
    if name == "openvino":
        settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
        settings["ENABLE_CPU_PINNING"] = False
        request = load_openvino().Core().compile_model(path, "CPU", settings).create_infer_request()
        return lambda image: request.infer([image], share_inputs=True)[0]
    if name == "tvm":
        main = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(path)), tvm.cpu())["main"]
        return lambda image: main(tvm.runtime.tensor(image)).numpy()
    module = torch.export.load(path).module() if name == "torch" else torch.jit.load(path)
    return torch.inference_mode()(lambda image: module(torch.from_numpy(image)).numpy())


class BareWorker:
    """The floor for a lone call: the direct call in a second process, with no checks."""

    def __init__(self, folder: Path) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, other_end = context.Pipe()
        memory = context.RawArray("f", int(np.prod(IMAGE)))
        self._image = np.ndarray(IMAGE, np.float32, memory)
        context.Process(target=self._serve, args=(folder, other_end, memory), daemon=True).start()
        other_end.close()

    def call(self, name: str, image: np.ndarray) -> np.ndarray:
        self._image[:] = image
        self._pipe.send_bytes(name.encode())
        return np.frombuffer(self._pipe.recv_bytes(), np.float32).reshape(1, -1)

    @staticmethod
    def _serve(folder: Path, pipe: Connection, memory: Any) -> None:
        load = cache(lambda name: direct_call(name, folder / MODELS[name][1]))
        image = np.ndarray(IMAGE, np.float32, memory)
        with suppress(EOFError):
            while True:
                pipe.send_bytes(load(pipe.recv_bytes().decode())(image).tobytes())


def measure(
    folder: Path, name: str, bare: BareWorker, rounds: int, seconds: float
) -> dict[str, list[float]]:
    """Each round's median milliseconds a call, for each side. They take turns of a few calls."""
    image = np.random.default_rng(0).normal(size=IMAGE).astype(np.float32)
    direct, calls = direct_call(name, folder / MODELS[name][1]), range(2 if name == "tvm" else 6)
    with stagewise.Pipeline(folder / f"{name}.yaml") as pipeline:
        request = {"image": image}
        sides = {
            "direct": lambda: [direct(image) for _ in calls],
            "bare": lambda: [bare.call(name, image) for _ in calls],
            "alone": lambda: [pipeline.infer(request) for _ in calls],
            "queued": lambda: [*map(pipeline.get_output, [pipeline.run(request) for _ in calls])],
        }
        # Also a warm-up: TorchScript optimises during its first calls.
        for found, expected in zip(sides["queued"](), sides["direct"](), strict=True):
            np.testing.assert_allclose(found["logits"], expected, atol=1e-4)
        np.testing.assert_allclose(sides["bare"]()[-1], direct(image), atol=1e-4)
        figures: dict[str, list[float]] = {side: [] for side in sides}
        for _ in range(rounds):
            end, times = perf_counter() + seconds, {side: [] for side in sides}
            while perf_counter() < end:
                for side, turn in sides.items():
                    start = perf_counter()
                    turn()
                    times[side].append(1000 * (perf_counter() - start) / len(calls))
            for side, values in times.items():
                figures[side].append(round(median(values), 3))
    return figures


if __name__ == "__main__":
    if sys.argv[1] == "build":
        build(Path(sys.argv[2]))
    else:
        where, rounds, seconds = Path(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4])
        worker = BareWorker(where)
        print(json.dumps({name: measure(where, name, worker, rounds, seconds) for name in MODELS}))
