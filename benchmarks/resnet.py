"""ResNet-18 or -50 as an ONNX model, built from timm's published weights without PyTorch."""

import json
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper

BLOCKS = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}


def read_weights(depth: int) -> dict[str, np.ndarray]:
    """The float32 tensors of its safetensors file."""
    data = Path(hf_hub_download(f"timm/resnet{depth}.a1_in1k", "model.safetensors")).read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    weights = {}
    for name, entry in json.loads(data[8:start]).items():
        if entry.get("dtype") == "F32":
            first, last = (start + offset for offset in entry["data_offsets"])
            weights[name] = np.frombuffer(data[first:last], np.float32).reshape(entry["shape"])
    return weights


def build_resnet(path: Path, depth: int = 50) -> Path:
    """`image` (float32 [n, 3, 224, 224]) to `logits` (float32 [n, 1000])."""
    weights = read_weights(depth)
    nodes = []

    def add(op: str, inputs: list[str], output: str, **attributes: object) -> str:
        nodes.append(helper.make_node(op, inputs, [output], **attributes))
        return output

    def convolve(x: str, conv: str, norm: str, stride: int = 1) -> str:
        pad = weights[f"{conv}.weight"].shape[-1] // 2
        x = add("Conv", [x, f"{conv}.weight"], conv, strides=[stride] * 2, pads=[pad] * 4)
        terms = [f"{norm}.{term}" for term in ("weight", "bias", "running_mean", "running_var")]
        return add("BatchNormalization", [x, *terms], norm)

    x = add("Relu", [convolve("image", "conv1", "bn1", 2)], "relu")
    x = add("MaxPool", [x], "pool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for layer, count in enumerate(BLOCKS[depth], 1):
        for block in range(count):
            at = f"layer{layer}.{block}"
            stride = 2 if layer > 1 and block == 0 else 1
            y = x
            for n, step in enumerate((1, stride) if depth == 50 else (stride,), 1):
                y = convolve(y, f"{at}.conv{n}", f"{at}.bn{n}", step)
                y = add("Relu", [y], f"{at}.relu{n}")
            y = convolve(y, f"{at}.conv{n + 1}", f"{at}.bn{n + 1}")
            if f"{at}.downsample.0.weight" in weights:
                x = convolve(x, f"{at}.downsample.0", f"{at}.downsample.1", stride)
            x = add("Relu", [add("Add", [y, x], f"{at}.sum")], at)
    x = add("Flatten", [add("GlobalAveragePool", [x], "mean")], "features")
    add("Gemm", [x, "fc.weight", "fc.bias"], "logits", transB=1)

    graph = helper.make_graph(
        nodes,
        f"resnet{depth}",
        [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["n", 3, 224, 224])],
        [helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["n", 1000])],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    opsets = [helper.make_opsetid("", 18)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)
    return path
