"""What the compile cache and fusion save, against plain ONNX Runtime in the same run.

    python benchmarks/compile_cache.py [MODEL]

MODEL takes int64 [1, 16] inputs, and is all-MiniLM-L6-v2 by default. Needs Linux.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import msgspec
import numpy as np
import onnx

from stagewise.backends import Call, Instance, ModuleSpec, Resources, Signature, resolve_file
from stagewise.executor.backends.fusion import fuse
from stagewise.executor.backends.onnx.runtime import library
from stagewise.executor.backends.registry import find_backend
from stagewise.executor.system.child import environment_for
from stagewise.scheduler.graph import Module, Worker

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
REPLICAS = 7
TRIVIAL = """
<ir_version: 10, opset_import: ["" : 18]>
add (float[n, 16] x) => (float[n, 16] y) <float w = {1}> { y = Add(x, w) }
"""


def plain_session(path: str) -> Any:
    options = library().SessionOptions()
    options.intra_op_num_threads = 1
    return library().InferenceSession(path, options, ["CPUExecutionProvider"])


def module_of(path: str, name: str = "m", source: str = "inputs.x") -> Module:
    spec = ModuleSpec(name, "onnx", path, "/")
    return Module(spec, find_backend("onnx").inspect(spec, Resources()), {"x": (source,)})


def load(module: Module) -> Instance:
    return find_backend(module.spec.kind).load(module.spec, module.signature, Resources())


def sample(signature: Signature) -> dict[str, Any]:
    return {name: np.ones((1, 16), np.int64) for name in signature.inputs}


def interleaved(*candidates: Callable[[], object], rounds: int, calls: int = 1) -> list[float]:
    """The median seconds that a call of each takes."""
    times: list[list[float]] = [[] for _ in candidates]
    for _ in range(rounds):
        for candidate, seconds in zip(candidates, times, strict=True):
            start = time.perf_counter()
            for _ in range(calls):
                result = candidate()
            seconds.append((time.perf_counter() - start) / calls)
            del result
    return [median(seconds) for seconds in times]


def replica(how: str, path: str) -> None:
    """Loads, serves one request, prints the seconds that loading took, and waits to be measured."""
    library()
    find_backend("onnx")
    signature = msgspec.json.decode(sys.stdin.readline(), type=Signature)
    if how == "off":
        os.environ |= {"STAGEWISE_CACHE_DIR": os.devnull, "STAGEWISE_CACHE_MAX_MB": "0"}
    start = time.perf_counter()
    if how == "plain":
        session = plain_session(path)
        seconds = time.perf_counter() - start
        session.run(None, sample(signature))
    else:
        instance = load(Module(ModuleSpec("m", "onnx", path, "/"), signature, {}))
        seconds = time.perf_counter() - start
        instance.run(sample(signature), Call(tuple(signature.outputs)))
    print(seconds, flush=True)
    sys.stdin.read()


def pss_mb(pid: int) -> float:
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Pss:")) / 1024


def start_replicas(module: Module, *ways: str) -> list[tuple[float, float]]:
    """For each way, the median seconds that a replica takes to load and the memory that one adds.

    The ways take turns, and all have the environment that a worker has.
    """
    processes: dict[str, list[subprocess.Popen[bytes]]] = {how: [] for how in ways}
    seconds: dict[str, list[float]] = {how: [] for how in ways}
    totals: dict[str, list[float]] = {how: [] for how in ways}
    pipe, environment = subprocess.PIPE, environment_for(Worker())
    with ExitStack() as stack:
        for how in ways * REPLICAS:
            command = [sys.executable, __file__, "--replica", how, module.spec.target]
            process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment)
            processes[how].append(stack.enter_context(process))
            assert process.stdin and process.stdout
            process.stdin.write(msgspec.json.encode(module.signature) + b"\n")
            process.stdin.flush()
            seconds[how].append(float(process.stdout.readline()))
            totals[how].append(sum(pss_mb(each.pid) for each in processes[how]))
    return [
        (median(seconds[how]), (totals[how][-1] - totals[how][0]) / (REPLICAS - 1)) for how in ways
    ]


def report(what: str, ours: float, theirs: float, unit: str, against: str = "plain") -> None:
    print(f"{what:<28}{ours:8.1f} {unit}   {against} {theirs:8.1f} {unit}   x{ours / theirs:.2f}")


def large_model(path: str) -> None:
    start = time.perf_counter()
    module = module_of(path)
    first = time.perf_counter() - start
    cached, plain = interleaved(lambda: load(module), lambda: plain_session(path), rounds=7)
    report("load again in one process", cached * 1e3, plain * 1e3, "ms")
    (cached, cached_mb), (plain, plain_mb), (off, _) = start_replicas(
        module, "cached", "plain", "off"
    )
    report("load in a new replica", cached * 1e3, plain * 1e3, "ms")
    report("load in a new replica", cached * 1e3, off * 1e3, "ms", "cache off")
    report("fill an empty cache", first * 1e3, plain * 1e3, "ms")
    report("each extra replica, PSS", cached_mb, plain_mb, "MB")

    instance, session, inputs = load(module), plain_session(path), sample(module.signature)
    call = Call(tuple(module.signature.outputs))
    pairs = zip(instance.run(inputs, call).values(), session.run(None, inputs), strict=True)
    print(f"largest difference in results: {max(np.abs(a - b).max() for a, b in pairs)}")
    ours, theirs = interleaved(
        lambda: instance.run(inputs, call), lambda: session.run(None, inputs), rounds=100
    )
    report("a call", ours * 1e3, theirs * 1e3, "ms")


def trivial_model(folder: str) -> None:
    onnx.save(onnx.parser.parse_model(TRIVIAL), path := os.path.join(folder, "add.onnx"))
    chain = [module_of(path, f"m{i}", f"m{i - 1}.y" if i else "inputs.x") for i in range(8)]
    ours, theirs = interleaved(lambda: load(chain[0]), lambda: plain_session(path), rounds=100)
    report("trivial model: load", ours * 1e6, theirs * 1e6, "µs")

    one, eight, session = load(chain[0]), load(fuse(chain, ["m7.y"], folder)), plain_session(path)
    x, call, fused_call = np.ones((1, 16), np.float32), Call(("y",)), Call(("m7.y",))
    ours, fused, theirs = interleaved(
        lambda: one.run({"x": x}, call),
        lambda: eight.run({"inputs.x": x}, fused_call),
        lambda: session.run(["y"], {"x": x}),
        rounds=100,
        calls=50,
    )
    report("trivial model: a call", ours * 1e6, theirs * 1e6, "µs")
    report("eight of them, fused", fused * 1e6, ours * 8e6, "µs", "apart")


def main(arguments: list[str]) -> None:
    if arguments[:1] == ["--replica"]:
        replica(*arguments[1:])
        return
    path = resolve_file(arguments[0] if arguments else MINILM, os.getcwd())
    library()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["STAGEWISE_CACHE_DIR"] = folder
        large_model(path)
        trivial_model(folder)


if __name__ == "__main__":
    main(sys.argv[1:])
