"""An accepted request, as those who wait for it see it."""

import asyncio
import logging
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from copy import copy

from msgspec import Struct

from ...scheduler.errors import StagewiseError
from ...scheduler.signature import TensorType
from ...scheduler.values import Value
from ..tensors.arrays import Array, Data
from ..tensors.packing import unpack

_log = logging.getLogger("stagewise")
_TICKET_BYTES = 16
# Drawn many at a time, which saves a system call for each request.
_tickets: list[str] = []
os.register_at_fork(after_in_child=_tickets.clear)


def new_ticket() -> str:
    while True:
        try:
            return _tickets.pop()
        except IndexError:
            _tickets.extend(os.urandom(64 * _TICKET_BYTES).hex(" ", _TICKET_BYTES).split())


class Request(Struct, eq=False):
    ticket: str
    output_types: dict[str, TensorType]
    # The bytes of its inputs while it runs, and then of its outputs.
    size: int
    accepted_at: float
    traceparent: str | None = None
    # The caller's `request_id`, and a digest of what was asked under it.
    identity: tuple[str, bytes] | None = None
    finished_at: float = 0.0
    done: bool = False
    error: StagewiseError | None = None
    _outputs: dict[str, Value] = {}
    _views: dict[int, Array] = {}
    # No lock: whichever thread takes a callback off the list calls it.
    _callbacks: "list[Callable[[Request], object]]" = []

    def complete(
        self, outputs: dict[str, Value], views: dict[int, Array], error: StagewiseError | None
    ) -> None:
        self._outputs, self._views, self.error = outputs, views, error
        self.done = True
        while self._callbacks:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:
                return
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
        self._callbacks.append(callback)
        if self.done and self._forget(callback):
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

    def _forget(self, callback: "Callable[[Request], object]") -> bool:
        """Whether it was still to be called."""
        if not self._callbacks:
            return False
        try:
            self._callbacks.remove(callback)
        except ValueError:
            return False
        return True


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
