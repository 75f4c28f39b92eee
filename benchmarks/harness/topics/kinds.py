"""The kinds that need an extra, each against a direct call of its runtime, on ResNet-18."""

import json
import os
import subprocess
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from ..candidates import PLAIN
from ..contest import Entrant
from ..processes import BenchError
from ..results import Results
from ..sections import Bench, Section
from ..tables import caveats, spread, table
from ..targets import Verdict, rounds_of
from ..workloads import ROOT
from . import add_section

TITLES = {
    "torch": "`torch`, exported",
    "torchscript": "`torch`, TorchScript",
    "openvino": "`openvino`",
    "tvm": "`tvm`",
}
SIDES = {"queued": "a queued call", "alone": "a lone call"}
COLUMNS = SIDES | {"bare": "floor: a lone call to a bare second process"}
# The direct calls get what a worker with one thread has.
VARIABLES = {
    "OMP_NUM_THREADS": "1",
    "TVM_BIND_THREADS": "0",
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
}


def run_script(step: str, folder: Path, *arguments: object) -> bytes:
    python, script = ROOT / ".venv/torch/bin/python", ROOT / "benchmarks/resnet_kinds.py"
    if not python.exists():
        raise BenchError("the section `kinds` needs the environment that `make bench` installs")
    variables = os.environ | VARIABLES | {"STAGEWISE_CACHE_DIR": str(folder / "cache")}
    command = [python, script, step, folder, *map(str, arguments)]
    ended = subprocess.run(command, stdout=subprocess.PIPE, env=variables)
    if ended.returncode:
        raise BenchError(f"{script.name} {step} failed")
    return ended.stdout


def write(folder: Path) -> dict[str, Any]:
    run_script("build", folder)
    return {}


async def measure(bench: Bench, name: str, systems: list[str]) -> list[Entrant]:
    printed = run_script("measure", bench.site.scratch / "resnet18", bench.rounds, bench.seconds)
    return [Entrant("api", PLAIN, [], json.loads(printed))]


def against_direct(results: Results, name: str, side: str) -> list[float]:
    ours, direct = (rounds_of(results, "kinds", "api", name, each) for each in (side, "direct"))
    return [a / b for a, b in zip(ours, direct, strict=True)]


def show(results: Results) -> str:
    head = [
        "Kind",
        "Direct call, ms",
        *(f"{text.capitalize()} / direct" for text in COLUMNS.values()),
    ]
    rows = [
        [title, spread(direct), *(spread(against_direct(results, name, side)) for side in COLUMNS)]
        for name, title in TITLES.items()
        if (direct := rounds_of(results, "kinds", "api", name, "direct"))
    ]
    return table(head, rows) + caveats(results, "kinds")


def targets(results: Results) -> Iterator[Verdict]:
    for (name, title), (side, text) in product(TITLES.items(), SIDES.items()):
        values = against_direct(results, name, side)
        yield Verdict(f"ResNet-18, {title}", f"{text} / a direct call", "at most", 1.05, values)


add_section(
    "kinds",
    Section(measure, ("resnet18",), ("api",)),
    show,
    targets=targets,
    workloads={"resnet18": write},
)
