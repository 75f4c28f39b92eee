"""Reads the replicas' sockets: on the event loop, or in a thread that waits for a reply anyway.

Handing a reply from the loop's thread to its caller's costs more than a hop, because the work
then keeps moving between cores. So a caller may take the sockets over for a moment.
"""

import select
import threading
from asyncio import AbstractEventLoop
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from ..engine.request import Request
from ..system.budget import cpu_budget

# How long Ctrl-C may be held back.
_LONGEST_TURN_S = 0.02
# After such a silence a hand-off is lost in the wait, or the outcome has come by another way.
_LONGEST_SILENCE_S = 0.003
# A core that has gone to sleep wakes slowly, and with cold caches. So while replies come this
# soon, a caller whose request is alone watches for the next without sleeping.
_WATCH_S = 0.0002
_MOST_EVENTS = 32


class Listener:
    """Only the loop reads."""

    def __init__(self, loop: AbstractEventLoop) -> None:
        self._loop = loop

    def add(self, descriptor: int, read: Callable[[], object]) -> None:
        """On the loop's thread."""
        self._loop.add_reader(descriptor, read)

    def remove(self, descriptor: int) -> None:
        """On the loop's thread, or from `read`."""
        self._loop.remove_reader(descriptor)

    def take_turn(self, request: Request, is_alone: bool) -> None:
        """May read on this thread, until the request is done or for a moment at most."""

    def close(self) -> None:
        pass


class SharedListener(Listener):
    """The loop watches a gate with the sockets behind it, and a caller shuts that for its turn."""

    def __init__(self, loop: AbstractEventLoop) -> None:
        super().__init__(loop)
        self._readers: dict[int, Callable[[], object]] = {}
        self._turn = threading.Lock()
        self._has_spare_core = cpu_budget() > 1
        self._came_soon = False
        self._sockets, self._gate = select.epoll(), select.epoll()
        self._gate.register(self._sockets, select.EPOLLIN)
        loop.call_soon_threadsafe(loop.add_reader, self._gate.fileno(), self._read_on_loop)

    def add(self, descriptor: int, read: Callable[[], object]) -> None:
        self._readers[descriptor] = read
        self._sockets.register(descriptor, select.EPOLLIN)

    def remove(self, descriptor: int) -> None:
        if self._readers.pop(descriptor, None):
            self._sockets.unregister(descriptor)

    def take_turn(self, request: Request, is_alone: bool) -> None:
        if not self._turn.acquire(False):
            return
        try:
            if not self._gate.closed:
                self._read_for(request, is_alone and self._has_spare_core)
        finally:
            self._turn.release()

    def close(self) -> None:
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._close_on_loop)

    def _read_for(self, request: Request, may_watch: bool) -> None:
        poll, sockets = self._sockets.poll, self._sockets.fileno()
        now = monotonic()
        ends_at = now + _LONGEST_TURN_S
        try:
            self._gate.modify(sockets, 0)
            while not request.done and now < ends_at:
                soon = now + _WATCH_S
                events = None
                while may_watch and self._came_soon and not events and monotonic() < soon:
                    events = poll(0, _MOST_EVENTS)
                events = events or poll(_LONGEST_SILENCE_S, _MOST_EVENTS)
                self._came_soon = monotonic() < soon
                if not events:
                    return
                self._read(events)
                now = monotonic()
        finally:
            self._gate.modify(sockets, select.EPOLLIN)

    def _read_on_loop(self) -> None:
        if self._turn.acquire(False):
            try:
                self._read(self._sockets.poll(0, _MOST_EVENTS))
            finally:
                self._turn.release()

    def _read(self, events: list[tuple[int, int]]) -> None:
        for descriptor, _ in events:
            if read := self._readers.get(descriptor):
                read()

    def _close_on_loop(self) -> None:
        with self._turn:
            self._loop.remove_reader(self._gate.fileno())
            self._gate.close()
            self._sockets.close()
