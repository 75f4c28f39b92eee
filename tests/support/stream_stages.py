"""Generators, readers and modules with state, which tell the test what they did through files."""

import asyncio
import os
import signal
import time
from itertools import count as count_up
from pathlib import Path

import numpy as np

import stagewise


def note(folder, text, name="log"):
    with open(Path(folder, name), "a") as file:
        file.write(f"{text}\n")


def die_once(folder, name):
    if not Path(folder, name).exists():
        Path(folder, name).touch()
        os.kill(os.getpid(), signal.SIGKILL)


def wait_for_gate(folder):
    while not Path(folder, "gate").exists():
        time.sleep(0.005)


def count(x, folder=None, size=0, fails_at=None, dies_at=(), pauses_at=None):
    """0, 1, ... up to x, or for ever if x is negative."""
    try:
        for number in range(x) if x >= 0 else count_up():
            if number == fails_at:
                raise ValueError(f"no {number}")
            if number in dies_at:
                die_once(folder, f"died{number}")
            if number == pauses_at:
                wait_for_gate(folder)
            if folder:
                note(folder, number)
            yield np.full(size, number) if size else number
    finally:
        if folder:
            note(folder, x, "closed")


async def count_async(x):
    for number in range(x):
        await asyncio.sleep(0)
        yield number


def count_with_total(x):
    for number in range(x):
        yield {"y": number, "square": number * number}
    yield {"total": sum(range(x))}


def count_and_return(x):
    yield from ({"y": number, "square": number * number} for number in range(x))
    return {"total": sum(range(x))}


def noise(x, folder):
    for number in range(x):
        if number == 3:
            die_once(folder, "died")
        yield np.random.default_rng().random()


def wrong_type(x):
    yield 1
    yield "one" if x else 2


def double(x):
    return x * 2


def double_slowly(x):
    time.sleep(0.01 * (np.ravel(x)[0] % 3))
    return x * 2


def is_even(x):
    return x % 2 == 0


def add(a, b):
    return a + b


def total(x):
    return sum(element for element in x if element is not None)


def running_total(x, folder=None, dies_at=None):
    so_far = 0
    for number, element in enumerate(x):
        if number == dies_at:
            die_once(folder, "died")
        so_far += -1 if element is None else element
        yield so_far


async def running_total_async(x):
    so_far = 0
    async for element in x:
        so_far += element
        yield so_far


def fails_late(x, folder):
    next(x)
    while not Path(folder, "closed").exists():
        time.sleep(0.005)
    raise ValueError("too late")


async def flush_on_silence(x):
    yield await anext(x)
    try:
        async with asyncio.timeout(0.05):
            await anext(x)
    except TimeoutError:
        yield -1


async def count_for_a_while(x):
    try:
        async with asyncio.timeout(0.2):
            for number in count_up():
                yield number
                await asyncio.sleep(0)
    except TimeoutError:
        yield -1


def slow_to_close(x):
    try:
        yield from range(x)
    finally:
        time.sleep(600 if x > 50 else 0)


def first_three(x):
    return [int(next(x)) for _ in range(3)]


def rows_seen(x):
    return np.full_like(x, len(x))


def until_cancelled(x, folder):
    note(folder, "began")
    while x < 0 and not stagewise.cancelled():
        time.sleep(0.005)
    note(folder, "ended")
    return x


async def sleep_until_cancelled(x, folder):
    note(folder, "began")
    try:
        await asyncio.sleep(600 if x < 0 else 0)
    finally:
        note(folder, "ended")
    return x


async def meet_async(x, folder, calls):
    """Returns only once this many calls have begun."""
    note(folder, x)
    while len(Path(folder, "log").read_text().split()) < calls:
        await asyncio.sleep(0.005)
    return x


def meet(x, folder, calls):
    return asyncio.run(meet_async(x, folder, calls))


def meet_or_die(x, folder, calls):
    meet(x, folder, calls)
    if x < 0:
        os.kill(os.getpid(), signal.SIGKILL)
    while len(Path(folder, "log").read_text().split()) <= calls:
        time.sleep(0.005)
    return x


def accumulate(x, so_far=0):
    return {"y": so_far + x, "so_far": so_far + x}


def accumulate_rows(x, so_far):
    return {"y": so_far + x, "so_far": so_far + x, "rows": np.full(len(x), len(x))}


def accumulate_layers(x, layers=0):
    return layers + np.stack([x, x * 10])


def lengthen(x, so_far):
    return np.concatenate([so_far, x[None]])


def accumulate_large(x, so_far):
    so_far = so_far + x
    return {"y": so_far.sum(), "so_far": so_far}


def remember(x, history=()):
    history = [*history, x.item()]
    return {"y": len(history), "history": history}


def refuse_negative(x):
    if x < 0:
        raise ValueError("negative")
    return x


class Tally:
    def __init__(self, folder):
        self.folder, self.session, self.total = folder, stagewise.current_session().id, 0

    def close(self):
        note(self.folder, self.session, "closed")


def tally(x, folder):
    state = stagewise.current_session().state
    if "tally" not in state:
        state["tally"] = Tally(folder)
    state["tally"].total += x
    return {"y": state["tally"].total, "pid": os.getpid()}


def talk(x, folder):
    """A negative number waits for the gate, however it is cancelled."""
    stagewise.current_session().state.setdefault("tally", Tally(folder))
    note(folder, f"began {x}", "closed")
    try:
        yield 0
        if x < 0:
            note(folder, "waiting")
            wait_for_gate(folder)
        yield 1
    finally:
        note(folder, f"ended {x}", "closed")


class Counter:
    calls = 0

    def __call__(self, x):
        self.calls += 1
        return {"y": self.calls, "pid": os.getpid()}
