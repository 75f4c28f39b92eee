"""Where every child process starts. Its arguments name the function that it runs."""

import fcntl
import json
import os
import select
import signal
import socket
import sys
import threading
from importlib import import_module


def main() -> None:
    descriptors, cpus, path = json.loads(os.environ.pop("STAGEWISE_CHILD"))
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    if cpus:
        # Before any thread starts, so that all of them inherit it.
        os.sched_setaffinity(0, cpus)
    pipe, channel, *others = descriptors
    _die_with_parent(pipe)
    function = getattr(import_module(sys.argv[1]), sys.argv[2])
    # Only now, so that a user's file cannot shadow a library that we import.
    sys.path[:] = path
    del sys.argv[1:]
    function(socket.socket(fileno=channel), *others)


def _die_with_parent(pipe: int) -> None:
    """Only the parent has the pipe open for writing, and it never writes."""
    if sys.platform == "linux":
        # The kernel sends the signal, so it works while a module holds the GIL.
        fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)

    # For other systems and for sandboxes, and for a parent that is gone already.
    def watch() -> None:
        poll = select.poll()
        poll.register(pipe, select.POLLIN)
        poll.poll()
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, name="stagewise-parent", daemon=True).start()


main()
