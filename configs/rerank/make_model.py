"""Writes model.onnx: a BERT cross-encoder, from its published weights and without torch."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

REPOSITORY = "cross-encoder/ms-marco-MiniLM-L6-v2"


class Bert:
    """Each method adds nodes, and returns the name of their result."""

    def __init__(self, config: dict[str, Any], weights: dict[str, Any]) -> None:
        self._config = config
        self._weights = {name.removeprefix("bert."): value for name, value in weights.items()}
        self._graph = onnx.GraphProto(name="rerank")

    def model(self) -> onnx.ModelProto:
        x, lowest = self._embed(), np.finfo(np.float32).min
        is_real = self._node(
            "Cast", self._node("Unsqueeze", "mask", [1, 2]), to=onnx.TensorProto.BOOL
        )
        hidden = self._node("Where", is_real, np.float32(0), lowest)
        for index in range(self._config["num_hidden_layers"]):
            layer = f"encoder.layer.{index}"
            attended = self._attend(x, hidden, f"{layer}.attention.self")
            x = self._add(x, attended, f"{layer}.attention.output")
            wide = self._gelu(self._dense(x, f"{layer}.intermediate.dense"))
            x = self._add(x, wide, f"{layer}.output")
        pooled = self._node("Tanh", self._dense(self._node("Gather", x, 0, axis=1), "pooler.dense"))
        logit = self._node("Squeeze", self._dense(pooled, "classifier"), [1])
        self._graph.node.add(op_type="Sigmoid", input=[logit], output=["score"])

        port, types = onnx.helper.make_tensor_value_info, onnx.TensorProto
        for name in ("ids", "mask", "types"):
            self._graph.input.append(port(name, types.INT64, ["rows", "tokens"]))
        self._graph.output.append(port("score", types.FLOAT, ["rows"]))
        opset = onnx.helper.make_opsetid("", 17)
        return onnx.helper.make_model(self._graph, ir_version=8, opset_imports=[opset])

    def _embed(self) -> str:
        length = self._node("Gather", self._node("Shape", "ids"), 1)
        indexes = {
            "word": "ids",
            "token_type": "types",
            "position": self._node("Range", 0, length, 1),
        }
        word, kind, position = (
            self._node("Gather", self._weights[f"embeddings.{table}_embeddings.weight"], index)
            for table, index in indexes.items()
        )
        return self._norm(self._node("Add", self._node("Add", word, kind), position), "embeddings")

    def _attend(self, x: str, hidden: str, name: str) -> str:
        heads, width = self._config["num_attention_heads"], self._config["hidden_size"]

        def by_head(part: str, order: list[int]) -> str:
            shape = [0, 0, heads, width // heads]
            split = self._node("Reshape", self._dense(x, f"{name}.{part}"), shape)
            return self._node("Transpose", split, perm=order)

        scores = self._node("MatMul", by_head("query", [0, 2, 1, 3]), by_head("key", [0, 2, 3, 1]))
        scores = self._node("Div", scores, np.float32(np.sqrt(width // heads)))
        shares = self._node("Softmax", self._node("Add", scores, hidden))
        mixed = self._node("MatMul", shares, by_head("value", [0, 2, 1, 3]))
        return self._node(
            "Reshape", self._node("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, width]
        )

    def _gelu(self, x: str) -> str:
        erf = self._node("Erf", self._node("Div", x, np.float32(np.sqrt(2))))
        doubled = self._node("Mul", x, self._node("Add", erf, np.float32(1)))
        return self._node("Mul", doubled, np.float32(0.5))

    def _add(self, x: str, update: str, name: str) -> str:
        return self._norm(self._node("Add", self._dense(update, f"{name}.dense"), x), name)

    def _dense(self, x: str, name: str) -> str:
        product = self._node("MatMul", x, self._weights[f"{name}.weight"].T)
        return self._node("Add", product, self._weights[f"{name}.bias"])

    def _norm(self, x: str, name: str) -> str:
        scale, shift = (self._weights[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        epsilon = self._config["layer_norm_eps"]
        return self._node("LayerNormalization", x, scale, shift, epsilon=epsilon)

    def _node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """An input is the name of a tensor, or a constant."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        result = f"{operator}{len(self._graph.node)}"
        self._graph.node.append(onnx.helper.make_node(operator, names, [result], **attributes))
        return result

    def _constant(self, value: Any) -> str:
        name = f"constant{len(self._graph.initializer)}"
        self._graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
        return name


if __name__ == "__main__":
    config = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_bytes())
    weights = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    onnx.save(Bert(config, weights).model(), Path(__file__).with_name("model.onnx"))
