"""What sessions cost while nobody uses them."""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from harness.processes import cpu_seconds

import stagewise

from .watching import memory_mb, pipeline_file, processes_of

PIPELINE = """
limits: {max_sessions: 1000000}
inputs: {x: {dtype: int64, shape: [n]}}
modules:
  held: {python: stages.py:fold_state, inputs: {x: inputs.x}, state: {so_far: so_far}, outputs: [y, so_far], worker: {}}
  in_place: {python: stages.py:fold_in_place, inputs: {x: held.y}, stateful: session, outputs: [y], worker: {}}
outputs: {y: in_place.y}
"""  # noqa: E501
# 4 kB of each kind of state.
WIDTH = 512
WATCH_S = 5
MAX_CPU_PERCENT = 0.5
MAX_RATIO = 13


def open_sessions(count: int) -> tuple[float, float, int]:
    """The MB that they add, the % of a core taken while they are idle, and the states lost."""
    with pipeline_file(PIPELINE) as path, stagewise.Pipeline(path) as pipeline:
        ones = np.ones(WIDTH, np.int64)
        for _ in range(100):
            with pipeline.session() as session:
                session.infer({"x": ones})
        pids = processes_of(pipeline)
        before = memory_mb(pids)
        sessions = [pipeline.session() for _ in range(count)]
        for number, session in enumerate(sessions):
            session.infer({"x": ones * number})
        time.sleep(1)
        spent = cpu_seconds(pids)
        time.sleep(WATCH_S)
        percent = 100 * (cpu_seconds(pids) - spent) / WATCH_S
        added = memory_mb(pids) - before
        lost = sum(
            not np.array_equal(session.infer({"x": ones * 0})["y"], ones * 62 * number % 1_000_003)
            for number, session in enumerate(sessions)
        )
    return added, percent, lost


def check_idle(args: argparse.Namespace) -> dict[str, int]:
    counts = args.sessions, 10 * args.sessions
    # A new process for each, or it would fill the memory that earlier work has freed.
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        added, percents, lost = zip(*pool.map(open_sessions, counts), strict=True)
    for count, megabytes, percent in zip(counts, added, percents, strict=True):
        print(f"{count} idle sessions: {megabytes:.1f} MB, {percent:.3f}% of a core")
    print(f"ten times the sessions take {added[1] / added[0]:.1f} times the memory")
    return {
        "lost": sum(lost),
        "busy when idle": int(max(percents) > MAX_CPU_PERCENT),
        "out of proportion": int(added[1] > MAX_RATIO * added[0]),
    }
