"""The results file. A run replaces only what it measured, so partial runs add up."""

import json
import os
import platform
import re
import subprocess
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

from peers.setups import Setup

from .candidates import CANDIDATES, PLAIN, TUNED_AS, one

# By turn, then by measure: a value for each round.
Figures = dict[str, dict[str, list[float]]]
_INSTRUCTIONS = {"avx512_bf16": "AVX-512 and bfloat16", "avx512f": "AVX-512", "avx2": "AVX2"}


class Results:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._data = json.loads(path.read_text()) if path.exists() else {}
        self._run = datetime.now(UTC).isoformat(timespec="seconds")

    def section(self, name: str) -> dict[str, Any]:
        """By system: its `figures`, the `setups` of its turns, and its run, machine and commit."""
        return dict(self._data.get("sections", {}).get(name, {}))

    def record(
        self, section: str, system: str, figures: Figures, setups: dict[str, str], client: str
    ) -> None:
        """No figures means that the system failed, and its old ones go.

        So do this section's figures from another machine, which cannot stand beside these.
        """
        origin = {"run": self._run, "machine": describe_machine(), "commit": describe_commit()}
        entries = {
            name: entry
            for name, entry in self.section(section).items()
            if name != system and entry["machine"] == origin["machine"]
        }
        if figures:
            entries[system] = origin | {"client": client, "setups": setups, "figures": figures}
        self._data.setdefault("sections", {})[section] = entries
        self._save()

    def trials(self, system: str, workload: str) -> dict[str, Figures]:
        """What `--tune` measured, by set-up."""
        return dict(self._data.get("tuning", {}).get(system, {}).get(workload, {}))

    def record_trials(self, system: str, workload: str, trials: dict[str, Figures]) -> None:
        self._data.setdefault("tuning", {}).setdefault(system, {})[workload] = trials
        self._save()

    def best_setup(self, system: str, workload: str, *, alone: bool) -> Setup:
        system = TUNED_AS.get(system, system)
        candidates = CANDIDATES.get(system, {}).get(workload, one(PLAIN))
        trials, turn = self.trials(system, workload), "alone" if alone else "loaded"
        tried = [setup for setup in candidates.all() if turn in trials.get(str(setup), {})]
        if not tried:
            return candidates.alone if alone else candidates.loaded
        if alone:
            return min(tried, key=lambda setup: median(trials[str(setup)][turn]["p50_ms"]))
        return max(tried, key=lambda setup: median(trials[str(setup)][turn]["rate"]))

    def _save(self) -> None:
        text = json.dumps(self._data, indent=1)
        # One line for each list of rounds.
        text = re.sub(r"\[[-+\de.,\s]+\]", lambda found: json.dumps(json.loads(found[0])), text)
        partial = self.path.with_suffix(".partial")
        partial.write_text(text + "\n")
        partial.replace(self.path)


def describe_commit() -> str:
    command = ["git", "-C", Path(__file__).parent, "rev-parse", "--short=7", "HEAD"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or "unknown"


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", facts := Path("/proc/cpuinfo").read_text())
    # A virtual machine gives several generations one name.
    widest = next((f" with {name}" for flag, name in _INSTRUCTIONS.items() if flag in facts), "")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / (1 << 30)
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
        f"{widest}, {memory:.0f} GB, Linux, Python {platform.python_version()}, "
        f"ONNX Runtime {version('onnxruntime')}, grpcio {version('grpcio')}"
    )
