"""The dispatcher's end of one actor.

Ray's calls may block, so they are made by the courier. What comes back is handled under the link's
lock, on the loop's thread or the waiter's.

A task's report is its commit, so it is handed on only once its part of the request's result has
been fetched: a request that has finished can lose nothing.
"""

import logging
import threading
from asyncio import AbstractEventLoop
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any

import numpy as np
import ray
from msgspec import msgpack
from ray.exceptions import RayActorError, RayTaskError

from ....scheduler.errors import ConfigError
from ....scheduler.machine.events import Died, Received
from ....scheduler.machine.messages import (
    CheckAlive,
    Failure,
    Grant,
    InputsFetched,
    Loading,
    NeedBuffer,
    Order,
    Overran,
    Ready,
    Reply,
    Report,
    Revoke,
    RunTask,
    StartFailed,
)
from ....scheduler.values import buffers_of
from ...tensors.arrays import Array
from ...worker.setup import Setup
from .actor import CONTROL
from .call_queue import CallQueue
from .clock import NodeClock
from .launch import Abandoned, Job, Launcher
from .objects import Held, Objects, Ref, rename_buffers
from .waiter import Waiter

_log = logging.getLogger("stagewise")
_decode_reply = msgpack.Decoder(Reply).decode


@dataclass(frozen=True)
class LinkContext:
    """What all links of one pipeline share."""

    loop: AbstractEventLoop
    deliver: Callable[[Received | Died], None]
    call_queue: CallQueue
    objects: Objects
    final_outputs: set[tuple[int, int]]


@dataclass(slots=True)
class _Task:
    order: RunTask
    sent_at: float
    # By position in the stage's `writes`.
    outputs: dict[int, Held] = field(default_factory=dict)
    unfetched: int = 0


