"""Shared memory in which a replica's process notes what the dispatcher must know if it dies."""

import mmap
import os

NOTES_BYTES = 32 * 1024
# Two words come first: the step that it has reached, and how many bytes of reports follow.
_STEP, _HELD, _START = 0, 1, 16


class Notes:
    """Each change takes effect by the write of one word, so a death leaves none half made."""

    def __init__(self, descriptor: int) -> None:
        self._memory = memoryview(mmap.mmap(descriptor, NOTES_BYTES))
        self._words = self._memory.cast("Q")

    def set_step(self, position: int) -> None:
        self._words[_STEP] = position

    def hold(self, report: bytes) -> bool:
        """Whether there was room for it."""
        start = _START + self._words[_HELD]
        if (end := start + len(report)) > NOTES_BYTES:
            return False
        self._memory[start:end] = report
        self._words[_HELD] = end - _START
        return True

    def held(self) -> bytes:
        return self._memory[_START : _START + self._words[_HELD]].tobytes()

    def drop_held(self) -> None:
        self._words[_HELD] = 0


def read_notes(descriptor: int) -> tuple[int, bytes]:
    """A process's step, and its held reports, of which some may have been sent as well."""
    data = os.pread(descriptor, NOTES_BYTES, 0)
    words = memoryview(data).cast("Q")
    return words[_STEP], data[_START : _START + words[_HELD]]
