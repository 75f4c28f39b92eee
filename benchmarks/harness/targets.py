"""The targets, each worked out from the rounds in the results."""

import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from statistics import median

from .results import Results

PEERS = ("triton", "mosec", "ray-serve", "ray-graph", "infinity")
TESTS: dict[str, Callable[[float, float], bool]] = {
    "at most": operator.le,
    "at least": operator.ge,
    "under": operator.lt,
}
P50, RATE, PSS = ("alone", "p50_ms"), ("loaded", "rate"), ("loaded", "pss_mb")


@dataclass(frozen=True)
class Verdict:
    workload: str
    measure: str
    test: str
    bound: float
    # One for each round; none if a side has not been measured.
    values: list[float]
    # False if the two sides come from different runs.
    interleaved: bool = True

    @property
    def is_met(self) -> bool:
        return TESTS[self.test](median(self.values), self.bound)


def rounds_of(results: Results, section: str, system: str, turn: str, measure: str) -> list[float]:
    figures = results.section(section).get(system, {}).get("figures", {})
    return list(figures.get(turn, {}).get(measure, []))


def ratios(
    results: Results,
    section: str,
    ours: str | tuple[str, ...],
    rivals: tuple[str, ...],
    key: tuple[str, str],
) -> tuple[list[float], bool]:
    """Round by round, the best of ours against the best rival. All must have been measured."""
    sides = (ours,) if isinstance(ours, str) else ours, rivals
    rounds = {name: rounds_of(results, section, name, *key) for side in sides for name in side}
    if not all(rounds.values()):
        return [], True
    pick = max if key == RATE else min
    ours, best = (pick(side, key=lambda name: median(rounds[name])) for side in sides)
    own = rounds[ours]
    entries = results.section(section)
    if entries[ours]["run"] != entries[best]["run"]:
        return [value / median(rounds[best]) for value in own], False
    return [a / b for a, b in zip(own, rounds[best], strict=True)], True


def first_verdicts(results: Results) -> Iterator[Verdict]:
    triton, graph, fronts = ("triton",), ("ray-graph",), ("triton", "triton-rest")
    api, shipped = "Python API, a process per module", "embed, as shipped"
    for workload, measure, test, bound, *sides in [
        ("hop, gRPC", "p50 / Triton's", "at most", 0.75, "hop", "stagewise", triton, P50),
        ("hop, gRPC", "throughput / Triton's", "at least", 1.2, "hop", "stagewise", triton, RATE),
        ("hop, InferStream", "throughput / Triton's", "at least", 3, "hop", "stream", triton, RATE),
        ("big, gRPC", "p50 / Triton's", "at most", 0.6, "big", "stagewise", triton, P50),
        ("big, gRPC", "throughput / Triton's", "at least", 1.2, "big", "stagewise", triton, RATE),
        (shipped, "p50 / best peer's", "at most", 1, "embed", "stagewise", PEERS, P50),
        (shipped, "throughput / best peer's", "at least", 1.3, "embed", "stagewise", PEERS, RATE),
        (f"{shipped}, REST", "p50 / best peer's", "at most", 1, "embed", "rest", PEERS, P50),
        (f"{shipped}, REST", "throughput / best peer's", "at least", 1.3,
         "embed", "rest", PEERS, RATE),
        (shipped, "throughput / two bare processes'", "at least", 0.9,
         "embed", "stagewise", ("batches",), RATE),
        ("OCR", "pages a second / RapidOCR's", "at least", 1.3, "ocr", "api", ("rapidocr",), RATE),
        (f"hop, {api}", "p50 / Ray Compiled Graph's", "at most", 0.15,
         "hop", "api-split", graph, P50),
        (f"big, {api}", "p50 / Ray Compiled Graph's", "at most", 0.35,
         "big", "api-split", graph, P50),
        (shipped, "PSS / Triton's with two instances", "at most", 0.7,
         "memory", "stagewise", triton, PSS),
        ("streams, best fronts", "elements a second / Triton's", "at least", 1.5,
         "streams", ("stagewise", "chunks", "rest"), fronts, RATE),
        ("streams, best fronts", "time to the first / Triton's", "at most", 1,
         "streams", ("stagewise", "chunks", "rest"), fronts, P50),
        ("sessions, best fronts", "throughput / Triton's", "at least", 1,
         "sessions", ("stagewise", "stream", "rest"), fronts, RATE),
    ]:  # fmt: skip
        yield Verdict(workload, measure, test, bound, *ratios(results, *sides))
    idle = [
        value
        for section in ("hop", "big", "embed", "ocr", "streams", "sessions")
        for system in ("stagewise", "split", "stream", "chunks", "api", "api-split")
        for value in rounds_of(results, section, system, "idle", "cpu_percent")
    ]
    yield Verdict("the worst of all", "% of a core when idle", "under", 1, sorted(idle)[-1:])
    yield from overload_verdicts(results, "overload", "stagewise", "gRPC")


def overload_verdicts(results: Results, section: str, system: str, front: str) -> Iterator[Verdict]:
    for workload in ("hop", "embed"):
        measures = ("completed", "offered", "peak")
        rounds = (rounds_of(results, section, system, workload, m) for m in measures)
        # A round in which the client could not keep up shows nothing.
        values = [
            done / peak
            for done, offered, peak in zip(*rounds, strict=True)
            if offered >= 1.9 * peak
        ]
        yield Verdict(
            f"{workload}, {front}, at twice capacity", "throughput / peak", "at least", 0.9, values
        )


TARGETS: list[Callable[[Results], Iterable[Verdict]]] = [first_verdicts]


def verdicts(results: Results) -> list[Verdict]:
    return [verdict for target in TARGETS for verdict in target(results)]
