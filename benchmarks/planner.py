"""What the planner's passes are worth.

Run: python benchmarks/planner.py [fusion] [storage] [embed] [ocr]

Pipelines that are compared take turns, and each ratio is the median over the rounds, so that a
busy moment does not favour one of them.
"""

import argparse
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx

from stagewise.executor.config.loader import load_graph
from stagewise.executor.config.writer import format_pipeline
from stagewise.executor.engine.engine import Engine
from stagewise.executor.engine.inbox import call
from stagewise.tuning.load import Requests, apply_load, running, saturating_concurrency
from stagewise.tuning.search import Goal, Tuner

CONFIGS = Path(__file__).resolve().parents[1] / "configs"
WORDS = "the night train to the coast leaves at ten and it is usually full by the second stop"


def write_chain(folder: Path, length: int, size: int, **keys: object) -> Path:
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["" : 18]>
        add (float[1, {size}] x) => (float[1, {size}] y) <float w = {{1.0}}> {{ y = Add(x, w) }}"""
    )
    onnx.save(model, folder / f"add{size}.onnx")
    sources = ["inputs.x", *(f"m{number}.y" for number in range(length))]
    modules = {
        f"m{number}": {"onnx": f"add{size}.onnx", "inputs": {"x": sources[number]}, **keys}
        for number in range(length)
    }
    path = folder / f"chain{length}x{size}.yaml"
    path.write_text(format_pipeline({"modules": modules, "outputs": {"y": sources[-1]}}))
    return path


def check_chain(engine: Engine, x: np.ndarray, length: int) -> None:
    request = engine.version.checker.request({"x": x})
    outcome = call(lambda: engine.outcome(engine.submit(request)))
    np.testing.assert_array_equal(outcome.result()["y"], x + length)


def in_turns(
    first: Callable[[], float], second: Callable[[], float], rounds: int
) -> tuple[float, float, str]:
    """The two medians, and the first over the second."""
    pairs = [
        (first(), second()) if number % 2 else (second(), first())[::-1] for number in range(rounds)
    ]
    ratios = [one / other for one, other in pairs]
    ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    return *map(statistics.median, zip(*pairs, strict=True)), ratio


def fusion(folder: Path, args: argparse.Namespace) -> None:
    x = np.zeros((1, 16), np.float32)

    def p50_us(engine: Engine) -> float:
        return apply_load(engine, [{"x": x}], 1, args.seconds / 10).latency_s(50) * 1e6

    with running(write_chain(folder, 1, 16)) as one:
        for optimize, label in ((True, "target: at most 1.2"), (False, "with no passes")):
            with running(write_chain(folder, 8, 16), optimize=optimize) as eight:
                check_chain(eight, x, 8)
                long, short, ratio = in_turns(
                    partial(p50_us, eight), partial(p50_us, one), 3 * args.rounds
                )
            print(f"eight models {long:.0f} us, one {short:.0f} us: {ratio}, {label}")


def storage(folder: Path, args: argparse.Namespace) -> None:
    x = np.zeros((1, 1 << 20), np.float32)
    path = write_chain(folder, 8, x.size, worker={})
    for concurrency in (1, 4):
        groups, megabytes = [], []
        for optimize in (True, False):
            with running(path, optimize=optimize) as engine:
                check_chain(engine, x, 8)
                apply_load(engine, [{"x": x}], concurrency, args.seconds / 2)
                groups.append(len(set(engine.plan.storage.values())))
                megabytes.append(call(engine.stats)["memory"]["managed_bytes"] / 2**20)
        print(
            f"eight processes, 4 MB, {concurrency} in flight: {groups[0]} storage groups and "
            f"{megabytes[0]:.0f} MB, unplanned {groups[1]} and {megabytes[1]:.0f} MB: "
            f"{megabytes[0] / megabytes[1]:.2f}, target: at most 4 groups and 0.5"
        )


def against_tune(
    config: Path, requests: Requests, seconds: float, folder: Path, args: argparse.Namespace
) -> None:
    """The search's best is measured afresh, since the highest of noisy figures is too high."""
    output = folder / "tuned.yaml"
    tuner = Tuner(config, load_graph(config), output, replace_workers=False)
    goal = Goal(seconds, args.trials)
    best = tuner.tune(requests, goal, lambda trial: print(f"  {trial}", file=sys.stderr))

    def meter(engine: Engine) -> Callable[[], float]:
        alone = apply_load(engine, requests, 1, seconds / 10)
        concurrency = saturating_concurrency(engine, alone, seconds)
        return lambda: apply_load(engine, requests, concurrency, seconds).throughput

    with running(config) as planned, running(output) as tuned:
        ours, theirs, ratio = in_turns(meter(planned), meter(tuned), args.rounds)
    print(
        f"{config.parent.name}: the planner's placement {ours:.2f} requests a second, tune's best "
        f"{theirs:.2f} ({', '.join(map(str, best.placement))}): {ratio}, target: at least 0.9"
    )


def embed(folder: Path, args: argparse.Namespace) -> None:
    rng = random.Random(0)
    sentences = (" ".join(rng.choices(WORDS.split(), k=rng.randint(8, 30))) for _ in range(500))
    requests = [{"text": np.array([sentence], object)} for sentence in sentences]
    against_tune(CONFIGS / "embed" / "pipeline.yaml", requests, args.seconds, folder, args)


def ocr(folder: Path, args: argparse.Namespace) -> None:
    if (package := find_spec("rapidocr")) and package.origin:
        os.environ.setdefault("OCR_MODELS", str(Path(package.origin).with_name("models")))
    page = np.array((CONFIGS / "ocr" / "sample.png").read_bytes(), object)
    config = CONFIGS / "ocr" / "pipeline.yaml"
    against_tune(config, [{"image": page}], 2 * args.seconds, folder, args)


BENCHMARKS = {function.__name__: function for function in (fusion, storage, embed, ocr)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--seconds", type=float, default=2.0, help="for each measurement")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--trials", type=int, default=7, help="placements for tune to try")
    args = parser.parse_args()
    if unknown := set(args.names) - set(BENCHMARKS):
        parser.error(f"there is no benchmark {', '.join(unknown)}")
    for name in args.names or BENCHMARKS:
        began = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            BENCHMARKS[name](Path(folder), args)
        print(f"  {name} took {time.monotonic() - began:.0f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
