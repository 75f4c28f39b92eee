"""The work of the streams and sessions workloads, which Stagewise and Triton both call."""

ELEMENTS = 100


def count(x):
    for number in range(ELEMENTS):
        yield x + number


def double(x):
    return x * 2


def accumulate(x, so_far=0):
    total = so_far + x
    return {"y": total, "so_far": total}
