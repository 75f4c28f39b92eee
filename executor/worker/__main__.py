"""A replica's process. Arguments: four descriptors (socket, lifeline, arena, progress) and CPUs."""

import os
import sys

from ..system.lifeline import die_with_parent


def main() -> None:
    channel, lifeline, arena, progress = descriptors = list(map(int, sys.argv[1:5]))
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    if sys.argv[5]:
        # Before any thread starts, so that all of them inherit it.
        os.sched_setaffinity(0, map(int, sys.argv[5].split(",")))
    die_with_parent(lifeline)
    del sys.argv[1:]

    from .process import serve

    serve(channel, arena, progress)


main()
