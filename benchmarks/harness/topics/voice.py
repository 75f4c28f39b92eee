"""How soon `configs/voice` begins to speak, over gRPC, and what it still does after a hang-up."""

import asyncio
import re
import runpy
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from time import perf_counter
from typing import Any

from peers.setups import Setup

import stagewise

from ..contest import Entrant
from ..processes import BenchError, Family
from ..results import Results
from ..running import START_S, Running
from ..sections import Bench, Section
from ..systems import SYSTEMS, Launch, System
from ..tables import caveats, middle, table
from ..targets import Verdict, rounds_of
from ..workloads import ROOT
from . import add_section
from .generation import EXPORTS, cpu_until_idle, make

NAME = "voice"
FOLDER = ROOT / "configs/voice"
QUESTIONS = [
    "Why is the sky blue?",
    "Tell me about the moon.",
    "How do I make tea?",
    "Tell me a short story.",
    "What is a computer?",
]
LEAST_SENTENCES = 4


def write_questions(folder: Path) -> dict[str, Any]:
    make(EXPORTS["float32"])
    for number, clip in enumerate(runpy.run_path(str(FOLDER / "demo.py"))["say"](*QUESTIONS)):
        (folder / f"{number}.wav").write_bytes(clip)
    # Fetches Whisper while there is a network.
    stagewise.Pipeline(FOLDER / "whisper.yaml", mode="serial").stop()
    return {"kind": NAME, "input": "audio", "output": "audio", "files": {}}


class Assistant(Running):
    def __init__(self, launch: Launch) -> None:
        launch.variables["CHAT_MODEL"] = str(ROOT / EXPORTS["float32"])
        address = ["--host", "127.0.0.1", "--port", launch.port]
        command = launch.module("stagewise", "serve", FOLDER / "pipeline.yaml", *address)
        self.families = [Family(command, launch.variables, launch.folder / "output.log")]
        self._target, self._clips = f"127.0.0.1:{launch.port}", launch.workload.folder

    async def ready(self) -> None:
        deadline = perf_counter() + START_S
        while self.families[0].root.poll() is None and perf_counter() < deadline:
            with suppress(BenchError):
                self.ask(len(QUESTIONS) - 1, hang_up=True)
                return
            await asyncio.sleep(0.2)
        raise BenchError("it did not start")

    def ask(self, number: int, *, hang_up: bool = False) -> dict[str, float]:
        """One question in a new session. `hang_up` leaves at the first sound."""
        request = {"audio": (self._clips / f"{number}.wav").read_bytes()}
        text, times, sound_s, heard_s = "", [], 0.0, 0.0
        try:
            with stagewise.Client(self._target) as client, client.pipeline(NAME).session() as call:
                start = perf_counter()
                with closing(call.stream(request)) as chunks:
                    for chunk in chunks:
                        heard_s = perf_counter() - start if "question" in chunk else heard_s
                        text += chunk["sentence"].item() if "sentence" in chunk else ""
                        if "audio" in chunk:
                            times.append(perf_counter() - start)
                            sound_s += len(chunk["audio"]) / chunk["sample_rate"]
                            if hang_up:
                                break
        except stagewise.StagewiseError as error:
            raise BenchError(str(error)) from None
        return {
            "sentences": len(re.findall(r"[^\d\s][.!?]\W*(?:\s|$)", text)),
            "heard_s": heard_s,
            "first_s": times[0],
            "whole_s": times[-1],
            "sound_s": sound_s,
        }


async def measure(bench: Bench, name: str, systems: list[str]) -> list[Entrant]:
    entrant, system = Entrant(NAME, Setup(), []), SYSTEMS[NAME]
    entrant.running = system.start(Launch(bench.site, system, bench.workload(NAME), entrant.setup))
    try:
        with entrant.awake() as assistant:
            assert isinstance(assistant, Assistant)
            await assistant.ready()
            await cpu_until_idle(pids := assistant.pids())
            numbers = range(len(QUESTIONS))[: bench.rounds]
            for number in numbers:
                entrant.note("asked", **assistant.ask(number))
            assistant.ask(0, hang_up=True)
            entrant.note("hung up", cpu_ms=await cpu_until_idle(pids))
    finally:
        entrant.stop()
    return [entrant]


def replies(results: Results, *figures: str) -> Iterator[tuple[float, ...]]:
    return zip(*(rounds_of(results, NAME, NAME, "asked", each) for each in figures), strict=True)


def render(results: Results) -> str:
    figures = replies(results, "sentences", "heard_s", "first_s", "whole_s", "sound_s")
    rows = [
        [question, f"{sentences:.0f}", *(middle([each]) for each in seconds)]
        for question, (sentences, *seconds) in zip(QUESTIONS, figures, strict=False)
    ]
    head = ["Question", "Sentences", "Transcript, s", "First sound, s", "Last sound, s"]
    text = table([*head, "Length of the speech, s"], rows)
    if spent := middle(rounds_of(results, NAME, NAME, "hung up", "cpu_ms")):
        text += f"\n\nAfter a hang-up at the first sound, the server used {spent} ms more of CPU."
    return text + caveats(results, NAME)


def targets(results: Results) -> Iterator[Verdict]:
    figures = replies(results, "sentences", "first_s", "whole_s")
    shares = [first / whole for sentences, first, whole in figures if sentences >= LEAST_SENTENCES]
    workload = f"voice, the worst reply of {LEAST_SENTENCES} sentences or more"
    yield Verdict(workload, "time to the first sound / last", "at most", 0.333, sorted(shares)[-1:])


add_section(
    NAME,
    Section(measure, (NAME,), (NAME,)),
    render,
    targets=targets,
    systems={NAME: System("Stagewise", Assistant)},
    workloads={NAME: write_questions},
)
