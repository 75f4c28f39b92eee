"""The Ray driver: replica scaling, the cost of a hop beside Ray Serve's, and the server's ceiling.

python benchmarks/ray_scaling.py [--serve-python VENV/bin/python]

Ray Serve needs a virtual environment of its own, with `ray[serve]` and NumPy. Each side gets a
cluster of one node, in namespaces with no route out, which takes root.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

STAGES = """
import time
def same(x): return x
def nap(x):
    time.sleep(0.05)
    return x
"""
HOPS = 3
ROUNDS = 7
SERVE_SETTINGS = {
    "Ray Serve": {},
    "Ray Serve, tuned": {
        "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
        "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(64 << 20),
    },
}
# By name: the number of float32 elements, and of requests in a round.
TENSORS = {"64 B": (16, 60), "4 MB": (1 << 20, 8)}


def start_chain(folder: Path, function: str, length: int, replicas: int = 1) -> Any:
    import yaml

    import stagewise

    modules = {
        f"m{n}": {
            "python": f"stages.py:{function}",
            "inputs": {"x": f"m{n - 1}.y" if n else "inputs.x"},
            "outputs": ["y"],
            "worker": {"replicas": replicas},
        }
        for n in range(length)
    }
    config = {"cluster": {"ray": "auto"}, "modules": modules, "outputs": [f"m{length - 1}.y"]}
    (folder / "stages.py").write_text(STAGES)
    (folder / "pipeline.yaml").write_text(yaml.safe_dump(config))
    return stagewise.Pipeline(folder / "pipeline.yaml")


def run_full(pipeline: Any, requests: int) -> tuple[float, float]:
    """The seconds that pass, and that this process computes, for each request."""
    began, used = time.perf_counter(), time.process_time()
    results = pipeline.map({"x": number} for number in range(requests))
    if any(result["0"] != number for number, result in enumerate(results)):
        sys.exit("a wrong answer")
    return (time.perf_counter() - began) / requests, (time.process_time() - used) / requests


def measure_capacity(folder: Path) -> None:
    rates = {}
    for replicas in (1, 2, 4, 8):
        with start_chain(folder, "nap", 1, replicas) as pipeline:
            run_full(pipeline, 4 * replicas)
            rate = rates[replicas] = 1 / run_full(pipeline, 50 * replicas)[0]
        print(f"{replicas} replicas of 50 ms: {rate:.1f} requests/s, {rate / rates[1]:.2f} times")
    with start_chain(folder, "same", HOPS) as pipeline:
        run_full(pipeline, 200)
        wall_s, cpu_s = (seconds / HOPS for seconds in run_full(pipeline, 2000))
    print(f"empty tasks: {1 / wall_s:.0f} a second, with the replicas on the same cores")
    print(f"the server's CPU for each: {cpu_s * 1e3:.2f} ms, or {1 / cpu_s:.0f} a core-second")


def answer_rounds(*ways: Callable[[Any, int], Any]) -> None:
    """For each tensor named on standard input, prints what one more stage adds to a request.

    Each of `ways` sends a tensor through a number of stages, and gets a figure of its own.
    """
    print("reply 0", flush=True)
    for line in sys.stdin:
        size, repeats = TENSORS[line.strip()]
        x = np.arange(size, dtype=np.float32)
        hops = []
        for infer in ways:
            short, long = (median_seconds(infer, x, length, repeats) for length in (1, 1 + HOPS))
            hops.append((long - short) / HOPS)
        print("reply", *hops, flush=True)


def median_seconds(infer: Callable[[Any, int], Any], x: Any, length: int, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        y = infer(x, length)
        times.append(time.perf_counter() - began)
        if not np.array_equal(x, y):
            sys.exit("a wrong answer")
    return statistics.median(times)


def be_stagewise(folder: Path) -> None:
    with start_chain(folder, "same", 1) as short, start_chain(folder, "same", 1 + HOPS) as long:
        answer_rounds(lambda x, length: (short if length == 1 else long).infer({"x": x})["0"])


def be_serve() -> None:
    # For this process alone, which has no event loop for a tuned router to share.
    os.environ["RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP"] = "1"
    import ray
    from ray import serve

    quiet = {"enable_access_log": False, "log_level": "WARNING"}

    @serve.deployment(logging_config=quiet)
    class Stage:
        async def __call__(self, x: Any) -> Any:
            return x

    @serve.deployment(logging_config=quiet)
    class Chain:
        def __init__(self, *stages: Any) -> None:
            self.stages = stages

        async def __call__(self, x: Any, length: int, by_reference: bool) -> Any:
            for stage in self.stages[:length]:
                x = stage.remote(x) if by_reference else await stage.remote(x)
            return await x if by_reference else x

    ray.init("auto", log_to_driver=False)
    serve.start(proxy_location="Disabled", logging_config=quiet)
    stages = [Stage.options(name=f"stage{n}").bind() for n in range(1 + HOPS)]
    chain = serve.run(Chain.bind(*stages), route_prefix=None)

    def infer(x: Any, length: int, *, by_reference: bool) -> Any:
        return chain.remote(x, length, by_reference).result()

    answer_rounds(partial(infer, by_reference=False), partial(infer, by_reference=True))


def next_reply(process: "subprocess.Popen[str]") -> list[float]:
    assert process.stdout
    for line in process.stdout:
        if line.startswith("reply "):
            return [float(word) for word in line.split()[1:]]
    sys.exit("a side of the benchmark ended early")


def compare_hops(sides: "dict[str, subprocess.Popen[str]]") -> None:
    for process in sides.values():
        next_reply(process)
    for tensor in TENSORS:
        rounds: dict[str, list[list[float]]] = {name: [] for name in sides}
        for _ in range(1 + ROUNDS):
            for name, process in sides.items():
                print(tensor, file=process.stdin, flush=True)
                rounds[name].append(next_reply(process))
        hops = {name: np.median(seconds[1:], axis=0).min() for name, seconds in rounds.items()}
        print(f"a hop with {tensor}: Stagewise {(ours := hops.pop('Stagewise')) * 1e3:.2f} ms")
        for name, seconds in hops.items():
            print(f"  {name} {seconds * 1e3:.2f} ms, ratio {ours / seconds:.2f}", flush=True)


def conduct(serve_python: str | None) -> None:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
    from support.ray_cluster import Cluster, obstacle

    if reason := obstacle():
        sys.exit(reason)
    print(f"{len(os.sched_getaffinity(0))} cores, load average {os.getloadavg()[0]:.2f}")
    script, pipe = Path(__file__).resolve(), subprocess.PIPE
    pipes = {"stdin": pipe, "stdout": pipe, "text": True}
    with ExitStack() as stack:
        ours = stack.enter_context(Cluster())
        ours.start_head(cpus=16)
        print(ours.head.run(sys.executable, script, "--role=capacity"), end="", flush=True)
        sides = {"Stagewise": ours.head.start(sys.executable, script, "--role=hops", **pipes)}
        for name, settings in SERVE_SETTINGS.items() if serve_python else ():
            theirs = stack.enter_context(Cluster())
            theirs.head.env |= settings
            theirs.start_head(cpus=16, python=serve_python)
            sides[name] = theirs.head.start(serve_python, script, "--role=serve", **pipes)
        compare_hops(sides)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--serve-python", type=os.path.abspath, help="a Python with ray[serve]")
    parser.add_argument("--role", choices=["capacity", "hops", "serve"], help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.role is None:
        conduct(arguments.serve_python)
    elif arguments.role == "serve":
        be_serve()
    else:
        # Inside the cluster's folder, which goes when the cluster does.
        folder = Path(tempfile.mkdtemp(dir=os.environ["RAY_TMPDIR"]))
        (measure_capacity if arguments.role == "capacity" else be_stagewise)(folder)


if __name__ == "__main__":
    main()
