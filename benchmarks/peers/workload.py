"""A workload's requests and their right answers, as every system reads them from its folder."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .setups import Setup

Array = NDArray[Any]


class WrongAnswer(Exception):
    pass


class Workload:
    def __init__(self, folder: Path) -> None:
        facts = json.loads((folder / "workload.json").read_text())
        self.folder = folder
        self.kind: str = facts["kind"]
        self.input: str = facts["input"]
        self.output: str = facts["output"]
        self.concurrency: int = facts["concurrency"]
        self.files: dict[str, str] = facts["files"]
        self._facts = facts

    def requests(self) -> list[Array]:
        if self.kind in ("chain", "streams", "sessions"):
            return list(np.load(self.folder / "requests.npy"))
        if self.kind == "embed":
            return [np.array([text], object) for text in self._facts["texts"]]
        return [np.array(Path(page).read_bytes(), object) for page in self._facts["pages"]]

    def answers(self) -> list[Array]:
        if self.kind == "ocr":
            return [np.array(lines, object) for lines in self._facts["lines"]]
        return list(np.load(self.folder / "answers.npy"))

    def check(self, given: Array, right: Array) -> None:
        if self.kind == "ocr":
            # Resampling differs by a rounding between the two, which can change a letter.
            is_right = given.shape == right.shape and np.count_nonzero(given != right) <= 1
        elif given.shape != right.shape or given.dtype != right.dtype:
            is_right = False
        elif self.kind == "embed":
            is_right = np.abs(given - right).max() < 1e-4
        else:
            is_right = np.array_equal(given, right)
        if not is_right:
            with np.printoptions(threshold=20):
                raise WrongAnswer(f"{self.folder.name}: got {given!r} in place of {right!r}")


def assignment() -> tuple[Workload, Setup]:
    """What the harness started this process for. Variables reach a peer's own children too."""
    folder, setup = os.environ["BENCH_WORKLOAD"], os.environ["BENCH_SETUP"]
    return Workload(Path(folder)), Setup.from_json(setup)
