"""Gives each generation a slot of the cache, within a limit on memory, and reuses old prompts."""

from collections.abc import Collection

from .caches import KeyValueCache, Slot
from .decoder import ENCODER_STATES, Decoder
from .generation import Generation


class Slots:
    """A generation reserves memory for its longest reply, so none runs out midway."""

    def __init__(self, cache: KeyValueCache, decoder: Decoder, limit: int, reuses: bool) -> None:
        self._cache, self._decoder, self._limit, self._reuses = cache, decoder, limit, reuses
        self.taken: dict[Generation, Slot] = {}
        # They keep their last sequence. The least recently used is first.
        self._idle = list(cache.slots)

    def fits_alone(self, generation: Generation) -> bool:
        return self._reserved([generation]) <= self._limit

    def take(self, generation: Generation) -> bool:
        """False if it has to wait."""
        reserved = self._reserved([*self.taken, generation])
        if not self._idle or reserved > self._limit:
            return False
        source = slot = self._idle[0]
        count = 0
        # The last token is always fed, for its logits.
        prompt = generation.tokens[:-1]
        for other in (*self._idle, *self.taken.values()) if self._reuses else ():
            if (common := _common_length(other.tokens, prompt)) > count:
                source, count = other, common
        room = (self._limit - reserved) // self._decoder.token_bytes
        # A copy keeps the rest of the source for another prompt, if there is any and it fits.
        if source in self._idle and not count < len(source.tokens) <= room:
            slot = source
        self._idle.remove(slot)
        self.taken[generation] = slot
        for other in self._idle:
            if other is not source and sum(len(each.tokens) for each in self._idle) > room:
                self._cache.copy(other, other, 0)
        self._cache.copy(source, slot, count)
        slot.feeds |= generation.encoder
        return True

    def release(self, generation: Generation) -> None:
        slot = self.taken.pop(generation)
        self._idle.append(slot)
        if not self._reuses:
            self._cache.copy(slot, slot, 0)

    def bytes_held(self) -> int:
        tokens = sum(len(slot.tokens) for slot in self._cache.slots)
        return self._bytes(tokens, self.taken)

    def _reserved(self, generations: Collection[Generation]) -> int:
        tokens = self._cache.footprint([each.most_tokens for each in generations])
        return self._bytes(tokens, generations)

    def _bytes(self, tokens: int, generations: Collection[Generation]) -> int:
        states = [each.encoder[ENCODER_STATES] for each in generations if each.encoder]
        encoders = sum(each.nbytes + each.shape[1] * self._decoder.frame_bytes for each in states)
        return tokens * self._decoder.token_bytes + encoders


def _common_length(one: list[int], other: list[int]) -> int:
    differences = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))
