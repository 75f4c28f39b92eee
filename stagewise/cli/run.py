"""`stagewise run`: one request, or a file of them, in this process or on a server."""

import argparse

from ..scheduler.errors import InputError
from .options import (
    Subparsers,
    VariableFlags,
    add_engine_flags,
    add_input_flag,
    hide_tokens,
    number,
)


def add_parser(subparsers: Subparsers) -> None:
    summary = "run one request, or a file of them"
    parser = subparsers.add_parser("run", help=summary, description=summary)
    add = parser.add_argument
    add("config", metavar="CONFIG", help="a pipeline file; with --target, a pipeline's name")
    add_input_flag(add, "VALUE is a .npy file, @FILE for a file's bytes, JSON, or plain text")
    add("--jsonl", metavar="FILE", help="a request on each line; - is standard input")
    add("-o", "--out", metavar="OUT.npz", help="save the outputs instead of printing them")
    add("--json", action="store_true", help="print the outputs in full, as JSON; a line a chunk")
    add("--outputs", metavar="NAME,...", help="compute only these outputs")
    add("--deadline", metavar="SECONDS", type=number(float, 0), help="the limit for each request")
    add_engine_flags(add)
    add("--target", metavar="HOST:PORT", help="send to this server")
    add_variable = VariableFlags(parser).add
    add_variable("--trace", metavar="FILE", help="write a timeline that Perfetto opens")
    add_variable("--token", help="the server's bearer token")
    add_variable("--token-file", metavar="FILE", help="a file that holds the token")
    add("--tls", action="store_true", help="use TLS, trusting the usual public authorities")
    add("--tls-ca", metavar="FILE", help="use TLS, trusting this authority")
    add("--tls-cert", metavar="FILE", help="this client's certificate, for mutual TLS")
    add("--tls-key", metavar="FILE", help="its private key")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from .running import run_requests

    if args.jsonl and args.out:
        raise InputError("-o saves one request's outputs; with --jsonl, redirect standard output")
    if args.target and (args.mode or args.no_optimize or args.trace):
        raise InputError("with --target, the server decides --mode, --no-optimize and --trace")
    args.variables.fill(args)
    hide_tokens()
    return run_requests(args)
