"""What the compile cache and fusion save, against plain ONNX Runtime in the same run.

    python benchmarks/compile_cache.py [MODEL]

MODEL takes int64 [1, 16] inputs, and is all-MiniLM-L6-v2 by default. Memory needs Linux.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnx

from stagewise.backends import Call, Instance, ModuleSpec, Resources, Signature, resolve_file
from stagewise.executor.backends.fusion import fuse
from stagewise.executor.backends.onnx.runtime import library
from stagewise.executor.backends.registry import find_backend
from stagewise.scheduler.graph import Module

MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
REPLICAS = 3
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
    """Serves one request, then waits to be measured."""
    if how == "plain":
        session = plain_session(path)
        session.run(None, {port.name: np.ones((1, 16), np.int64) for port in session.get_inputs()})
    else:
        module = module_of(path)
        instance = load(module)
        instance.run(sample(module.signature), Call(tuple(module.signature.outputs)))
    print("ready", flush=True)
    sys.stdin.read()


def pss_mb(pid: int) -> float:
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Pss:")) / 1024


def extra_replica_mb(how: str, path: str) -> float:
    command = [sys.executable, __file__, "--replica", how, path]
    processes, totals = [], []
    try:
        for _ in range(REPLICAS):
            process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            processes.append(process)
            assert process.stdout and process.stdout.readline(), "the replica did not start"
            totals.append(sum(pss_mb(each.pid) for each in processes))
    finally:
        for process in processes:
            process.communicate()
    return (totals[-1] - totals[0]) / (REPLICAS - 1)


def report(what: str, ours: float, theirs: float, unit: str, against: str = "plain") -> None:
    print(f"{what:<28}{ours:8.1f} {unit}   {against} {theirs:8.1f} {unit}   x{ours / theirs:.2f}")


def large_model(path: str) -> None:
    start = time.perf_counter()
    module = module_of(path)
    first = time.perf_counter() - start
    cached, plain = interleaved(lambda: load(module), lambda: plain_session(path), rounds=7)
    report("first start, empty cache", first * 1e3, plain * 1e3, "ms")
    report("load, cached", cached * 1e3, plain * 1e3, "ms")
    if sys.platform == "linux":
        sizes = [extra_replica_mb(how, path) for how in ("cached", "plain")]
        report("each extra replica, PSS", sizes[0], sizes[1], "MB")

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
