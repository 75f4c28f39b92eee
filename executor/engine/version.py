"""One version of a pipeline file: loaded, planned, and running on its own workers."""

import threading
from asyncio import AbstractEventLoop
from collections.abc import Callable
from contextlib import ExitStack
from time import monotonic

from ...scheduler.errors import ConfigError, UnavailableError
from ...scheduler.graph import Graph
from ...scheduler.machine.events import Cancel, Finish, Record, Release, Submit
from ...scheduler.redaction import Redactor
from ...scheduler.values import INLINE_BYTES, buffers_of
from ..drivers.base import Driver
from ..drivers.processes import ProcessDriver
from ..drivers.ray import driver_for_cluster
from ..drivers.serial import SerialDriver
from ..planning.planner import make_plan, scratch_folder
from ..tensors.arrays import Array
from .dispatcher import Dispatcher
from .inputs import InputChecker, Inputs
from .request import Request
from .store import memory_limit

OnFinish = Callable[[Request, Finish, dict[int, Array]], None]


def _driver_for(graph: Graph) -> Callable[..., Driver]:
    if graph.mode == "serial":
        return SerialDriver
    return ProcessDriver if graph.ray_address is None else driver_for_cluster(graph)


class Version:
    def __init__(
        self,
        graph: Graph,
        optimize: bool,
        loop: AbstractEventLoop,
        on_finish: OnFinish,
        on_record: Callable[[Record], None] | None,
    ) -> None:
        """Returns once every replica is ready and warm."""
        self.graph = graph
        self.all_outputs = tuple(graph.outputs)
        self.input_checker = InputChecker(graph.inputs)
        self._on_finish: OnFinish = _complete
        self._on_record: Callable[[Record], None] | None = None
        self._running: dict[str, Request] = {}
        self._is_retired = self._is_cancelling = False
        self._drained = threading.Event()
        self._closing = threading.Lock()
        with ExitStack() as cleanup:
            scratch = cleanup.enter_context(scratch_folder())
            try:
                self.plan = make_plan(graph, optimize=optimize, scratch=scratch)
                self.dispatcher = Dispatcher(
                    self.plan,
                    _driver_for(graph),
                    loop,
                    memory_limit(graph.limits),
                    self._finish,
                    self._record if on_record else None,
                    graph.secrets,
                )
            except (ConfigError, UnavailableError) as error:
                raise type(error)(Redactor(graph.secrets).redact(str(error))) from None
            cleanup.callback(self.dispatcher.close)
            self._start()
            self._cleanup = cleanup.pop_all()
        self._on_finish, self._on_record = on_finish, on_record

    def enter(self, request: Request) -> bool:
        """Whether this version will take the request. If so, `submit` or `leave` must follow."""
        # No lock: this writes and then reads what `retire` writes, and `retire` does the reverse.
        self._running[request.ticket] = request
        if self._is_retired:
            self.leave(request)
            return False
        return True

    def leave(self, request: Request) -> None:
        del self._running[request.ticket]
        if self._is_retired and not self._running:
            self._drained.set()

    def submit(
        self, request: Request, inputs: Inputs, outputs: tuple[str, ...], deadline: float | None
    ) -> None:
        if inputs.unpacked and not self._pack(request, inputs):
            return
        self.dispatcher.handle(Submit(request.ticket, inputs.packed, outputs, deadline))
        if self._is_cancelling:
            self.cancel(request.ticket)

    def take_turn(self, request: Request) -> None:
        if request.ticket in self._running:
            self.dispatcher.take_turn(request, len(self._running) == 1)

    def cancel(self, ticket: str) -> None:
        self.dispatcher.handle(Cancel(ticket))

    def cancel_all(self) -> None:
        self._is_cancelling = True
        # Newest first, so that no queued call moves up into the place of a cancelled one.
        for ticket in reversed(list(self._running)):
            self.cancel(ticket)

    def retire(self, grace: float | None) -> None:
        """Takes no more requests, cancels those unfinished after `grace`, and ends the workers."""
        self._is_retired = True
        if not self._running:
            self._drained.set()
        try:
            self._drained.wait(grace)
        finally:
            self.cancel_all()
            self._drained.wait()
            with self._closing:
                self._cleanup.close()

    def _pack(self, request: Request, inputs: Inputs) -> bool:
        """If that cannot be done, the request is finished."""
        dispatcher, reserved = self.dispatcher, []
        try:
            for source, packer in inputs.unpacked.items():
                if packer.size > INLINE_BYTES and dispatcher.shares_memory:
                    lease = dispatcher.reserve(source, packer.size)
                    reserved.append(lease[0])
                    inputs.packed[source] = packer.pack_into(*lease)
                    if not buffers_of(inputs.packed[source]):
                        dispatcher.handle(Release((reserved.pop(),)))
                else:
                    inputs.packed[source] = packer.pack()
        except BaseException as error:
            dispatcher.handle(Release(tuple(reserved)))
            failure = UnavailableError(f"the request's inputs could not be copied: {error!r}")
            self._finish(Finish(request.ticket, {}, failure), {})
            if not isinstance(error, Exception):
                raise
            return False
        return True

    def _start(self) -> None:
        if failure := self.dispatcher.start():
            places = {module.name: module.location for module in self.graph.leaves()}
            raise ConfigError(f"{places.get(failure.module) or self.graph.name}: {failure.text}")
        # As many at once as there are replicas, since each goes to the least busy.
        copies = max((worker.replicas for worker in self.plan.workers.values()), default=1)
        for number, sample in enumerate(self.graph.warmup, start=1):
            inputs = {self.input_checker.sources[name]: value for name, value in sample.items()}
            requests = [Request(f"warmup-{number}-{n}", {}, 0, monotonic()) for n in range(copies)]
            for request in requests:
                self.enter(request)
                submit = Submit(request.ticket, inputs, self.all_outputs, is_warmup=True)
                self.dispatcher.handle(submit)
            for request in requests:
                request.wait()
                if request.error:
                    name = self.graph.name
                    raise ConfigError(f"{name}: warmup sample {number} failed: {request.error}")
        self.dispatcher.reset_counters()

    def _finish(self, finish: Finish, views: dict[int, Array]) -> None:
        request = self._running[finish.ticket]
        try:
            self._on_finish(request, finish, views)
        finally:
            self.leave(request)

    def _record(self, record: Record) -> None:
        if self._on_record:
            self._on_record(record)


def _complete(request: Request, finish: Finish, views: dict[int, Array]) -> None:
    request.complete(finish.outputs, views, finish.error)
