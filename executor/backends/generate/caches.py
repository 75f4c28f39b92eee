"""The two ways to keep keys and values between steps, and to step sequences as one batch."""

import mmap
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from ...tensors.arrays import Array
from .decoder import Decoder, Feeds


@dataclass(eq=False)
class Slot:
    """One sequence's part of the cache."""

    row: int
    # The tokens whose keys and values it holds.
    tokens: list[int] = field(default_factory=list)
    # For a `GrowingCache`: the decoder's cache inputs, and those from the encoder.
    feeds: Feeds = field(default_factory=dict)


class KeyValueCache(ABC):
    """The keys and values of a fixed number of slots."""

    def __init__(self, decoder: Decoder, slots: int) -> None:
        self._decoder = decoder
        self.slots = [Slot(row) for row in range(slots)]

    @abstractmethod
    def run(self, slots: Sequence[Slot], tokens: Sequence[Sequence[int]]) -> Iterable[Array]:
        """Appends tokens to one slot, or one to each of several.

        Returns the logits of each, which last until the next call.
        """

    @abstractmethod
    def copy(self, source: Slot, target: Slot, count: int) -> None:
        """Leaves `target` with the first `count` tokens of `source`, which may be itself."""

    @staticmethod
    @abstractmethod
    def footprint(lengths: Sequence[int]) -> int:
        """How many tokens' worth of memory it takes to step sequences of these lengths."""


class InPlaceCache(KeyValueCache):
    """For GroupQueryAttention, which appends to each row where it lies, so a step copies nothing.

    Every row has room for the whole context, but only pages that hold tokens take memory.
    """

    def __init__(self, decoder: Decoder, slots: int, context: int, vocabulary: int) -> None:
        super().__init__(decoder, slots)
        self._maps: list[mmap.mmap] = []
        self._arrays: Feeds = {}
        for name, empty in decoder.empty.items():
            _, heads, _, size = empty.shape
            memory = mmap.mmap(
                -1, slots * heads * context * size * empty.itemsize, mmap.MAP_PRIVATE
            )
            if sys.platform == "linux":
                memory.madvise(mmap.MADV_NOHUGEPAGE)
            self._maps.append(memory)
            self._arrays[name] = np.ndarray((slots, heads, context, size), empty.dtype, memory)
        self._logits = np.empty((slots, 1, vocabulary), decoder.dtypes["logits"])
        self._step_binding = lru_cache(maxsize=2 * slots)(self._bind_step)

    def run(self, slots: Sequence[Slot], tokens: Sequence[Sequence[int]]) -> Iterable[Array]:
        first, is_step = self._make_adjacent(slots), len(tokens[0]) == 1
        order = sorted(range(len(slots)), key=lambda at: slots[at].row)
        feeds = self._decoder.feeds(
            [tokens[at] for at in order], [len(slots[at].tokens) for at in order], left=False
        )
        binding = (self._step_binding if is_step else self._bind)(first, len(slots))
        for name, value in feeds.items():
            binding.bind_cpu_input(name, value)
        self._decoder.session.run_with_iobinding(binding)
        logits = self._logits if is_step else binding.get_outputs()[0].numpy()[:, -1:].copy()
        for slot, new in zip(slots, tokens, strict=True):
            slot.tokens += new
        return [logits[slot.row - first, 0] for slot in slots]

    def copy(self, source: Slot, target: Slot, count: int) -> None:
        self._free(target.row, count, len(target.tokens))
        if source is not target:
            for array in self._arrays.values():
                array[target.row, :, :count] = array[source.row, :, :count]
        target.tokens = source.tokens[:count]

    @staticmethod
    def footprint(lengths: Sequence[int]) -> int:
        return sum(lengths)

    def _bind(self, first: int, count: int) -> Any:
        binding = self._decoder.session.io_binding()
        binding.bind_output("logits")
        for name, array in self._arrays.items():
            where = _address(array[first : first + count])
            binding.bind_input(name, *where)
            binding.bind_output(self._decoder.presents[name], *where)
        return binding

    def _bind_step(self, first: int, count: int) -> Any:
        binding = self._bind(first, count)
        binding.bind_output("logits", *_address(self._logits[:count]))
        return binding

    def _make_adjacent(self, slots: Sequence[Slot]) -> int:
        """A batch is a run of rows. Moves the fewest to make one, and returns its first row."""
        rows, count = {slot.row for slot in slots}, len(slots)
        if max(rows) - min(rows) < count:
            return min(rows)
        runs = (range(first, first + count) for first in range(len(self.slots) - count + 1))
        run = max(runs, key=lambda run: len(rows.intersection(run)))
        others = [slot for slot in self.slots if slot.row in run and slot.row not in rows]
        for slot in slots:
            if slot.row not in run:
                self._swap(slot, others.pop())
        return run.start

    def _swap(self, one: Slot, other: Slot) -> None:
        ones, others = len(one.tokens), len(other.tokens)
        for array in self._arrays.values():
            kept = array[other.row, :, :others].copy()
            array[other.row, :, :ones] = array[one.row, :, :ones]
            array[one.row, :, :others] = kept
        self._free(one.row, others, ones)
        self._free(other.row, ones, others)
        one.row, other.row = other.row, one.row

    def _free(self, row: int, kept: int, held: int) -> None:
        """Returns the pages of a row that lie wholly after its first `kept` tokens."""
        if held <= kept:
            return
        for memory, array in zip(self._maps, self._arrays.values(), strict=True):
            row_bytes, head_bytes, token_bytes, _ = array.strides
            for head in range(row * row_bytes, (row + 1) * row_bytes, head_bytes):
                start, end = head + kept * token_bytes, head + head_bytes
                start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
                if start < end:
                    memory.madvise(mmap.MADV_DONTNEED, start, end - start)


