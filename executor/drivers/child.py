"""Starts a replica's process, and sees it to its end."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress

from ...scheduler.graph import Worker
from .. import worker as worker_package
from ..tensors.arena import nameless_file
from ..worker.setup import PROGRESS_BYTES

_THREAD_POOLS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
)
# By default glibc returns large blocks to the kernel, and every request faults them in again.
_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(128 << 20)}
_STANDARD_ERROR = 2


# A fork of this process must not keep our workers alive after our death.
_lifelines: set[int] = set()


def _cut_lifeline(descriptor: int) -> None:
    _lifelines.remove(descriptor)
    os.close(descriptor)


def _cut_lifelines() -> None:
    for descriptor in list(_lifelines):
        _cut_lifeline(descriptor)


os.register_at_fork(after_in_child=_cut_lifelines)


def environment_for(worker: Worker, inherited: Mapping[str, str] = os.environ) -> dict[str, str]:
    pools = dict.fromkeys(_THREAD_POOLS, str(worker.threads or 1))
    return {"PYTHONUNBUFFERED": "1", **_ALLOCATOR, **inherited, **pools, **worker.env}


class Child:
    """Calls `on_end(cause, step, task)` once, on its own thread, when the process is reaped."""

    def __init__(
        self, worker: Worker, channel: int, arena: int, on_end: Callable[[str, int, int], None]
    ) -> None:
        """Takes over the descriptor `channel`."""
        self.pid: int | None = None
        # Held while the pid is signalled or reaped, so that a reused pid is never signalled.
        self._lock = threading.Lock()
        self._is_doomed = False
        self.watcher = threading.Thread(
            target=lambda: on_end(*self._run(worker, channel, arena)),
            name="stagewise-child",
            daemon=True,
        )
        self.watcher.start()

    def kill(self) -> None:
        with self._lock:
            self._is_doomed = True
            self._signal_group()

    def _signal_group(self) -> None:
        if self.pid is not None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def _run(self, worker: Worker, channel: int, arena: int) -> tuple[str, int, int]:
        with ExitStack() as ours:
            try:
                with ExitStack() as theirs:
                    theirs.callback(os.close, channel)
                    lifeline, our_end = os.pipe()
                    theirs.callback(os.close, lifeline)
                    _lifelines.add(our_end)
                    ours.callback(_cut_lifeline, our_end)
                    progress = nameless_file(PROGRESS_BYTES)
                    ours.callback(os.close, progress)
                    process = _spawn(worker, (channel, lifeline, arena, progress))
            except (OSError, ValueError) as error:
                return f"could not be created ({error})", 0, 0
            status = self._wait(process)
            step, task = memoryview(os.pread(progress, PROGRESS_BYTES, 0)).cast("Q")
            return _describe_exit(status), step, task

    def _wait(self, process: subprocess.Popen[bytes]) -> int:
        with self._lock:
            self.pid = process.pid
            if self._is_doomed:
                self._signal_group()
        if hasattr(os, "waitid"):
            with suppress(ChildProcessError):
                os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        else:
            process.wait()
        with self._lock:
            # Whatever the modules started goes too: it could still write to shared buffers.
            self._signal_group()
            self.pid = None
            return process.wait()


def _spawn(worker: Worker, descriptors: tuple[int, ...]) -> subprocess.Popen[bytes]:
    cpus = ",".join(map(str, worker.cpu_affinity))
    return subprocess.Popen(
        [sys.executable, "-P", "-m", worker_package.__name__, *map(str, descriptors), cpus],
        stdin=subprocess.DEVNULL,
        # A command's results are alone on standard output.
        stdout=_STANDARD_ERROR,
        pass_fds=descriptors,
        env=environment_for(worker),
        # Ctrl-C is for the parent, which drains before it ends its workers.
        start_new_session=True,
    )


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    if status == -signal.SIGKILL:
        return "was killed by SIGKILL (from outside, or for lack of memory)"
    names = {int(member): member.name for member in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}"
