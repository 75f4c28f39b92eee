"""A request: the message that a front submits to an engine, and later its outcome."""

import asyncio
import os
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

from msgspec import Struct

from ...scheduler.errors import StagewiseError
from ...scheduler.graph import Graph
from ...scheduler.machine.sessions import Session
from ...scheduler.values import Value
from ..system.logs import log
from ..tensors.arrays import Array, Data
from ..tensors.packing import Packer, unpack

_TICKET_BYTES = 16
# Drawn many at a time, which saves a system call for each request.
_tickets: list[str] = []
os.register_at_fork(after_in_child=_tickets.clear)

# A request's states, in order. It may skip some.
NEW = 0
WAITING = 1  # for room
ADMITTED = 2  # and its large inputs are being copied
RUNNING = 3
DONE = 4


def new_ticket() -> str:
    while True:
        try:
            return _tickets.pop()
        except IndexError:
            _tickets.extend(os.urandom(64 * _TICKET_BYTES).hex(" ", _TICKET_BYTES).split())


class Outcome(Struct, frozen=True):
    """What became of a request. Any thread may read it."""

    outputs: dict[str, Value] = {}
    # The shared buffers that the outputs lie in, which stay leased while these live.
    views: dict[int, Array] = {}
    error: StagewiseError | None = None

    def result(self) -> dict[str, Data]:
        """Read-only arrays, which stay valid for as long as they are referenced."""
        if self.error:
            # A copy, so that tracebacks do not pile up on an error that is fetched many times.
            raise copy(self.error)
        view = self.views.__getitem__
        return {name: unpack(value, view) for name, value in self.outputs.items()}


class SessionUse(Struct, frozen=True):
    """The session that a request belongs to, and whether it is its first or its last."""

    id: str
    starts: bool = False
    ends: bool = False
    # Starting it while it is live ends the old one, and is no error.
    restarts: bool = False


class Request(Struct, eq=False, weakref=True):
    """Made on any thread. Once it is submitted, only its engine's loop touches it."""

    ticket: str
    # The version that it was checked against.
    graph: Graph
    outputs: tuple[str, ...]
    # By source: the small inputs, and the large ones, which are copied only once it is admitted.
    inputs: dict[str, Value] = {}
    unpacked: dict[str, Packer] = {}
    # The bytes of its inputs while it runs, and then of its outputs.
    size: int = 0
    deadline: float | None = None
    # The caller's `request_id`, and a digest of what was asked under it.
    identity: tuple[str, bytes] | None = None
    traceparent: str | None = None
    # Its result is kept for whoever has its ticket.
    keep: bool = False
    wants_all: bool = True
    session: SessionUse | None = None
    # It only starts or ends its session.
    is_empty: bool = False
    # Its outputs go to `on_chunk` as they come. That must not call the engine, and each chunk
    # must be followed by a `credit` once the caller has read it.
    streams: bool = False
    on_chunk: Callable[[Outcome], object] | None = None
    is_warmup: bool = False
    # Its front may submit another in this turn of the loop, and the two can then begin together.
    is_followed: bool = False

    state: int = NEW
    # The dispatcher that runs it.
    dispatcher: Any = None
    # Its session, as the engine and as the machine know it. The second outlasts the outcome.
    live_session: Any = None
    shared_session: Session | None = None
    accepted_at: float = 0.0
    first_chunk_at: float | None = None
    finished_at: float = 0.0
    outcome: Outcome = Outcome()
    _watchers: list[tuple[int, Callable[[], object]]] = []

    def advance(self, state: int) -> None:
        self.state = state
        if watchers := self._watchers:
            self._watchers = [watcher for watcher in watchers if watcher[0] > state]
            for wanted, callback in watchers:
                try:
                    if wanted <= state:
                        callback()
                except Exception:
                    log.exception("a callback of request %s failed", self.ticket)

    def watch(self, state: int, callback: Callable[[], object]) -> None:
        """Calls back once it has reached `state`. The callback must not call the engine."""
        if self.state >= state:
            callback()
        else:
            self._watchers.append((state, callback))

    async def until(self, state: int) -> None:
        if self.state >= state:
            return
        future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        watcher = state, partial(_resolve, future)
        self._watchers.append(watcher)
        try:
            await future
        finally:
            if self.state < state:
                self._watchers.remove(watcher)


def _resolve(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)
