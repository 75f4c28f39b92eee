"""What the executor itself costs, each figure as a ratio to a floor measured in the same run.

python benchmarks/overhead.py
"""

import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import yaml

import stagewise

STAGES = """
import time
def same(x): return x
def nap(x):
    time.sleep(0.02)
    return x
"""
ECHO = """
import socket, sys
channel = socket.socket(fileno=int(sys.argv[1]))
while data := channel.recv(256):
    channel.send(data)
"""


def chain(folder: Path, function: str, length: int, *, apart: bool = True) -> Path:
    modules = {
        f"m{n}": {
            "python": f"stages.py:{function}",
            "inputs": {"x": f"m{n - 1}.y" if n else "inputs.x"},
            "outputs": ["y"],
            **({"worker": {}} if apart else {}),
        }
        for n in range(length)
    }
    path = folder / f"{function}{length}.yaml"
    path.write_text(yaml.safe_dump({"modules": modules, "outputs": {"y": f"m{length - 1}.y"}}))
    return path


def medians(repeats: int, *actions: Callable[[], object], rounds: int = 9) -> list[float]:
    """Seconds for each action, with the actions taking turns."""
    times: list[list[float]] = [[] for _ in actions]
    for _ in range(rounds):
        for action, samples in zip(actions, times, strict=True):
            for _ in range(repeats):
                began = time.perf_counter()
                action()
                samples.append(time.perf_counter() - began)
    return [statistics.median(samples) for samples in times]


def overlap(folder: Path) -> None:
    path, rates = chain(folder, "nap", 4, apart=False), []
    for mode in ("serial", "parallel"):
        with stagewise.Pipeline(path, mode=mode) as pipeline:
            began = time.perf_counter()
            rates.append(len(list(pipeline.map([{"x": 0}] * 100))) / (time.perf_counter() - began))
    print(
        f"four 20 ms stages: {rates[1]:.1f} requests/s against {rates[0]:.1f} serial, "
        f"{rates[1] / rates[0]:.2f} times (target: at least 3.6)"
    )


def latency(folder: Path) -> None:
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-c", ECHO, str(theirs.fileno())]
    inputs = {"x": np.ones((1, 16), np.float32)}
    with subprocess.Popen(command, pass_fds=[theirs.fileno()]) as echo, ours, theirs:
        with stagewise.Pipeline(chain(folder, "same", 3)) as pipeline:
            request, trip = medians(
                500, lambda: pipeline.infer(inputs), lambda: (ours.send(b"x" * 64), ours.recv(256))
            )
        echo.kill()
    print(
        f"three modules in three processes: {request * 1e6:.0f} us, or {request / trip:.1f} socket "
        f"round trips of {trip * 1e6:.1f} us (target: at most 20)"
    )


def copies(folder: Path) -> None:
    small, large = {"x": np.ones(16, np.float32)}, {"x": np.ones(1 << 20, np.float32)}
    # A hop cannot copy within one core's cache, so the floor does not either.
    ring = [large["x"].copy() for _ in range(4)]

    def copy() -> None:
        np.copyto(ring[1], ring[0])
        ring.append(ring.pop(0))

    with (
        stagewise.Pipeline(chain(folder, "same", 1)) as one,
        stagewise.Pipeline(chain(folder, "same", 5)) as five,
    ):
        five_large, one_large, five_small, one_small, one_copy = medians(
            40,
            lambda: five.infer(large),
            lambda: one.infer(large),
            lambda: five.infer(small),
            lambda: one.infer(small),
            copy,
        )
        counted = (five.stats()["memory"]["copies"] - one.stats()["memory"]["copies"]) / (4 * 360)
    added = (five_large - one_large - (five_small - one_small)) / 4
    print(
        f"a 4 MB tensor: {counted:.2f} copies counted for each hop; it adds {added * 1e6:.0f} us, "
        f"or {added / one_copy:.2f} copies of {one_copy * 1e6:.0f} us (target: at most 1)"
    )


def queue_depth(folder: Path) -> None:
    inputs = {"x": np.ones((1, 16), np.float32)}
    with stagewise.Pipeline(chain(folder, "same", 3)) as pipeline:

        def cost(depth: int, count: int = 5000) -> float:
            began = time.process_time()
            for _ in range(depth):
                pipeline.run(inputs)
            for _ in range(count - depth):
                pipeline.get_output()
                pipeline.run(inputs)
            for _ in range(depth):
                pipeline.get_output()
            return (time.process_time() - began) / count

        pairs = [(cost(1000), cost(10)) for _ in range(5)]
    deep, shallow = (statistics.median(costs) for costs in zip(*pairs, strict=True))
    print(
        f"dispatcher CPU for a request: {deep * 1e6:.0f} us with 1,000 queued, "
        f"{shallow * 1e6:.0f} us with 10, {deep / shallow:.2f} times (target: about 1)"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "stages.py").write_text(STAGES)
        for measure in (overlap, latency, copies, queue_depth):
            measure(folder)


if __name__ == "__main__":
    main()
