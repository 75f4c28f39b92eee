"""Runs every module in the calling process, one call at a time unless it has `concurrency`.

The calls are made on a thread, so that `run` returns at once as it does in parallel mode.
"""

import os
import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue

from ...scheduler.machine.events import Received, Start
from ...scheduler.machine.messages import Order, Ready, Reply, Revoke, RunTask
from ..worker.context import TaskContext
from ..worker.runner import Job, Runner
from ..worker.setup import Setup
from ..worker.threads import Threads
from .base import Driver, Link, Owner


class _Thread(Link, TaskContext):
    def __init__(self, replica: int, setup: Setup, owner: Owner) -> None:
        super().__init__(replica, owner)
        self.pid = os.getpid()
        self._setup, self._runner = setup, Runner(setup, self)
        self._orders: SimpleQueue[Job | None] = SimpleQueue()
        self._threads = Threads()
        self._wanted: set[int] = set()
        self._on_revoke: dict[int, Callable[[], object]] = {}
        threading.Thread(target=self._serve, name="stagewise-serial", daemon=True).start()

    def is_revoked(self, task: int) -> bool:
        return task not in self._wanted

    def on_revoke(self, task: int, callback: Callable[[], object]) -> None:
        self._on_revoke[task] = callback
        if self.is_revoked(task):
            callback()

    def announce(self, reply: Reply) -> None:
        self._owner.post(self._owner.handle, Received(self._replica, [reply]))

    def send(self, order: Order) -> None:
        if isinstance(order, Revoke):
            self._wanted.discard(order.task)
            if callback := self._on_revoke.get(order.task):
                callback()
        elif isinstance(order, Job):
            if isinstance(order, RunTask):
                self._wanted.add(order.task)
            if self._setup.is_concurrent(order):
                self._threads.run(partial(self._obey, order))
            else:
                self._orders.put(order)

    def shut_down(self) -> None:
        self._wanted.clear()
        self._threads.close()
        self._orders.put(None)

    def kill(self) -> None:
        # A thread cannot be killed. It shares no buffer, so it can be left to end by itself.
        self.shut_down()
        self._owner.post(self._end, "was abandoned")

    def _serve(self) -> None:
        runner, cause = self._runner, "ended"
        try:
            self.announce(outcome := runner.load())
            while isinstance(outcome, Ready) and (order := self._orders.get()):
                self._obey(order)
        except BaseException as error:
            cause = f"ended with {error!r}"
        try:
            runner.close()
        finally:
            self._owner.post(self._end, cause)

    def _obey(self, order: Job) -> None:
        self.announce(self._runner.obey(order))
        if isinstance(order, RunTask):
            self._wanted.discard(order.task)
            self._on_revoke.pop(order.task, None)


class SerialDriver(Driver[_Thread]):
    """The one replica, as a thread."""

    def _connect(self, command: Start, setup: Setup) -> _Thread:
        return _Thread(command.replica, setup, self._owner)
