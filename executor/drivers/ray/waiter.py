"""Waits for the replies of an actor that runs one task at a time, on a thread of its own.

A hop is a tenth shorter with a blocking `ray.get` than with a future, whose callback must also
pass the reply on to another thread.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import ray
from ray.exceptions import GetTimeoutError

from .call_queue import CallQueue
from .objects import Ref

# How soon it notices that it is no longer needed.
_POLL_S = 0.25


class Waiter:
    def __init__(self, is_over: threading.Event) -> None:
        self._is_over = is_over
        self._call_queue = CallQueue()

    def expect(self, ref: Ref, then: Callable[[bytes | Exception], None]) -> None:
        self._call_queue.post(partial(self._wait_for, ref, then))

    def dismiss(self) -> None:
        self._call_queue.dismiss()

    def join(self) -> None:
        self._call_queue.close(2 * _POLL_S)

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
