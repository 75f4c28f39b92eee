"""Runs each replica as a process, with a socket of its own and the pipeline's shared memory."""

import select
import socket
import sys
import threading
from asyncio import AbstractEventLoop
from collections.abc import Callable, Collection
from contextlib import suppress
from time import monotonic

from msgspec import DecodeError

from ...scheduler.errors import ConfigError
from ...scheduler.machine.events import Died, Received, Start
from ...scheduler.machine.messages import Order, Reply
from ...scheduler.plan import Plan
from ..engine.loops import is_background
from ..engine.request import Request
from ..system.budget import usable_cpus
from ..system.framing import READ_BYTES, FrameReader, frame
from ..system.import_path import inherited_path
from ..tensors.arena import Arena
from ..worker.setup import Launch, Setup
from .base import BUSY_CLOSE_S, CLOSE_S, Driver
from .child import Child
from .listener import Listener, SharedListener

# A process that has closed its socket is exiting, and is given this long to show how.
_EXIT_S = 1.0


class _Link:
    """The dispatcher's end of one replica's socket."""

    def __init__(
        self,
        replica: int,
        setup: Setup,
        arena: Arena,
        loop: AbstractEventLoop,
        listener: Listener,
        deliver: Callable[[Received | Died], None],
    ) -> None:
        self._replica = replica
        self._loop = loop
        self._listener = listener
        self._deliver = deliver
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        self._reader: FrameReader[Reply] = FrameReader(Reply)
        # Held from a read to its delivery, so that replies and the death keep their order.
        self._reading = threading.Lock()
        self._has_hung_up = False
        self._lock = threading.Lock()
        self._unsent = bytearray()
        self.ended = threading.Event()
        loop.call_soon_threadsafe(listener.add, self._socket.fileno(), self._read)
        self.write(frame(Launch(setup, inherited_path())))
        self.child = Child(setup.worker, theirs.detach(), arena.descriptor, self._on_end)

    def write(self, data: bytes) -> None:
        with self._lock:
            if self._unsent:
                self._unsent += data
            elif (sent := self._send(data)) < len(data):
                self._unsent += memoryview(data)[sent:]
                self._loop.call_soon_threadsafe(self._watch_for_room)

    def dismiss(self) -> None:
        with self._lock, suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def _send(self, data: bytes | bytearray) -> int:
        try:
            return self._socket.send(data)
        except BlockingIOError:
            return 0
        except OSError:
            # The replica is dead, and the state machine will hear of it.
            return len(data)

    def _watch_for_room(self) -> None:
        if not self.ended.is_set():
            self._loop.add_writer(self._socket.fileno(), self._write_more)

    def _write_more(self) -> None:
        with self._lock:
            del self._unsent[: self._send(self._unsent)]
            if not self._unsent:
                self._loop.remove_writer(self._socket.fileno())

    def _read(self) -> bool:
        """Whether there may be more to read."""
        with self._reading:
            try:
                data = self._socket.recv(READ_BYTES)
                replies = self._reader.feed(data)
            except BlockingIOError:
                return False
            except (OSError, DecodeError):
                data = b""
            if not data:
                self._hang_up()
                return False
            if replies:
                self._deliver(Received(self._replica, replies))
            return True

    def _hang_up(self) -> None:
        if not self._has_hung_up:
            self._has_hung_up = True
            self._listener.remove(self._socket.fileno())
            self._loop.call_soon_threadsafe(self._loop.call_later, _EXIT_S, self._kill)

    def _kill(self) -> None:
        self.child.kill()

    def _on_end(self, cause: str, step: int, task: int) -> None:
        try:
            self._loop.call_soon_threadsafe(self._bury, Died(self._replica, cause, step, task))
        except RuntimeError:
            self._socket.close()
            self.ended.set()

    def _bury(self, death: Died) -> None:
        # A report that it got out before it died still counts.
        while self._read():
            pass
        with self._reading, self._lock:
            self._has_hung_up = True
            self._listener.remove(self._socket.fileno())
            self._loop.remove_writer(self._socket.fileno())
            self._socket.close()
        self._deliver(death)
        self.ended.set()


class ProcessDriver(Driver):
    def __init__(
        self, plan: Plan, loop: AbstractEventLoop, deliver: Callable[[Received | Died], None]
    ) -> None:
        super().__init__(plan, loop, deliver)
        _check_affinity(plan)
        self.memory = self._arena = Arena()
        can_share = is_background(loop) and hasattr(select, "epoll")
        self._listener = SharedListener(loop) if can_share else Listener(loop)
        self._links: dict[int, _Link] = {}
        self._gathered: dict[int, bytes] = {}

    def start(self, command: Start) -> None:
        self._links = {n: link for n, link in self._links.items() if not link.ended.is_set()}
        replica, setup = command.replica, Setup.of(self._plan, command)
        try:
            self._links[replica] = _Link(
                replica, setup, self._arena, self._loop, self._listener, self._deliver
            )
        except (OSError, RuntimeError) as error:
            death = Died(replica, f"could not be created ({error})")
            self._loop.call_soon_threadsafe(self._deliver, death)

    def send(self, replica: int, order: Order) -> None:
        self._gathered[replica] = self._gathered.get(replica, b"") + frame(order)

    def flush(self) -> None:
        while self._gathered:
            replica, data = self._gathered.popitem()
            self._links[replica].write(data)

    def take_turn(self, request: Request, is_alone: bool) -> None:
        self._listener.take_turn(request, is_alone)

    def kill(self, replica: int) -> None:
        self._links[replica].child.kill()

    def pid(self, replica: int) -> int | None:
        return self._links[replica].child.pid if replica in self._links else None

    def close(self, busy: Collection[int]) -> None:
        began = monotonic()
        for link in self._links.values():
            link.dismiss()
        for number, link in sorted(self._links.items(), key=lambda entry: entry[0] not in busy):
            patience = BUSY_CLOSE_S if number in busy else CLOSE_S
            if not link.ended.wait(began + patience - monotonic()):
                link.child.kill()
        for link in self._links.values():
            link.ended.wait(CLOSE_S)
        self._listener.close()
        self._arena.close()


def _check_affinity(plan: Plan) -> None:
    usable = usable_cpus()
    for name, worker in plan.workers.items():
        if worker.cpu_affinity and sys.platform != "linux":
            raise ConfigError(f"worker {name!r} has a cpu_affinity, which needs Linux")
        if missing := sorted(set(worker.cpu_affinity) - usable):
            raise ConfigError(
                f"worker {name!r} has CPUs {missing} in its cpu_affinity, "
                f"but this process may use only {sorted(usable)}"
            )
