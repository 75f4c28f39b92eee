"""Waits for the replies of an actor that runs one task at a time, on a thread of its own.

A hop is a tenth shorter with a blocking `ray.get` than with a future, whose callback must also
pass the reply on to another thread.
"""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import ray
from ray.exceptions import GetTimeoutError

from .objects import Ref

# How soon it notices that it is no longer needed.
_POLL_S = 0.25


class Waiter:
    def __init__(self, is_over: threading.Event) -> None:
        self._is_over = is_over
        self._awaited: SimpleQueue[tuple[Ref, Callable[[bytes | Exception], None]] | None]
        self._awaited = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="stagewise-waiter", daemon=True)
        self._thread.start()

    def expect(self, ref: Ref, then: Callable[[bytes | Exception], None]) -> None:
        self._awaited.put((ref, then))

    def dismiss(self) -> None:
        self._awaited.put(None)

    def join(self) -> None:
        self._thread.join(2 * _POLL_S)

    def _serve(self) -> None:
        while awaited := self._awaited.get():
            self._wait_for(*awaited)
            # It may hold the last reference to an object.
            del awaited

    def _wait_for(self, ref: Ref, then: Callable[[bytes | Exception], None]) -> None:
        outcome: Any
        # With no connection, a call to Ray would start a cluster.
        while not self._is_over.is_set() and ray.is_initialized():
            try:
                outcome = ray.get(ref, timeout=_POLL_S)
            except GetTimeoutError:
                continue
            except Exception as error:
                outcome = error.with_traceback(None)
            then(outcome)
            return
