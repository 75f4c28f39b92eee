"""The short-lived process in which modules are imported to learn their signatures."""

import ctypes
import os
import select
import signal
import sys
import threading
from multiprocessing.connection import Connection

import msgspec

from .inspection import Question, answer

_PR_SET_PDEATHSIG = 1


def main(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    # Ctrl-C reaches the whole group, and is the parent's to handle.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _die_with_parent(descriptor)
    connection = Connection(descriptor)
    own_pid = os.getpid()
    try:
        while True:
            reply = answer(msgspec.msgpack.decode(connection.recv_bytes(), type=Question))
            if os.getpid() != own_pid:
                break  # The module forked, and only one of us may answer.
            connection.send_bytes(msgspec.msgpack.encode(reply))
    except (EOFError, OSError):
        pass
    os._exit(0)


def _die_with_parent(descriptor: int) -> None:
    """Even while an import hangs. On Linux, even if it hangs holding the interpreter's lock."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        poller = select.poll()
        poller.register(descriptor, select.POLLHUP)
        poller.poll()
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


if __name__ == "__main__":
    main(int(sys.argv.pop()))
