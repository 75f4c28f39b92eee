"""The loop of a replica that is a process: orders in, reports out."""

import atexit
import gc
import os
import select
import socket
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from ...scheduler.machine.messages import (
    ApplyParams,
    Exiting,
    Grant,
    NeedBuffer,
    Order,
    Ready,
    Reply,
    Report,
    Revoke,
    RunTask,
    Unpin,
)
from ..system.framing import READ_BYTES, FrameReader, frame
from ..system.logs import configure_logging
from ..tensors.arena import Arena
from ..tensors.arrays import Array
from .context import TaskContext
from .failures import describe_exit
from .notes import Notes
from .runner import Job, Runner
from .setup import Setup
from .threads import Threads

# After a task this short, its report may wait for that of the next one of its stage.
_BRIEF_S = 0.0002


class _Closed(BaseException):
    """The dispatcher has closed the channel."""


class _Process(TaskContext):
    """Runs one task at a time, and reads the channel in between."""

    shares_memory = True
    fatal = (SystemExit, _Closed)

    def __init__(self, channel: socket.socket, arena: Arena, notes: int) -> None:
        self._channel = channel
        self._arena = arena
        self._notes = Notes(notes)
        self._reader: FrameReader[Order] = FrameReader(Order)
        self._poll = select.poll()
        self._poll.register(channel, select.POLLIN)
        self._orders: deque[Job] = deque()
        # Whether each task that has not been reported on is still wanted.
        self._wanted: dict[int, bool] = {}
        self._grants: dict[int, SimpleQueue[int]] = {}
        # The channel was empty a moment ago, so no revocation can be waiting there.
        self._has_just_read = False
        self._is_fork = False
        # Held by whoever reads the channel: a module may ask from any thread if it is cancelled.
        self._reading = threading.Lock()
        self._sending = threading.RLock()
        # The buffers that the dispatcher has been told are pinned.
        self._pinned: list[int] = []
        os.register_at_fork(after_in_child=self._disown)

    def serve(self, runner: Runner) -> None:
        while True:
            self._has_just_read = False
            with self._reading:
                while not self._orders:
                    self._has_just_read = self._receive() < READ_BYTES
            self._obey(runner, self._orders.popleft())

    def send(self, reply: Reply, *, may_wait: bool = False) -> None:
        data, notes = frame(reply), self._notes
        try:
            with self._sending:
                if type(reply) is Report:
                    self._pinned += reply.pinned
                if may_wait and notes.hold(data):
                    return
                self._channel.sendall(notes.held() + data if notes.count else data)
                notes.drop_held()
        except OSError:
            raise _Closed from None

    def announce(self, reply: Reply) -> None:
        with suppress(_Closed):
            self.send(reply)

    def read(self, buffer: int) -> Array:
        return self._arena.read(buffer)

    def write(self, buffer: int) -> Array:
        return self._arena.write(buffer)

    def ask_for_buffer(self, task: int, output: int, size: int) -> int:
        answer = self._grants[task] = SimpleQueue()
        self.send(NeedBuffer(task, output, size))
        return self._await_grant(answer)

    def is_revoked(self, task: int) -> bool:
        has_just_read, self._has_just_read = self._has_just_read, False
        return not self._wanted[task] if has_just_read else self.look_for_revoke(task)

    def look_for_revoke(self, task: int) -> bool:
        if self._reading.acquire(blocking=False):
            try:
                while self._poll.poll(0):
                    self._receive()
            except _Closed:
                return True
            finally:
                self._reading.release()
        return not self._wanted.get(task)

    def before_step(self, position: int) -> None:
        self._notes.set_step(position)

    def after_step(self) -> None:
        # A module's fork that returns must not go on to write the task's results.
        if self._is_fork:
            os._exit(0)

    def exit(self, error: BaseException) -> None:
        """Tells why, and ends the process: a death is recovered from, and a lost task is not."""
        status, reason = describe_exit(error)
        with suppress(_Closed):
            self.send(Exiting(reason))
        _leave(status)

    def _disown(self) -> None:
        self._is_fork = True
        self._channel.close()

    def _await_grant(self, answer: SimpleQueue[int]) -> int:
        with self._reading:
            while answer.empty():
                self._receive()
        return answer.get()

    def _obey(self, runner: Runner, order: Job) -> None:
        reply = runner.obey(order)
        if type(reply) is not Report:
            return self.send(reply)
        del self._wanted[reply.task]
        self.send(reply, may_wait=self._is_next_brief(order, reply))
        if runner.unpinned:
            self._unpin(runner.unpinned)

    def _is_next_brief(self, order: Job, report: Report) -> bool:
        if not self._orders or report.ended_at - report.started_at > _BRIEF_S:
            return False
        following = self._orders[0]
        if type(order) is not RunTask or type(following) is not RunTask:
            return False
        return order.stage == following.stage

    def _unpin(self, buffers: deque[int]) -> None:
        """Another thread's report, which pins one of them, may still be on its way."""
        with self._sending:
            due = []
            for buffer in [buffers.popleft() for _ in range(len(buffers))]:
                if buffer in self._pinned:
                    self._pinned.remove(buffer)
                    due.append(buffer)
                else:
                    buffers.append(buffer)
            self.send(Unpin(due))

    def _receive(self) -> int:
        """Returns how many bytes it read."""
        try:
            data = self._channel.recv(READ_BYTES)
        except ConnectionError:
            data = b""
        if not data:
            raise _Closed
        for order in self._reader.feed(data):
            if isinstance(order, RunTask):
                self._wanted[order.task] = True
                self._orders.append(order)
            elif isinstance(order, Revoke):
                self._revoke(order.task)
            elif isinstance(order, Grant):
                self._grants.pop(order.task).put(order.buffer)
            elif isinstance(order, ApplyParams):
                self._orders.append(order)
        return len(data)

    def _revoke(self, task: int) -> None:
        if task in self._wanted:
            self._wanted[task] = False


