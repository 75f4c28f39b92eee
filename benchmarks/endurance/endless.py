"""Two endless streams of 1 MB elements, one read at full speed and one not at all."""

import argparse
import time
from collections.abc import Iterator
from itertools import count, islice
from statistics import median
from typing import Any

import stagewise

from .stages import MEGABYTE
from .watching import memory_mb, pipeline_file, processes_of

PIPELINE = """
# By default a reader that stalls for five minutes loses its request.
limits: {result_ttl_s: 1000000}
inputs: {x: {dtype: int64, shape: []}}
modules:
  source: {python: stages.py:endless, inputs: {x: inputs.x}, outputs: [y], worker: {}}
  reader:
    {python: stages.py:step, args: {times: 2, plus: 1}, inputs: {x: source.y}, for_each: [x],
     outputs: [y], worker: {}}
outputs: {y: reader.y}
"""
SAMPLES_A_FIFTH = 10
# The windows of a stream fill and drain by this much.
GROWTH_MB = 32
# Well past what the windows held while the reader stalled.
READ_AFTER_STALL = 100


def checked(pipeline: stagewise.Pipeline, first: int) -> Iterator[bool]:
    chunk: Any
    for number, chunk in zip(count(first), pipeline.stream({"x": first})):
        yield chunk["y"].shape == (MEGABYTE,) and bool((chunk["y"] == 2 * number + 1).all())
    raise RuntimeError("an endless stream has ended")


def check_endless(args: argparse.Namespace) -> dict[str, int]:
    seconds = args.seconds
    with pipeline_file(PIPELINE) as path, stagewise.Pipeline(path) as pipeline:
        fast, stalled = checked(pipeline, 0), checked(pipeline, 1 << 40)
        right = [next(stalled), *islice(fast, READ_AFTER_STALL)]
        read, wrong, samples = len(right) - 1, right.count(False), []
        pids, start = processes_of(pipeline), time.monotonic()
        for sample in range(1, 5 * SAMPLES_A_FIFTH + 1):
            while time.monotonic() < start + seconds * sample / (5 * SAMPLES_A_FIFTH):
                wrong += not next(fast)
                read += 1
            samples.append(memory_mb(pids))
        wrong += list(islice(stalled, READ_AFTER_STALL)).count(False)
        del fast, stalled
    fifths = [
        median(samples[at : at + SAMPLES_A_FIFTH]) for at in range(0, len(samples), SAMPLES_A_FIFTH)
    ]
    print(f"{read} elements of 1 MB read in {seconds:g} s, while another reader stalled")
    print("MB in each fifth of the run:", *(f"{each:.1f}" for each in fifths))
    print(f"at most {max(samples):.1f} MB")
    return {"wrong": wrong, "MB too much growth": int(max(fifths[-1] - fifths[0] - GROWTH_MB, 0))}
