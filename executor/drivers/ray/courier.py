"""A thread that makes, in order, the calls to Ray, any of which may block."""

import logging
import threading
from collections.abc import Callable
from queue import SimpleQueue

import ray

_log = logging.getLogger("stagewise")


class Courier:
    def __init__(self) -> None:
        self._errands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._carry, name="stagewise-courier", daemon=True)
        self._thread.start()

    def post(self, errand: Callable[[], None]) -> None:
        self._errands.put(errand)

    def dismiss(self) -> None:
        """It ends after the errands that it has."""
        self._errands.put(None)

    def close(self, seconds: float) -> None:
        self.dismiss()
        self._thread.join(seconds)

    def _carry(self) -> None:
        while errand := self._errands.get():
            try:
                # With no connection, a call to Ray would start a cluster.
                if ray.is_initialized():
                    errand()
            except Exception:
                _log.exception("a call to Ray failed")
            # It may hold the last reference to an object.
            del errand