class Link:
    def __init__(self, replica: int, job: Job, setup: Setup, context: LinkContext) -> None:
        self._replica = replica
        self._context = context
        self._module = next(iter(setup.stages.values())).head.name
        self._timed_stages = {n for n, s in setup.stages.items() if s.head.timeout_s is not None}
        self._killed = threading.Event()
        self._launcher = Launcher(job, setup, self._killed)
        self._clock = NodeClock()
        # Those that have been neither reported on nor given up.
        self._open: dict[int, _Task] = {}
        self._run_methods: dict[int, Any] = {}
        self._granted: int | None = None
        self._is_loaded = False
        self._cause: str | None = None
        self._lock = threading.Lock()
        self.ended = threading.Event()
        self.waiter = Waiter(self.ended) if setup.concurrency == 1 else None
        threading.Thread(target=self._launch, name="stagewise-launch", daemon=True).start()

    @property
    def pid(self) -> int | None:
        return self._launcher.pid

    def send(self, order: Order) -> None:
        if isinstance(order, RunTask):
            task = self._open[order.task] = _Task(order, monotonic())
            # Looked up now: by the courier's turn, a buffer's id may name another.
            held = self._context.objects.held
            inputs = {b: held[b] for row in order.calls for v in row for b in buffers_of(v)}
            self._post(self._run, task, inputs)
        elif isinstance(order, CheckAlive):
            self._post(self._check_alive, order.task)
        elif isinstance(order, Grant):
            self._granted = order.buffer
        elif isinstance(order, Revoke):
            self._post(self._revoke, order.task, min(list(self._open), default=order.task))
        else:
            self._post(self._call, "apply", self._on_reply, msgpack.encode(order))

    def dismiss(self) -> None:
        """Lets the actor close its modules, and then ends it."""
        if self._is_loaded:
            self._post(self._call, "close", lambda _: self.kill())
        else:
            self.kill()

    def kill(self) -> None:
        self._killed.set()
        self._context.call_queue.post(self._kill)

    def _launch(self) -> None:
        try:
            outcome = self._launcher.launch(lambda: self._on_loop(self._post_reply, Loading()))
            if isinstance(outcome, Ready):
                watch = self._launcher.actor.watch.options(concurrency_group=CONTROL)
                self._expect(watch.remote(), lambda _: None)
                self._is_loaded = True
        except (Abandoned, RayActorError) as error:
            self._on_loop(self._on_actor_error, error)
        except Exception as error:
            text = str(error) if isinstance(error, ConfigError) else _summary(error)
            failure = Failure(self._module, f"module {self._module!r} cannot start: {text}")
            self._on_loop(self._fail_to_start, StartFailed(failure))
        else:
            self._on_loop(
                self._post_reply if isinstance(outcome, Ready) else self._fail_to_start, outcome
            )

    # On the courier's thread.

    def _post(self, action: Callable[..., None], *args: Any) -> None:
        self._context.call_queue.post(partial(self._attempt, action, *args))

    def _attempt(self, action: Callable[..., None], *args: Any) -> None:
        try:
            action(*args)
        except Exception as error:
            # A task that is never reported on would hang; a death is recovered from.
            self._on_loop(
                self._on_actor_error, error, args[0] if isinstance(args[0], _Task) else None
            )

    def _run(self, task: _Task, inputs: dict[int, Held]) -> None:
        keep = task.order.keep
        if (method := self._run_methods.get(len(keep))) is None:
            method = self._launcher.actor.run.options(num_returns=1 + len(keep))
            self._run_methods[len(keep)] = method
        # Inside a dict, references reach the actor unresolved, and it can tell which are lost.
        refs = [{buffer: held.share() for buffer, held in inputs.items()}] if inputs else []
        if refs and task.order.stage in self._timed_stages:
            self._call("fetch", lambda _: self._post_reply(InputsFetched(task.order.task)), *refs)
        returned = method.remote(msgpack.encode(task.order), *refs)
        reply, *outputs = returned if keep else [returned]
        task.outputs = {position: Held(ref) for position, ref in zip(keep, outputs, strict=True)}
        if self.waiter:
            self.waiter.expect(reply, partial(self._handle, self._take_outcome, task))
        else:
            self._expect(reply, partial(self._on_task_reply, task), task)

    def _revoke(self, task: int, oldest_open: int) -> None:
        self._launcher.actor.revoke.options(concurrency_group=CONTROL).remote(task, oldest_open)

    def _check_alive(self, task: int) -> None:
        answer = self._launcher.actor.answer.options(concurrency_group=CONTROL).remote()
        self._expect(answer, lambda _: self._note_alive(task))

    def _call(self, method: str, then: Callable[[Any], None], *args: Any) -> None:
        self._expect(getattr(self._launcher.actor, method).remote(*args), then)

    def _kill(self) -> None:
        if self._launcher.actor is not None:
            ray.kill(self._launcher.actor)

    # On any thread, Ray's own among them.

    def _expect(self, ref: Ref, then: Callable[[Any], None], task: _Task | None = None) -> None:
        def arrived(future: Future[Any]) -> None:
            if error := future.exception():
                self._on_loop(self._on_actor_error, error, task)
            else:
                value = future.result()
                # A copy, since a result may be kept for longer than the store should hold it.
                self._on_loop(then, value.copy() if isinstance(value, np.ndarray) else value)

        ref.future().add_done_callback(arrived)

    def _on_loop(self, action: Callable[..., None], *args: Any) -> None:
        try:
            self._context.loop.call_soon_threadsafe(self._handle, action, *args)
        except RuntimeError:
            self._end()

    def _handle(self, action: Callable[..., None], *args: Any) -> None:
        with self._lock:
            action(*args)

    def _end(self) -> None:
        self.ended.set()
        if self.waiter:
            self.waiter.dismiss()

    # Under the lock.

    def _take_outcome(self, task: _Task, outcome: bytes | Exception) -> None:
        if isinstance(outcome, Exception):
            self._on_actor_error(outcome, task)
        else:
            self._on_task_reply(task, outcome)

    def _post_reply(self, reply: Reply) -> None:
        self._context.deliver(Received(self._replica, [reply]))

    def _on_reply(self, message: bytes) -> None:
        self._post_reply(_decode_reply(message))

    def _on_task_reply(self, task: _Task, message: bytes) -> None:
        reply = _decode_reply(message)
        if isinstance(reply, Report):
            self._clock.convert(reply, task.sent_at, monotonic())
            for position in reply.sizes if reply.results is not None else ():
                if (task.order.stage, position) in self._context.final_outputs:
                    task.unfetched += 1
                    held = task.outputs[position]
                    self._expect(held.ref, partial(self._fetched, task, reply, held), task)
        if not task.unfetched:
            self._commit(task, reply)

    def _note_alive(self, number: int) -> None:
        # A task whose result is being fetched has ended in time.
        if (task := self._open.get(number)) and not task.unfetched:
            self._post_reply(Overran(number))

    def _fetched(self, task: _Task, report: Report, held: Held, data: Array) -> None:
        held.data = data
        task.unfetched -= 1
        if not task.unfetched:
            self._commit(task, report)

    def _commit(self, task: _Task, reply: Reply) -> None:
        if not isinstance(reply, Report) or self._name_buffers(task, reply):
            self._post_reply(reply)
        self._settle(task)

    def _name_buffers(self, task: _Task, report: Report) -> bool:
        """Leases a buffer for each large output. False if the report no longer counts."""
        if not report.sizes or report.results is None:
            return True
        names: dict[int, int] = {}
        for position, size in report.sizes.items():
            self._granted = task.order.grants.get(position)
            if self._granted is None:
                self._post_reply(NeedBuffer(report.task, position, size))
            if self._granted is None:
                return False
            names[position] = self._granted
        # Until `Died`, the task holds its leases; after it, the ids may be another's.
        if self.ended.is_set():
            return False
        self._context.objects.held.update({names[p]: task.outputs[p] for p in names})
        report.results = [[rename_buffers(v, names) for v in row] for row in report.results]
        return True

    def _fail_to_start(self, failure: StartFailed) -> None:
        self._post_reply(failure)
        self._on_actor_error(Abandoned())

    def _on_actor_error(self, error: BaseException, task: _Task | None = None) -> None:
        if self._cause is None:
            self._cause = self._describe_death(error)
            _log.debug("replica %d ended: %s", self._replica, error)
            self._context.call_queue.post(self._kill)
        self._settle(task)

    def _settle(self, task: _Task | None) -> None:
        if task:
            self._open.pop(task.order.task, None)
            task.outputs = {}
        # A report that the actor got out before it died still counts.
        is_over = self._cause and (not self._open or self._killed.is_set())
        if self._cause and is_over and not self.ended.is_set():
            self._end()
            with suppress(RuntimeError):
                self._context.deliver(Died(self._replica, self._cause))

    def _describe_death(self, error: BaseException) -> str:
        if self._killed.is_set():
            return "was replaced"
        if not isinstance(error, RayActorError) or error.actor_init_failed:
            return f"failed ({_summary(error)})"
        if self.pid is None:
            return "died (is Stagewise installed on every node?)"
        return "died (it crashed, was killed, or was lost with its node)"


def _summary(error: BaseException) -> str:
    """Without the traceback that Ray puts in front."""
    if isinstance(error, RayTaskError):
        return f"{type(error.cause).__name__}: {error.cause}"
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[-1] if isinstance(error, RayActorError) else lines[0]
