"""The modules of random pipelines with streams. An element is one row, filled with one number."""

from itertools import count, islice

import numpy as np


def number(element):
    assert element.shape[0] == 1 and (element == element.flat[0]).all(), "a torn element"
    return int(element.flat[0])


def row(value, size):
    return np.full((1, size), value % 100_003)


def source(x, size, salt, spread=None):
    """With no `spread`, it never ends."""
    for at in range(number(x) % spread) if spread else count():
        yield row(number(x) * 31 + at * salt, size)


def shift(x, size, salt):
    return np.concat([row(number(each[None]) * 3 + salt, size) for each in x])


def check(x, size, salt):
    if number(x) % 13 == salt % 13:
        raise ValueError("poison")
    return row(number(x), size)


def check_all(x, size, salt):
    return fold((check(each, size, salt) for each in x if each is not None), size, salt)


def mix(a, b, size, salt):
    return row(number(a) * salt + number(b), size)


def is_odd(x):
    return number(x) % 2 == 1


def scan(x, size, salt):
    so_far = 0
    for element in x:
        so_far = so_far * 3 + (salt if element is None else number(element))
        yield row(so_far, size)


def sieve(x, size, salt):
    for element in x:
        if element is not None and number(element) % (salt % 3 + 2):
            yield row(number(element), size)


def head(x, size, salt):
    yield from scan(islice(x, salt % 5), size, salt)


def chain(a, b, size, salt):
    yield from scan(a, size, salt)
    yield from scan(b, size, salt)


def pairs(a, b, size, salt):
    for one, other in zip(scan(a, 1, salt), scan(b, 1, salt), strict=False):
        yield mix(one, other, size, salt)


def fold(x, size, salt):
    return [row(salt, size), *scan(x, size, salt)][-1]


def accumulate(x, size, salt, so_far=None):
    so_far = row((0 if so_far is None else number(so_far)) * 7 + number(x) + salt, size)
    return {"y": so_far, "so_far": so_far}
