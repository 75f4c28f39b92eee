"""Counts the leases on shared buffers, and reuses a buffer once it has none.

Buffers are ranges of one sparse address space. A buffer's capacity is a power of two and its
offset a multiple of that, so its id can hold both. Only pages that are written cost memory.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable

from ..signature import ITEM_SIZES
from ..values import TensorList, Value, buffers_of

ADDRESS_SPACE = 1 << 43  # A file on ext4 must be smaller than twice this.
IDLE_S = 10.0
_SMALLEST_EXPONENT = 16
_EXPONENT_MASK = 0xFF
# A group forgets an outlier after one to two times this many tensors.
_MEMORY = 32


def offset_of(buffer: int) -> int:
    return buffer & ~_EXPONENT_MASK


def capacity_of(buffer: int) -> int:
    return 1 << (buffer & _EXPONENT_MASK)


def _exponent_for(size: int) -> int:
    return max(_SMALLEST_EXPONENT, (size - 1).bit_length())


class _Group:
    """Tensors that reuse the same buffers."""

    def __init__(self) -> None:
        # With the time at which each came free, the latest last.
        self.free: list[tuple[int, float]] = []
        self.size = 0
        self._recent = 0
        self._seen = 0

    def learn(self, size: int) -> None:
        self._recent = max(self._recent, size)
        self.size = max(self.size, size)
        self._seen += 1
        if self._seen == _MEMORY:
            self.size, self._recent, self._seen = self._recent, 0, 0

    def suits(self, buffer: int) -> bool:
        return 0 <= (buffer & _EXPONENT_MASK) - _exponent_for(self.size) <= 1


class BufferPool:
    """The shared buffers of one pipeline, by storage group."""

    def __init__(self, discard: Callable[[int], None], *, reuses: bool = True) -> None:
        self._discard = discard
        self._reuses = reuses
        # In a cluster, the node on which each task's output lies.
        self.homes: dict[int, str] = {}
        self._groups: defaultdict[int, _Group] = defaultdict(_Group)
        self._group_of: dict[int, _Group] = {}
        # The most that each buffer may have held.
        self._sizes: dict[int, int] = {}
        self._vacant: defaultdict[int, list[int]] = defaultdict(list)
        self._end = 0
        self.leases: dict[int, int] = {}
        self.leased_bytes = 0
        self.managed_bytes = 0
        self.created = 0
        self.reused = 0

    def learn(self, group: int, size: int) -> None:
        self._groups[group].learn(size)

    def acquire(self, group_id: int, size: int) -> int:
        """One lease on a buffer that holds `size` bytes, and whatever its group has held lately."""
        group = self._groups[group_id]
        group.size = max(group.size, size)
        while group.free and not group.suits(group.free[-1][0]):
            self._drop(group.free.pop()[0])
        if group.free:
            buffer = group.free.pop()[0]
            self.reused += 1
        else:
            buffer = self._create(group)
        growth = max(0, group.size - self._sizes[buffer])
        self._sizes[buffer] += growth
        self.managed_bytes += growth
        self.leased_bytes += self._sizes[buffer]
        self.leases[buffer] = 1
        return buffer

    def retain(self, buffers: Iterable[int]) -> None:
        for buffer in buffers:
            self.leases[buffer] += 1

    def release(self, buffers: Iterable[int], now: float) -> None:
        for buffer in buffers:
            self.leases[buffer] -= 1
            if not self.leases[buffer]:
                del self.leases[buffer]
                self.leased_bytes -= self._sizes[buffer]
                group = self._group_of[buffer]
                if self._reuses and group.suits(buffer):
                    group.free.append((buffer, now))
                else:
                    self._drop(buffer)

    def text_bytes(self, value: Value) -> int:
        """A bound on the size of stored text, which its description lacks."""
        is_text = isinstance(value, TensorList) or value.dtype not in ITEM_SIZES
        return sum(self._sizes[buffer] for buffer in buffers_of(value)) if is_text else 0

    @property
    def has_idle(self) -> bool:
        return len(self._sizes) > len(self.leases)

    def trim(self, now: float) -> None:
        """Gives up the buffers that a past burst left behind."""
        for group in self._groups.values():
            stale = [buffer for buffer, since in group.free if now - since >= IDLE_S]
            del group.free[: len(stale)]
            for buffer in stale:
                self._drop(buffer)

    def _create(self, group: _Group) -> int:
        exponent = _exponent_for(group.size)
        if self._vacant[exponent]:
            buffer = self._vacant[exponent].pop()
        else:
            offset = self._end + -self._end % (1 << exponent)
            self._end = offset + (1 << exponent)
            buffer = offset | exponent
        self._group_of[buffer] = group
        self._sizes[buffer] = 0
        self.created += 1
        return buffer

    def _drop(self, buffer: int) -> None:
        del self._group_of[buffer]
        self.homes.pop(buffer, None)
        self.managed_bytes -= self._sizes.pop(buffer)
        self._vacant[buffer & _EXPONENT_MASK].append(buffer)
        self._discard(buffer)
