"""Takes up together the unary requests that are queued in gRPC.

gRPC hands its calls over one at a time, however many are waiting. Each would then run cold, and
make a trip to a replica by itself. So while calls overlap, one waits a few iterations of the event
loop for the next. A client that makes one call at a time never waits.
"""

import asyncio
from time import monotonic

_MOST_CALLS = 8
# gRPC takes about five iterations for a queued call. An empty one is a few microseconds.
_QUIET_ITERATIONS = 24
_LONGEST_GAP_S = 0.001
# Grouping saves per-call overhead, which is negligible for large requests.
_SMALL_BYTES = 32 * 1024


class Bursts:
    """The unary calls that wait for each other. Used on the event loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiting: list[asyncio.Future[None]] = []
        self._open_calls = 0
        self._was_burst = False
        self._is_watching = False
        self._iterations_left = 0
        self._ends_at = 0.0

    def enter(self, size: int) -> "asyncio.Future[None] | None":
        """What the call should wait for, if anything. `leave` must follow."""
        self._open_calls += 1
        is_crowded = self._open_calls > 1 or self._was_burst
        if not self._waiting and (size > _SMALL_BYTES or not is_crowded):
            return None
        self._waiting.append(start := self._loop.create_future())
        if len(self._waiting) == _MOST_CALLS or size > _SMALL_BYTES:
            # Not at once, or this call would not pause, and would start ahead of the others.
            self._loop.call_soon(self._release)
            return start
        self._iterations_left, self._ends_at = _QUIET_ITERATIONS, monotonic() + _LONGEST_GAP_S
        if not self._is_watching:
            self._is_watching = True
            self._loop.call_soon(self._watch)
        return start

    def leave(self) -> None:
        self._open_calls -= 1

    def _watch(self) -> None:
        self._iterations_left -= 1
        if self._waiting and self._iterations_left and monotonic() < self._ends_at:
            self._loop.call_soon(self._watch)
            return
        self._is_watching = False
        self._release()

    def _release(self) -> None:
        if not self._waiting:
            return
        waiting, self._waiting = self._waiting, []
        self._was_burst = len(waiting) > 1
        for start in waiting:
            if not start.cancelled():
                start.set_result(None)
