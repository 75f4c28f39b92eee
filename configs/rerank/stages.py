"""A BERT cross-encoder in NumPy, which runs the published weights with no export step."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray
from safetensors.numpy import load_file

Array = NDArray[Any]

# Abramowitz and Stegun's formula 7.1.26, which gives erf within 1.5e-7.
ERF_SCALE = 0.3275911
ERF_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def gelu(x: Array) -> Array:
    size = np.abs(x)
    t = 1 / (1 + ERF_SCALE * 0.5**0.5 * size)
    series = np.zeros_like(x)
    for term in ERF_TERMS:
        series = (series + term) * t
    result: Array = 0.5 * (x + size * (1 - series * np.exp(-0.5 * x * x)))
    return result


class CrossEncoder:
    """How well a document answers a query, from 0 to 1."""

    def __init__(self, vocabulary: str, config: str, weights: str) -> None:
        self._config = json.loads(Path(config).read_bytes())
        self._weights = {name.removeprefix("bert."): w for name, w in load_file(weights).items()}
        tokenizer: Any = tokenizers.Tokenizer.from_file(vocabulary)
        longest = self._config["max_position_embeddings"]
        if tokenizers.__version__.startswith("0."):  # What `cohere` and `transformers` install.
            tokenizer.enable_truncation(longest)
            self._tokenize: Any = lambda pair: tokenizer.encode(*pair)
        else:
            tokenizer.truncation = tokenizers.Truncation(longest)
            self._tokenize = tokenizer.compile().encode

    def __call__(self, query: Array, document: Array) -> Array:
        tokens, weights = self._tokenize((query.item(), document.item())), self._weights
        x = (
            weights["embeddings.word_embeddings.weight"][tokens.ids]
            + weights["embeddings.token_type_embeddings.weight"][tokens.type_ids]
            + weights["embeddings.position_embeddings.weight"][: len(tokens.ids)]
        )
        x = self._norm(x, "embeddings")
        for index in range(self._config["num_hidden_layers"]):
            layer = f"encoder.layer.{index}"
            attended = self._attend(x, f"{layer}.attention.self")
            x = self._add(x, attended, f"{layer}.attention.output")
            x = self._add(x, gelu(self._dense(x, f"{layer}.intermediate.dense")), f"{layer}.output")
        logit = self._dense(np.tanh(self._dense(x[0], "pooler.dense")), "classifier")
        score: Array = 1 / (1 + np.exp(-logit))
        return score

    def _attend(self, x: Array, name: str) -> Array:
        by_head = len(x), self._config["num_attention_heads"], -1
        query, key, value = (
            self._dense(x, f"{name}.{part}").reshape(by_head).swapaxes(0, 1)
            for part in ("query", "key", "value")
        )
        scores = query @ key.swapaxes(1, 2) / query.shape[-1] ** 0.5
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed: Array = shares @ value / shares.sum(-1, keepdims=True)
        return mixed.swapaxes(0, 1).reshape(x.shape)

    def _add(self, x: Array, update: Array, name: str) -> Array:
        return self._norm(x + self._dense(update, f"{name}.dense"), name)

    def _dense(self, x: Array, name: str) -> Array:
        result: Array = x @ self._weights[f"{name}.weight"].T + self._weights[f"{name}.bias"]
        return result

    def _norm(self, x: Array, name: str) -> Array:
        spread = np.sqrt(x.var(-1, keepdims=True) + self._config["layer_norm_eps"])
        scale, shift = (self._weights[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        result: Array = (x - x.mean(-1, keepdims=True)) / spread * scale + shift
        return result
