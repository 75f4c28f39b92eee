"""The threads on which a replica runs the calls of modules that have `concurrency`."""

import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue


class Threads:
    """As many as there are calls at once, which the state machine limits. None holds up an exit."""

    def __init__(self) -> None:
        self._idle: deque[SimpleQueue[Callable[[], None] | None]] = deque()
        self._is_closed = False

    def run(self, work: Callable[[], None]) -> None:
        """Always from the same thread, as is `close`."""
        if self._idle:
            self._idle.pop().put(work)
        else:
            threading.Thread(target=self._serve, args=([work],), daemon=True).start()

    def close(self) -> None:
        self._is_closed = True
        while self._idle:
            self._idle.pop().put(None)

    def _serve(self, first: list[Callable[[], None]]) -> None:
        inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        inbox.put(first.pop())
        while work := inbox.get():
            work()
            del work
            self._idle.append(inbox)
            if self._is_closed:
                return
