"""How other threads reach an engine: by posting calls to the event loop that owns it.

The pipelines of a process share one such loop. A caller only posts and waits, so a
KeyboardInterrupt at any moment leaves nothing half done.
"""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Generic, TypeVar, overload

import uvloop

from ..system.logs import writer

T = TypeVar("T")

# By process id. A fork never runs its parent's loop, and must not close it either.
_loops: dict[int, asyncio.AbstractEventLoop] = {}


def background_loop() -> asyncio.AbstractEventLoop:
    if (loop := _loops.get(os.getpid())) is None:
        # Its thread starts now, since later there may be none to be had.
        writer()
        new = uvloop.new_event_loop()
        threading.Thread(target=new.run_forever, name="stagewise-engine", daemon=True).start()
        if (loop := _loops.setdefault(os.getpid(), new)) is not new:
            new.call_soon_threadsafe(new.stop)
    return loop


class Call(Generic[T]):
    """A function that another thread has the background loop call, and await if need be."""

    __slots__ = ("_loop", "_on_done", "_outcome", "_task", "_wake_ups")

    def __init__(self) -> None:
        self._loop = background_loop()
        self._task: asyncio.Task[None] | None = None
        self._outcome: tuple[Any, BaseException | None] | None = None
        # Written in C, so an interrupt cannot leave it locked as it could a Condition.
        self._wake_ups: SimpleQueue[None] = SimpleQueue()
        self._on_done: Callable[[], object] | None = None

    @property
    def done(self) -> bool:
        return self._outcome is not None

    def post(self, function: Callable[..., Awaitable[T] | T], *args: Any) -> None:
        self._loop.call_soon_threadsafe(self._start, function, args)

    def cancel(self) -> None:
        if self._outcome is None:
            self._loop.call_soon_threadsafe(self._cancel)

    def result(self) -> T:
        if self._outcome is None:
            self._wake_ups.get()
        assert self._outcome is not None
        (value, error), self._outcome = self._outcome, (None, None)
        if error is not None:
            raise error
        result: T = value
        return result

    async def wait(self) -> None:
        """On another event loop."""
        loop, done = asyncio.get_running_loop(), asyncio.Event()
        self._on_done = lambda: loop.call_soon_threadsafe(done.set)
        if self._outcome is None:
            await done.wait()

    def _start(self, function: Callable[..., Awaitable[T] | T], args: tuple[Any, ...]) -> None:
        self._task = self._loop.create_task(self._run(function, args))

    def _cancel(self) -> None:
        if self._task:
            # After its first step, so that the function has had its say in what a cancel does.
            self._loop.call_soon(self._task.cancel)

    async def _run(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        try:
            value = function(*args)
            self._outcome = await value if hasattr(value, "__await__") else value, None
        except BaseException as error:
            self._outcome = None, error
        self._task = None
        self._wake_ups.put(None)
        if self._on_done:
            with suppress(RuntimeError):
                self._on_done()


@overload
def call(function: Callable[..., Awaitable[T]], *args: Any) -> T: ...
@overload
def call(function: Callable[..., T], *args: Any) -> T: ...
def call(function: Callable[..., Any], *args: Any) -> Any:
    """Waits for the result. If the wait is interrupted, the call is cancelled."""
    pending: Call[Any] = Call()
    try:
        pending.post(function, *args)
        return pending.result()
    except BaseException:
        pending.cancel()
        raise
