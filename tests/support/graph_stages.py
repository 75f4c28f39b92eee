"""The modules of random pipelines. Tensors are int64 [rows, width], and rows are independent."""

import numpy as np

POISON = -1
# (module, request number) for each call with side effects, where modules run in this process.
effects = []


def mix(a, k, b=None):
    return (a * k + (0 if b is None else b) + 1) % 1009


def fussy(a):
    if (a == POISON).any():
        raise ValueError("poison")
    return a + 1


def fork(a):
    return a + 2, a * 3 % 1009


def is_even(a):
    return np.bool_(a[:, 0].sum() % 2 == 0)


def explode(a):
    return [a[row : row + 1] for row in range(len(a))]


def stack(items, like):
    return np.concatenate(items) if items else like[:0]


def effect(a, number, label):
    effects.append((label, int(number)))
    return a + 5


class Offset:
    def __init__(self):
        self.offset = 0

    def set_params(self, params):
        self.offset = int(params["offset"])

    def __call__(self, a):
        return a + self.offset
