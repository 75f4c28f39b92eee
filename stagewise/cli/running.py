"""The work of `stagewise run`."""

import argparse
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, BinaryIO, TextIO, TypeAlias

import msgspec
from tqdm import tqdm

from ..executor.tensors.arrays import Data
from ..scheduler.errors import InputError, OverloadedError, StagewiseError
from ..scheduler.signature import JSON, TensorType
from . import exit_status, results, values
from .options import read_token
from .stdout import keep_stdout

if TYPE_CHECKING:
    from ..client import RemotePipeline
    from ..client.caller import RemoteCaller
    from ..executor.engine.caller import Caller
    from ..executor.pipeline import Pipeline

AnyPipeline: TypeAlias = "Pipeline | RemotePipeline"
AnyCaller: TypeAlias = "Caller | RemoteCaller"
Outputs = dict[str, Any]
Outcome = dict[str, Data] | StagewiseError

_WINDOW_REQUESTS = 128
_ROOM_POLL_S = 0.02


def run_requests(args: argparse.Namespace) -> int:
    if args.out:
        results.check_writable(args.out)
    with keep_stdout() as stdout:
        if args.jsonl is None:
            _run_one(args, stdout)
            return 0
        with values.open_lines(args.jsonl) as lines:
            return _run_lines(args, lines, stdout)


def _run_one(args: argparse.Namespace, stdout: BinaryIO) -> None:
    with _open_pipeline(args) as pipeline, _caller_of(pipeline) as caller:
        inputs = values.parse_inputs(args.inputs, _ports_of(pipeline, "inputs"))
        types, wanted = _ports_of(pipeline, "outputs"), _wanted(args)
        json_names = {n for n, port in types.items() if port.dtype == JSON and not port.sequence}
        if streams := [n for n in wanted or types if n in types and types[n].stream]:
            with closing(caller.stream(inputs, outputs=wanted, deadline=args.deadline)) as chunks:
                _write_chunks(args, chunks, streams, json_names, stdout)
        else:
            outputs = caller.infer(inputs, outputs=wanted, deadline=args.deadline)
            _write_chunks(args, [outputs], [], json_names, stdout)


def _write_chunks(
    args: argparse.Namespace,
    chunks: Iterable[Outputs],
    streams: list[str],
    json_names: set[str],
    stdout: BinaryIO,
) -> None:
    counts = dict.fromkeys(streams, 0)

    def printed() -> Iterator[Outputs]:
        """Each is saved first, so that a reader who hangs up costs no result."""
        for chunk in chunks:
            yield (numbered := results.number_elements(chunk, counts))
            if args.json:
                stdout.write(results.outputs_as_json(chunk) + b"\n")
            elif not args.out:
                stdout.write(results.format_outputs(numbered, json_names).encode() + b"\n")
            stdout.flush()

    if args.out:
        results.save_chunks(printed(), args.out, json_names)
    else:
        for _ in printed():
            pass


def _run_lines(args: argparse.Namespace, lines: TextIO, stdout: BinaryIO) -> int:
    """One line out for each request in, so that the two can be laid side by side."""
    total = None
    if lines.seekable() and args.jsonl != "-" and sys.stderr.isatty():
        total = sum(1 for _ in values.numbered_lines(lines))
        lines.seek(0)
    statuses: list[int] = []
    number = 0
    with _open_pipeline(args) as pipeline, _caller_of(pipeline) as caller:
        ports = _ports_of(pipeline, "inputs")
        shared = values.parse_inputs(args.inputs, ports)
        run = partial(caller.run, outputs=_wanted(args), deadline=args.deadline)

        def submit(text: str) -> str:
            return run(shared | values.parse_line(text, ports))

        outcomes = _outcomes(pipeline, submit, values.numbered_lines(lines))
        with (
            closing(outcomes),
            tqdm(outcomes, total=total, unit=" requests", disable=None) as progress,
        ):
            for number, outcome in progress:
                if isinstance(outcome, StagewiseError):
                    statuses.append(exit_status(outcome))
                    progress.write(f"{args.jsonl}:{number}: {outcome}", file=sys.stderr)
                    stdout.write(results.failure_as_json(number, outcome) + b"\n")
                else:
                    stdout.write(results.outputs_as_json(outcome) + b"\n")
                stdout.flush()
    if number == 0 and args.jsonl != "-":
        raise InputError(f"{args.jsonl} holds no requests")
    if not statuses:
        return 0
    print(f"error: {len(statuses)} of the requests failed", file=sys.stderr)
    return max(statuses)


def _outcomes(
    pipeline: AnyPipeline, submit: Callable[[str], str], lines: Iterable[tuple[int, str]]
) -> Generator[tuple[int, Outcome], None, None]:
    """Like `map`, but a request that fails does not end the run."""
    pending: deque[tuple[int, str | StagewiseError]] = deque()

    def oldest() -> tuple[int, Outcome]:
        number, ticket = pending[0]
        outcome = _outcome_of(pipeline, ticket)
        pending.popleft()
        return number, outcome

    try:
        for number, text in lines:
            # Not its subclass, for a request that would never fit.
            while type(ticket := _try(submit, text)) is OverloadedError:
                if pending:
                    yield oldest()
                else:  # Other clients have taken the server's room.
                    time.sleep(_ROOM_POLL_S)
            pending.append((number, ticket))
            if len(pending) >= _WINDOW_REQUESTS:
                yield oldest()
        while pending:
            yield oldest()
    finally:
        # A run that is cut short gives its room back to the server.
        for _, ticket in reversed(pending):
            if isinstance(ticket, str):
                with suppress(StagewiseError):
                    pipeline.cancel(ticket)
                    pipeline.get_output(ticket, timeout=0)


def _try(submit: Callable[[str], str], text: str) -> str | StagewiseError:
    try:
        return submit(text)
    except StagewiseError as error:
        return error


def _outcome_of(pipeline: AnyPipeline, ticket: str | StagewiseError) -> Outcome:
    try:
        return pipeline.get_output(ticket) if isinstance(ticket, str) else ticket
    except StagewiseError as error:
        return error


def _wanted(args: argparse.Namespace) -> list[str] | None:
    return [name.strip() for name in args.outputs.split(",")] if args.outputs else None


def _caller_of(pipeline: AnyPipeline) -> AbstractContextManager[AnyCaller]:
    """One session for the whole command, if the pipeline needs any."""
    return pipeline.session() if pipeline.describe().get("needs_session") else nullcontext(pipeline)


def _ports_of(pipeline: AnyPipeline, side: str) -> values.Ports:
    return msgspec.convert(pipeline.describe()[side], dict[str, TensorType])


@contextmanager
def _open_pipeline(args: argparse.Namespace) -> Iterator[AnyPipeline]:
    if args.target:
        from ..client import Client

        with Client(
            args.target,
            token=read_token("--token", args.token, args.token_file),
            tls=args.tls,
            tls_ca=args.tls_ca,
            tls_cert=args.tls_cert,
            tls_key=args.tls_key,
        ) as client:
            yield client.pipeline(args.config)
        return

    from ..executor.pipeline import ObservedPipeline
    from ..monitoring.timeline import observe_into

    if args.tls or args.tls_ca or args.tls_cert or args.tls_key:
        raise InputError("the TLS flags need --target")
    with observe_into(args.trace) as observers:
        optimize = not args.no_optimize
        pipeline = ObservedPipeline(args.config, observers, mode=args.mode, optimize=optimize)
        try:
            yield pipeline
        finally:
            pipeline.stop(drain=False)
