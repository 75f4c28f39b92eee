"""Modules that misbehave on request, and tell the test what they did through files."""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np


def identity(x):
    return x


def add(a, b):
    return a + b


def scale(x, by=2):
    return x * by


def note(folder, name, text):
    with open(Path(folder, name), "a") as file:
        file.write(f"{text}\n")


def logged(x, folder, name="log"):
    note(folder, name, np.ravel(x)[0])
    return x


def gated(x, folder, name="log"):
    """A negative number waits until the test opens the gate."""
    logged(x, folder, name)
    while np.ravel(x)[0] < 0 and not Path(folder, "gate").exists():
        time.sleep(0.005)
    return x


def meet(x, folder, name, other):
    """Returns only if `other` runs at the same time."""
    Path(folder, name).touch()
    while not Path(folder, other).exists():
        time.sleep(0.005)
    return x


def pid(x):
    return os.getpid()


def surroundings(x):
    cpus = sorted(os.sched_getaffinity(0))
    return repr((cpus, os.environ["OMP_NUM_THREADS"], os.environ.get("COLOUR")))


def open_descriptors():
    """A replica's have the numbers that they had in its parent, which may be high."""
    return sorted(number for number in map(int, os.listdir("/dev/fd")) if number > 2)


def garble_channel():
    sockets = (n for n in open_descriptors() if "socket" in os.path.realpath(f"/proc/self/fd/{n}"))
    os.write(next(sockets), b"this is no message")


def misbehave(how, folder):
    how = np.ravel(how).tolist()
    note(folder, "log", ",".join(how))
    if "once" in how and not Path(folder, "died").exists():
        Path(folder, "died").touch()
        how = ["kill"]
    if "kill" in how:
        os.kill(os.getpid(), signal.SIGKILL)
    if "segfault" in how:
        ctypes.string_at(0)
    if "exit" in how:
        sys.exit(3)
    if "complain" in how:
        sys.exit("no licence file")
    if "garble" in how:
        garble_channel()
        time.sleep(600)
    if "hang" in how:
        time.sleep(600)
    if "raise" in how:
        raise KeyError("no such thing")
    if "print" in how:
        print("noise" * 1000)
        os.write(1, b"\xff" * 1000)
    if "fork" in how and os.fork() == 0:
        return ["from the fork"]
    if "close" in how:
        os.closerange(3, open_descriptors()[-1] + 1)
    return how


def overwrite(x):
    x[...] = 0
    return x


def overwrite_from_c(x):
    ctypes.memset(x.ctypes.data, 0, x.nbytes)
    return x


def overwrite_items_from_c(x):
    return overwrite_from_c(x[-1])


def masked(x):
    return np.ma.masked_less(x, 0)


def total(x, after):
    return x.sum()


class Keeper:
    """Returns the first input it ever saw, which it keeps without a copy."""

    first = None

    def __call__(self, x):
        if self.first is None:
            self.first = x
        return self.first


class Recycler:
    """Writes every result into the same array."""

    result = None

    def __call__(self, x):
        if self.result is None:
            self.result = np.empty_like(x)
        self.result[...] = x
        return self.result


class Counter:
    def __init__(self, folder):
        self.seen = []
        self.folder = folder

    def __call__(self, x):
        gated(x, self.folder, "counted")
        self.seen.append(int(np.ravel(x)[0]))
        return np.array(self.seen)

    def close(self):
        note(self.folder, "closed", len(self.seen))


class Shift:
    def __init__(self, folder):
        if Path(folder, "broken").exists():
            raise OSError("the weights are gone")
        self.by, self.folder = 0, folder

    def set_params(self, params):
        self.by = int(params["by"])
        if self.by == 13:
            # Only the first replica to get here accepts it.
            Path(self.folder, "accepted").touch(exist_ok=False)

    def __call__(self, x):
        time.sleep(0.002)
        return x + self.by


def slow_if_odd(x):
    if x == 13:
        raise ValueError("unlucky")
    time.sleep(0.02 * (int(x) % 2))
    return x


def batched(x, folder):
    note(folder, "shapes", list(x.shape))
    gated(x, folder)
    if (x == 13).any():
        raise ValueError("unlucky")
    return x + 1


def inflate(x, size):
    return np.full(size, np.ravel(x)[0], np.int8)


def first_element(x):
    return x.ravel()[:1]


def is_positive(x):
    return bool(np.ravel(x)[0] > 0)


def square(x):
    return x[:, :, None] * x[:, None, :]


def broadcast(x):
    return np.broadcast_to(np.int8(1), (int(x),))


def flatten(x):
    return x.ravel()


def picky(x):
    import stagewise

    if (x < 0).any():
        raise stagewise.RejectedError("negative numbers are not images")
    return x


class Index:
    """Each `set_params` adds rows."""

    rows = ()

    def set_params(self, params):
        self.rows += tuple(params["rows"].tolist())

    def __call__(self, x):
        return np.array(self.rows)


def wrap(x):
    """Gives what it got as its one output, even if that is a dict."""
    return {"y": x}


def tamper(x, mark):
    x["marks"].append(mark)
    return {"y": x}


def type_name(x=None):
    return type(x).__name__


def evaluate(x):
    """Returns what the test writes as an expression."""
    return eval(x.item())


def scale_by_options(x, options, folder):
    note(folder, "batches", f"{len(x)} {options['by']}")
    return x * options["by"]
