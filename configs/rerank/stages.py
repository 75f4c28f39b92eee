"""What stands before and after a cross-encoder."""

from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

Array = NDArray[Any]


class Tokenize:
    """For each document with the query: a row of token ids, of attention mask and of type ids."""

    def __init__(self, vocabulary: str, max_length: int) -> None:
        tokenizer: Any = tokenizers.Tokenizer.from_file(vocabulary)
        if tokenizers.__version__.startswith("0."):  # What `cohere` and `transformers` install.
            tokenizer.enable_truncation(max_length)
            self._tokenize: Any = lambda pair: tokenizer.encode(*pair)
        else:
            tokenizer.truncation = tokenizers.Truncation(max_length)
            self._tokenize = tokenizer.compile().encode

    def __call__(self, query: Array, documents: Array) -> tuple[list[Array], ...]:
        pairs = [self._tokenize((query.item(), document)) for document in documents]
        ids = [np.array([pair.ids], np.int64) for pair in pairs]
        types = [np.array([pair.type_ids], np.int64) for pair in pairs]
        return ids, [np.ones_like(row) for row in ids], types


def join(scores: list[Array]) -> Array:
    return np.array(scores, np.float32).reshape(-1)
