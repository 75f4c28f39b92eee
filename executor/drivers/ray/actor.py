"""A replica, as a Ray actor. Orders and replies are the same MessagePack as on one machine."""

import gc
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from queue import SimpleQueue
from time import monotonic
from typing import Any

import numpy as np
import ray
from msgspec import msgpack
from ray.exceptions import ObjectLostError

from ....scheduler.machine.messages import (
    ApplyParams,
    Exiting,
    Failure,
    InputsLost,
    Reply,
    Report,
    RunTask,
    StartFailed,
)
from ...system.budget import usable_cpus
from ...system.logs import configure_logging
from ...tensors.arrays import Array
from ...worker.context import TaskContext
from ...worker.failures import describe_exit
from ...worker.runner import Runner
from ...worker.setup import Setup
from .file_cache import FileCache
from .objects import Ref
from .relocation import relocate

# Calls in this group of threads do not wait behind a running task.
CONTROL = "control"
# Ray sends a result of up to 100 KiB to its caller, instead of keeping it on the node.
_STAYS_ON_NODE_BYTES = 101 * 1024

_decode_task = msgpack.Decoder(RunTask).decode


class _Buffers(threading.local):
    """The buffers of the task that this thread runs."""

    inputs: dict[int, Array]
    outputs: dict[int, Array]


class _ActorContext(TaskContext):
    """An output's buffer is named by the output's position, until the dispatcher renames it."""

    shares_memory = True
    fatal = (SystemExit,)

    def __init__(self) -> None:
        self.buffers = _Buffers()
        self.announcements: SimpleQueue[Reply] = SimpleQueue()
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._revoked: set[int] = set()
        self._on_revoke: dict[int, Callable[[], object]] = {}

    def read(self, buffer: int) -> Array:
        return self.buffers.inputs[buffer]

    def write(self, buffer: int) -> Array:
        return self.buffers.outputs[buffer]

    def ask_for_buffer(self, task: int, output: int, size: int) -> int:
        memory = self.buffers.outputs[output] = np.empty(max(size, _STAYS_ON_NODE_BYTES), np.uint8)
        memory[size:] = 0
        return output

    def adopt(self, output: int, array: Array) -> int | None:
        # Ray copies it into its store before the module can run again.
        if array.nbytes < _STAYS_ON_NODE_BYTES or not array.flags.c_contiguous:
            return None
        self.buffers.outputs[output] = array.reshape(-1).view(np.uint8)
        return output

    def is_revoked(self, task: int) -> bool:
        return task in self._revoked

    def on_revoke(self, task: int, callback: Callable[[], object]) -> None:
        with self._lock:
            if task not in self._revoked:
                self._on_revoke[task] = callback
                return
        callback()

    def announce(self, reply: Reply) -> None:
        self.announcements.put(reply)

    def after_step(self) -> None:
        # A module's fork that returns must not go on to report on the task.
        if os.getpid() != self._pid:
            os._exit(0)

    def revoke(self, task: int, oldest_open: int) -> None:
        """A revoke may arrive before or after its task. Those before `oldest_open` are dropped."""
        with self._lock:
            self._revoked = {other for other in self._revoked if other >= oldest_open} | {task}
            callback = self._on_revoke.pop(task, None)
        if callback:
            callback()

    def end(self, task: int) -> None:
        self._on_revoke.pop(task, None)
        self.buffers.inputs, self.buffers.outputs = {}, {}


