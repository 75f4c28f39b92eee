"""The iterators that a module gets for its `iterate` inputs."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Self

from ...scheduler.errors import CancelledError


class Feed:
    """An iterator, plain and async, that waits until its open call is sent more elements."""

    def __init__(self, changed: threading.Condition, on_wait: Callable[[], None]) -> None:
        self._changed = changed
        self._on_wait = on_wait
        self._elements: deque[Any] = deque()
        self._has_ended = False
        self._is_closed = False
        self._waiters = 0
        self._wake_ups: list[Callable[[], object]] = []
        self.read = 0

    # With the condition held.

    @property
    def is_starved(self) -> bool:
        return bool(self._waiters) and not self._has_news()

    def push(self, elements: Iterable[Any], *, ends: bool = False, closes: bool = False) -> None:
        self._elements += elements
        self._has_ended |= ends
        self._is_closed |= closes
        while self._wake_ups and self._has_news():
            with suppress(RuntimeError):
                self._wake_ups.pop()()

    # For the module.

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        with self._changed:
            if not self._has_news():
                self._waiters += 1
                self._on_wait()
                self._changed.wait_for(self._has_news)
                self._waiters -= 1
            return self._take(StopIteration)

    async def __anext__(self) -> Any:
        import asyncio  # Slow to import, and most workers never need it.

        loop = asyncio.get_running_loop()
        while True:
            with self._changed:
                if self._has_news():
                    return self._take(StopAsyncIteration)
                news = asyncio.Event()
                self._wake_ups.append(wake_up := partial(loop.call_soon_threadsafe, news.set))
                self._waiters += 1
                self._on_wait()
            try:
                await news.wait()
            finally:
                with self._changed:
                    self._waiters -= 1
                    if wake_up in self._wake_ups:
                        self._wake_ups.remove(wake_up)

    def _has_news(self) -> bool:
        return bool(self._elements) or self._has_ended or self._is_closed

    def _take(self, end: type[Exception]) -> Any:
        # Not a plain end, or the module would take what it has read for the whole.
        if self._is_closed:
            raise CancelledError("the call was cancelled")
        if not self._elements:
            raise end
        self.read += 1
        return self._elements.popleft()
