"""The command line. Each command is a module with `add_parser(subparsers)`, which sets `run`.

`run(args)` returns the exit status, or None for success, and does its own heavy imports.
"""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from ..scheduler.errors import AuthError, ConfigError, InputError, NotFoundError, StagewiseError

COMMANDS = (
    "check",
    "run",
    "serve",
    "plan",
    "bench",
    "tune",
    "split",
    "import_",
)

FAILED = 1
MISUSED = 2
_INTERRUPTED = 130
_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may be ASCII.
        sys.stdout.reconfigure(errors="backslashreplace")
    args = _build_parser().parse_args(argv)
    try:
        status: int = args.run(args) or 0
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has seen enough. Python flushes once more at exit, which must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except StagewiseError as error:
        print(error if isinstance(error, ConfigError) else f"error: {error}", file=sys.stderr)
        return exit_status(error)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        print(f"error: {where}{error.strerror or error}", file=sys.stderr)
        return MISUSED if error.filename else FAILED
    except KeyboardInterrupt:
        return _INTERRUPTED
    return status


def exit_status(error: StagewiseError) -> int:
    mistakes = (ConfigError, InputError, NotFoundError, AuthError)
    return MISUSED if isinstance(error, mistakes) else FAILED


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"stagewise {version('stagewise')}")
        parser.exit()


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="stagewise", description="A pipeline-parallel executor for multi-model inference."
    )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in COMMANDS:
        import_module(f".{command}", __name__).add_parser(subparsers)
    return parser
