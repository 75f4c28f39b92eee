"""A request's settings, and the choice of its next token."""

import sys
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta

from ...tensors.arrays import Array

_Stop = Annotated[str, Meta(max_length=1000)]


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a request may give as inputs, and a pipeline file as `args`."""

    max_tokens: Annotated[int, Meta(ge=1)] = 256
    temperature: Annotated[float, Meta(ge=0, le=sys.float_info.max)] = 0.0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    # Clients write "all" as 0 or as -1.
    top_k: Annotated[int, Meta(ge=-1)] = 0
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=64)] | None = None

    @property
    def stops(self) -> list[str]:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return [stop for stop in stops if stop]


def read_settings(values: Mapping[str, Any]) -> Settings:
    """Raises ValueError, which names the setting."""
    try:
        return msgspec.convert(values, Settings)
    except msgspec.ValidationError as error:
        problem, _, name = str(error).partition(" - at `$.")
        raise ValueError(f"`{name}: {problem}" if name else problem) from None


def choose(logits: Array, settings: Settings, position: int) -> int:
    """A seed's random number depends only on `position`, so a reply can be taken up anywhere."""
    best = int(logits.argmax())
    if not np.isfinite(logits[best]):
        raise ArithmeticError(f"the decoder gave a logit of {logits[best]}")
    if not settings.temperature:
        return best
    with np.errstate(over="ignore", under="ignore"):
        weights = np.exp((logits.astype(np.float64) - logits[best]) / settings.temperature)
    if settings.top_k > 0 or settings.top_p < 1:
        # By logit, since a high temperature rounds different weights to the same.
        ranked = np.sort(logits)[::-1][: settings.top_k if settings.top_k > 0 else None]
        sums = np.sort(weights)[::-1][: len(ranked)].cumsum()
        weights[logits < ranked[sums.searchsorted(settings.top_p * sums[-1])]] = 0
    seed = None if settings.seed is None else (settings.seed % 2**64, position)
    sums = weights.cumsum()
    return int(sums.searchsorted(np.random.default_rng(seed).random() * sums[-1], side="right"))
