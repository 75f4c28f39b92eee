"""An ONNX decoder: finds its ports by name, and fills in those that follow from the tokens."""

import re
from collections.abc import Sequence

import numpy as np

from ....scheduler.errors import ConfigError
from ...tensors.arrays import NUMPY_DTYPES, Array
from ..onnx.runtime import OnnxSession
from .export import Export

ENCODER_STATES = "encoder_hidden_states"
_ENCODER_MASK = "encoder_attention_mask"
_DERIVED = (
    "input_ids",
    "attention_mask",
    "position_ids",
    "cache_position",
    "use_cache_branch",
    "num_logits_to_keep",
)
_PAST = re.compile(r"past(_key_values)?(?=[._])")
_DTYPES = {"float": "float32", "float16": "float16", "int64": "int64", "int32": "int32"}

Feeds = dict[str, Array]


class Decoder:
    """Raises ConfigError for a model that is no decoder with a key-value cache."""

    def __init__(self, session: OnnxSession, export: Export) -> None:
        self.session = session
        ports = {port.name: port for port in session.get_inputs()}
        outputs = {port.name: port for port in session.get_outputs()}
        if "input_ids" not in ports or "logits" not in outputs:
            raise ConfigError("a decoder takes `input_ids` and gives `logits`")
        typed = ports | {"logits": outputs["logits"]}
        self.dtypes = {name: _dtype_of(name, port.type) for name, port in typed.items()}
        # For each cache input: its output, and its value before the first token.
        self.presents: dict[str, str] = {}
        self.empty: Feeds = {}
        for name, port in ports.items():
            if name in (*_DERIVED, ENCODER_STATES, _ENCODER_MASK):
                continue
            if not _PAST.match(name):
                raise ConfigError(f"it has an input {name!r}, which is no part of a token loop")
            spellings = (_PAST.sub("present", name, 1), name.replace("past", "present", 1))
            if not (present := next((each for each in spellings if each in outputs), None)):
                raise ConfigError(
                    f"its cache input {name!r} has no output {spellings[0]!r}; of Optimum's "
                    "files, use the merged decoder"
                )
            self.presents[name] = present
            self.empty[name] = np.empty(_empty_shape(name, port.shape, export), self.dtypes[name])
        if not self.presents:
            raise ConfigError(
                "it has no key-value cache (inputs named `past_key_values.*`); export it with "
                "one, and of Optimum's files use the merged decoder"
            )
        # The first call computes the keys and values of the encoder's states, and they stay.
        self.cross = [name for name in self.presents if ".encoder." in name]
        self.own = [name for name in self.presents if name not in self.cross]
        self.token_bytes = self._bytes_per_position(self.own)
        self.frame_bytes = self._bytes_per_position(self.cross)
        self.has_encoder = ENCODER_STATES in ports
        if self.cross and not self.has_encoder:
            raise ConfigError(f"it attends to an encoder, but has no input {ENCODER_STATES!r}")
        self.encoder_width = ports[ENCODER_STATES].shape[-1] if self.has_encoder else 0
        if not isinstance(self.encoder_width, int):
            raise ConfigError(f"the last axis of its input {ENCODER_STATES!r} has no fixed size")
        self._derived = [name for name in _DERIVED if name in ports]

    def feeds(self, tokens: Sequence[Sequence[int]], cached: Sequence[int], *, left: bool) -> Feeds:
        """For rows that have `cached` tokens each, and are padded on the left or on the right."""
        # Few calls to NumPy: a step leaves the processor's caches cold, which makes each slow.
        count, longest = len(tokens[0]), max(cached)
        mask = np.ones((len(cached), longest + count), self.dtypes.get("attention_mask"))
        for row, length in enumerate(cached):
            if length < longest:
                mask[row, slice(longest - length) if left else slice(length + count, None)] = 0
        values = {
            "input_ids": tokens,
            "attention_mask": mask,
            "position_ids": [range(length, length + count) for length in cached],
            "cache_position": range(longest, longest + count),
            "use_cache_branch": [longest > 0],
            "num_logits_to_keep": 1,
        }
        return {name: np.asarray(values[name], self.dtypes[name]) for name in self._derived}

    def encoder_feeds(self, states: Array) -> Feeds:
        """`states` is [1, frames, width]."""
        feeds = {ENCODER_STATES: states.astype(self.dtypes[ENCODER_STATES])}
        if _ENCODER_MASK in self.dtypes:
            feeds[_ENCODER_MASK] = np.ones(states.shape[:2], self.dtypes[_ENCODER_MASK])
        return feeds

    def run(self, feeds: Feeds, wanted: Sequence[str]) -> tuple[Array, Feeds]:
        """Each row's logits for its next token, and the next value of the `wanted` cache inputs."""
        logits, *presents = self.session.run(["logits", *map(self.presents.get, wanted)], feeds)
        return logits[:, -1], dict(zip(wanted, presents, strict=True))

    def _bytes_per_position(self, names: Sequence[str]) -> int:
        arrays = (self.empty[name] for name in names)
        return sum(array.shape[1] * array.shape[3] * array.itemsize for array in arrays)


def _dtype_of(name: str, kind: str) -> np.dtype:
    if kind == "tensor(bool)":
        return np.dtype(bool)
    if not (dtype := _DTYPES.get(kind.removeprefix("tensor(").removesuffix(")"))):
        raise ConfigError(f"its port {name!r} is a {kind}, which is not supported")
    return NUMPY_DTYPES[dtype]


def _empty_shape(name: str, shape: Sequence[object], export: Export) -> tuple[int, ...]:
    if len(shape) == 4 and not isinstance(shape[2], int):
        heads = shape[1] if isinstance(shape[1], int) else export.heads
        size = shape[3] if isinstance(shape[3], int) else export.head_size
        if heads and size:
            return 1, heads, 0, size
    raise ConfigError(
        f"its cache input {name!r} has the shape {list(shape)}, not [batch, heads, tokens, size] "
        "with any number of tokens"
    )
