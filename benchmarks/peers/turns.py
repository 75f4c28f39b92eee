"""The one measuring loop of everything that is called as a library, with no network.

The harness writes a turn's settings as a line of JSON, and gets the timings back as another.
"""

import json
import os
import sys
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any

from .workload import Array, Workload

MAX_REQUESTS = 2_000_000


def take_turns(
    workload: Workload,
    submit: Callable[[Array], Any],
    collect: Callable[[Any], Array] = lambda answer: answer,
    *,
    cases: list[tuple[Array, Array]] | None = None,
    rows: int = 1,
) -> None:
    """`cases` replaces the workload's requests and answers, with `rows` requests in each."""
    cases = cases or list(zip(workload.requests(), workload.answers(), strict=True))
    sent = 0
    with open(int(os.environ["BENCH_REPLIES"]), "w", buffering=1) as replies:
        for line in sys.stdin:
            turn = json.loads(line)
            pending: deque[tuple[float, Any, Array]] = deque()
            latencies: list[float] = []
            start, first = perf_counter(), sent
            end, least = start + turn["seconds"], turn["least"]
            while True:
                while len(pending) < turn["concurrency"] and sent - first < MAX_REQUESTS:
                    now = perf_counter()
                    if now >= end and sent - first >= least:
                        break
                    request, answer = cases[sent % len(cases)]
                    pending.append((now, submit(request), answer))
                    sent += 1
                if not pending:
                    break
                began, handle, answer = pending.popleft()
                given = collect(handle)
                latencies.append(perf_counter() - began)
                workload.check(given, answer)
                del given, handle  # Ray reuses a result's buffer only once it is dropped.
            elapsed = perf_counter() - start
            rate = len(latencies) * rows / elapsed
            print(json.dumps({"latencies": latencies * rows, "rate": rate}), file=replies)
