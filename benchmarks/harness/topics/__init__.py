"""Sections that have a file each. The file calls `add_section`, and is named below."""

from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from ..results import Results
from ..sections import SECTIONS, Section
from ..systems import SYSTEMS, System
from ..tables import TABLES
from ..targets import TARGETS, Verdict
from ..workloads import WRITERS

FILES: list[str] = ["rest", "kinds", "generation", "voice", "tuned"]


def add_section(
    name: str,
    section: Section,
    table: Callable[[Results], str],
    *,
    targets: Callable[[Results], Iterable[Verdict]] = lambda results: (),
    systems: Mapping[str, System] = {},
    workloads: Mapping[str, Callable[[Path], dict[str, Any]]] = {},
) -> None:
    """`table` fills `<!-- bench NAME -->` in docs/performance.md, and should end with `caveats`.

    `systems` and `workloads` are those that are new. A workload is written while there is still
    a network: its function fills a folder, and returns the facts for `workload.json`.
    """
    SECTIONS[name], TABLES[name] = section, table
    TARGETS.append(targets)
    SYSTEMS.update(systems)
    WRITERS.update(workloads)


def load_topics() -> None:
    for name in FILES:
        import_module(f"{__name__}.{name}")
