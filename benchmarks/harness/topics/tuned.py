"""The embed and OCR examples after `stagewise tune --tolerance`, on requests that it never saw."""

import json
import os
import random
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from peers.setups import Setup
from peers.workload import Array, Workload, WrongAnswer

from .. import protocols
from ..contest import Contest, Entrant
from ..processes import BenchError
from ..results import Results
from ..rewritten import write_converted
from ..running import Running
from ..sections import FEW_ROUNDS, Bench, Section
from ..systems import SYSTEMS, Launch, System, start_http_batches
from ..tables import COSTS, SPEED, by_system
from ..targets import PEERS, RATE, Verdict, ratios
from ..workloads import PAGES, WORDS, pipeline_file
from . import add_section

TOLERANCE = 0.02
SAMPLE_SENTENCES, SAMPLE_PAGES = 128, 12
TUNED = "tuned.yaml"
# The two peers that are fastest in float32.
CONVERTED = {f"{peer}-converted": peer for peer in ("triton", "mosec")}
FLOOR = "tuned-batches"
# Padding costs the converted model little, so batches pay.
BATCHED = Setup(instances=2, batch=4)


@dataclass(frozen=True)
class Chosen(Setup):
    """In place of a set-up: what `tune` reported."""

    report: str = ""

    def __str__(self) -> str:
        return self.report


class WithinTolerance(Workload):
    def check(self, given: Array, right: Array) -> None:
        # An answer is one row of unit length.
        if given.shape != right.shape or not np.linalg.norm(given - right) <= TOLERANCE:
            raise WrongAnswer(f"an embedding is further than {TOLERANCE} from the right one")


