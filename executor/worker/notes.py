"""Shared memory in which a replica's process leaves its step, and the reports that it holds back.

Reports that trickle in one by one cost the dispatcher a wake-up each, and break up its bursts. So
those on brief tasks share a write. If the next task is slow or fatal, it finds them here.
"""

import mmap
import os
from zlib import crc32

NOTES_BYTES = 32 * 1024
# Half of the prefetched tasks, so that the dispatcher works on one half while the other runs.
_MOST_HELD = 7
# Two words come first: the step, and the checksum and the size of the reports that follow.
_STEP, _HELD, _START = 0, 1, 16


class Notes:
    """Each change takes effect by the write of one word, so a death leaves none half made."""

    def __init__(self, descriptor: int) -> None:
        self._memory = memoryview(mmap.mmap(descriptor, NOTES_BYTES))
        self._words = self._memory.cast("Q")
        self.count = self._size = self._checksum = 0

    def set_step(self, position: int) -> None:
        self._words[_STEP] = position

    def hold(self, report: bytes) -> bool:
        """Whether there was room for it."""
        start = _START + self._size
        if (end := start + len(report)) > NOTES_BYTES or self.count == _MOST_HELD:
            return False
        self._memory[start:end] = report
        self.count += 1
        self._size, self._checksum = end - _START, crc32(report, self._checksum)
        self._words[_HELD] = self._checksum << 32 | self._size
        return True

    def held(self) -> bytes:
        return self._memory[_START : _START + self._size].tobytes()

    def drop_held(self) -> None:
        self._words[_HELD] = self.count = self._size = self._checksum = 0


def read_notes(descriptor: int) -> tuple[int, bytes]:
    """A process's step, and its held reports, of which some may have been sent as well."""
    data = os.pread(descriptor, NOTES_BYTES, 0)
    words = memoryview(data).cast("Q")
    checksum, size = divmod(words[_HELD], 1 << 32)
    held = data[_START : _START + size]
    # They differ if a living process changed them during the read.
    return words[_STEP], held if crc32(held) == checksum else b""
