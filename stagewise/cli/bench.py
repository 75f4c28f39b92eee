"""`stagewise bench`: measures a pipeline, alone and under load."""

import argparse
import json

from .options import Subparsers, add_engine_flags, hide_tokens, number
from .stdout import keep_stdout
from .workload import add_workload_flags, read_workload


def add_parser(subparsers: Subparsers) -> None:
    summary = "measure a pipeline's throughput and latency, and name its bottleneck"
    parser = subparsers.add_parser("bench", help=summary, description=summary)
    add_workload_flags(parser)
    add = parser.add_argument
    add("--seconds", type=number(float, 0.01), default=3.0, help="the time under load (default: 3)")
    add(
        "--concurrency",
        metavar="N",
        type=number(int, 1),
        help="requests in flight (default: enough to keep every replica busy)",
    )
    add("--json", action="store_true", help="print the figures as JSON")
    add_engine_flags(add)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from ..tuning.load import apply_load, running, saturating_concurrency
    from ..tuning.report import format_report, report

    hide_tokens()
    with (
        keep_stdout(),
        running(args.config, mode=args.mode, optimize=not args.no_optimize) as engine,
    ):
        requests = read_workload(args, engine.graph)
        alone = apply_load(engine, requests, 1, args.seconds / 3)
        concurrency = args.concurrency or saturating_concurrency(engine, alone, args.seconds)
        figures = report(engine, alone, apply_load(engine, requests, concurrency, args.seconds))
    print(json.dumps(figures, indent=2) if args.json else format_report(figures))
