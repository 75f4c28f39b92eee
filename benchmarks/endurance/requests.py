"""Checked requests over gRPC while workers are killed at random: is any lost, wrong or doubled?

Three modules run in three workers of one replica each, so every kill hits the only process that
can do its work. Clients use Infer, Run with GetOutput, and InferStream; one request in 50 is
large enough to travel in shared memory. In other rounds the server is paused for longer than a
module's timeout, or has no descriptor left while a worker must be replaced. A request that fails
with UnavailableError in such a shortage has had its outcome, and is sent again.
"""

import argparse
import os
import random
import resource
import signal
import statistics
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

import stagewise
from stagewise.client import RemotePipeline

from .watching import PATIENCE_S, kill_one, serving, wait_until

PIPELINE = """
# Fetched results are kept this long. The default outlasts the run, and would look like a leak.
limits: {result_ttl_s: 10}
inputs: {x: {dtype: int64, shape: [n]}}
modules:
  a: {python: stages.py:step, args: {times: 2, plus: 1}, inputs: {x: inputs.x}, outputs: [y], worker: {}}
  b: {python: stages.py:step, args: {times: 3, plus: 2}, inputs: {x: a.y}, outputs: [y], worker: {}, timeout_ms: 500}
  c: {python: stages.py:step, args: {times: 5, plus: 3}, inputs: {x: b.y}, outputs: [y], worker: {}}
outputs: {y: c.y}
"""  # noqa: E501
PAUSE_S = 0.7


