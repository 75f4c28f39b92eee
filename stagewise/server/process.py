"""The `serve` process: its event loop, its signals and its allocator."""

import asyncio
import ctypes
import gc
import signal
import sys
from typing import Any

import uvloop

from ..executor.system.logs import log
from .server import Server
from .settings import Settings

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_ALLOCATIONS_BETWEEN_COLLECTIONS = 10_000


def run_server(settings: Settings) -> None:
    """Serves until SIGTERM or SIGINT. SIGHUP reloads every running pipeline."""
    _keep_large_blocks()
    # The collector need not walk the imports again. Later would pin what a reload should free.
    gc.freeze()
    # By default it would run every few requests, and find only those that are still in flight.
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    uvloop.run(_serve(settings))


async def _serve(settings: Settings) -> None:
    server = Server(settings)
    stop_signals: asyncio.Queue[None] = asyncio.Queue()
    reloads: list[asyncio.Task[None]] = []
    loop = asyncio.get_running_loop()
    for stop_signal in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(stop_signal, stop_signals.put_nowait, None)

    def reload() -> None:
        while reloads:
            reloads.pop().cancel()
        reloads.append(asyncio.create_task(server.catalog.reload_running()))

    loop.add_signal_handler(signal.SIGHUP, reload)
    try:
        if await _finishes_first(asyncio.create_task(server.start()), stop_signals):
            if server.rest:
                print(f"serving HTTP on {server.rest.address}")
            print(f"listening on {server.address}", flush=True)
            await stop_signals.get()
        log.info("draining for up to %g s; signal again to stop at once", settings.grace_s)
        await _finishes_first(asyncio.create_task(server.drain(settings.grace_s)), stop_signals)
    finally:
        await server.catalog.close(grace=0)
        await server.stop()


async def _finishes_first(work: "asyncio.Task[Any]", stop_signals: "asyncio.Queue[None]") -> bool:
    """Waits for `work`, or cancels it at the next stop signal."""
    signalled = asyncio.create_task(stop_signals.get())
    await asyncio.wait([work, signalled], return_when=asyncio.FIRST_COMPLETED)
    if not signalled.cancel():
        work.cancel()
        return False
    work.result()
    return True


def _keep_large_blocks() -> None:
    """By default glibc unmaps each large message, and the next one faults its pages in again."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
