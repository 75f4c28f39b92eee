"""What stands before and after a sentence encoder."""

from typing import Any

import numpy as np
import tokenizers
from numpy.typing import NDArray

Array = NDArray[Any]


def load_tokenizer(path: str, max_length: int) -> Any:
    """Without padding: the file asks for 128 tokens, however short the text."""
    tokenizer: Any = tokenizers.Tokenizer.from_file(path)
    if tokenizers.__version__.startswith("0."):  # What `transformers` installs.
        tokenizer.no_padding()
        tokenizer.enable_truncation(max_length)
        return tokenizer
    # Tokenizing is a sliver of the work: a pool of threads would only take the model's cores.
    tokenizers.set_max_threads(1)
    tokenizer.padding = None
    tokenizer.truncation = tokenizers.Truncation(max_length)
    return tokenizer.compile()


class Tokenize:
    """Texts to token ids, attention mask and type ids, each padded to the longest text."""

    def __init__(self, vocabulary: str, max_length: int) -> None:
        self._tokenizer = load_tokenizer(vocabulary, max_length)

    def __call__(self, text: Array) -> tuple[Array, Array, Array]:
        rows = [self._tokenizer.encode(sentence).ids for sentence in text]
        ids, mask, types = np.zeros((3, len(rows), max(map(len, rows), default=1)), np.int64)
        for index, row in enumerate(rows):
            ids[index, : len(row)] = row
            mask[index, : len(row)] = 1
        return ids, mask, types


def pool(hidden: Array, mask: Array) -> Array:
    """The mean of each text's token vectors, at unit length."""
    # The sum points the same way as the mean.
    total = (mask[:, None, :].astype(np.float32) @ hidden)[:, 0]
    embedding: Array = total / np.sqrt((total * total).sum(axis=1, keepdims=True))
    return embedding
