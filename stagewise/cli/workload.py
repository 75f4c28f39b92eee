"""The requests that `bench` and `tune` send."""

import argparse
import sys
from itertools import islice
from typing import TYPE_CHECKING

from ..scheduler.errors import InputError
from .options import add_input_flag

if TYPE_CHECKING:
    from ..scheduler.graph import Graph

_MOST_LINES = 10_000


def add_workload_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a pipeline file")
    add_input_flag(
        parser.add_argument,
        "the request to send, as for `run` (default: the file's warmup samples)",
    )
    parser.add_argument("--jsonl", metavar="FILE", help="requests to send in turn, one a line")


def read_workload(args: argparse.Namespace, graph: "Graph") -> list[dict[str, object]]:
    from ..executor.tensors.arrays import conform_request
    from ..executor.tensors.packing import unpack
    from . import values

    requests = [values.parse_inputs(args.inputs, graph.inputs)]
    if args.jsonl:
        shared = requests.pop()
        with values.open_lines(args.jsonl) as lines:
            for number, text in islice(values.numbered_lines(lines), _MOST_LINES):
                try:
                    requests.append(shared | values.parse_line(text, graph.inputs))
                    conform_request(requests[-1], graph.inputs)
                except InputError as error:
                    raise InputError(f"{args.jsonl}:{number}: {error}") from None
        if not requests:
            raise InputError(f"{args.jsonl} holds no request")
    elif not args.inputs:
        requests = [{name: unpack(sample[name]) for name in sample} for sample in graph.warmup]
        requests = requests or [_made_up(graph)]
    if effects := [module.name for module in graph.leaves() if module.side_effects]:
        print(f"note: these are real calls to {', '.join(map(repr, effects))}", file=sys.stderr)
    # Converted once, so that the measurement is not of converting lists.
    return [dict(conform_request(request, graph.inputs)) for request in requests]


def _made_up(graph: "Graph") -> dict[str, object]:
    from ..executor.planning.samples import make_up

    advice = "give a request with -i or --jsonl, or add `warmup` to the file"
    request: dict[str, object] = {}
    for name, port in graph.inputs.items():
        if not port.optional:
            request[name] = make_up(port)
            if request[name] is None:
                raise InputError(f"no value can be made up for input {name!r} ({port}); {advice}")
    if request:
        if any(module.side_effects for module in graph.leaves()):
            raise InputError(f"modules with side effects are not given made-up inputs; {advice}")
        print(f"note: the inputs are made up; for true figures, {advice}", file=sys.stderr)
    return request
