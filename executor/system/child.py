"""The one way to start a child process, for replicas and helpers alike.

A child runs `python -m`: threads of gRPC and ONNX Runtime do not survive a fork, and
`multiprocessing` would run the user's script again. It leads a process group of its own, which
the kernel kills when the parent's end of a pipe closes.
"""

import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress

from ...scheduler.graph import Worker
from .import_path import inherited_path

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

# Our ends of the children's pipes. A fork of this process must not keep them open.
_parent_pipes: set[int] = set()


def _close_pipe(descriptor: int) -> None:
    if descriptor in _parent_pipes:
        _parent_pipes.remove(descriptor)
        os.close(descriptor)


os.register_at_fork(after_in_child=lambda: [*map(_close_pipe, list(_parent_pipes))])


def environment_for(worker: Worker, inherited: Mapping[str, str] = os.environ) -> dict[str, str]:
    pools = dict.fromkeys(_THREAD_POOLS, str(worker.threads or 1))
    return {"PYTHONUNBUFFERED": "1", **_ALLOCATOR, **inherited, **pools, **worker.env}


class Child:
    """A process that calls `main(socket, *descriptors)`, and our end of that socket."""

    def __init__(
        self, main: Callable[..., None], worker: Worker, descriptors: Sequence[int] = ()
    ) -> None:
        """Raises OSError. `worker` gives the environment and the CPUs."""
        with ExitStack() as theirs, ExitStack() as ours:
            self.socket, channel = socket.socketpair()
            ours.enter_context(self.socket)
            theirs.enter_context(channel)
            pipe, self._pipe = os.pipe()
            theirs.callback(os.close, pipe)
            _parent_pipes.add(self._pipe)
            ours.callback(_close_pipe, self._pipe)
            inherited = [pipe, channel.fileno(), *descriptors]
            own_path = worker.env.get("PYTHONPATH", "").split(os.pathsep)
            path = [
                os.path.abspath(entry) for entry in (*filter(None, own_path), *inherited_path())
            ]
            settings = json.dumps([inherited, worker.cpu_affinity, path])
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", str(__package__), main.__module__, main.__name__],
                stdin=subprocess.DEVNULL,
                # A command's results are alone on standard output.
                stdout=_STANDARD_ERROR,
                pass_fds=inherited,
                env=environment_for(worker) | {"STAGEWISE_CHILD": settings},
                # Ctrl-C is for the parent, which drains before it ends its workers.
                start_new_session=True,
            )
            ours.pop_all()
        self.pid = self._process.pid

    def has_exited(self, *, wait: bool = False) -> bool:
        """Safe on any thread. It does not reap the process, so its id stays safe to signal."""
        if not hasattr(os, "waitid"):
            return (self._process.wait() if wait else self._process.poll()) is not None
        flags = os.WEXITED | os.WNOWAIT | (0 if wait else os.WNOHANG)
        try:
            return os.waitid(os.P_PID, self.pid, flags) is not None
        except ChildProcessError:
            return True

    def kill(self) -> None:
        """Also kills its descendants, which could still write to shared buffers."""
        if self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def close(self) -> str:
        """Kills and reaps it. Returns how it ended, to follow "the process"."""
        self.kill()
        status = self._process.wait()
        self.socket.close()
        _close_pipe(self._pipe)
        self._pipe = -1
        if status >= 0:
            return f"exited with status {status}"
        if status == -signal.SIGKILL:
            return "was killed by SIGKILL (from outside, or for lack of memory)"
        names = {int(member): member.name for member in signal.Signals}
        return f"was killed by {names.get(-status, f'signal {-status}')}"
