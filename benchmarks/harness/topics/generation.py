"""SmolLM2-135M in `configs/chat`, against onnxruntime-genai and llama.cpp's server."""

import asyncio
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from time import perf_counter

import httpx
from peers.setups import Setup

from ..completions import AT_ONCE, Completions
from ..contest import Entrant
from ..environments import INSTALLERS
from ..processes import BenchError, Family, busy_seconds, cpu_seconds
from ..results import Results
from ..running import START_S, Running
from ..sections import FEW_ROUNDS, Bench, Section
from ..systems import SYSTEMS, Launch, System
from ..tables import caveats, measured, middle, spread, table
from ..targets import Verdict, rounds_of
from ..workloads import ROOT
from . import add_section

NAME = "generation"
EXPORTS = {"float32": "models/smollm2-fp32", "int4": "models/smollm2-int4"}
EXPORT_PYTHON = ROOT / ".venv/export/bin/python"
LLAMA = "llama.cpp=9222=cpu*"


def run(*command: object) -> None:
    try:
        subprocess.run([str(part) for part in command], check=True, stdout=sys.stderr)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BenchError(f"{error}; --only or --systems can leave this part out") from None


def make(*targets: str) -> None:
    run("make", "--silent", "-C", ROOT, *targets)


def write_export(folder: Path) -> dict[str, object]:
    make(".venv/export/.installed", EXPORTS[folder.name])
    return {"kind": NAME, "input": "prompt", "output": "text", "files": {}}


def install_llama(folder: Path) -> None:
    """The server, and the weights in its form. Q4_0 has the int4 export's blocks of 32."""
    if (folder / "int4.gguf").exists():
        return
    channel = ["--override-channels", "--channel=conda-forge"]
    run("micromamba", "create", "--quiet", "--yes", "--prefix", folder, *channel, LLAMA)
    make(".venv/export/.installed")
    run(EXPORT_PYTHON, ROOT / "benchmarks/peers/write_gguf.py", full := folder / "float32.gguf")
    run(folder / "bin/llama-quantize", "--pure", full, folder / "partial.gguf", "Q4_0")
    (folder / "partial.gguf").replace(folder / "int4.gguf")


class Completer(Running):
    """A server of completions. The workload's name is the precision."""

    def __init__(self, launch: Launch, command: list[object]) -> None:
        self.families = [Family(command, launch.variables, launch.folder / "output.log")]
        self.client = Completions(launch.port)

    async def ready(self) -> None:
        deadline = perf_counter() + START_S
        while self.families[0].root.poll() is None and perf_counter() < deadline:
            with suppress(httpx.HTTPError):
                await self.client.ask("One, two,", 4)
                return
            await asyncio.sleep(0.2)
        raise BenchError("it did not start")

    async def measure(self, load: str, turn: int) -> dict[str, float]:
        pids = [*self.pids(), os.getpid()]
        start, foreign = perf_counter(), busy_seconds() - cpu_seconds(pids)
        try:
            figures: dict[str, float] = await getattr(self.client, load)(turn)
        except* httpx.HTTPError as errors:
            raise BenchError(repr(errors.exceptions[0])) from None
        foreign = busy_seconds() - cpu_seconds(pids) - foreign
        figures["foreign_cores"] = max(foreign, 0) / (perf_counter() - start)
        # After every load, so that spinning threads take nothing from the next system.
        return figures | {"cpu_after_ms": await cpu_until_idle(self.pids())}


async def cpu_until_idle(pids: list[int]) -> float:
    """The milliseconds of CPU that these processes take from now until they rest."""
    first = last = cpu_seconds(pids)
    while True:
        await asyncio.sleep(0.1)
        if (now := cpu_seconds(pids)) - last < 0.005:
            return 1e3 * (now - first)
        last = now


def export_of(launch: Launch) -> Path:
    return ROOT / EXPORTS[launch.workload.folder.name]


def start_chat(launch: Launch) -> Running:
    launch.variables["CHAT_MODEL"] = str(export_of(launch))
    address = ["--host", "127.0.0.1", "--port", 0, "--rest-port", launch.port]
    config = ROOT / "configs/chat/pipeline.yaml"
    return Completer(launch, launch.module("stagewise", "serve", config, *address))


def start_genai(launch: Launch) -> Running:
    server = ROOT / "benchmarks/peers/genai_server.py"
    return Completer(launch, [EXPORT_PYTHON, "-P", server, export_of(launch), launch.port])


def start_llama(launch: Launch) -> Running:
    folder = launch.site.peers / "llama"
    flags = ["--model", folder / f"{launch.workload.folder.name}.gguf", "--offline", "--no-webui"]
    flags += ["--parallel", AT_ONCE, "--ctx-size", AT_ONCE * 1024]
    flags += ["--threads", len(os.sched_getaffinity(0)), "--host", "127.0.0.1"]
    server = os.environ.get("LLAMA_SERVER") or folder / "bin/llama-server"
    return Completer(launch, [server, *flags, "--port", launch.port])


