"""The calls of `set_params` that have no answer yet."""

import asyncio
from itertools import count

from msgspec import Struct

from ...scheduler.errors import OverloadedError, StagewiseError
from ...scheduler.machine.events import ParamsSet, SetParams
from ...scheduler.machine.messages import ParamUpdate
from ...scheduler.values import size_of
from .dispatcher import Dispatcher

MAX_PENDING = 256


class _Change(Struct):
    group: str
    update: ParamUpdate
    size: int
    answer: "asyncio.Future[None]"

    def settle(self, error: StagewiseError | None) -> None:
        if not self.answer.done():
            self.answer.set_exception(error) if error else self.answer.set_result(None)


class Changes:
    """Touched only by its engine's loop."""

    def __init__(self) -> None:
        self._pending: dict[int, _Change] = {}
        self._ids = count()

    def __len__(self) -> int:
        return len(self._pending)

    def add(
        self, dispatcher: Dispatcher, group: str, update: ParamUpdate
    ) -> "asyncio.Future[None]":
        size, pending = sum(map(size_of, update.values.values())), self._pending.values()
        too_large = size + sum(change.size for change in pending) > dispatcher.version.max_bytes
        if len(pending) >= MAX_PENDING or (pending and too_large):
            raise OverloadedError(
                f"{len(pending)} changes of parameters wait for earlier requests; "
                f"the limits are {MAX_PENDING} and limits.max_memory_mb"
            )
        change = _Change(group, update, size, dispatcher.loop.create_future())
        self._send(dispatcher, change)
        return change.answer

    def on_answer(self, answer: ParamsSet) -> None:
        if (change := self._pending.pop(answer.id, None)) is not None:
            change.settle(answer.error)

    def move_to(self, dispatcher: Dispatcher) -> None:
        """Once it has been answered, a change must hold for every later request."""
        changes, self._pending = self._pending, {}
        for change in changes.values():
            try:
                self._send(dispatcher, change)
            except StagewiseError as error:
                change.settle(error)

    def fail_all(self, error: StagewiseError) -> None:
        while self._pending:
            self._pending.popitem()[1].settle(error)

    def _send(self, dispatcher: Dispatcher, change: _Change) -> None:
        module, number = dispatcher.version.checker.module_of(change.group), next(self._ids)
        self._pending[number] = change
        dispatcher.handle(SetParams(number, module, change.update))
