"""Ends a child process, and all that it started, when its parent dies."""

import fcntl
import os
import select
import signal
import sys
import threading


def die_with_parent(lifeline: int) -> None:
    """`lifeline` reads from a pipe that only the parent has open for writing, and never writes to.

    The caller must lead a process group of its own.
    """
    if sys.platform == "linux":
        # The kernel sends the signal, so it works while a module holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    # For other systems and for sandboxes, and for a parent that is gone already.
    threading.Thread(target=_watch, args=(lifeline,), name="lifeline", daemon=True).start()


def _watch(lifeline: int) -> None:
    poll = select.poll()
    poll.register(lifeline, select.POLLIN)
    poll.poll()
    os.killpg(0, signal.SIGKILL)
