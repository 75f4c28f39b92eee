"""The REST port: against its peers on hop and big, with shared memory, and under overload."""

from collections.abc import Iterator
from functools import partial

from ..contest import Entrant
from ..http1 import Pool
from ..results import Results
from ..sections import Bench, Section, head_to_head, overload
from ..tables import COSTS, SPEED, by_system
from ..tables import overload as overload_table
from ..targets import P50, RATE, Verdict, overload_verdicts, ratios
from . import add_section

FRONT = ("Of that, the first process", "loaded", "front_us")
TRITON, MOSEC = ("triton-rest",), ("mosec",)
FLOORS = ("http-plain", "http-plain-shm", "http-echo")


async def flood(bench: Bench, name: str, systems: list[str]) -> list[Entrant]:
    Pool.allow_descriptors()
    return await overload(bench, name, systems)


def hop_targets(results: Results) -> Iterator[Verdict]:
    for measure, test, bound, rivals, key in [
        ("p50 / Triton's", "at most", 0.6, TRITON, P50),
        ("throughput / Triton's", "at least", 1.5, TRITON, RATE),
        ("p50 / mosec's", "under", 1, MOSEC, P50),
        ("throughput / mosec's", "at least", 0.9, MOSEC, RATE),
    ]:
        sides = ratios(results, "rest-hop", "rest", rivals, key)
        yield Verdict("hop, REST", measure, test, bound, *sides)


def big_targets(results: Results) -> Iterator[Verdict]:
    for workload, measure, test, bound, *sides in [
        ("big, REST", "p50 / Triton's", "at most", 0.5, "rest", TRITON, P50),
        ("big, REST", "throughput / Triton's", "at least", 1.5, "rest", TRITON, RATE),
        ("big, shared memory", "p50 / Triton's without it, on its better port", "at most", 0.25,
         "rest-shm", ("triton", *TRITON), P50),
    ]:  # fmt: skip
        yield Verdict(workload, measure, test, bound, *ratios(results, "rest-big", *sides))


for name, systems, targets in [
    ("hop", ("triton-rest", "rest", "mosec", "litserve", "http-echo"), hop_targets),
    ("big", ("rest", "triton-rest", "triton", "rest-shm", "triton-shm", *FLOORS), big_targets),
]:
    add_section(
        f"rest-{name}",
        Section(head_to_head, (name,), systems),
        partial(by_system, f"rest-{name}", SPEED, [*COSTS[:2], FRONT, *COSTS[2:]]),
        targets=targets,
    )
add_section(
    "rest-overload",
    Section(flood, ("hop", "embed"), ("rest",)),
    partial(overload_table, section="rest-overload", system="rest"),
    targets=partial(overload_verdicts, section="rest-overload", system="rest", front="REST"),
)
