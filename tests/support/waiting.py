"""Waits on conditions, since a test must pass on a loaded machine."""

import subprocess
import time


def wait_until(condition, what="the condition holds", *, seconds=60):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.01)
    return value


def is_alive(pid):
    """False for a zombie too, which holds nothing."""
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")
