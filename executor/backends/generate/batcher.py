"""Continuous batching: the thread that steps all of a replica's generations together.

The rules:
- A round admits those that fit, feeds a piece's worth of prompts, and gives each reply a token.
- It runs a few tokens ahead of each reader, so that a token's way to its caller takes no time from
  the decoder. Past that a generation is paused, unless another waits for its slot.
"""

import threading
from collections import deque
from collections.abc import Sequence
from itertools import count
from time import monotonic

from ....scheduler.errors import StagewiseError
from ..onnx.runtime import reason_of
from .caches import KeyValueCache
from .generation import Element, Generation
from .probe import Abilities
from .slots import Slots

# In tokens. A longer piece is fed faster, but makes a longer gap in other replies.
PIECE_AMONG_OTHERS, PIECE_ALONE = 64, 256
# Unread tokens. They are apart so that a slow reader does not change the batch at every step.
_PAUSE_AT, _RESUME_AT = 12, 4
# The tokens of quick steps are handed over together. That saves messages, each of which costs a
# sixth as much as a small model's step.
_MOST_HELD, _HOLD_S = 8, 0.05


class Batcher:
    """Only its own thread touches the cache. Its public methods are for any thread."""

    def __init__(self, cache: KeyValueCache, slots: Slots, abilities: Abilities) -> None:
        self._cache, self._slots, self._abilities = cache, slots, abilities
        self._waiting: deque[Generation] = deque()
        self._held: list[tuple[Generation, Element]] = []
        self._handed_at = 0.0
        self._changed = threading.Event()
        self._is_closed = False
        self.cache_bytes = 0
        self._thread = threading.Thread(target=self._serve, name="stagewise-generate", daemon=True)
        self._thread.start()

    def add(self, generation: Generation) -> None:
        self._waiting.append(generation)
        self._changed.set()
        if self._is_closed:
            self.drop(generation)

    def read(self, generation: Generation) -> Element | None:
        """Waits for its next element. None if it has been dropped."""
        if isinstance(element := generation.unread.get(), Exception):
            raise element
        if generation.is_paused:
            self._changed.set()
        return element

    def drop(self, generation: Generation) -> None:
        generation.is_dropped = True
        generation.unread.put(None)
        self._changed.set()

    def close(self) -> None:
        self._is_closed = True
        self._changed.set()
        self._thread.join()
        for generation in (*self._waiting, *self._slots.taken):
            self.drop(generation)

    def _serve(self) -> None:
        for number in count():
            self._changed.clear()
            if self._is_closed:
                return
            try:
                has_worked = self._round(number)
            except Exception as error:  # Such as a lack of memory. Nobody may wait for ever.
                self._fail([*self._waiting, *self._slots.taken], error)
                continue
            if not has_worked:
                self._hand_over()
                self._changed.wait()

    def _round(self, number: int) -> bool:
        self._admit()
        running = [each for each in self._slots.taken if not self._is_paused(each)]
        prompts = [each for each in running if self._unfed(each) > 1 or not self._fed(each)]
        self._feed(prompts, len(prompts) < len(running), number)
        replies = [each for each in running if each not in prompts and not each.is_dropped]
        for batch in [replies] if self._abilities.can_batch else [[each] for each in replies]:
            if batch:
                self._step(batch, 1)
        return bool(running)

    def _feed(self, prompts: list[Generation], is_among_replies: bool, number: int) -> None:
        room = PIECE_AMONG_OTHERS if is_among_replies else PIECE_ALONE
        # The oldest and the shortest go first in turn, so that neither holds up the other.
        for at, prompt in enumerate(sorted(prompts, key=self._unfed) if number % 2 else prompts):
            size = self._unfed(prompt)
            if at and size > room:
                return
            self._hand_over()
            if not prompt.is_dropped:
                self._step([prompt], min(size, room) if self._abilities.takes_pieces else size)
            room -= size

    def _admit(self) -> None:
        slots, waiting = self._slots, self._waiting
        for generation in [each for each in slots.taken if each.is_dropped or each.finish_reason]:
            slots.release(generation)
        # Also those behind one that must wait, or cancelled requests would pile up there.
        for generation in list(waiting):
            if generation.is_dropped:
                waiting.remove(generation)
        while waiting and slots.take(waiting[0]):
            waiting.popleft()

    def _is_paused(self, generation: Generation) -> bool:
        most = _RESUME_AT if generation.is_paused else _PAUSE_AT - 1
        # Set before the count, so that a read in between wakes this thread.
        generation.is_paused = True
        generation.is_paused = generation.unread.qsize() > most and not self._waiting
        return generation.is_paused

    def _fed(self, generation: Generation) -> int:
        return len(self._slots.taken[generation].tokens)

    def _unfed(self, generation: Generation) -> int:
        return len(generation.tokens) - self._fed(generation)

    def _step(self, batch: Sequence[Generation], most: int) -> None:
        slots = [self._slots.taken[each] for each in batch]
        tokens = [each.tokens[(fed := self._fed(each)) : fed + most] for each in batch]
        for generation in batch:
            if begin := generation.on_begin:
                generation.on_begin = None
                begin()
        began = monotonic()
        try:
            logits = self._cache.run(slots, tokens)
        except Exception as error:
            self._fail(batch, error)
            for slot in slots:
                self._cache.copy(slot, slot, 0)
            return
        self.cache_bytes = self._slots.bytes_held()
        for generation, row in zip(batch, logits, strict=True):
            try:
                if not self._unfed(generation):
                    self._held.append((generation, generation.sample(row)))
            except Exception as error:
                self._fail([generation], error)
        now = monotonic()
        if (
            len(self._held) >= _MOST_HELD * len(batch)
            or now + (now - began) > self._handed_at + _HOLD_S
            or any(each.finish_reason or each.reply_length == 1 for each in batch)
        ):
            self._hand_over()

    def _hand_over(self) -> None:
        self._handed_at = monotonic()
        for generation, element in self._held:
            generation.unread.put(element)
        self._held.clear()

    def _fail(self, generations: Sequence[Generation], error: Exception) -> None:
        self._hand_over()
        for generation in generations:
            generation.is_dropped = True
            generation.unread.put(StagewiseError(reason_of(error)))
