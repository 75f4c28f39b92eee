"""Runs work that may block for ever, such as loading users' code, away from the event loop."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")

_waiter: ContextVar["asyncio.Future[Any]"] = ContextVar("waiter")


class Abandoned(BaseException):
    """Nobody waits for this thread's result any more."""


def check_wanted() -> None:
    """For long work inside `in_thread`: raises Abandoned once its caller has been cancelled."""
    if (waiter := _waiter.get(None)) and waiter.cancelled():
        raise Abandoned


async def in_thread(work: Callable[[], T], undo: Callable[[T], object] | None = None) -> T:
    """On a thread of its own, which neither a cancel nor the interpreter's exit waits for.

    `undo` gets a result that came after its caller was cancelled.
    """
    loop = asyncio.get_running_loop()
    waiter: asyncio.Future[T] = loop.create_future()

    def settle(result: Any, error: BaseException | None) -> None:
        if not waiter.cancelled():
            waiter.set_exception(error) if error else waiter.set_result(result)
        elif undo and not error:
            threading.Thread(target=undo, args=(result,), daemon=True).start()

    def run() -> None:
        _waiter.set(waiter)
        outcome: tuple[Any, BaseException | None]
        try:
            outcome = work(), None
        except BaseException as error:
            # A SystemExit from a module's code would end the loop.
            outcome = None, error if isinstance(error, Exception) else RuntimeError(repr(error))
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(settle, *outcome)

    threading.Thread(target=run, name="stagewise-blocking", daemon=True).start()
    return await waiter
