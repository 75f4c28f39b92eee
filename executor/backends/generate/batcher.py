"""Continuous batching: the thread that steps all of a replica's generations together.

The rules:
- A round admits those that fit, feeds one piece of a prompt, and gives the others a token each.
- It runs a few tokens ahead of each reader, so that a token's way to its caller takes no time from
  the decoder. Past that a generation is paused, unless another waits for its slot.
"""

import threading
from collections import deque
from collections.abc import Sequence
from itertools import count

from ....scheduler.errors import StagewiseError
from ..onnx.runtime import reason_of
from .caches import KeyValueCache
from .generation import Element, Generation
from .probe import Abilities
from .slots import Slots

# In tokens. A longer piece is fed faster, but makes a longer gap in other replies.
PIECE_AMONG_OTHERS, PIECE_ALONE = 64, 256
# Unread tokens. They are apart so that a slow reader does not change the batch at every step.
_PAUSE_AT, _RESUME_AT = 4, 1


class Batcher:
    """Only its own thread touches the cache. Its public methods are for any thread."""

    def __init__(self, cache: KeyValueCache, slots: Slots, abilities: Abilities) -> None:
        self._cache, self._slots, self._abilities = cache, slots, abilities
        self._waiting: deque[Generation] = deque()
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
                self._changed.wait()

    def _round(self, number: int) -> bool:
        self._admit()
        running = [each for each in self._slots.taken if not self._is_paused(each)]
        prompts = [each for each in running if self._unfed(each) > 1 or not self._fed(each)]
        if prompts:
            # The oldest and the shortest take turns, so that neither holds up the other.
            first = min(prompts, key=self._unfed) if number % 2 else prompts[0]
            piece = PIECE_ALONE if len(running) == 1 else PIECE_AMONG_OTHERS
            self._step([first], piece if self._abilities.takes_pieces else self._unfed(first))
        replies = [each for each in running if each not in prompts and not each.is_dropped]
        for batch in [replies] if self._abilities.can_batch else [[each] for each in replies]:
            if batch:
                self._step(batch, 1)
        return bool(running)

    def _admit(self) -> None:
        slots, waiting = self._slots, self._waiting
        for generation in [each for each in slots.taken if each.is_dropped or each.finish_reason]:
            slots.release(generation)
        while waiting and (waiting[0].is_dropped or slots.take(waiting[0])):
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
        try:
            logits = self._cache.run(slots, tokens)
        except Exception as error:
            self._fail(batch, error)
            for slot in slots:
                self._cache.copy(slot, slot, 0)
            return
        self.cache_bytes = self._slots.bytes_held()
        elements = []
        for generation, row in zip(batch, logits, strict=True):
            try:
                if not self._unfed(generation):
                    elements.append((generation, generation.sample(row)))
            except Exception as error:
                self._fail([generation], error)
        # Last, since each wakes a thread that competes for the interpreter.
        for generation, element in elements:
            generation.unread.put(element)

    def _fail(self, generations: Sequence[Generation], error: Exception) -> None:
        for generation in generations:
            generation.is_dropped = True
            generation.unread.put(StagewiseError(reason_of(error)))
