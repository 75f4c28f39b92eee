"""The dispatcher's end of one actor.

Ray's calls may block, so they are made by the call queue. What comes back is posted to the
dispatcher's loop.

A task's report is its commit, so it is handed on only once its part of the request's result has
been fetched: a request that has finished can lose nothing.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import Any

import numpy as np
import ray
from msgspec import msgpack
from ray.exceptions import RayActorError, RayTaskError

from ....scheduler.errors import ConfigError
from ....scheduler.machine.events import Received
from ....scheduler.machine.messages import (
    CheckAlive,
    Exiting,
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
from ...system.logs import log
from ...tensors.arrays import Array
from ...worker.setup import Setup
from ..base import Link, Owner
from .actor import CONTROL
from .call_queue import CallQueue
from .clock import NodeClock
from .launch import Abandoned, Job, Launcher
from .objects import Held, Objects, Ref, rename_buffers

_decode_reply = msgpack.Decoder(Reply).decode


@dataclass(frozen=True)
class LinkContext:
    """What all links of one pipeline share."""

    owner: Owner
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
    # Its report, while the output `asking` waits for a buffer.
    report: Report | None = None
    asking: int = 0


class ActorLink(Link):
    """One actor, from its launch to its death."""

    def __init__(self, replica: int, job: Job, setup: Setup, context: LinkContext) -> None:
        super().__init__(replica, context.owner)
        self._context = context
        self._module = next(iter(setup.stages.values())).head.name
        self._timed_stages = {n for n, s in setup.stages.items() if s.head.timeout_s is not None}
        self._killed = threading.Event()
        self._launcher = Launcher(job, setup, self._killed)
        self._clock = NodeClock()
        # Those that have been neither reported on nor given up.
        self._open: dict[int, _Task] = {}
        self._run_methods: dict[int, Any] = {}
        self._is_loaded = False
        self._cause: str | None = None
        threading.Thread(target=self._launch, name="stagewise-launch", daemon=True).start()

    def send(self, order: Order) -> None:
        if isinstance(order, RunTask):
            task = self._open[order.task] = _Task(order, monotonic())
            # Looked up now: by the time of the call, a buffer's id may name another.
            held = self._context.objects.held
            inputs = {b: held[b] for row in order.calls for v in row for b in buffers_of(v)}
            self._post(self._run, task, inputs)
        elif isinstance(order, CheckAlive):
            self._post(self._check_alive, order.task)
        elif isinstance(order, Grant):
            task = self._open[order.task]
            task.order.grants[task.asking] = order.buffer
            self._owner.post(self._commit, task, task.report)
        elif isinstance(order, Revoke):
            self._post(self._revoke, order.task, min(list(self._open), default=order.task))
        else:
            self._post(self._call, "apply", self._on_reply, msgpack.encode(order))

    def shut_down(self) -> None:
        if self._is_loaded:
            self._post(self._call, "close", lambda _: self.kill())
        else:
            self.kill()

    def kill(self) -> None:
        self._killed.set()
        self._context.call_queue.post(self._kill)
        self._owner.post(self._settle, None)

    def _launch(self) -> None:
        try:
            outcome = self._launcher.launch(lambda: self._owner.post(self._deliver, Loading()))
            if isinstance(outcome, Ready):
                self._watch()
                self._is_loaded, self.pid = True, self._launcher.pid
        except (Abandoned, RayActorError) as error:
            self._owner.post(self._on_actor_error, error)
        except Exception as error:
            text = str(error) if isinstance(error, ConfigError) else _summary(error)
            failure = Failure(self._module, f"module {self._module!r} cannot start: {text}")
            self._owner.post(self._fail_to_start, StartFailed(failure))
        else:
            self._owner.post(
                self._deliver if isinstance(outcome, Ready) else self._fail_to_start, outcome
            )

    # On the call queue's thread.

    def _post(self, action: Callable[..., None], *args: Any) -> None:
        self._context.call_queue.post(partial(self._attempt, action, *args))

    def _attempt(self, action: Callable[..., None], *args: Any) -> None:
        try:
            action(*args)
        except Exception as error:
            # A task that is never reported on would hang; a death is recovered from.
            task = next((each for each in args if isinstance(each, _Task)), None)
            self._owner.post(self._on_actor_error, error, task)

    def _run(self, task: _Task, inputs: dict[int, Held]) -> None:
        keep = task.order.keep
        if (method := self._run_methods.get(len(keep))) is None:
            method = self._launcher.actor.run.options(num_returns=1 + len(keep))
            self._run_methods[len(keep)] = method
        # Inside a dict, references reach the actor unresolved, and it can tell which are lost.
        refs = [{buffer: held.share() for buffer, held in inputs.items()}] if inputs else []
        if refs and task.order.stage in self._timed_stages:
            self._call("fetch", lambda _: self._deliver(InputsFetched(task.order.task)), *refs)
        returned = method.remote(msgpack.encode(task.order), *refs)
        reply, *outputs = returned if keep else [returned]
        task.outputs = {position: Held(ref) for position, ref in zip(keep, outputs, strict=True)}
        self._expect(reply, partial(self._on_task_reply, task), task)

    def _revoke(self, task: int, oldest_open: int) -> None:
        self._launcher.actor.revoke.options(concurrency_group=CONTROL).remote(task, oldest_open)

    def _watch(self) -> None:
        watch = self._launcher.actor.watch.options(concurrency_group=CONTROL)
        self._expect(watch.remote(), self._on_announcement)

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
                self._owner.post(self._on_actor_error, error, task)
            else:
                value = future.result()
                # A copy, since a result may be kept for longer than the store should hold it.
                self._owner.post(then, value.copy() if isinstance(value, np.ndarray) else value)

        ref.future().add_done_callback(arrived)

    # On the loop.

    def _deliver(self, reply: Reply) -> None:
        self._owner.handle(Received(self._replica, [reply]))

    def _on_reply(self, message: bytes) -> None:
        self._deliver(_decode_reply(message))

    def _on_announcement(self, message: bytes) -> None:
        self._post(self._watch)
        self._on_reply(message)

    def _on_task_reply(self, task: _Task, message: bytes) -> None:
        reply = _decode_reply(message)
        if isinstance(reply, Exiting):
            self._cause = self._cause or reply.reason
            self._on_actor_error(Abandoned(), task)
            return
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
            self._deliver(Overran(number))

    def _fetched(self, task: _Task, report: Report, held: Held, data: Array) -> None:
        held.data = data
        task.unfetched -= 1
        if not task.unfetched:
            self._commit(task, report)

    def _commit(self, task: _Task, reply: Reply) -> None:
        # Until `Died`, the task holds its leases; after it, the ids may be another's.
        if self.ended.done():
            return
        if isinstance(reply, Report) and reply.sizes and reply.results is not None:
            names = task.order.grants
            for position in reply.sizes.keys() - names.keys():
                task.report, task.asking = reply, position
                self._deliver(NeedBuffer(reply.task, position, reply.sizes[position]))
                return
            self._context.objects.held.update({names[p]: task.outputs[p] for p in reply.sizes})
            reply.results = [[rename_buffers(v, names) for v in row] for row in reply.results]
        self._deliver(reply)
        self._settle(task)

    def _fail_to_start(self, failure: StartFailed) -> None:
        self._deliver(failure)
        self._on_actor_error(Abandoned())

    def _on_actor_error(self, error: BaseException, task: _Task | None = None) -> None:
        if self._cause is None:
            self._cause = self._describe_death(error)
            log.debug("replica %d ended: %s", self._replica, error)
        self._context.call_queue.post(self._kill)
        self._settle(task)

    def _settle(self, task: _Task | None) -> None:
        if task:
            self._open.pop(task.order.task, None)
            task.outputs = {}
        # A report that the actor got out before it died still counts.
        if self._cause and (not self._open or self._killed.is_set()):
            self._end(self._cause)

    def _describe_death(self, error: BaseException) -> str:
        if self._killed.is_set():
            return "was replaced"
        if not isinstance(error, RayActorError) or error.actor_init_failed:
            return f"failed ({_summary(error)})"
        if self._launcher.pid is None:
            return "died (is Stagewise installed on every node?)"
        return "died (it crashed, was killed, or was lost with its node)"


def _summary(error: BaseException) -> str:
    """Without the traceback that Ray puts in front."""
    if isinstance(error, RayTaskError):
        return f"{type(error.cause).__name__}: {error.cause}"
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[-1] if isinstance(error, RayActorError) else lines[0]
