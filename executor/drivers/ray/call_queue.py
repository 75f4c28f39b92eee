"""A thread that makes, in order, the calls to Ray, any of which may block."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

import ray

from ...system.logs import log


class CallQueue:
    """Makes calls to Ray in order, on its own thread. Create it on the event loop."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._loop = asyncio.get_running_loop()
        self._ended = asyncio.Event()
        threading.Thread(target=self._run, name="stagewise-ray-calls", daemon=True).start()

    def post(self, call: Callable[[], None]) -> None:
        self._calls.put(call)

    async def close(self, last: Callable[[], None], seconds: float) -> None:
        """Waits for the queued calls, and for `last`, which runs even if Ray has shut down."""
        self._last = last
        self._calls.put(None)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._ended.wait(), seconds)

    def _run(self) -> None:
        while call := self._calls.get():
            try:
                # With no connection, a call to Ray would start a cluster.
                if ray.is_initialized():
                    call()
            except Exception:
                log.exception("a call to Ray failed")
            # It may hold the last reference to an object.
            del call
        try:
            self._last()
        finally:
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._ended.set)
