"""`stagewise plan`: shows what the planner makes of a pipeline, and why."""

import argparse
import json

from ..scheduler.errors import InputError
from .options import Subparsers, add_engine_flags, hide_tokens
from .stdout import keep_stdout


def add_parser(subparsers: Subparsers) -> None:
    summary = "show a pipeline's stages, workers and storage groups, and the reasons for them"
    parser = subparsers.add_parser("plan", help=summary, description=summary)
    parser.add_argument("config", metavar="CONFIG", help="a pipeline file")
    parser.add_argument("--passes", action="store_true", help="show the plan after each pass")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the plan as JSON")
    form.add_argument("--mermaid", action="store_true", help="draw the plan for Mermaid")
    form.add_argument("--dot", action="store_true", help="draw the plan for Graphviz")
    add_engine_flags(parser.add_argument)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    from ..executor.config.loader import load_graph
    from ..executor.planning.planner import run_passes, scratch_folder
    from ..scheduler.explain import explain, format_plan, to_dot, to_mermaid

    if args.passes and (args.mermaid or args.dot):
        raise InputError("--passes goes with text or --json, not with a drawing")
    hide_tokens()
    with keep_stdout(), scratch_folder() as scratch:
        graph = load_graph(args.config, mode=args.mode)
        passes = dict(run_passes(graph, optimize=not args.no_optimize, scratch=scratch))
    *_, plan = passes.values()
    if args.json:
        history = [{"pass": name, **explain(after)} for name, after in passes.items()]
        print(json.dumps(explain(plan) | ({"passes": history} if args.passes else {}), indent=2))
    elif args.passes:
        told = 0
        for name, after in passes.items():
            print(f"== after {name} ==\n{format_plan(after, reasons_from=told)}\n")
            told = len(after.reasons)
    else:
        print(to_mermaid(plan) if args.mermaid else to_dot(plan) if args.dot else format_plan(plan))
