"""Runs each replica as a process, with a socket of its own and the pipeline's shared memory."""

import asyncio
import os
import select
import socket
import sys
import threading
from collections.abc import Collection
from contextlib import ExitStack, suppress

from ...scheduler.errors import ConfigError
from ...scheduler.machine.events import Received, Start
from ...scheduler.machine.messages import Order, Receiving, Reply, Report
from ...scheduler.plan import Plan
from ..system.budget import usable_cpus
from ..system.child import Child
from ..system.framing import READ_BYTES, BadFrame, FrameReader, frame
from ..tensors.arena import Arena, nameless_file
from ..worker.notes import NOTES_BYTES, read_notes
from ..worker.process import serve
from ..worker.setup import Setup
from .base import Driver, Link, Owner

# A process that has closed its socket is exiting, and is given this long to show how.
_EXIT_S = 1.0
# How long a timeout waits for more of a reply that has begun to arrive.
_REST_OF_REPLY_MS = 20
_MOST_POLLED_READS = 256
# How often the notes of a replica that may hold reports are looked at.
_LOOK_S = 0.01


class _Process(Link):
    def __init__(self, replica: int, setup: Setup, arena: Arena, owner: Owner) -> None:
        super().__init__(replica, owner)
        self._reader: FrameReader[Reply] = FrameReader(Reply)
        self._unsent = bytearray(frame(setup))
        self._is_writing = False
        self._is_reading = True
        # Why we killed it, where its exit status would not say.
        self._cause: str | None = None
        self._may_hold = setup.concurrency == 1
        self._next_look: asyncio.Handle | None = None
        with ExitStack() as undo:
            self._notes = nameless_file(NOTES_BYTES)
            undo.callback(os.close, self._notes)
            self._child = Child(serve, setup.worker, (arena.descriptor, self._notes))
            undo.callback(self._child.close)
            threading.Thread(target=self._watch, name="stagewise-child", daemon=True).start()
            undo.pop_all()
        self.pid, self._socket = self._child.pid, self._child.socket
        self._socket.setblocking(False)
        owner.loop.add_reader(self._socket.fileno(), owner.guard, self._read)
        self.flush()

    def send(self, order: Order) -> None:
        self._unsent += frame(order)

    def flush(self) -> None:
        if self._unsent and not self._is_writing:
            self._write()
        if self._may_hold and not self._next_look:
            self._look_later()

    def poll(self) -> None:
        if self._is_writing:
            self._write_more()
        for _ in range(_MOST_POLLED_READS):
            if not self._read() and not (self._reader.has_partial and self._more_arrives()):
                break
        self._look_at_notes()

    def shut_down(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def kill(self) -> None:
        self._child.kill()

    def _write(self) -> None:
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            # The replica is dead, and its exit is on its way.
            self._unsent.clear()
        if self._is_writing != bool(self._unsent):
            self._is_writing, owner = not self._is_writing, self._owner
            if self._is_writing:
                owner.loop.add_writer(self._socket.fileno(), owner.guard, self._write_more)
            else:
                owner.loop.remove_writer(self._socket.fileno())

    def _write_more(self) -> None:
        before = len(self._unsent)
        self._write()
        if len(self._unsent) < before:
            self._owner.handle(Received(self._replica, [Receiving()]))

    def _read(self) -> bool:
        """Whether there may be more to read."""
        if not self._is_reading:
            return False
        try:
            data = self._socket.recv(READ_BYTES)
            replies = self._reader.feed(data)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        except BadFrame as error:
            self._stop_reading()
            # Or a task that was reported on would be blamed, and run again.
            if error.before:
                self._owner.handle(Received(self._replica, error.before))
            self._kill_because(f"sent a message that does not decode ({error})")
            return False
        if not data:
            self._stop_reading()
            self._owner.loop.call_later(_EXIT_S, self._kill_because, "closed its socket")
            return False
        if replies:
            self._owner.handle(Received(self._replica, replies))
        return True

    def _look_later(self) -> None:
        owner = self._owner
        # A report is held only while another task follows it.
        if self._is_reading and owner.count_tasks(self._replica) > 1:
            self._next_look = owner.loop.call_later(_LOOK_S, owner.guard, self._look_again)

    def _look_again(self) -> None:
        self._next_look = None
        self._look_at_notes()
        self._look_later()

    def _look_at_notes(self) -> None:
        # In this order, since all that was sent before the held reports must be handled first.
        if self._is_reading and (held := read_notes(self._notes)[1]) and not self._read():
            self._take_held(held)

    def _take_held(self, held: bytes) -> None:
        """After the replies that were sent before them. The machine ignores a report's repeat."""
        with suppress(BadFrame):
            reports = FrameReader[Report](Report).feed(held)
            # If we killed it, replies may be lost, and a stream must not go on after the gap.
            replies: list[Reply] = [r for r in reports if not (self._cause and r.progress)]
            if replies:
                self._owner.handle(Received(self._replica, replies))

    def _more_arrives(self) -> bool:
        poll = select.poll()
        if self._is_reading:
            poll.register(self._socket, select.POLLIN)
        return self._is_reading and bool(poll.poll(_REST_OF_REPLY_MS))

    def _stop_reading(self) -> None:
        if self._is_reading:
            self._is_reading = False
            self._owner.loop.remove_reader(self._socket.fileno())

    def _kill_because(self, cause: str) -> None:
        self._cause = cause
        self.kill()

    def _watch(self) -> None:
        self._child.has_exited(wait=True)
        self._owner.post(self._on_exit)

    def _on_exit(self) -> None:
        step = 0
        try:
            self.kill()
            # A report that it got out before it died still counts, as does one that it held.
            while self._read():
                pass
            step, held = read_notes(self._notes)
            self._take_held(held)
        finally:
            self._stop_reading()
            if self._next_look:
                self._next_look.cancel()
            self._owner.loop.remove_writer(self._socket.fileno())
            self._unsent.clear()
            self._is_writing = False
            ending, self.pid = self._child.close(), None
            os.close(self._notes)
            self._end(self._cause or ending, step)


class ProcessDriver(Driver[_Process]):
    """Replicas as processes of this machine."""

    def __init__(self, plan: Plan, owner: Owner) -> None:
        super().__init__(plan, owner)
        _check_affinity(plan)
        self.memory = self._arena = Arena()

    def _connect(self, command: Start, setup: Setup) -> _Process:
        return _Process(command.replica, setup, self._arena, self._owner)

    async def close(self, busy: Collection[int]) -> None:
        await super().close(busy)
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