def _address(array: Array) -> tuple[object, ...]:
    return "cpu", 0, array.dtype, array.shape, array.ctypes.data


class GrowingCache(KeyValueCache):
    """For a decoder that returns a longer cache at each step, which is passed on as it is.

    A batch is padded on the left, and is put together again only when its members change.
    """

    def __init__(self, decoder: Decoder, slots: int) -> None:
        super().__init__(decoder, slots)
        self._batch: Sequence[Slot] = ()
        self._joined: Feeds = {}

    def run(self, slots: Sequence[Slot], tokens: Sequence[Sequence[int]]) -> Iterable[Array]:
        decoder = self._decoder
        feeds = decoder.feeds(tokens, [len(slot.tokens) for slot in slots], left=True)
        if len(slots) > 1:
            if slots != self._batch:
                self._join(slots)
            logits, self._joined = decoder.run(feeds | self._joined, decoder.own)
        else:
            (slot,) = slots
            self._separate(slot)
            wanted = decoder.own if slot.tokens else decoder.own + decoder.cross
            logits, presents = decoder.run(feeds | decoder.empty | slot.feeds, wanted)
            slot.feeds |= presents
        for slot, new in zip(slots, tokens, strict=True):
            slot.tokens += new
        return logits

    def copy(self, source: Slot, target: Slot, count: int) -> None:
        self._separate(source)
        self._separate(target)
        kept = self._decoder.own if count else ()
        target.feeds = {name: source.feeds[name][:, :, :count].copy() for name in kept}
        target.tokens = source.tokens[:count]

    @staticmethod
    def footprint(lengths: Sequence[int]) -> int:
        # The old cache and the new one exist together.
        return 2 * len(lengths) * max(lengths, default=0)

    def _join(self, slots: Sequence[Slot]) -> None:
        if self._batch:
            self._separate(self._batch[0])
        longest = max(len(slot.tokens) for slot in slots)
        for name, empty in self._decoder.empty.items():
            _, heads, _, size = empty.shape
            joined = self._joined[name] = np.zeros((len(slots), heads, longest, size), empty.dtype)
            for row, slot in enumerate(slots):
                joined[row, :, -len(slot.tokens) :] = slot.feeds.pop(name)[0]
        self._batch = list(slots)

    def _separate(self, member: Slot) -> None:
        """If it is in the batch, every slot there takes its own part back."""
        if member in self._batch:
            while self._joined:
                name, joined = self._joined.popitem()
                for row, slot in enumerate(self._batch):
                    slot.feeds[name] = joined[row : row + 1, :, -len(slot.tokens) :].copy()
            self._batch = ()
