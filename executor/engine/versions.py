"""Starts, swaps and ends the dispatchers of one pipeline: at load, reload, a crash and stop."""

import asyncio
from collections.abc import Callable
from functools import partial

from ...scheduler.errors import ConfigError, StoppedError, UnavailableError
from ...scheduler.machine.events import Begin, Credit
from ...scheduler.machine.sessions import Session
from ...scheduler.values import Value
from ..system.logs import log
from .dispatcher import Dispatcher, Listener
from .request import DONE, Outcome, Request, new_ticket
from .version import Version

_FIRST_BACKOFF_S = 0.1
_LONGEST_BACKOFF_S = 10.0
# A stream may be endless, so a warm-up request ends after this many chunks.
_WARMUP_CHUNKS = 16


class Versions:
    """`run` gives a warm-up request to a dispatcher, and `on_swap` follows each new current one."""

    current: Dispatcher

    def __init__(
        self,
        listener: Listener,
        run: Callable[[Request, Dispatcher], None],
        on_swap: Callable[[], None],
        *,
        keep_records: bool,
    ) -> None:
        self._new = partial(Dispatcher, listener=listener, keep_records=keep_records)
        self._run = run
        self._on_swap = on_swap
        self._serving: Dispatcher | None = None
        # The current one, one that is starting, and those that a reload has left to drain.
        self._open: list[Dispatcher] = []
        self._closing: set[asyncio.Task[None]] = set()
        self._restart: asyncio.Task[None] | None = None
        self.is_stopped = False

    async def load(self, version: Version) -> None:
        """Swaps it in once it is ready, and leaves the old one to drain by itself."""
        self._swap_in(await self._start(version, Begin()))
        if self._restart:
            self._restart.cancel()

    def on_idle(self, dispatcher: Dispatcher) -> None:
        if dispatcher is not self._serving:
            self._close(dispatcher)

    def on_crash(self, dispatcher: Dispatcher) -> bool:
        """Whether it was the current one, which is then started again."""
        self._close(dispatcher)
        if dispatcher is self._serving and not self.is_stopped:
            self._restart = dispatcher.loop.create_task(self._start_again(dispatcher))
        return dispatcher is self._serving

    def stop(self) -> None:
        self.is_stopped = True
        if self._restart:
            self._restart.cancel()

    def close_all(self) -> None:
        for dispatcher in list(self._open):
            self._close(dispatcher)

    async def closed(self) -> None:
        if self._closing:
            await asyncio.wait(self._closing)

    async def _start(self, version: Version, begin: Begin) -> Dispatcher:
        try:
            dispatcher = self._new(version)
        except OSError as error:
            name = version.graph.name
            raise UnavailableError(f"pipeline {name!r} cannot start: {error}") from None
        self._open.append(dispatcher)
        try:
            await dispatcher.start(begin)
            await self._warm_up(dispatcher)
            if self.is_stopped:
                raise StoppedError("the pipeline is stopped")
        except BaseException as error:
            self._close(dispatcher)
            await asyncio.shield(dispatcher.close())
            if isinstance(error, ConfigError | UnavailableError):
                raise type(error)(version.redact(str(error))) from None
            raise
        return dispatcher

    async def _warm_up(self, dispatcher: Dispatcher) -> None:
        version, checker = dispatcher.version, dispatcher.version.checker
        # As many at once as there are replicas, since each goes to the least busy.
        copies = max((worker.replicas for worker in version.plan.workers.values()), default=1)
        for number, sample in enumerate(version.graph.warmup, start=1):
            if dispatcher.crash:
                raise UnavailableError(dispatcher.crash)
            inputs = {checker.sources[name]: value for name, value in sample.items()}
            warmups = [_Warmup(dispatcher, inputs) for _ in range(copies)]
            try:
                for warmup in warmups:
                    self._run(warmup.request, dispatcher)
                for warmup in warmups:
                    await warmup.request.until(DONE)
                    if (error := warmup.request.outcome.error) and not warmup.has_had_enough:
                        name = version.graph.name
                        raise ConfigError(f"{name}: warmup sample {number} failed: {error}")
            finally:
                for warmup in warmups:
                    dispatcher.cancel(warmup.request)
        dispatcher.reset_counters()

    def _swap_in(self, new: Dispatcher) -> None:
        old, self._serving, self.current = self._serving, new, new
        if old and not old.open_requests:
            self._close(old)
        self._on_swap()

    async def _start_again(self, crashed: Dispatcher) -> None:
        """From the same version, since the file may have been edited and not yet reloaded."""
        await asyncio.wait([crashed.close()])
        name, delay = crashed.version.graph.name, _FIRST_BACKOFF_S
        while True:
            try:
                self._swap_in(
                    await self._start(crashed.version, Begin(crashed.params, crashed.crash))
                )
            except Exception as error:
                log.error("pipeline %r could not start again: %s", name, error)
                await asyncio.sleep(delay)
                delay = min(2 * delay, _LONGEST_BACKOFF_S)
            else:
                log.warning("pipeline %r has started again", name)
                return

    def _close(self, dispatcher: Dispatcher) -> None:
        if dispatcher in self._open:
            self._open.remove(dispatcher)
            self._closing.add(closing := dispatcher.close())
            closing.add_done_callback(partial(self._on_closed, dispatcher.version))

    def _on_closed(self, version: Version, closing: "asyncio.Task[None]") -> None:
        self._closing.remove(closing)
        if self.is_stopped or self._serving is None or self._serving.version is not version:
            version.close()


class _Warmup:
    """One warm-up request, in a session of its own if the pipeline needs one."""

    def __init__(self, dispatcher: Dispatcher, inputs: dict[str, Value]) -> None:
        version = dispatcher.version
        self._dispatcher, self._chunks = dispatcher, 0
        self.request = request = Request(new_ticket(), version.graph, version.checker.all_outputs)
        request.inputs, request.is_warmup = inputs, True
        request.streams, request.on_chunk = version.has_streams, self._on_chunk
        if version.graph.needs_session:
            request.shared_session = Session("warmup", 0)

    @property
    def has_had_enough(self) -> bool:
        return self._chunks >= _WARMUP_CHUNKS

    def _on_chunk(self, _: Outcome) -> None:
        dispatcher, request = self._dispatcher, self.request
        self._chunks += 1
        if self.has_had_enough:
            dispatcher.post(dispatcher.cancel, request)
        else:
            dispatcher.post(dispatcher.handle, Credit(request.ticket, 1))
