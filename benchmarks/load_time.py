"""How loading time grows from 200 modules to 2,000. Linear growth is a ratio of 10.

Run: python benchmarks/load_time.py
"""

import tempfile
import time
from contextlib import nullcontext, suppress
from pathlib import Path

from stagewise import ConfigError
from stagewise.executor.config.loader import load_graph

SIZES = (200, 2000)
ROUNDS = 5
# The mode, and what each module's input is bound to.
CASES = {
    "chain, serial": ("serial", "m{previous}.y"),
    "chain, parallel": ("parallel", "m{previous}.y"),
    "every binding mistyped": ("serial", "n{previous}.y"),
}


def write_chain(folder: Path, size: int, mode: str, source: str) -> Path:
    """Every module has its own `args`, so each must be inspected."""
    lines = [f"mode: {mode}", "modules:"]
    for index in reversed(range(size)):
        lines += [
            f"  m{index}:",
            "    python: stages.py:add",
            f"    args: {{amount: {index}}}",
            f"    inputs: {{x: {source.format(previous=index - 1) if index else 'inputs.x'}}}",
            "    outputs: {y: {dtype: float32, shape: [n]}}",
        ]
    path = folder / f"chain{size}.yaml"
    path.write_text("\n".join([*lines, f"outputs: [m{size - 1}.y]"]))
    return path


def seconds_to_load(path: Path, *, fails: bool) -> float:
    start = time.perf_counter()
    with suppress(ConfigError) if fails else nullcontext():
        load_graph(path)
    return time.perf_counter() - start


def main() -> None:
    print(f"{'best of ' + str(ROUNDS):24}{SIZES[0]:>10}{SIZES[1]:>10}{'ratio':>8}")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "stages.py").write_text("def add(x, amount):\n    return x + amount\n")
        for case, (mode, source) in CASES.items():
            paths = [write_chain(folder, size, mode, source) for size in SIZES]
            fails = not source.startswith("m")
            # Sizes take turns, so that a busy moment costs both alike.
            rounds = [[seconds_to_load(path, fails=fails) for path in paths] for _ in range(ROUNDS)]
            small, large = map(min, zip(*rounds, strict=True))
            print(f"{case:24}{small * 1e3:7.0f} ms{large * 1e3:7.0f} ms{large / small:8.1f}")


if __name__ == "__main__":
    main()
