"""`stagewise tune`: searches for the best placement by measuring, and writes it down."""

import argparse
import sys
from functools import partial
from pathlib import Path

from .options import Subparsers, hide_tokens, number
from .workload import add_workload_flags, read_workload


def add_parser(subparsers: Subparsers) -> None:
    summary = "measure placements of a pipeline, and write the best as a pipeline file"
    parser = subparsers.add_parser("tune", help=summary, description=summary)
    add_workload_flags(parser)
    add = parser.add_argument
    add("-o", "--output", metavar="OUT.yaml", type=Path, required=True)
    add(
        "--p99-ms",
        metavar="MS",
        type=number(float, 0.001),
        help="seek the most throughput at which 99%% of requests take at most this long",
    )
    add(
        "--tolerance",
        metavar="ERROR",
        type=number(float, 0),
        help="also choose each model's engine and precision, within this relative error, such as "
        "0.02, of the outputs on the requests",
    )
    add("--seconds", type=number(float, 0.01), default=2.0, help="per measurement (default: 2)")
    add("--trials", metavar="N", type=number(int, 1), default=10, help="at most (default: 10)")
    add(
        "--replace-workers",
        action="store_true",
        help="also reconsider the file's workers, where they only set replicas and threads",
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from tqdm import tqdm

    from ..executor.config.loader import load_graph
    from ..tuning.search import Goal, Trial, Tuner
    from .results import check_writable

    hide_tokens()
    check_writable(str(args.output))
    graph = load_graph(args.config, mode="parallel")
    goal = Goal(args.seconds, args.trials, args.p99_ms and args.p99_ms / 1000)
    tuner = Tuner(Path(args.config), graph, args.output, replace_workers=args.replace_workers)
    requests = read_workload(args, graph)
    if args.tolerance is not None:
        say = partial(print, file=sys.stderr)
        print(*tuner.choose_engines(requests, args.tolerance, args.seconds, say), sep="\n")
    with tqdm(total=goal.trials, unit=" placements", disable=None, leave=False) as bar:

        def show(trial: Trial) -> None:
            bar.write(str(trial), file=sys.stderr)
            bar.update()

        best = tuner.tune(requests, goal, show)
    print(f"best: {best}\nwrote {args.output}")
