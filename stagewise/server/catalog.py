"""The pipelines of one server, by name. Everything here is called on the event loop."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from ..executor.engine.engine import Engine
from ..executor.engine.observer import Observer
from ..executor.engine.request import Request
from ..executor.tensors.arrays import Data
from ..scheduler.errors import (
    ConfigError,
    NotFoundError,
    StagewiseError,
    StoppedError,
    UnavailableError,
)
from ..scheduler.signature import closest
from . import discovery
from .settings import Settings

T = TypeVar("T")
log = logging.getLogger(__name__)

# Each control call holds a thread while it waits, which for a drain can be long.
_CONTROL_THREADS = 64


class Catalog:
    def __init__(self, settings: Settings, observers: Sequence[Observer] = ()) -> None:
        self.observers = tuple(observers)
        # The latest engine of each pipeline that was ever started; it may be stopped.
        self.engines: dict[str, Engine] = {}
        self.starting: set[str] = set()
        # From when the files named at start-up are running, until shutdown begins.
        self.ready = False
        self.closing = asyncio.Event()
        # How many are open. Once closing, each ends as soon as its last reply is written.
        self.streams = 0

        self._settings = settings
        self._loop = asyncio.get_running_loop()
        paths = [Path(path).absolute() for path in settings.paths]
        self._folders = [path for path in paths if path.is_dir()]
        self._files = discovery.name_files(path for path in paths if not path.is_dir())
        self._found = discovery.scan_folders(self._folders)
        self._paths: dict[str, Path] = {}
        # Stopped engines that a new one replaced, while their results are kept.
        self._retired: defaultdict[str, list[Engine]] = defaultdict(list)
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._changes: set[asyncio.Task[Any]] = set()
        self._threads = ThreadPoolExecutor(_CONTROL_THREADS, "stagewise-control")

    @property
    def names(self) -> list[str]:
        return sorted({*self._files, *self._found, *self.engines})

    @property
    def healthy(self) -> bool:
        running = (engine for engine in self.engines.values() if not engine.stopped)
        return self.ready and not any(engine.problem for engine in running)

    @property
    def busy(self) -> bool:
        """A pipeline is being started, reloaded or stopped."""
        return bool(self._changes)

    def is_serving(self, name: str) -> bool:
        engine = self.engines.get(name)
        return not (engine is None or engine.stopped or engine.problem or self.closing.is_set())

    def engine(self, name: str) -> Engine:
        """The pipeline's latest engine, stopped or not."""
        if engine := self.engines.get(name):
            return engine
        self.check_known(name)
        if name in self.starting or (name in self._files and not self.ready):
            raise UnavailableError(f"pipeline {name!r} is starting")
        raise StoppedError(f"pipeline {name!r} is not running; start it with Init")

    def accepting_engine(self, name: str) -> Engine:
        """The engine to give new work to."""
        self._check_open()
        return self.engine(name)

    def find(self, name: str, ticket: str) -> tuple[Engine, Request]:
        for engine in self._retired.get(name, ()):
            try:
                return engine, engine.find(ticket)
            except NotFoundError:
                continue
        engine = self.engine(name)
        return engine, engine.find(ticket)

    def check_known(self, name: str) -> None:
        if name not in (names := self.names):
            shown = name[:200]
            text = f"there is no pipeline {shown!r}; the server has: {', '.join(names) or 'none'}"
            guess = closest(shown, names)
            raise NotFoundError(f"{text}; did you mean {guess!r}?" if guess else text)

    def count_outstanding(self) -> int:
        """Requests that are running, or whose results nobody has fetched."""
        retired = [engine for engines in self._retired.values() for engine in engines]
        counts = [engine.stats()["requests"] for engine in (*self.engines.values(), *retired)]
        return sum(count["running"] + count["unfetched"] for count in counts)

    async def start(self) -> None:
        """One by one, since the planner times the modules as it loads them."""
        for name in self._files:
            await self.init(name)
        self.ready = not self.closing.is_set()

    async def rescan(self) -> None:
        if self._folders:
            self._found = await self._in_thread(partial(discovery.scan_folders, self._folders))

    async def init(self, name: str, *, reload: bool = False) -> Engine:
        engine = self.engines.get(name)
        if engine is None or engine.stopped:
            await self.rescan()
        self.check_known(name)
        return await self._see_through(self._init(name, reload))

    async def reload_running(self) -> None:
        """Failures are logged, and leave the old version serving."""
        for name in list(self.engines):
            await asyncio.wait([self._spawn(self._reload_if_running(name))])

    async def stop(self, name: str, *, drain: bool = True) -> None:
        self.check_known(name)
        await self._see_through(self._stop(name, drain))

    async def set_params(self, name: str, group: str, params: Mapping[str, Data]) -> None:
        await self._in_thread(partial(self.accepting_engine(name).set_params, group, params))
        log.info("pipeline %r has new values for %r", name, group)

    async def close(self, grace: float) -> None:
        """Refuses new work and stops every pipeline, cancelling what outlasts `grace` seconds."""
        self.ready = False
        self.closing.set()
        stops = [partial(engine.stop, drain=True, grace=grace) for engine in self.engines.values()]
        await asyncio.gather(*map(self._in_thread, stops))

    async def _init(self, name: str, reload: bool) -> Engine:
        async with self._locks[name]:
            self._check_open()
            engine = self.engines.get(name)
            if engine is None or engine.stopped:
                return await self._start(name)
            if reload:
                await self._reload(name, engine)
            return engine

    async def _start(self, name: str) -> Engine:
        path = self._path_of(name)
        settings = self._settings
        load = partial(Engine, path, mode=settings.mode, optimize=settings.optimize)
        self.starting.add(name)
        try:
            engine = await self._in_thread(partial(load, loop=self._loop, observers=self.observers))
        finally:
            self.starting.discard(name)
        if old := self.engines.get(name):
            self._retired[name].append(old)
            self._forget_later(name, old)
        self.engines[name], self._paths[name] = engine, path
        if self.closing.is_set():
            await self._in_thread(engine.stop)
        self._check_open()
        log.info("pipeline %r is ready", name)
        return engine

    def _path_of(self, name: str) -> Path:
        if name in self._files:
            return self._files[name]
        files = self._found.get(name, [])
        if len(files) > 1:
            raise discovery.name_clash(name, files)
        if not files:
            raise ConfigError(f"no file in the folders being served is named {name!r} any more")
        return files[0]

    def _forget_later(self, name: str, engine: Engine) -> None:
        def forget() -> None:
            counts = engine.stats()["requests"]
            if counts["running"] or counts["unfetched"]:
                self._forget_later(name, engine)
            else:
                self._retired[name].remove(engine)

        self._loop.call_later(max(engine.graph.limits.result_ttl_s, 1), forget)

    async def _reload_if_running(self, name: str) -> None:
        async with self._locks[name]:
            if not self.engines[name].stopped:
                await self._reload(name, self.engines[name])

    async def _reload(self, name: str, engine: Engine) -> None:
        try:
            if name not in self._files:
                discovery.check_inside(self._paths[name], self._folders)
            await self._in_thread(engine.reload)
        except StagewiseError as error:
            log.error("pipeline %r keeps its old version:\n%s", name, error)
            raise
        log.info("pipeline %r is reloaded", name)

    async def _stop(self, name: str, drain: bool) -> None:
        # The lock is not kept for the drain, which a second Stop may want to cut short.
        async with self._locks[name]:
            engine = self.engines.get(name)
        if engine is not None:
            await self._in_thread(partial(engine.stop, drain=drain))
            log.info("pipeline %r is stopped", name)

    def _check_open(self) -> None:
        if self.closing.is_set():
            raise UnavailableError("the server is shutting down")

    def _see_through(self, change: Coroutine[Any, Any, T]) -> "asyncio.Future[T]":
        """A change goes on if its caller hangs up, or an engine could be left with no owner."""
        return asyncio.shield(self._spawn(change))

    def _spawn(self, change: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        task = self._loop.create_task(change)
        self._changes.add(task)
        task.add_done_callback(self._change_ended)
        return task

    def _change_ended(self, task: "asyncio.Task[Any]") -> None:
        self._changes.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, StagewiseError):
            log.error("a control call failed", exc_info=error)

    def _in_thread(self, blocking: Callable[[], T]) -> "asyncio.Future[T]":
        return self._loop.run_in_executor(self._threads, blocking)
