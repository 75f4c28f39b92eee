"""An accepted request, as those who wait for it see it."""

import asyncio
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from copy import copy

from ..scheduler.errors import StagewiseError
from ..scheduler.signature import TensorType
from ..scheduler.values import Value
from .arrays import Array, Data
from .packing import unpack

_log = logging.getLogger("stagewise")
# One for all requests: it is held for an instant, and a lock each would cost more.
_callbacks_lock = threading.Lock()


class Request:
    def __init__(
        self,
        ticket: str,
        output_types: dict[str, TensorType],
        size: int,
        accepted_at: float,
        traceparent: str | None = None,
    ) -> None:
        self.ticket = ticket
        self.output_types = output_types
        self.accepted_at = accepted_at
        self.traceparent = traceparent
        # The bytes of its inputs while it runs, and then of its outputs.
        self.size = size
        # The caller's `request_id`, and a digest of what was asked under it.
        self.identity: tuple[str, bytes] | None = None
        self.finished_at = 0.0
        self.done = False
        self.error: StagewiseError | None = None
        self._outputs: dict[str, Value] = {}
        self._views: dict[int, Array] = {}
        self._callbacks: list[Callable[[Request], object]] = []

    def complete(
        self, outputs: dict[str, Value], views: dict[int, Array], error: StagewiseError | None
    ) -> None:
        self._outputs, self._views, self.error = outputs, views, error
        with _callbacks_lock:
            self.done = True
            callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            try:
                callback(self)
            except Exception:
                _log.exception("a callback of request %s failed", self.ticket)

    def result(self) -> dict[str, Data]:
        """Read-only arrays, which stay valid for as long as they are referenced."""
        if self.error:
            # A copy, so that tracebacks do not pile up on an error that is fetched many times.
            raise copy(self.error)
        view, arrays = self._views.__getitem__, {}
        for name, value in self._outputs.items():
            arrays[name] = unpack(value, view)
        return arrays

    def add_done_callback(self, callback: "Callable[[Request], object]") -> None:
        with _callbacks_lock:
            if not self.done:
                self._callbacks.append(callback)
                return
        callback(self)

    def wait(self, timeout: float | None = None) -> bool:
        if self.done:
            return True
        gate = threading.Lock()
        gate.acquire()

        def open_gate(_: Request) -> None:
            gate.release()

        self.add_done_callback(open_gate)
        try:
            seconds = -1 if timeout is None else timeout
            return gate.acquire(timeout=seconds)
        finally:
            self._forget(open_gate)

    async def finished(self) -> None:
        if self.done:
            return
        loop, thread = asyncio.get_running_loop(), threading.get_ident()
        future: asyncio.Future[None] = loop.create_future()

        def wake(_: Request) -> None:
            if threading.get_ident() == thread:
                _resolve(future)
            else:
                with suppress(RuntimeError):
                    loop.call_soon_threadsafe(_resolve, future)

        self.add_done_callback(wake)
        try:
            await future
        finally:
            self._forget(wake)

    def _forget(self, callback: "Callable[[Request], object]") -> None:
        if not self.done:
            with _callbacks_lock, suppress(ValueError):
                self._callbacks.remove(callback)


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
