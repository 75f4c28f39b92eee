"""Finds what a decoder can do by running it, since a wrong guess would give wrong text."""

from collections.abc import Callable, Sequence

import numpy as np
from msgspec import Struct

from ....scheduler.errors import ConfigError
from ...tensors.arrays import Array
from ..onnx.runtime import reason_of
from .caches import GrowingCache, InPlaceCache, KeyValueCache
from .decoder import Decoder

_LONG, _SHORT = [3, 9, 5, 12, 7, 4, 11, 6, 10], [8, 13, 2]
# Relative errors in the logits. Padding is part of GroupQueryAttention's definition, so there the
# check can leave room for the rounding of quantized weights.
_EXACT, _ROUNDED = 1e-3, 0.2


class Abilities(Struct, frozen=True):
    """What a decoder has been seen to do right."""

    vocabulary: int
    appends_in_place: bool
    can_batch: bool
    # It takes several tokens after a cache, so a prompt can be fed in pieces.
    takes_pieces: bool


def probe(decoder: Decoder, *, is_on_cpu: bool) -> Abilities:
    def feed(cache: KeyValueCache, row: int, *pieces: Sequence[int]) -> Array:
        slot = cache.slots[row]
        if decoder.has_encoder:
            states = np.random.default_rng(0).normal(size=(1, 4, decoder.encoder_width))
            slot.feeds = decoder.encoder_feeds(states)
        return np.array([*[cache.run([slot], [piece]) for piece in pieces][-1]])

    def alone(*pieces: Sequence[int]) -> Array:
        return feed(GrowingCache(decoder, 1), 0, *pieces)

    def together(cache: KeyValueCache) -> Array:
        feed(cache, 0, _LONG[:-1])
        feed(cache, 1, _SHORT[:-1])
        return np.array([*cache.run(cache.slots, [_LONG[-1:], _SHORT[-1:]])])

    def in_place() -> InPlaceCache:
        return InPlaceCache(decoder, 2, 2 * len(_LONG), vocabulary)

    try:
        expected = np.concatenate([alone(each[:-1], each[-1:]) for each in (_LONG, _SHORT)])
    except Exception as error:  # ONNX Runtime's exceptions have no common base.
        raise ConfigError(f"it fails on a short prompt: {reason_of(error)}") from None
    if expected.ndim != 2:
        raise ConfigError("its `logits` are not [batch, tokens, vocabulary]")
    vocabulary = expected.shape[1]
    can_pad = "attention_mask" in decoder.dtypes and not decoder.has_encoder
    if (
        can_pad
        and is_on_cpu
        and _agrees(lambda: together(in_place()), expected, _ROUNDED)
        and _agrees(lambda: feed(in_place(), 0, _LONG[:4], _LONG[4:]), expected[:1], _ROUNDED)
    ):
        return Abilities(vocabulary, appends_in_place=True, can_batch=True, takes_pieces=True)
    return Abilities(
        vocabulary,
        appends_in_place=False,
        can_batch=can_pad and _agrees(lambda: together(GrowingCache(decoder, 2)), expected, _EXACT),
        takes_pieces=_agrees(lambda: alone(_LONG[:4], _LONG[4:]), expected[:1], _EXACT),
    )


def _agrees(compute: Callable[[], Array], expected: Array, tolerance: float) -> bool:
    expected = expected.astype(np.float64)
    try:
        errors = np.std(compute() - expected, axis=1)
    except Exception:  # Most decoders refuse what they cannot do.
        return False
    return bool(np.all(errors <= tolerance * np.std(expected, axis=1)))
