"""The pipelines of one server, by name. Everything here is called on the event loop."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from ..executor.engine.engine import Engine
from ..executor.engine.observer import Observer
from ..executor.engine.request import Request
from ..executor.engine.version import Version
from ..executor.system.logs import log
from ..executor.system.threads import in_thread
from ..scheduler.errors import (
    ConfigError,
    NotFoundError,
    StagewiseError,
    StoppedError,
    UnavailableError,
)
from ..scheduler.signature import suggestion
from . import discovery
from .regions import Regions
from .settings import Settings
from .submission import Backlog, LongWork, on_thread

T = TypeVar("T")

# A SIGHUP reloads one pipeline at a time, but waits no longer than this for each.
_RELOAD_WAIT_S = 30.0


class Catalog:
    """The engines of a server, and the loads that will start or replace them."""

    def __init__(self, settings: Settings, observers: Sequence[Observer] = ()) -> None:
        self.observers = tuple(observers)
        # The latest engine of each pipeline that was ever started; it may be stopped.
        self.engines: dict[str, Engine] = {}
        self.backlog = Backlog(settings.max_message_mb << 20)
        self.regions = Regions(settings.allow_shared_memory)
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
        # Stopped engines that a new one replaced, while their results are kept.
        self._retired: defaultdict[str, list[Engine]] = defaultdict(list)
        # The start or reload of each pipeline that has one under way.
        self._loads: dict[str, asyncio.Task[Engine]] = {}
        self._successors: WeakKeyDictionary[asyncio.Task[Engine], asyncio.Task[Engine]] = (
            WeakKeyDictionary()
        )
        self._scan: asyncio.Task[dict[str, list[Path]]] | None = None

    @property
    def names(self) -> list[str]:
        return sorted({*self._files, *self._found, *self.engines})

    @property
    def healthy(self) -> bool:
        return self.ready and not any(engine.problem for engine in self.running.values())

    @property
    def running(self) -> dict[str, Engine]:
        return {name: engine for name, engine in self.engines.items() if not engine.stopped}

    def status(self, name: str) -> dict[str, str]:
        """Its `name` and `state`, and the `problem` of one that is unhealthy."""
        if (engine := self._running(name)) is None:
            return {"name": name, "state": "starting" if name in self._loads else "stopped"}
        if problem := engine.problem:
            # A module's exception can hold lone surrogates.
            problem = problem.encode(errors="backslashreplace").decode()
            return {"name": name, "state": "unhealthy", "problem": problem}
        return {"name": name, "state": "ready"}

    def max_bytes_of(self, name: str) -> int:
        """The pipeline's memory limit; for an unknown one, the largest of all."""
        if engine := self.engines.get(name):
            return engine.version.max_bytes
        engines = list(self.engines.values())
        return max((engine.version.max_bytes for engine in engines), default=64 << 20)

    async def decode(self, read: Callable[..., T], data: bytes | memoryview, *args: Any) -> T:
        """Calls `read(catalog, data, *args)`: on the loop, or on a thread if it is long work."""
        try:
            return read(self, data, *args)
        except LongWork:
            pass
        with self.backlog.hold(len(data)):
            return await on_thread(read, self, data, *args)

    def is_serving(self, name: str) -> bool:
        engine = self._running(name)
        return not (engine is None or engine.problem or self.closing.is_set())

    def engine(self, name: str) -> Engine:
        """The pipeline's latest engine, stopped or not."""
        if engine := self.engines.get(name):
            return engine
        self.check_known(name)
        if name in self._loads or (name in self._files and not self.ready):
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
            raise NotFoundError(text + suggestion(shown, names))

    def count_outstanding(self) -> int:
        """Requests that are running, or whose results nobody has fetched."""
        retired = [engine for engines in self._retired.values() for engine in engines]
        counts = [engine.stats()["requests"] for engine in (*self.engines.values(), *retired)]
        return sum(count["running"] + count["unfetched"] for count in counts)

    async def start(self) -> None:
        """One by one, since the planner times the modules as it loads them."""
        for name in self._files:
            with suppress(StoppedError):
                await self.init(name)
        self.ready = not self.closing.is_set()

    async def rescan(self) -> None:
        """Callers share a scan, so that a stuck disk holds only one thread."""
        if self._folders:
            # One that is under way may have passed the caller's new file already.
            if self._scan and not self._scan.done():
                await asyncio.wait([self._scan])
            if self._scan is None or self._scan.done():
                scan = partial(discovery.scan_folders, self._folders)
                self._scan = self._loop.create_task(in_thread(scan))
            self._found = await asyncio.shield(self._scan)

    async def init(self, name: str, *, reload: bool = False) -> Engine:
        """A load goes on if its caller hangs up. A reload replaces any load that is under way."""
        if not self._running(name):
            await self.rescan()
        self.check_known(name)
        self._check_open()
        if not reload and (engine := self._running(name)):
            return engine
        load = self._begin_load(name) if reload or name not in self._loads else self._loads[name]
        while True:
            await asyncio.wait([load])
            if not load.cancelled():
                return load.result()
            self._check_open()
            if load not in self._successors:
                raise StoppedError(f"pipeline {name!r} was stopped while it loaded")
            load = self._successors[load]

    async def reload_running(self) -> None:
        """Failures are logged, and leave the old version serving."""
        for name in list(self.engines):
            if self._running(name) and not self.closing.is_set():
                await asyncio.wait([self._begin_load(name)], timeout=_RELOAD_WAIT_S)

    async def stop(self, name: str, *, drain: bool = True, grace: float | None = None) -> None:
        """It goes on if its caller hangs up."""
        if name not in self._loads:
            self.check_known(name)
        was_active = name in self._loads or self._running(name)
        ending: list[asyncio.Task[Any]] = []
        if load := self._loads.pop(name, None):
            load.cancel()
            ending.append(load)
        # Those that a new Init has replaced may still be draining.
        for engine in filter(None, (*self._retired.get(name, ()), self.engines.get(name))):
            ending.append(engine.stop(drain=drain, grace=grace))
        if ending:
            await asyncio.wait(ending)
        if was_active:
            log.info("pipeline %r is stopped", name)

    async def close(self, grace: float) -> None:
        """Refuses new work and stops every pipeline, cancelling what outlasts `grace` seconds."""
        self.ready = False
        self.closing.set()
        await asyncio.gather(
            *(self.stop(name, grace=grace) for name in {*self.engines, *self._loads})
        )

    def _running(self, name: str) -> Engine | None:
        engine = self.engines.get(name)
        return engine if engine and not engine.stopped else None

    def _begin_load(self, name: str) -> "asyncio.Task[Engine]":
        engine = self._running(name)
        load = self._loop.create_task(self._reload(engine) if engine else self._start(name))
        load.add_done_callback(partial(self._on_load_ended, name))
        if earlier := self._loads.get(name):
            earlier.cancel()
            self._successors[earlier] = load
        self._loads[name] = load
        return load

    def _on_load_ended(self, name: str, load: "asyncio.Task[Engine]") -> None:
        if self._loads.get(name) is load:
            del self._loads[name]
        error = None if load.cancelled() else load.exception()
        if error and not isinstance(error, StagewiseError):
            log.error("pipeline %r failed to load", name, exc_info=error)

    async def _read(self, path: Path | str) -> Version:
        settings = self._settings
        return await in_thread(
            partial(Version, path, mode=settings.mode, optimize=settings.optimize)
        )

    async def _start(self, name: str) -> Engine:
        engine = await Engine.start(await self._read(self._path_of(name)), self.observers)
        if old := self.engines.get(name):
            self._retired[name].append(old)
            self._forget_later(name, old)
        self.engines[name] = engine
        log.info("pipeline %r is ready", name)
        return engine

    async def _reload(self, engine: Engine) -> Engine:
        name, path = engine.name, engine.version.path
        try:
            if name not in self._files:
                discovery.check_inside(Path(path), self._folders)
            await engine.reload(await self._read(path))
        except StagewiseError as error:
            log.error("pipeline %r keeps its old version:\n%s", name, error)
            raise
        log.info("pipeline %r is reloaded", name)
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

    def _check_open(self) -> None:
        if self.closing.is_set():
            raise UnavailableError("the server is shutting down")