class StagewiseReplica:
    """The Ray actor that runs one replica."""

    def __init__(self) -> None:
        # Ray copies what is printed here to the server, whose standard output is for results.
        os.dup2(2, 1)
        self._context = _ActorContext()
        self._exit: Exiting | None = None
        self._file_cache = FileCache()

    def introduce(self) -> tuple[str, int, str]:
        return ray.get_runtime_context().get_node_id(), os.getpid(), version("stagewise")

    def watch(self) -> bytes:
        """Waits for an announcement. So the call fails when the actor dies, even while idle."""
        return msgpack.encode(self._context.announcements.get())

    def answer(self) -> None:
        """Shows that the actor, and its node, are alive."""

    def look_for(self, manifest: bytes) -> bool:
        return self._file_cache.look_for(manifest)

    def receive(self, name: str, offset: int, data: bytes) -> None:
        self._file_cache.receive(name, offset, data)

    def seal(self, manifest: bytes) -> None:
        self._file_cache.seal(manifest)

    def load(self, message: bytes, sys_path: list[str]) -> bytes:
        setup = msgpack.decode(message, type=Setup)
        configure_logging(setup.log, in_worker=True)
        sys.path += [entry for entry in sys_path if entry not in sys.path]
        # Ray has set these too, but with any `$` in them expanded.
        os.environ.update(setup.worker.env)
        if problem := _pin(setup.worker.cpu_affinity):
            module = next(iter(setup.stages.values())).head.name
            return msgpack.encode(StartFailed(Failure(module, f"module {module!r} {problem}")))
        # Only now, since this imports the backends.
        self._runner = Runner(relocate(setup, self._file_cache.find), self._context)
        outcome = self._runner.load()
        self._context.after_step()
        gc.freeze()
        return msgpack.encode(outcome)

    def apply(self, message: bytes) -> bytes:
        return msgpack.encode(self._runner.apply(msgpack.decode(message, type=ApplyParams)))

    def fetch(self, inputs: dict[int, Ref]) -> None:
        """Brings the next task's inputs to this node, so that its timeout need not cover that."""
        _fetch(inputs, {})

    def run(self, message: bytes, inputs: dict[int, Ref] | None = None) -> Any:
        """The reply, and then for each kept output its buffer, or None if it needs none."""
        task, buffers = _decode_task(message), self._context.buffers
        began = monotonic()
        buffers.inputs, buffers.outputs, task.grants = {}, {}, {}
        reply: Report | InputsLost | Exiting
        try:
            if self._exit:
                reply = self._exit
            elif self._context.is_revoked(task.task):
                reply = Report(task.task, started_at=began, ended_at=began)
            elif inputs and (lost := _fetch(inputs, buffers.inputs)):
                reply = InputsLost(task.task, lost)
            else:
                reply = self._run(task, began)
            outputs = [buffers.outputs.get(output) for output in task.keep]
        finally:
            self._context.end(task.task)
        return (msgpack.encode(reply), *outputs) if outputs else msgpack.encode(reply)

    def revoke(self, task: int, oldest_open: int) -> None:
        self._context.revoke(task, oldest_open)

    def close(self) -> None:
        self._runner.close()

    def _run(self, task: RunTask, began: float) -> Report | Exiting:
        if task.seconds_left is not None:
            task.seconds_left -= monotonic() - began
        try:
            report = self._runner.run(task)
        except SystemExit as leaving:
            # The dispatcher ends the actor. No task that is queued here may start meanwhile.
            status, reason = describe_exit(leaving)
            self._exit = Exiting(f"exited with status {status}{reason and ': '}{reason}")
            return self._exit
        report.started_at = began
        # Buffers are never reused here, and Ray keeps an object while an array refers to it.
        report.pinned = []
        self._runner.unpinned.clear()
        return report


def _fetch(refs: dict[int, Ref], arrays: dict[int, Array]) -> list[int]:
    """Fills in `arrays`, and returns the buffers that are lost."""
    with suppress(ObjectLostError):
        arrays.update(zip(refs, ray.get(list(refs.values())), strict=True))
    for buffer in refs.keys() - arrays.keys():
        with suppress(ObjectLostError):
            (arrays[buffer],) = ray.get([refs[buffer]])
    return list(refs.keys() - arrays.keys())


def _pin(cpus: tuple[int, ...]) -> str | None:
    """Sets the CPU affinity. Returns the reason if it cannot."""
    if not cpus:
        return None
    if sys.platform != "linux":
        return "has a cpu_affinity, which needs Linux"
    if missing := sorted(set(cpus) - usable_cpus()):
        return f"has CPUs {missing} in its cpu_affinity, which its node does not offer"
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cpus)
    return None
