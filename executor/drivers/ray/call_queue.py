"""A thread that makes, in order, the calls to Ray, any of which may block."""

import logging
import threading
from collections.abc import Callable
from queue import SimpleQueue

import ray

_log = logging.getLogger("stagewise")


class CallQueue:
    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="stagewise-courier", daemon=True)
        self._thread.start()

    def post(self, call: Callable[[], None]) -> None:
        self._calls.put(call)

    def dismiss(self) -> None:
        """It ends after the errands that it has."""
        self._calls.put(None)

    def close(self, seconds: float) -> None:
        self.dismiss()
        self._thread.join(seconds)

    def _run(self) -> None:
        while call := self._calls.get():
            try:
                # With no connection, a call to Ray would start a cluster.
                if ray.is_initialized():
                    call()
            except Exception:
                _log.exception("a call to Ray failed")
            # It may hold the last reference to an object.
            del call
