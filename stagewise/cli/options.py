"""Flags that several commands share, and flags that fall back on environment variables."""

import argparse
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

from ..scheduler.errors import ConfigError

Subparsers: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

_TOKEN_VARIABLES = ("STAGEWISE_TOKEN", "STAGEWISE_ADMIN_TOKEN")
_TRUE = ("1", "true", "yes", "on")
_FALSE = ("0", "false", "no", "off")


def add_engine_flags(add: Callable[..., object]) -> None:
    add("--mode", choices=("parallel", "serial"), help="overrides the pipeline file's mode")
    add("--no-optimize", action="store_true", help="turn the planner's passes off")


def add_input_flag(add: Callable[..., object], help: str) -> None:
    many = {"action": "extend", "nargs": "+", "default": []}
    add("-i", "--input", dest="inputs", metavar="NAME=VALUE", help=help, **many)


def number(kind: type[int] | type[float], low: float, high: float = math.inf) -> Any:
    """An argparse type for a finite number from `low` to `high`."""

    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not low <= value <= high or value == math.inf:
            what = "a whole number" if kind is int else "a number"
            span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
            raise argparse.ArgumentTypeError(f"{text!r} is not {what} {span}")
        return value

    return parse


class VariableFlags:
    """Flags that fall back on the environment: `--tls-key` on STAGEWISE_TLS_KEY."""

    def __init__(self, parser: argparse.ArgumentParser) -> None:
        self._parser = parser
        self._flags: list[tuple[argparse.Action, str, object]] = []
        parser.set_defaults(variables=self)

    def add(self, flag: str, *, help: str, default: object = None, **settings: Any) -> None:
        variable = "STAGEWISE_" + flag.removeprefix("--").replace("-", "_").upper()
        shown = help if default is None else f"{help} (default: {default})"
        action = self._parser.add_argument(
            flag, default=None, help=f"{shown} [{variable}]", **settings
        )
        self._flags.append((action, variable, False if action.nargs == 0 else default))

    def fill(self, args: argparse.Namespace) -> None:
        """Gives each flag that was left out its variable's value, or else its default."""
        for action, variable, default in self._flags:
            if getattr(args, action.dest) is None:
                text = os.environ.get(variable)
                # An empty token is a secret that failed to arrive, not a wish for an open server.
                if text is None or (not text and variable not in _TOKEN_VARIABLES):
                    setattr(args, action.dest, default)
                else:
                    setattr(args, action.dest, _parse_variable(action, variable, text))


def _parse_variable(action: argparse.Action, variable: str, text: str) -> object:
    if action.nargs == 0:
        if text.lower() not in _TRUE + _FALSE:
            raise ConfigError(f"{variable}: {text!r} is neither true nor false")
        return text.lower() in _TRUE
    try:
        value = action.type(text) if callable(action.type) else text
    except (argparse.ArgumentTypeError, ValueError) as error:
        raise ConfigError(f"{variable}: {error}") from None
    if action.choices and value not in action.choices:
        raise ConfigError(f"{variable}: {text!r} is not one of {', '.join(action.choices)}")
    return value


def read_token(flag: str, token: str | None, file: str | None) -> str | None:
    """The token that `flag` or `flag`-file gives."""
    if file is not None:
        if token is not None:
            raise ConfigError(f"{flag} and {flag}-file are both set, by flag or variable; keep one")
        token = Path(file).read_text("utf-8-sig", errors="replace")
    return None if token is None else token.strip()


def hide_tokens() -> None:
    """Workers inherit the environment, and modules have no business with these."""
    for variable in _TOKEN_VARIABLES:
        os.environ.pop(variable, None)
