"""An event loop on a thread of its own, for callers that have none to lend."""

import threading
from asyncio import AbstractEventLoop
from contextlib import suppress

import uvloop


class _Loop(uvloop.Loop):
    pass


def is_background(loop: AbstractEventLoop) -> bool:
    """If so, those who wait for results do it on other threads."""
    return isinstance(loop, _Loop)


class BackgroundLoop:
    def __init__(self) -> None:
        self.loop = _Loop()
        self._thread = threading.Thread(target=self._run, name="stagewise-dispatcher", daemon=True)
        self._thread.start()

    def end(self) -> None:
        with suppress(RuntimeError):
            self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()

    def _run(self) -> None:
        try:
            self.loop.run_forever()
        finally:
            self.loop.close()
