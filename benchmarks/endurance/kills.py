"""Streams and sessions over gRPC while workers are killed. Every element and state is checked."""

import argparse
import random
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

import stagewise
from stagewise.client import RemotePipeline

from .stages import fold
from .watching import PATIENCE_S, kill_one, serving, wait_until

# Longer than the three windows together, so that a source is suspended and resumed.
LENGTH = 60
TURNS = 10
AT_ONCE = 16
STREAMS = f"""
inputs: {{x: {{dtype: int64, shape: [n]}}}}
modules:
  source:
    python: stages.py:count
    args: {{length: {LENGTH}}}
    inputs: {{x: inputs.x}}
    outputs: [y]
    worker: {{}}
  each:
    python: stages.py:step
    args: {{times: 2, plus: 1}}
    inputs: {{x: source.y}}
    for_each: [x]
    outputs: [y]
    worker: {{}}
  total:
    python: stages.py:running_total
    inputs: {{x: each.y}}
    iterate: [x]
    outputs: [y]
    worker: {{}}
outputs: {{each: each.y, total: total.y}}
"""
# A worker follows the one with state, so that a death can come between a call and its commit.
SESSIONS = """
inputs: {x: {dtype: int64, shape: [n]}}
modules:
  fold: {inputs: {x: inputs.x}, worker: {replicas: 2}, %s}
  after: {python: stages.py:step, args: {times: 1, plus: 0}, inputs: {x: fold.y}, outputs: [y], worker: {}}
outputs: {y: after.y}
"""  # noqa: E501
HELD = "python: stages.py:fold_state, state: {so_far: so_far}, outputs: [y, so_far]"
IN_PLACE = "python: stages.py:fold_in_place, stateful: session, outputs: [y]"
RIGHT, TOLD = "right", "told of their loss"


def input_for(number: int) -> Any:
    """One in ten is large enough to travel in shared memory."""
    return np.arange(20_000 if number % 10 == 0 else 16) + (number << 20)


def read_stream(pipeline: RemotePipeline, number: int) -> str:
    x = input_for(number)
    chunks = list(pipeline.stream({"x": x}, deadline=PATIENCE_S))
    each = (x + np.arange(LENGTH)[:, None]) * 2 + 1
    for name, right in (("each", each), ("total", each.cumsum(0))):
        if not np.array_equal([chunk[name] for chunk in chunks if name in chunk], right):
            return "wrong"
    return RIGHT


def hold_session(pipeline: RemotePipeline, number: int, *, may_lose: bool) -> str:
    total = 0
    with pipeline.session() as session:
        for turn in range(TURNS):
            x = input_for(number) + turn
            total = fold(total, x)
            try:
                result = session.infer({"x": x}, deadline=PATIENCE_S)
            except stagewise.StagewiseError as error:
                was_hit = isinstance(error, stagewise.SessionError) or "SIGKILL" in str(error)
                if not (may_lose and was_hit):
                    raise
                try:
                    session.infer({"x": x}, deadline=PATIENCE_S)
                except stagewise.SessionError:
                    return TOLD
                return "went on after a loss"
            if not np.array_equal(result["y"], total):
                return "wrong"
    return RIGHT


def outcome_of(job: Future[str]) -> str:
    try:
        return job.result()
    except stagewise.StagewiseError as error:
        return f"{type(error).__name__}: {error}"


def left_behind(pipeline: RemotePipeline) -> dict[str, int]:
    stats = pipeline.stats()
    return {
        "leased bytes": stats["memory"]["leased_bytes"],
        "left open": stats["requests"]["running"]
        + stats["streams"]["open"]
        + stats["sessions"]["live"],
    }


def under_kills(
    title: str,
    text: str,
    job: Callable[[RemotePipeline, int], str],
    count: int,
    args: argparse.Namespace,
) -> Counter[str]:
    """No job starts while a worker is replaced, so the jobs cannot outrun the kills."""
    chance = random.Random(args.seed)
    kills = Counter(int((at + chance.random()) * count / args.kills) for at in range(args.kills))
    jobs, under_load = [], 0
    with ThreadPoolExecutor(AT_ONCE) as threads, serving(text) as (_, pipeline):
        start, running = time.monotonic(), set[Future[str]]()
        for number in range(count):
            if len(running) == AT_ONCE:
                running = wait(running, return_when=FIRST_COMPLETED).not_done
            jobs.append(threads.submit(job, pipeline, number))
            running.add(jobs[-1])
            for _ in range(kills[number]):
                under_load += not all(each.done() for each in running)
                kill_one(pipeline, chance)
        outcomes = Counter(map(outcome_of, jobs))
        elapsed = time.monotonic() - start
        with suppress(TimeoutError):
            wait_until(lambda: not any(left_behind(pipeline).values()), "everything to be freed")
        faults = Counter(left_behind(pipeline))
        restarts = sum(worker["restarts"] for worker in pipeline.stats()["workers"].values())
    print(f"{count} {title} in {elapsed:.0f} s")
    print(f"{args.kills} kills, {under_load} of them under load; {restarts} restarts")
    for outcome, times in outcomes.most_common(6):
        print(f"  {times} {outcome}")
    faults["wrong or failed"] = count - outcomes[RIGHT] - outcomes[TOLD]
    return faults


def check_streams(args: argparse.Namespace) -> dict[str, int]:
    return under_kills("streams", STREAMS, read_stream, args.streams, args)


def check_sessions(args: argparse.Namespace) -> dict[str, int]:
    faults = Counter[str]()
    for title, keys in (("`state`", HELD), ("`stateful: session`", IN_PLACE)):
        job = partial(hold_session, may_lose=keys == IN_PLACE)
        title = f"sessions with {title}"
        faults.update(under_kills(title, SESSIONS % keys, job, args.sessions, args))
    return faults
