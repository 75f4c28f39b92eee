"""Modules whose costs, and whose calls, the tests can see."""

import itertools
import os
import time


def note(log, what):
    if log:
        with open(log, "a") as file:
            file.write(f"{what} {os.getpid()}\n")


def same(x, log=None):
    note(log, "call")
    return x


def add(a, b):
    return a + b


def nap(x, seconds=0.02):
    time.sleep(seconds)
    return x


def burn(x, seconds=0.02):
    end = time.process_time() + seconds
    while time.process_time() < end:
        pass
    return x


def crash(x):
    os._exit(7)


def fail(x):
    raise ValueError("not this one")


def echo(x, **args):
    return repr(args)


class Hoard:
    def __init__(self, megabytes=0, log=None):
        self.data = b"x" * (megabytes << 20)
        self.log = log
        note(log, "load")

    def __call__(self, x):
        note(self.log, "call")
        return x

    def close(self):
        note(self.log, "close")


def emit(x, count=None, seconds=0.0, log=None):
    try:
        for _ in itertools.islice(itertools.count(), count):
            yield burn(x, seconds)
    finally:
        note(log, "close")


async def relay(x):
    async for element in x:
        yield element


def tell(x):
    for number in range(3):
        yield {"y": {"number": number}}


def add_numbers(x):
    return sum(element["number"] for element in x)


def accumulate(x, so_far):
    return so_far + x
