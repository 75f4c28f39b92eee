"""Writes a replica's replies to its channel, and lets the reports on brief tasks share a write.

Reports that trickle in one by one cost the dispatcher a wake-up each, and break up its bursts.
Those that are held lie in the replica's notes, where the dispatcher finds them if the replica
dies, or is stuck in a call that keeps the interpreter's lock.
"""

import socket
import threading
import time
from contextlib import suppress

from ...scheduler.machine.messages import Reply
from ..system.framing import frame
from .notes import Notes

# Half of the prefetched tasks, so that the dispatcher works on one half while the other runs.
_MOST_HELD = 7
_LONGEST_HOLD_S = 0.003


class Outbox:
    """For any thread. Raises OSError once the dispatcher has closed the channel."""

    def __init__(self, channel: socket.socket, notes: Notes) -> None:
        self._channel = channel
        self._notes = notes
        self._lock = threading.Lock()
        # How many reports lie in the notes.
        self._held = 0
        self._is_holding = threading.Event()
        threading.Thread(target=self._flush_late, name="stagewise-outbox", daemon=True).start()

    def send(self, reply: Reply, *, may_wait: bool = False) -> None:
        data = frame(reply)
        with self._lock:
            if may_wait and self._held < _MOST_HELD and self._notes.hold(data):
                self._held += 1
                if not self._is_holding.is_set():
                    self._is_holding.set()
            elif self._held:
                self._flush(data)
            else:
                self._channel.sendall(data)

    def _flush(self, more: bytes = b"") -> None:
        self._channel.sendall(self._notes.held() + more)
        self._notes.drop_held()
        self._held = 0

    def _flush_late(self) -> None:
        """For when the next task turns out slow."""
        while self._is_holding.wait():
            time.sleep(_LONGEST_HOLD_S)
            with self._lock, suppress(OSError):
                self._is_holding.clear()
                if self._held:
                    self._flush()
