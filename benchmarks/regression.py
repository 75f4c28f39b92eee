"""This checkout against other ones, interleaved in one run. Linux only.

    git clone . /tmp/base && git -C /tmp/base checkout COMMIT && make -C /tmp/base .venv/.examples
    python benchmarks/regression.py /tmp/base [--only hop,big] [--fronts grpc,stream]

Each figure is the median over the rounds of this checkout's value divided by the other's.
"""

import argparse
import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import uvloop
from compare import keep_heap, names_from
from harness.contest import Contest, Entrant, Turn
from harness.running import Running
from harness.systems import SYSTEMS, Launch, Site, System
from harness.workloads import ROOT, write_workload
from peers.setups import Setup
from peers.workload import Workload

WORKLOADS = ("hop", "big", "embed", "ocr")
FRONTS = {"grpc": "stagewise", "split": "split", "stream": "stream", "api": "api"}


def start_in(checkout: Path, front: str, launch: Launch) -> Running:
    launch.python, launch.checkout = checkout / ".venv/bin/python", checkout
    return SYSTEMS[FRONTS[front]].start(launch)


async def compare(site: Site, name: str, front: str, args: argparse.Namespace) -> None:
    workload = Workload(site.scratch / name)
    turns = [Turn("alone", 1, args.seconds / 2), Turn("loaded", workload.concurrency, args.seconds)]
    if name == "ocr":
        turns = [Turn("loaded", workload.concurrency, 4 * args.seconds)]
    entrants = []
    for checkout in (ROOT, *args.checkouts):
        SYSTEMS[str(checkout)] = System(str(checkout), partial(start_in, checkout, front))
        entrants.append(Entrant(str(checkout), Setup(), turns))
    async with Contest(site, workload, entrants) as contest:
        await contest.play(args.rounds)
    if any(entrant.failed for entrant in entrants):
        sys.exit(f"{name} failed")
    ours, *others = entrants
    for other in others:
        cells = []
        for turn in turns:
            measure = "p50_ms" if turn.concurrency == 1 else "rate"
            new, old = (entrant.figures[turn.label][measure] for entrant in (ours, other))
            ratios = [a / b for a, b in zip(new, old, strict=True)]
            cells.append(
                f"{measure} {median(new):g} / {median(old):g}: {median(ratios):.3f} "
                f"({min(ratios):.2f} to {max(ratios):.2f})"
            )
        print(f"{name}, {front}, against {other.system}: {'; '.join(cells)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("checkouts", type=lambda text: Path(text).resolve(), nargs="+", help="each with a .venv")
    add("--only", type=names_from(WORKLOADS), default=WORKLOADS, help=", ".join(WORKLOADS))
    add("--fronts", type=names_from(FRONTS), default=["grpc"], help=", ".join(FRONTS))
    add("--rounds", type=int, default=11)
    add("--seconds", type=float, default=0.5, help="the length of a turn under load")
    args = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    keep_heap()
    with tempfile.TemporaryDirectory() as scratch:
        site = Site(Path(), Path(scratch), stock_client=False)
        for name in args.only:
            write_workload(name, site.scratch / name)
            for front in args.fronts:
                uvloop.run(compare(site, name, front, args))


if __name__ == "__main__":
    main()
