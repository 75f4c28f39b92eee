"""The sections of the comparison: who takes part in each, and what is measured."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Collection, Iterable
from dataclasses import dataclass, field

from peers.workload import Workload

from .candidates import CANDIDATES, TWO_INSTANCES
from .contest import Contest, Entrant, Turn
from .processes import pss_mb
from .results import Figures, Results
from .running import Server
from .systems import SYSTEMS, Site

STAGE_COUNTS = (1, 2, 4, 8, 16)
CLIENT_COUNTS = (1, 4, 16, 64, 256)
DEEP = 256
# Some rounds are long, and their figures steady.
FEW_ROUNDS = 3


@dataclass
class Bench:
    site: Site
    results: Results
    systems: Collection[str]
    rounds: int
    seconds: float
    failures: list[str] = field(default_factory=list)

    def workload(self, name: str) -> Workload:
        return Workload(self.site.scratch / name)

    def entrants(self, systems: Iterable[str], workload: str, turns: list[Turn]) -> list[Entrant]:
        """A system enters twice if its best set-up for a lone request is not its best for many."""
        entrants: dict[object, Entrant] = {}
        for system in systems:
            for turn in turns:
                # The floors of batches have no meaning for a lone request.
                if (alone := turn.concurrency == 1) and "batches" in system:
                    continue
                setup = self.results.best_setup(system, workload, alone=alone)
                entrants.setdefault((system, setup), Entrant(system, setup, [])).turns.append(turn)
        return list(entrants.values())

    def usual_turns(self, workload: Workload) -> list[Turn]:
        loaded = Turn("loaded", workload.concurrency, self.seconds)
        alone = Turn("alone", 1, self.seconds / 2)
        return [loaded] if workload.kind in ("ocr", "sessions") else [alone, loaded]

    def record(self, section: str, entrants: list[Entrant]) -> None:
        for system in dict.fromkeys(entrant.system for entrant in entrants):
            own = [entrant for entrant in entrants if entrant.system == system]
            figures: Figures = {}
            if any(entrant.failed for entrant in own):
                self.failures.append(f"{system} in {section}")
            else:
                figures = {
                    label: each for entrant in own for label, each in entrant.figures.items()
                }
            setups = {turn.label: str(entrant.setup) for entrant in own for turn in entrant.turns}
            client = "grpcio" if self.site.stock_client else "lean"
            self.results.record(section, system, figures, setups, client)


async def head_to_head(bench: Bench, section: str, systems: list[str]) -> list[Entrant]:
    (name,) = SECTIONS[section].workloads
    workload = bench.workload(name)
    entrants = bench.entrants(systems, name, bench.usual_turns(workload))
    async with Contest(bench.site, workload, entrants) as contest:
        await contest.play(min(bench.rounds, FEW_ROUNDS) if name == "ocr" else bench.rounds)
        await contest.watch_idle(4 * bench.seconds)
    return entrants


async def memory(bench: Bench, name: str, systems: list[str]) -> list[Entrant]:
    """Each system by itself, since two would share their libraries' pages."""
    workload = bench.workload("embed")
    entrants = bench.entrants(systems, "embed", bench.usual_turns(workload)[1:])
    for entrant in entrants:
        if entrant.system in CANDIDATES:
            entrant.setup = TWO_INSTANCES
        async with Contest(bench.site, workload, [entrant]) as contest:
            for _ in range(min(bench.rounds, FEW_ROUNDS)):
                await contest.play(1)
                if entrant.running:
                    entrant.note("loaded", pss_mb=pss_mb(entrant.running.pids()))
    return entrants


async def overload(bench: Bench, name: str, systems: list[str]) -> list[Entrant]:
    entrants = []
    for workload in map(bench.workload, ("hop", "embed")):
        label = workload.folder.name
        depths = [Turn(f"{label} {depth}", depth, bench.seconds) for depth in (16, DEEP)]
        entrants += (own := bench.entrants(systems, label, depths))
        async with Contest(bench.site, workload, own) as contest:
            for _ in range(min(bench.rounds, FEW_ROUNDS)):
                await contest.play(1)
                for entrant in contest.standing():
                    peak = max(entrant.figures[turn.label]["rate"][-1] for turn in depths)
                    with entrant.awake() as server:
                        assert isinstance(server, Server)
                        flood = await server.client.open_loop(2 * peak, 2 * bench.seconds)
                        entrant.note(label, peak=peak, **vars(flood))
    return entrants


