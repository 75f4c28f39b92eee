"""The modules of the pipelines that are checked."""

import itertools

import numpy as np

import stagewise

MEGABYTE = (1 << 20) // 8


def step(x, times, plus):
    return x * times + plus


def endless(x):
    for number in itertools.count(int(x)):
        yield np.full(MEGABYTE, number)


def count(x, length):
    for number in range(length):
        yield x + number


def running_total(x):
    yield from itertools.accumulate(x)


def fold(total, x):
    """A lost, doubled or reordered `x` changes every later total."""
    return (total * 31 + x) % 1_000_003


def fold_state(x, so_far=0):
    total = fold(so_far, x)
    return {"y": total, "so_far": total}


def fold_in_place(x):
    state = stagewise.current_session().state
    state["total"] = fold(state.get("total", 0), x)
    return state["total"]
