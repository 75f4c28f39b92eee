"""Runs every module in the calling process, one call at a time.

The calls are made on a thread, so that `run` returns at once as it does in parallel mode.
"""

import os
import threading
from asyncio import AbstractEventLoop
from collections.abc import Callable, Collection
from queue import SimpleQueue

from ...scheduler.machine.events import Died, Received, Start
from ...scheduler.machine.messages import ApplyParams, Order, Ready, Reply, Revoke, RunTask
from ...scheduler.plan import Plan
from ..worker.context import TaskContext
from ..worker.runner import Runner
from ..worker.setup import Setup
from .base import BUSY_CLOSE_S, CLOSE_S, Driver


class _Thread(TaskContext):
    def __init__(
        self, replica: int, setup: Setup, deliver: Callable[[Received | Died], None]
    ) -> None:
        self._replica = replica
        self._deliver = deliver
        self._orders: SimpleQueue[RunTask | ApplyParams | None] = SimpleQueue()
        self._wanted: set[int] = set()
        self._on_revoke: dict[int, Callable[[], object]] = {}
        self.thread = threading.Thread(
            target=self._serve, args=(setup,), name="stagewise-serial", daemon=True
        )

    def is_revoked(self, task: int) -> bool:
        return task not in self._wanted

    def on_revoke(self, task: int, callback: Callable[[], object]) -> None:
        self._on_revoke = {task: callback}
        if self.is_revoked(task):
            callback()

    def take(self, order: Order) -> None:
        if isinstance(order, Revoke):
            self._wanted.discard(order.task)
            if callback := self._on_revoke.get(order.task):
                callback()
        elif isinstance(order, RunTask):
            self._wanted.add(order.task)
            self._orders.put(order)
        elif isinstance(order, ApplyParams):
            self._orders.put(order)

    def dismiss(self) -> None:
        self._wanted.clear()
        self._orders.put(None)

    def _serve(self, setup: Setup) -> None:
        runner = Runner(setup, self)
        outcome = runner.load()
        self._say(outcome)
        try:
            while isinstance(outcome, Ready) and (order := self._orders.get()):
                if isinstance(order, ApplyParams):
                    self._say(runner.apply(order))
                else:
                    self._say(runner.run(order))
                    self._wanted.discard(order.task)
        finally:
            runner.close()
            self._deliver(Died(self._replica, "ended"))

    def _say(self, reply: Reply) -> None:
        self._deliver(Received(self._replica, [reply]))


class SerialDriver(Driver):
    def __init__(
        self, plan: Plan, loop: AbstractEventLoop, deliver: Callable[[Received | Died], None]
    ) -> None:
        super().__init__(plan, loop, deliver)
        self._replicas: dict[int, _Thread] = {}

    def start(self, command: Start) -> None:
        replica = _Thread(command.replica, Setup.of(self._plan, command), self._deliver)
        # There is only ever one, so any other has ended.
        self._replicas = {command.replica: replica}
        replica.thread.start()

    def send(self, replica: int, order: Order) -> None:
        self._replicas[replica].take(order)

    def kill(self, replica: int) -> None:
        # A thread cannot be killed. It shares no buffer, so it can be left to end by itself.
        self._replicas.pop(replica).dismiss()
        self._loop.call_soon_threadsafe(self._deliver, Died(replica, "was abandoned"))

    def pid(self, replica: int) -> int | None:
        return os.getpid()

    def close(self, busy: Collection[int]) -> None:
        for number, replica in self._replicas.items():
            replica.dismiss()
            replica.thread.join(BUSY_CLOSE_S if number in busy else CLOSE_S)
