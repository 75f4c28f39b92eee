"""Takes up together the unary requests that are queued in gRPC.

gRPC hands its calls over one at a time, however many are waiting. Each would then run cold, and
make a trip to a replica by itself. So while calls overlap, one waits a few turns of the event loop
for the next. A client that makes one call at a time never waits.
"""

import asyncio
from time import monotonic

_MOST_CALLS = 8
# gRPC takes about five turns for a call that it has queued. An empty one is a few microseconds.
_QUIET_TURNS = 24
_LONGEST_GAP_S = 0.001
# A larger request costs mostly its bytes, which company makes no cheaper.
_SMALL_BYTES = 32 * 1024


class Bursts:
    """On the event loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiting: list[asyncio.Future[None]] = []
        self._open_calls = 0
        self._last_had_company = False
        self._is_watching = False
        self._turns_left = 0
        self._ends_at = 0.0

    def enter(self, size: int) -> "asyncio.Future[None] | None":
        """What the call should wait for, if anything. `leave` must follow."""
        self._open_calls += 1
        is_crowded = self._open_calls > 1 or self._last_had_company
        if not self._waiting and (size > _SMALL_BYTES or not is_crowded):
            return None
        self._waiting.append(start := self._loop.create_future())
        if len(self._waiting) == _MOST_CALLS or size > _SMALL_BYTES:
            # Not at once, or this call would not pause, and would start ahead of the others.
            self._loop.call_soon(self._release)
            return start
        self._turns_left, self._ends_at = _QUIET_TURNS, monotonic() + _LONGEST_GAP_S
        if not self._is_watching:
            self._is_watching = True
            self._loop.call_soon(self._watch)
        return start

    def leave(self) -> None:
        self._open_calls -= 1

    def _watch(self) -> None:
        self._turns_left -= 1
        if self._waiting and self._turns_left and monotonic() < self._ends_at:
            self._loop.call_soon(self._watch)
            return
        self._is_watching = False
        self._release()

    def _release(self) -> None:
        if not self._waiting:
            return
        waiting, self._waiting = self._waiting, []
        self._last_had_company = len(waiting) > 1
        for start in waiting:
            if not start.cancelled():
                start.set_result(None)
