"""Collects a pipeline's mistakes, so that they are all told at once, and each only once.

A *key path* is keys and indexes into a pipeline file. A key path is *damaged* when what stands
there could not be read; whatever else seems wrong at or under it follows from that, and is dropped.
"""

from collections.abc import Callable, Collection
from itertools import islice
from typing import NamedTuple

from ..signature import closest

KeyPath = tuple[str | int, ...]

# A guess costs a pass over all known names, so only so many are made among more than a few.
_FEW_NAMES = 32
_MAX_WIDE_GUESSES = 20
_MAX_GUESSED_LENGTH = 200
_MAX_SHOWN = 1000


class Location(NamedTuple):
    file: str
    line: int = 1
    column: int = 1

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


class Findings:
    """The errors and warnings of a pipeline file and of those that it includes."""

    def __init__(self) -> None:
        self.errors: dict[tuple[Location, str], None] = {}
        # Each with whether it is about what callers get.
        self.warnings: dict[str, bool] = {}
        self._wide_guesses_left = _MAX_WIDE_GUESSES

    def add(self, location: Location, message: str, *notes: str) -> None:
        lines = "\n".join(filter(None, (message, *notes))).splitlines()
        self.errors[location, "\n  ".join(map(printable, lines))] = None

    def guess(self, name: str, known: Collection[str]) -> str | None:
        """The known name that `name` most likely meant."""
        if len(name) > _MAX_GUESSED_LENGTH or len(self.errors) >= _MAX_SHOWN:
            return None
        if len(known) > _FEW_NAMES:
            if self._wide_guesses_left == 0:
                return None
            self._wide_guesses_left -= 1
        by_lower_case = {candidate.lower(): candidate for candidate in known}
        match = closest(name.lower(), by_lower_case)
        return None if match is None else by_lower_case[match]

    def __str__(self) -> str:
        ordered = sorted(self.errors, key=lambda error: error[0])
        lines = [f"{location}: {text}" for location, text in ordered[:_MAX_SHOWN]]
        if len(ordered) > _MAX_SHOWN:
            lines.append(f"and {len(ordered) - _MAX_SHOWN} more")
        return "\n".join(lines)


class Report:
    """Where the mistakes of one file go."""

    def __init__(
        self,
        findings: Findings,
        locate: Callable[[KeyPath, bool], Location],
        redact: Callable[[str], str],
    ) -> None:
        self.findings = findings
        self.guess = findings.guess
        self._locate = locate
        self._redact = redact
        self._damaged: set[KeyPath] = set()
        self._holds_damage: set[KeyPath] = set()
        self._told_in_earlier_use: set[KeyPath] = set()
        self._told: set[KeyPath] = set()

    def locate(self, key_path: KeyPath, *, key: bool = False) -> Location:
        """Where the value at `key_path` starts, or with `key`, its name."""
        return self._locate(key_path, key)

    def error(self, key_path: KeyPath, message: str, *notes: str, key: bool = False) -> None:
        if not self.is_damaged(key_path) and key_path not in self._told_in_earlier_use:
            self._told.add(key_path)
            self.findings.add(self.locate(key_path, key=key), *map(self._redact, (message, *notes)))

    def warn(self, key_path: KeyPath, message: str, *, serious: bool = False) -> None:
        text = f"{self.locate(key_path, key=True)}: {self._redact(message)}"
        self.findings.warnings[text] = serious

    def begin_use(self) -> None:
        """A file that is included twice has its mistakes told for the first use only."""
        self._told_in_earlier_use |= self._told
        self._told = set()

    def damage(self, key_path: KeyPath) -> None:
        self._damaged.add(key_path)
        self._holds_damage.update(key_path[:length] for length in range(len(key_path)))

    def is_damaged(self, key_path: KeyPath) -> bool:
        return bool(self._damaged) and any(
            key_path[:length] in self._damaged for length in range(len(key_path) + 1)
        )

    def is_sound(self, key_path: KeyPath) -> bool:
        """True if everything at and under `key_path` was read."""
        return key_path not in self._holds_damage and not self.is_damaged(key_path)


def printable(line: str) -> str:
    """Names come from files and models, and must not steer a terminal."""
    if line.isprintable():
        return line
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in line)


def did_you_mean(guess: str | None, prefix: str = "") -> str:
    return "" if guess is None else f"did you mean {prefix + guess!r}?"


def listing(names: Collection[str], show: Callable[[str], str] = str, most: int = 12) -> str:
    """The first few names, for a message."""
    text = ", ".join(map(show, islice(names, most))) or "none"
    return text if len(names) <= most else f"{text} and {len(names) - most} more"
