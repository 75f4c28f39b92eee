"""Writes a replica's replies to its channel. Some may be held for a moment, to share a write."""

import socket
import threading
import time
from contextlib import suppress

from ...scheduler.machine.messages import Reply
from ..system.framing import frame

# Few enough that the dispatcher has one lot to work on while the replica runs the next.
_MOST_HELD = 7
_LONGEST_HOLD_S = 0.003


class Outbox:
    """Thread-safe. Raises OSError once the dispatcher has closed the channel."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._lock = threading.Lock()
        self._held: list[bytes] = []
        self._has_held = threading.Event()
        self._sweeper: threading.Thread | None = None

    def send(self, reply: Reply) -> None:
        data = frame(reply)
        with self._lock:
            if self._held:
                data, self._held = b"".join(self._held) + data, []
            self._channel.sendall(data)

    def hold(self, reply: Reply) -> None:
        """It leaves with the next reply, or by itself if that is slow to come."""
        if len(self._held) >= _MOST_HELD:
            self.send(reply)
            return
        with self._lock:
            self._held.append(frame(reply))
        if not self._has_held.is_set():
            self._has_held.set()
            if self._sweeper is None:
                self._sweeper = threading.Thread(target=self._sweep, daemon=True)
                self._sweeper.start()

    def _sweep(self) -> None:
        while self._has_held.wait():
            time.sleep(_LONGEST_HOLD_S)
            self._has_held.clear()
            with self._lock, suppress(OSError):
                if self._held:
                    data, self._held = b"".join(self._held), []
                    self._channel.sendall(data)