class Tally:
    """Hands out request numbers, and records what became of each."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.answers: Counter[int] = Counter()
        self.wrong = 0
        self.errors: Counter[str] = Counter()
        self._numbers = iter(range(total))
        self._lock = threading.Lock()
        self.sent_again = self.given_up = 0

    def take(self) -> Iterator[int]:
        return self._numbers

    def record(self, number: int, result: Any) -> None:
        is_right = np.array_equal(result["y"], request_for(number)["x"] * 30 + 28)
        with self._lock:
            self.answers[number] += 1
            self.wrong += not is_right


def request_for(number: int) -> dict[str, Any]:
    return {"x": np.arange(20_000 if number % 50 == 0 else 16) + (number << 20)}


def settle(pipeline: RemotePipeline, tally: Tally, number: int, first: Callable[[], Any]) -> None:
    """Records the result of `first`, or after a shortage of descriptors, of sending it again."""
    attempt, ends_at = first, time.monotonic() + PATIENCE_S
    while True:
        try:
            return tally.record(number, attempt())
        except stagewise.UnavailableError as error:
            if "Too many open files" not in str(error) or time.monotonic() > ends_at:
                raise
        tally.sent_again += 1
        time.sleep(0.02)
        attempt = partial(pipeline.infer, request_for(number))


def use_infer(pipeline: RemotePipeline, tally: Tally) -> None:
    for number in tally.take():
        settle(pipeline, tally, number, partial(pipeline.infer, request_for(number)))


def use_tickets(pipeline: RemotePipeline, tally: Tally) -> None:
    tickets: deque[tuple[int, str]] = deque()
    for number in chain(tally.take(), [None]):
        if number is not None:
            tickets.append((number, pipeline.run(request_for(number))))
        while len(tickets) > (0 if number is None else 16):
            oldest, ticket = tickets.popleft()
            settle(pipeline, tally, oldest, partial(pipeline.get_output, ticket))


def next_result(pipeline: RemotePipeline, tally: Tally, results: Iterator[Any], number: int) -> Any:
    """A `map` ends at its first error, and gives up later requests, which may have succeeded."""
    if (result := next(results, None)) is None:
        tally.given_up += 1
        return pipeline.infer(request_for(number))
    return result


def use_stream(pipeline: RemotePipeline, tally: Tally) -> None:
    # In short runs, so that the stream does not take nearly all the requests.
    while numbers := list(islice(tally.take(), 16)):
        results = pipeline.map(map(request_for, numbers))
        for number in numbers:
            settle(pipeline, tally, number, partial(next_result, pipeline, tally, results, number))


def keep_going(
    client: Callable[[RemotePipeline, Tally], None], pipeline: RemotePipeline, tally: Tally
) -> None:
    while tally.errors.total() < 1000:
        try:
            return client(pipeline, tally)
        except stagewise.StagewiseError as error:
            tally.errors[f"{type(error).__name__}: {error}"] += 1


def pause(server: int) -> None:
    os.kill(server, signal.SIGSTOP)
    time.sleep(PAUSE_S)
    os.kill(server, signal.SIGCONT)


def run_out_of_descriptors(server: int, pipeline: RemotePipeline, chance: random.Random) -> None:
    """Kills a worker while the server can open nothing, so that it cannot be replaced."""
    name, worker = chance.choice(sorted(pipeline.stats()["workers"].items()))
    limits = resource.prlimit(server, resource.RLIMIT_NOFILE)
    resource.prlimit(server, resource.RLIMIT_NOFILE, (3, limits[1]))
    os.kill(worker["pids"][0], signal.SIGKILL)
    wait_until(lambda: pipeline.stats()["workers"][name]["problem"], "the shortage to show")
    resource.prlimit(server, resource.RLIMIT_NOFILE, limits)
    wait_until(lambda: pipeline.stats()["workers"][name]["ready"], f"{name!r} to come back")


def footprint(server: int, pipeline: RemotePipeline) -> tuple[float, int]:
    """PSS in MB, and open descriptors, of the server and its workers."""
    workers: Iterable[Any] = pipeline.stats()["workers"].values()
    processes = [Path(f"/proc/{pid}") for pid in (server, *(p for w in workers for p in w["pids"]))]
    rollups = [(process / "smaps_rollup").read_text() for process in processes]
    kilobytes = sum(int(rollup.partition("\nPss:")[2].split()[0]) for rollup in rollups)
    return kilobytes / 1024, sum(len(os.listdir(process / "fd")) for process in processes)


def check_requests(args: argparse.Namespace) -> dict[str, int]:
    chance = random.Random(args.seed)
    tally = Tally(args.requests)
    rounds = ["kill"] * args.kills + ["pause"] * args.pauses + ["shortage"] * args.shortages
    chance.shuffle(rounds)
    # Each falls at a random point of its own share of the run. The last share has none.
    share = args.requests / (len(rounds) + 1)
    moments = [(index + chance.random()) * share for index in range(len(rounds))]
    clients = [use_infer, use_infer, use_tickets, use_stream]
    recoveries, footprints, under_load = [], [], 0

    # The server is left first, which frees any client that is stuck on a lost request.
    with ThreadPoolExecutor(len(clients)) as threads, serving(PIPELINE) as (server, pipeline):
        started_at = time.monotonic()
        running = [threads.submit(keep_going, client, pipeline, tally) for client in clients]

        def is_over() -> bool:
            return all(client.done() for client in running)

        for fault, moment in zip(rounds, moments, strict=True):
            wait_until(lambda at=moment: len(tally.answers) >= at or is_over(), "answers")  # type: ignore[misc]
            under_load += not is_over()
            if fault == "kill":
                recoveries.append(kill_one(pipeline, chance))
            elif fault == "pause":
                pause(server)
            else:
                run_out_of_descriptors(server, pipeline, chance)
            footprints.append(footprint(server, pipeline))
        while not is_over():
            answered = len(tally.answers)
            wait_until(lambda n=answered: len(tally.answers) > n or is_over(), "answers")  # type: ignore[misc]
        elapsed = time.monotonic() - started_at
        for client in running:
            client.result()
        footprints.append(footprint(server, pipeline))
        stats = pipeline.stats()

    counts = stats["requests"]
    faults = {
        "lost": args.requests - len(tally.answers),
        "wrong": tally.wrong,
        "doubled": tally.answers.total()
        - len(tally.answers)
        + max(counts["ok"] - args.requests - tally.given_up, 0),
        "left behind": counts["running"] + counts["unfetched"],
    }
    restarts = sum(worker["restarts"] for worker in stats["workers"].values())
    print(f"{args.requests} requests in {elapsed:.0f} s")
    print(f"{args.kills} kills, {args.pauses} pauses and {args.shortages} shortages of descriptors")
    print(f"{under_load} of them under load; {restarts} restarts")
    print(f"{tally.sent_again} requests failed in a shortage, and were sent again")
    for text, count in tally.errors.most_common(5):
        print(f"{count} times {text}")
    if recoveries:
        median, longest = statistics.median(recoveries) * 1000, max(recoveries) * 1000
        print(f"time to recover: median {median:.0f} ms, longest {longest:.0f} ms")
    samples = [footprints[(len(footprints) - 1) * fifth // 5] for fifth in range(1, 6)]
    print("after each fifth of the run, server and workers together:")
    print("  PSS in MB:  ", *(f"{megabytes:5.0f}" for megabytes, _ in samples))
    print("  descriptors:", *(f"{descriptors:5}" for _, descriptors in samples))
    return faults
