"""Writes palette.onnx, a one-layer classifier that picks the nearest colour of the palette."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from stages import PALETTE

SHARPNESS = 4


def build() -> onnx.ModelProto:
    # -|x - c|² is 2x·c - |c|² less a term in x alone, which softmax ignores.
    centres = np.array(list(PALETTE.values()), np.float32)
    graph = helper.make_graph(
        [
            helper.make_node("Gemm", ["tint", "weights", "bias"], ["logits"], transB=1),
            helper.make_node("Softmax", ["logits"], ["probabilities"]),
        ],
        "palette",
        [helper.make_tensor_value_info("tint", TensorProto.FLOAT, ["n", 3])],
        [helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["n", len(centres)])],
        [
            numpy_helper.from_array(SHARPNESS * 2 * centres, "weights"),
            numpy_helper.from_array(-SHARPNESS * (centres**2).sum(axis=1), "bias"),
        ],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


if __name__ == "__main__":
    onnx.save(build(), Path(__file__).with_name("palette.onnx"))