def stagewise(workload: Workload, *arguments: object, requests: list[dict[str, object]]) -> str:
    variables = {
        "STAGEWISE_CACHE_DIR": str(workload.folder / "cache"),
        "OCR_MODELS": workload.files.get("models", ""),
        "HF_HUB_OFFLINE": "1",
    }
    command = [sys.executable, "-m", "stagewise", *map(str, arguments), "--jsonl", "-"]
    lines, env = "\n".join(map(json.dumps, requests)), os.environ | variables
    done = subprocess.run(command, input=lines, env=env, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise BenchError(f"`stagewise {arguments[0]}` failed")
    return done.stdout


def tune(workload: Workload, samples: list[dict[str, object]], trials: int) -> Chosen:
    flags = ["-o", workload.folder / TUNED, "--tolerance", TOLERANCE, "--trials", trials]
    source = pipeline_file(workload.folder)
    said = stagewise(workload, "tune", source, *flags, "--seconds", 1, requests=samples)
    return Chosen(report="; ".join(line[2:] for line in said.splitlines() if line[:2] == "- "))


async def play(
    bench: Bench, workload: Workload, systems: list[str], chosen: Chosen, rounds: int
) -> list[Entrant]:
    entrants = bench.entrants(systems, workload.kind, bench.usual_turns(workload)[-1:])
    for entrant in entrants:
        if entrant.system in CONVERTED:
            entrant.setup = BATCHED
    async with Contest(bench.site, workload, entrants) as contest:
        for entrant in contest.standing():
            # OpenVINO prepares its kernels for each shape that it meets, and there are hundreds.
            turns = 30 if entrant.system in (*CONVERTED, "tuned", FLOOR) else 2
            with entrant.awake() as running:
                await running.turn(workload.concurrency, turns * bench.seconds)
        await contest.play(rounds)
    for entrant in entrants:
        if entrant.system in ("tuned", "tuned-api"):
            entrant.setup = chosen
    return entrants


async def embed(bench: Bench, section: str, systems: list[str]) -> list[Entrant]:
    workload, rng = bench.workload("embed"), random.Random(1)
    texts = (rng.choices(WORDS.split(), k=rng.randint(8, 30)) for _ in range(SAMPLE_SENTENCES))
    chosen = tune(workload, [{"text": [" ".join(words)]} for words in texts], trials=3)
    write_converted(workload.folder / TUNED, workload.folder)
    return await play(bench, workload, systems, chosen, bench.rounds)


async def ocr(bench: Bench, section: str, systems: list[str]) -> list[Entrant]:
    from support.pages import draw_page

    workload = bench.workload("ocr")
    paths = [workload.folder / f"page{seed}.png" for seed in range(PAGES + SAMPLE_PAGES)]
    for seed, path in enumerate(paths[PAGES:], PAGES):
        path.write_bytes(draw_page(seed).png)
    pages: list[dict[str, object]] = [{"image": {"file": str(path)}} for path in paths]
    chosen = tune(workload, pages[PAGES:], trials=1)

    def read(path: Path) -> list[object]:
        results = stagewise(workload, "run", path, requests=pages[:PAGES])
        return [json.loads(line)["text"] for line in results.splitlines()]

    if read(workload.folder / TUNED) != read(pipeline_file(workload.folder)):
        raise BenchError(f"with {chosen}, the text of a page that `tune` never saw has changed")
    return await play(bench, workload, systems, chosen, min(bench.rounds, FEW_ROUNDS))


def start_tuned(launch: Launch) -> Running:
    launch.workload = WithinTolerance(launch.workload.folder)
    arguments = [launch.workload.folder / TUNED, "--host", "127.0.0.1", "--port", launch.port]
    return launch.server(launch.module("stagewise", "serve", *arguments), protocols.OPEN_INFERENCE)


def start_tuned_api(launch: Launch) -> Running:
    return launch.library(launch.module("peers.stagewise_api", launch.workload.folder / TUNED))


def start_converted(peer: str, launch: Launch) -> Running:
    launch.workload = WithinTolerance(launch.workload.folder)
    launch.variables["BENCH_CONVERTED"] = str(launch.workload.folder)
    return SYSTEMS[peer].start(launch)


def start_floor(launch: Launch) -> Running:
    launch.workload = WithinTolerance(launch.workload.folder)
    return start_http_batches(launch, launch.workload.folder / TUNED)


def table(section: str, system: str, columns: list[tuple[str, str, str]], results: Results) -> str:
    text = by_system(section, columns[:1], columns[1:], results)
    if entry := results.section(section).get(system):
        text += f"\n\n`tune` chose {entry['setups']['loaded']}."
    return text


def embed_targets(results: Results) -> Iterator[Verdict]:
    sides = ratios(results, "tuned-embed", "tuned", PEERS, RATE)
    yield Verdict(
        "embed, after `tune`", "throughput / best peer's in float32", "at least", 2, *sides
    )


def ocr_targets(results: Results) -> Iterator[Verdict]:
    sides = ratios(results, "tuned-ocr", "tuned-api", ("rapidocr",), RATE)
    yield Verdict("OCR, after `tune`", "pages a second / RapidOCR's", "at least", 1.5, *sides)


add_section(
    "tuned-embed",
    Section(embed, ("embed",), (FLOOR, *CONVERTED, "tuned", *PEERS)),
    partial(table, "tuned-embed", "tuned", [SPEED[1], *COSTS[:2]]),
    targets=embed_targets,
    systems={
        "tuned": System("Stagewise, after `tune`", start_tuned),
        FLOOR: System(SYSTEMS["http-batches"].title, start_floor),
        **{
            name: System(
                f"{SYSTEMS[peer].title}, with the converted model",
                partial(start_converted, peer),
                SYSTEMS[peer].environment,
            )
            for name, peer in CONVERTED.items()
        },
    },
)
add_section(
    "tuned-ocr",
    Section(ocr, ("ocr",), ("tuned-api", "rapidocr")),
    partial(table, "tuned-ocr", "tuned-api", [("Pages a second", "loaded", "rate")]),
    targets=ocr_targets,
    systems={"tuned-api": System("Stagewise, Python API, after `tune`", start_tuned_api)},
)
