"""How other threads reach an engine: by posting calls to the event loop that owns it.

The pipelines of a process share one such loop. A caller only posts and waits, so a
KeyboardInterrupt at any moment leaves nothing half done.
"""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar, overload

import uvloop

from ..system.logs import writer

T = TypeVar("T")

_THREAD_NAME = "stagewise-engine"
# By process id. A fork never runs its parent's loop, and must not close it either.
_loops: dict[int, asyncio.AbstractEventLoop] = {}


def background_loop() -> asyncio.AbstractEventLoop:
    if (loop := _loops.get(os.getpid())) is None:
        # Its thread starts now, since later there may be none to be had.
        writer()
        new = uvloop.new_event_loop()
        threading.Thread(target=new.run_forever, name=_THREAD_NAME, daemon=True).start()
        if (loop := _loops.setdefault(os.getpid(), new)) is not new:
            new.call_soon_threadsafe(new.stop)
    return loop


def post(function: Callable[..., object], *args: Any) -> None:
    background_loop().call_soon_threadsafe(function, *args)


def is_on_loop() -> bool:
    """A finalizer can run there, and must then not wait."""
    return threading.current_thread().name == _THREAD_NAME


class Mailbox(Generic[T]):
    """Values from the loop to one other thread, which may wait for them or await them."""

    __slots__ = ("_on_put", "_queue")

    def __init__(self) -> None:
        # Written in C, so an interrupt cannot leave it locked as it could a Condition.
        self._queue: SimpleQueue[T | BaseException] = SimpleQueue()
        self._on_put: Callable[[], object] | None = None

    def put(self, value: T | BaseException) -> None:
        self._queue.put(value)
        if on_put := self._on_put:
            with suppress(RuntimeError):
                on_put()

    def is_empty(self) -> bool:
        return self._queue.empty()

    def get(self, timeout: float | None = None) -> T:
        """Raises an exception that was put, or after `timeout` seconds `queue.Empty`."""
        if is_on_loop() and self._queue.empty():
            raise RuntimeError("a pipeline cannot be waited for from a finalizer on its own thread")
        if isinstance(value := self._queue.get(timeout=timeout), BaseException):
            raise value
        return value

    async def aget(self) -> T:
        while self._queue.empty():
            arrived = asyncio.Event()
            self._on_put = partial(asyncio.get_running_loop().call_soon_threadsafe, arrived.set)
            try:
                if self._queue.empty():
                    await arrived.wait()
            finally:
                self._on_put = None
        return self.get()


@overload
def call(function: Callable[..., Awaitable[T]], *args: Any) -> T: ...
@overload
def call(function: Callable[..., T], *args: Any) -> T: ...
def call(function: Callable[..., Any], *args: Any) -> Any:
    """Has the loop call the function, and await it if need be. An interrupt cancels that."""
    answer: Mailbox[Any] = Mailbox()
    awaited: list[asyncio.Future[Any]] = []
    try:
        post(_call, function, args, answer, awaited)
        return answer.get()
    except BaseException:
        post(lambda: [future.cancel() for future in awaited])
        raise


def _call(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    answer: Mailbox[Any],
    awaited: "list[asyncio.Future[Any]]",
) -> None:
    try:
        value = function(*args)
    except Exception as error:
        value = error
    if hasattr(value, "__await__"):
        awaited.append(future := asyncio.ensure_future(value))
        future.add_done_callback(partial(_answer, answer))
    else:
        answer.put(value)


def _answer(answer: Mailbox[Any], future: "asyncio.Future[Any]") -> None:
    answer.put(
        asyncio.CancelledError() if future.cancelled() else future.exception() or future.result()
    )