class _ConcurrentProcess(_Process):
    """A thread reads the channel, and hands each task to the main thread or to one of its own."""

    def __init__(self, channel: socket.socket, arena: Arena, notes: int, setup: Setup) -> None:
        super().__init__(channel, arena, notes)
        self._setup = setup
        self._on_revoke: dict[int, Callable[[], object]] = {}

    def serve(self, runner: Runner) -> None:
        ordinary: SimpleQueue[Job | None] = SimpleQueue()
        threading.Thread(target=self._route, args=(runner, ordinary), daemon=True).start()
        while order := ordinary.get():
            self._obey(runner, order)

    def look_for_revoke(self, task: int) -> bool:
        return not self._wanted.get(task)

    def on_revoke(self, task: int, callback: Callable[[], object]) -> None:
        self._on_revoke[task] = callback
        if not self._wanted.get(task):
            callback()

    def _await_grant(self, answer: SimpleQueue[int]) -> int:
        return answer.get()

    def _is_next_brief(self, order: Job, report: Report) -> bool:
        return False

    def _route(self, runner: Runner, ordinary: "SimpleQueue[Job | None]") -> None:
        threads = Threads()
        try:
            while True:
                self._receive()
                while self._orders:
                    if self._setup.is_concurrent(order := self._orders.popleft()):
                        threads.run(partial(self._obey, runner, order))
                    else:
                        ordinary.put(order)
        except _Closed:
            ordinary.put(None)
        except BaseException as error:
            self.exit(error)

    def _obey(self, runner: Runner, order: Job) -> None:
        try:
            super()._obey(runner, order)
        except _Closed:
            return
        except BaseException as error:
            self.exit(error)
        if isinstance(order, RunTask):
            self._on_revoke.pop(order.task, None)

    def _revoke(self, task: int) -> None:
        super()._revoke(task)
        if callback := self._on_revoke.pop(task, None):
            callback()


def serve(channel: socket.socket, arena_descriptor: int, notes: int) -> None:
    # Nothing follows the setup until this replica has said that it is ready.
    reader: FrameReader[Setup] = FrameReader(Setup)
    while not (setups := reader.feed(data := channel.recv(READ_BYTES))):
        if not data:
            return
    setup, arena = setups[0], Arena(arena_descriptor)
    configure_logging(setup.log, in_worker=True)
    if setup.concurrency > 1:
        process: _Process = _ConcurrentProcess(channel, arena, notes, setup)
    else:
        process = _Process(channel, arena, notes)
    runner = Runner(setup, process)
    with suppress(_Closed):
        outcome = runner.load()
        process.after_step()
        gc.freeze()
        process.send(outcome)
        if isinstance(outcome, Ready):
            try:
                process.serve(runner)
            except (Exception, SystemExit) as error:
                process.exit(error)
    runner.close()
    _leave(0)


def _leave(status: int) -> None:
    """Without waiting for threads that a module left running."""
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)