async def stages(bench: Bench, name: str, systems: list[str]) -> list[Entrant]:
    entrants = []
    for length in STAGE_COUNTS:
        workload = bench.workload(f"chain{length}")
        turn = Turn(str(length), workload.concurrency, bench.seconds / 2)
        entrants += (own := bench.entrants(systems, "hop", [turn]))
        async with Contest(bench.site, workload, own) as contest:
            await contest.play(min(bench.rounds, FEW_ROUNDS))
    return entrants


async def clients(bench: Bench, name: str, systems: list[str]) -> list[Entrant]:
    turns = [Turn(str(number), number, bench.seconds / 2, apart=True) for number in CLIENT_COUNTS]
    entrants = bench.entrants(systems, "hop", turns)
    async with Contest(bench.site, bench.workload("hop"), entrants) as contest:
        await contest.play(min(bench.rounds, FEW_ROUNDS))
    return entrants


async def dispatcher(bench: Bench, name: str, systems: list[str]) -> list[Entrant]:
    entrants = bench.entrants(systems, "hop", [Turn("deep", DEEP, bench.seconds)])
    async with Contest(bench.site, bench.workload("hop"), entrants) as contest:
        await contest.play(min(bench.rounds, FEW_ROUNDS))
    return entrants


@dataclass(frozen=True)
class Section:
    measure: Callable[[Bench, str, list[str]], Awaitable[list[Entrant]]]
    workloads: tuple[str, ...]
    systems: tuple[str, ...]


# Those that a target compares are neighbours, since the machine drifts between turns.
SERVERS = ("split", "stream", "stagewise", "triton", "mosec", "ray-serve")
FRONTS = ("triton", "rest", "triton-rest")
LIBRARIES = ("api", "api-split", "ray-graph", "plain")
EMBED_FLOORS = ("http-batches", "http-batches-direct")
EMBED_LIBRARIES = ("api", "ray-graph", "plain", "batches")
SECTIONS = {
    "hop": Section(head_to_head, ("hop",), (*SERVERS, "echo", *LIBRARIES)),
    "big": Section(head_to_head, ("big",), (*SERVERS, "echo", *LIBRARIES)),
    "embed": Section(
        head_to_head,
        ("embed",),
        (*SERVERS[:-1], "rest", *EMBED_FLOORS, "ray-serve", "infinity", *EMBED_LIBRARIES),
    ),
    "ocr": Section(head_to_head, ("ocr",), ("api", "rapidocr")),
    "streams": Section(head_to_head, ("streams",), ("split", "stagewise", "chunks", *FRONTS)),
    "sessions": Section(head_to_head, ("sessions",), ("stagewise", "stream", *FRONTS)),
    "memory": Section(memory, ("embed",), ("stagewise", "triton", "mosec")),
    "overload": Section(overload, ("hop", "embed"), ("stagewise",)),
    "stages": Section(
        stages, tuple(f"chain{n}" for n in STAGE_COUNTS), ("stagewise", "split", "triton")
    ),
    "clients": Section(clients, ("hop",), ("stagewise", "stream", "triton")),
    "dispatcher": Section(
        dispatcher, ("hop",), ("stagewise", "split", "stream", "stream-split", "api", "api-split")
    ),
}


async def run_sections(bench: Bench, names: Iterable[str], done: Callable[[str], None]) -> None:
    for name in names:
        if systems := [each for each in SECTIONS[name].systems if each in bench.systems]:
            start = asyncio.get_running_loop().time()
            bench.record(name, await SECTIONS[name].measure(bench, name, systems))
            print(f"{name} took {asyncio.get_running_loop().time() - start:.0f} s", file=sys.stderr)
            done(name)


async def tune(bench: Bench, names: Collection[str]) -> None:
    """Each peer's candidates take turns against each other."""
    names = {workload for name in names for workload in SECTIONS[name].workloads}
    for system, by_workload in CANDIDATES.items():
        for name, candidates in by_workload.items():
            is_peer = not SYSTEMS[system].title.startswith("Floor")
            if not (is_peer and system in bench.systems and name in names):
                continue
            workload = bench.workload(name)
            turns = bench.usual_turns(workload)
            entrants = [Entrant(system, setup, turns) for setup in candidates.all()]
            async with Contest(bench.site, workload, entrants) as contest:
                await contest.play(1 if name == "ocr" else min(bench.rounds, FEW_ROUNDS))
            bench.failures += [f"{system} ({each.setup})" for each in entrants if each.failed]
            trials = {str(each.setup): each.figures for each in entrants if not each.failed}
            bench.results.record_trials(system, name, trials)
            print(f"tuned {system} on {name}", file=sys.stderr)
