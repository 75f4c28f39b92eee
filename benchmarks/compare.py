"""Stagewise against Triton, mosec, LitServe, Ray and the machine's floors. Linux only.

    python benchmarks/compare.py                                       # everything
    python benchmarks/compare.py --only hop,big --systems stagewise,triton
    python benchmarks/compare.py --tune                                # the peers' best set-ups
    python benchmarks/compare.py --render                              # docs/performance.md

A run replaces only the figures that it took. Exits with 1 if a system fails or answers wrongly.
"""

import argparse
import ctypes
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path

import uvloop
from harness import environments
from harness.chart import draw_chart
from harness.processes import BenchError
from harness.results import Results
from harness.sections import SECTIONS, Bench, run_sections, tune
from harness.systems import SYSTEMS, Site
from harness.tables import TABLES, fill_page
from harness.topics import load_topics
from harness.workloads import ROOT, write_workload

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def names_from(known: Collection[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = list(dict.fromkeys(text.split(",")))
        if unknown := [name for name in names if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return names

    return parse


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--only", type=names_from(SECTIONS), default=list(SECTIONS), help=", ".join(SECTIONS))
    add("--systems", type=names_from(SYSTEMS), default=list(SYSTEMS), help=", ".join(SYSTEMS))
    add("--rounds", type=int, default=5, help="how many turns each system gets (default: 5)")
    add("--seconds", type=float, default=1, help="the length of a turn under load (default: 1)")
    add("--cores", type=int, default=2, help="how many cores everything shares (default: 2)")
    add("--client", choices=("lean", "grpcio"), default="lean", help="for Open Inference calls")
    add("--results", type=Path, default=ROOT / "benchmarks/results.json", metavar="FILE")
    peers = environments.DEFAULT_FOLDER
    where = f"the peers' environments [STAGEWISE_BENCH_PEERS] (default: {peers})"
    add("--peers", type=Path, default=peers, metavar="FOLDER", help=where)
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--tune", action="store_true", help="only try each peer's set-ups, and keep the best")
    instead("--render", action="store_true", help="only write the results into the docs")
    add("--prepared", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if min(args.rounds, args.cores) < 1 or not 0 < args.seconds <= 600:
        parser.error("--rounds and --cores must be 1 or more, and --seconds above 0, up to 600")
    if not args.results.parent.is_dir():
        parser.error(f"--results: there is no folder {args.results.parent}")
    taking_part = {system for name in args.only for system in SECTIONS[name].systems}
    args.systems = [system for system in args.systems if system in taking_part]
    if not args.systems:
        parser.error("none of these systems takes part in these sections")
    return args


def prepare(args: argparse.Namespace) -> None:
    """Does all that needs the network, then starts again without it."""
    prefix, systems = environments.isolating_prefix(), args.systems
    if prefix is None and any(SYSTEMS[name].is_ray for name in systems):
        raise BenchError(
            "Ray runs only in a network namespace, and `unshare --net` or `ip` does not work "
            "here; --systems can leave Ray out"
        )
    for name in {SYSTEMS[system].environment for system in systems} - {None}:
        environments.install(args.peers, name)
    # Not under TMPDIR, which may be too long for the sockets that Ray puts there.
    scratch = Path(tempfile.mkdtemp(prefix="sw", dir="/tmp"))
    try:
        for name in {workload for section in args.only for workload in SECTIONS[section].workloads}:
            write_workload(name, scratch / name)
        command = [*(prefix or ()), sys.executable, *sys.argv, "--prepared", str(scratch)]
        os.execvp(command[0], command)
    except BaseException:
        shutil.rmtree(scratch)
        raise


def keep_heap() -> None:
    """Else the client would fault in fresh pages for every large reply."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_MMAP_THRESHOLD, 32 << 20)
        mallopt(M_TRIM_THRESHOLD, 256 << 20)


def measure(args: argparse.Namespace) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.cores])
    keep_heap()
    results = Results(args.results)
    site = Site(args.peers.resolve(), args.prepared, args.client == "grpcio")
    bench = Bench(site, results, args.systems, args.rounds, args.seconds)

    def show(name: str) -> None:
        print(f"## {name}\n\n{TABLES[name](results)}\n", flush=True)

    # As with Ctrl-C, so that no server is left behind.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        uvloop.run(tune(bench, args.only) if args.tune else run_sections(bench, args.only, show))
    finally:
        shutil.rmtree(args.prepared, ignore_errors=True)
    show("setups" if args.tune else "targets")
    if bench.failures:
        raise BenchError(f"failed: {', '.join(bench.failures)}")


def render(results: Results) -> None:
    fill_page(ROOT / "docs/performance.md", results)
    (ROOT / "docs/images/performance.svg").write_text(draw_chart(results))
    print(TABLES["targets"](results))


def main() -> None:
    load_topics()
    args = parse_arguments()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        if args.render:
            render(Results(args.results))
        elif args.prepared:
            measure(args)
        else:
            prepare(args)
    except BenchError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
