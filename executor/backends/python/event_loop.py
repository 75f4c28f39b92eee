"""Runs an async module's code for callers that are threads."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Coroutine, Generator
from queue import SimpleQueue
from typing import Any

from ..base import Call

_Outcome = tuple[Any, BaseException | None]


class ModuleLoop:
    """An event loop for one module, on a thread: the caller's may be running a loop already.

    It lasts as long as the module, so that connections opened in one call work in the next.
    """

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def run(self, coroutine: Coroutine[Any, Any, Any], call: Call | None = None) -> Any:
        return _unwrap(self._start(coroutine, SimpleQueue(), call).get())

    def iterate(
        self, generator: AsyncGenerator[Any, None], call: Call
    ) -> Generator[Any, None, None]:
        """In one task from start to end, since timeouts and task groups may span a `yield`."""
        outcomes: SimpleQueue[_Outcome] = SimpleQueue()
        goes_on: asyncio.Queue[bool] = asyncio.Queue()

        async def drive() -> None:
            cancel: asyncio.CancelledError | None = None
            try:
                while True:
                    element = await (generator.athrow(cancel) if cancel else anext(generator))
                    outcomes.put(([element], None))
                    cancel, is_wanted = None, None
                    while is_wanted is None:
                        try:
                            is_wanted = await goes_on.get()
                        except asyncio.CancelledError as error:
                            # A timeout of the generator's own, which it must get to see.
                            cancel = error
                    if not is_wanted:
                        return
            except StopAsyncIteration:
                return
            finally:
                await generator.aclose()

        self._start(drive(), outcomes, call)
        while found := _unwrap(outcomes.get()):
            try:
                yield found.pop()
            except GeneratorExit:
                self._loop.call_soon_threadsafe(goes_on.put_nowait, False)
                _, error = outcomes.get()
                if isinstance(error, Exception):
                    raise error from None
                raise
            self._loop.call_soon_threadsafe(goes_on.put_nowait, True)

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _start(
        self, work: Coroutine[Any, Any, Any], outcomes: "SimpleQueue[_Outcome]", call: Call | None
    ) -> "SimpleQueue[_Outcome]":
        async def guarded() -> None:
            task = asyncio.current_task()
            assert task is not None
            if call and call.may_be_interrupted:
                call.on_cancel(lambda: self._loop.call_soon_threadsafe(task.cancel))
            try:
                outcomes.put((await work, None))
            except BaseException as error:  # SystemExit would end the loop, and hang the caller.
                outcomes.put((None, error))

        asyncio.run_coroutine_threadsafe(guarded(), self._loop)
        return outcomes


def _unwrap(outcome: _Outcome) -> Any:
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]
