"""`stagewise check`: finds a pipeline file's mistakes, or prints its dependency map."""

import argparse
import json
import sys

from .options import Subparsers, hide_tokens
from .stdout import keep_stdout


def add_parser(subparsers: Subparsers) -> None:
    summary = "validate a pipeline file and print its dependency map"
    parser = subparsers.add_parser("check", help=summary, description=summary)
    parser.add_argument("config", metavar="CONFIG", help="a pipeline file")
    parser.add_argument("--json", action="store_true", help="print the map as JSON")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from ..executor.config.loader import load_graph
    from ..scheduler.describe import describe, format_description

    hide_tokens()
    with keep_stdout():
        graph = load_graph(args.config)
    sys.stderr.writelines(f"warning: {warning}\n" for warning in graph.warnings)
    description = describe(graph)
    print(json.dumps(description, indent=2) if args.json else format_description(description))