def lacks_avx(server: Running) -> bool:
    """conda-forge builds llama.cpp for the oldest x86 CPUs, which makes it several times slower."""
    log = server.families[0].log.read_text(errors="replace")
    return "SSE3 = 1" in log and "AVX = 1" not in log


def is_handicapped(results: Results, system: str) -> bool:
    return any(rounds_of(results, NAME, system, "build", "lacks_avx"))


async def compare(bench: Bench, precision: str, entrants: list[Entrant]) -> None:
    slow = []
    for entrant in entrants:
        system = SYSTEMS[entrant.system]
        launch = Launch(bench.site, system, bench.workload(precision), entrant.setup)
        entrant.running = system.start(launch)
        with entrant.awake() as running:
            await running.ready()
            if lacks_avx(running):
                entrant.note("build", lacks_avx=1)
                slow.append(entrant)
    texts = {}
    # A lone reply is brief and varies much, so it gets more rounds.
    for turn in range(3 * bench.rounds):
        for load in ("alone", "loaded", "joining")[
            : 3 if turn < min(bench.rounds, FEW_ROUNDS) else 1
        ]:
            for entrant in entrants[:: -1 if turn % 2 else 1]:
                if entrant.running and (load == "alone" or entrant.system != "genai"):
                    with entrant.awake() as server:
                        assert isinstance(server, Completer)
                        entrant.note(f"{precision} {load}", **await server.measure(load, turn))
                        texts[entrant.system] = server.client.lone_texts
        # One round of it takes longer than three of the others.
        for entrant in slow:
            entrant.stop()
    if precision == "float32" and texts.keys() >= {"chat", "genai"}:
        for ours, theirs in zip(texts["chat"], texts["genai"], strict=False):
            if ours != theirs:
                raise BenchError(f"Stagewise wrote {ours!r}, and onnxruntime-genai {theirs!r}")


async def measure(bench: Bench, name: str, systems: list[str]) -> list[Entrant]:
    entrants = [Entrant(system, Setup(), []) for system in systems]
    for precision in EXPORTS:
        try:
            await compare(bench, precision, entrants)
        finally:
            for entrant in entrants:
                entrant.stop()
    return entrants


COLUMNS = [
    ("ms a token, alone", "alone", "token_ms", spread),
    ("Tokens/s, alone", "alone", "rate", middle),
    ("Tokens/s, 16 at once", "loaded", "rate", spread),
    ("First token alone, ms", "alone", "first_ms", middle),
    ("First token among 16, ms", "loaded", "first_ms", middle),
    ("Long prompt's first token, ms", "joining", "first_ms", middle),
    ("Longest gap meanwhile, ms", "joining", "longest_gap_ms", middle),
    ("CPU ms after a hang-up", "joining", "cpu_after_ms", middle),
]


def title_of(results: Results, system: str) -> str:
    return SYSTEMS[system].title + (" built without AVX" if is_handicapped(results, system) else "")


def render(results: Results) -> str:
    rows = [
        [
            f"{title_of(results, system)}, {precision}",
            *(
                show(rounds_of(results, NAME, system, f"{precision} {load}", figure))
                for _, load, figure, show in COLUMNS
            ),
        ]
        for precision in EXPORTS
        for system in measured(results, NAME)
    ]
    return table(["System", *(head for head, *_ in COLUMNS)], rows) + caveats(results, NAME)


def targets(results: Results) -> Iterator[Verdict]:
    entries = results.section(NAME)
    for precision, gain in (("float32", 4), ("int4", 2)):
        for measure, test, bound, figure, our_load, rival, their_load in [
            ("time a token alone / onnxruntime-genai's", "at most", 1.1,
             "token_ms", "alone", "genai", "alone"),
            ("tokens a second at 16 / onnxruntime-genai's at 1", "at least", gain,
             "rate", "loaded", "genai", "alone"),
            ("tokens a second at 16 / llama.cpp's", "at least", 1,
             "rate", "loaded", "llama", "loaded"),
        ]:  # fmt: skip
            ours = rounds_of(results, NAME, "chat", f"{precision} {our_load}", figure)
            theirs = rounds_of(results, NAME, rival, f"{precision} {their_load}", figure)
            # Passing such a build would show nothing.
            rounds = () if is_handicapped(results, rival) else zip(ours, theirs, strict=False)
            values = [a / b for a, b in rounds]
            together = not values or entries["chat"]["run"] == entries[rival]["run"]
            yield Verdict(f"generation, {precision}", measure, test, bound, values, together)


INSTALLERS["llama"] = install_llama
add_section(
    NAME,
    Section(measure, tuple(EXPORTS), ("chat", "genai", "llama")),
    render,
    targets=targets,
    systems={
        "chat": System("Stagewise", start_chat),
        "genai": System("onnxruntime-genai", start_genai),
        "llama": System("llama.cpp", start_llama, "llama"),
    },
    workloads=dict.fromkeys(EXPORTS, write_export),
)
