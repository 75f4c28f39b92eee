"""The results as Markdown tables, for the terminal and for docs/performance.md."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from statistics import median

from .candidates import CANDIDATES
from .results import Results
from .sections import CLIENT_COUNTS, SECTIONS, STAGE_COUNTS
from .systems import SYSTEMS
from .targets import rounds_of, verdicts

UNMEASURED = "Not measured yet."
# More than this of other work during a section, in cores, and its figures get a warning.
BUSY = 0.15

Column = tuple[str, str, str]


def number(value: float) -> str:
    if value >= 100:
        return f"{float(f'{value:.3g}'):,.0f}"
    return f"{value:.1f}" if value >= 10 else f"{value:.{2 if value >= 0.1 else 3}f}"


def middle(values: Sequence[float]) -> str:
    return number(median(values)) if values else ""


def spread(values: Sequence[float]) -> str:
    if len(values) < 2:
        return middle(values)
    return f"{middle(values)} ({number(min(values))} to {number(max(values))})"


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in (head, *rows)]
    if len(lines) == 1:
        return UNMEASURED
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])


def measured(results: Results, section: str) -> list[str]:
    return [system for system in SYSTEMS if system in results.section(section)]


def caveats(results: Results, section: str) -> str:
    """What stands under a table: where it was measured, and what may have spoilt it."""
    if not (entries := list(results.section(section).values())):
        return ""
    commits = " and ".join(sorted({f"`{entry['commit']}`" for entry in entries}))
    origin = f"Commit {commits} on {entries[0]['machine']}."
    return "\n\n" + " ".join([origin, *warnings(results, section)])


def warnings(results: Results, section: str) -> list[str]:
    entries, notes = results.section(section).values(), []
    foreign = [
        value
        for entry in entries
        for turn in entry["figures"].values()
        for value in turn.get("foreign_cores", ())
    ]
    if foreign and median(foreign) > BUSY:
        notes.append(f"Other work took {median(foreign):.1f} cores while this was measured.")
    if len({entry["run"] for entry in entries}) > 1:
        notes.append("These rows come from more than one run.")
    if any(entry["client"] == "grpcio" for entry in entries):
        notes.append("Measured with the grpcio client.")
    return notes


def by_system(section: str, ranged: list[Column], plain: list[Column], results: Results) -> str:
    """`ranged` columns show the spread of the rounds, and `plain` ones only the median."""
    rows = [
        [
            SYSTEMS[system].title,
            *(spread(rounds_of(results, section, system, *key)) for _, *key in ranged),
            *(middle(rounds_of(results, section, system, *key)) for _, *key in plain),
        ]
        for system in measured(results, section)
    ]
    return table(["System", *(head for head, *_ in ranged + plain)], rows) + caveats(
        results, section
    )


def targets(results: Results) -> str:
    rows = []
    for each in verdicts(results):
        outcome = ("met" if each.is_met else "**missed**") if each.values else "not measured"
        outcome += "" if each.interleaved else " (separate runs)"
        target = f"{each.test} {each.bound:g}"
        rows.append([each.workload, each.measure, target, spread(each.values), outcome])
    notes = "".join(
        f"\n\n{name}: {text}" for name in SECTIONS if (text := " ".join(warnings(results, name)))
    )
    return table(["Workload", "Measure", "Target", "Measured", "Outcome"], rows) + notes


def overload(results: Results, section: str = "overload", system: str = "stagewise") -> str:
    heads = {name: name.capitalize() for name in ("peak", "offered", "completed", "refused")}
    heads |= {"refusal_p50_ms": "A refusal's p50, ms", "refusal_p99_ms": "Its p99, ms"}
    rows = [
        [name, *(spread(rounds_of(results, section, system, name, measure)) for measure in heads)]
        for name in ("hop", "embed")
        if results.section(section)
    ]
    return table(["Requests a second", *heads.values()], rows) + caveats(results, section)


def dispatcher(results: Results) -> str:
    rows = []
    for system in measured(results, "dispatcher"):
        rates = rounds_of(results, "dispatcher", system, "deep", "rate")
        costs = rounds_of(results, "dispatcher", system, "deep", "front_us")
        ceiling = number(1e6 / median(costs))
        rows.append([SYSTEMS[system].title, spread(rates), spread(costs), ceiling])
    head = ["System", "Requests/s", "Dispatching process, CPU µs a request", "Requests/s of CPU"]
    return table(head, rows) + caveats(results, "dispatcher")


def setups(results: Results) -> str:
    rows = []
    for system, workloads in CANDIDATES.items():
        for workload in workloads:
            for setup, figures in results.trials(system, workload).items():
                row = [SYSTEMS[system].title, workload, f"`{setup}`"]
                for turn, measure in (("alone", "p50_ms"), ("loaded", "rate")):
                    cell = middle(figures.get(turn, {}).get(measure, []))
                    best = results.best_setup(system, workload, alone=turn == "alone")
                    row.append(f"**{cell}**" if cell and str(best) == setup else cell)
                rows.append(row)
    return table(["Peer", "Workload", "Set-up", "p50 alone, ms", "Requests/s loaded"], rows)


SPEED = [("p50 alone, ms", "alone", "p50_ms"), ("Requests/s loaded", "loaded", "rate")]
IDLE = ("Idle, % of a core", "idle", "cpu_percent")
COSTS = [
    ("p99 loaded, ms", "loaded", "p99_ms"),
    ("CPU µs a request", "loaded", "cpu_us"),
    ("Client's µs", "loaded", "client_us"),
    IDLE,
]
TABLES: dict[str, Callable[[Results], str]] = {
    "targets": targets,
    **{name: partial(by_system, name, SPEED, COSTS) for name in ("hop", "big", "embed")},
    "ocr": partial(by_system, "ocr", [("Pages a second", "loaded", "rate")], [IDLE]),
    "streams": partial(
        by_system,
        "streams",
        [("First element alone, ms", "alone", "p50_ms"), ("Elements/s loaded", "loaded", "rate")],
        [
            ("Elements/s alone", "alone", "rate"),
            ("CPU µs an element", "loaded", "cpu_us"),
            *COSTS[2:],
        ],
    ),
    "sessions": partial(by_system, "sessions", SPEED[1:], COSTS),
    "memory": partial(by_system, "memory", [("PSS, MB", "loaded", "pss_mb")], []),
    "overload": overload,
    "stages": partial(by_system, "stages", [(str(n), str(n), "rate") for n in STAGE_COUNTS], []),
    "clients": partial(by_system, "clients", [(str(n), str(n), "rate") for n in CLIENT_COUNTS], []),
    "dispatcher": dispatcher,
    "setups": setups,
}


def fill_page(page: Path, results: Results) -> None:
    """Rewrites whatever stands between `<!-- bench NAME -->` and `<!-- end -->`."""

    def fill(found: re.Match[str]) -> str:
        return f"<!-- bench {found[1]} -->\n{TABLES[found[1]](results)}\n<!-- end -->"

    text = page.read_text("utf-8")
    page.write_text(re.sub(r"(?s)<!-- bench ([\w-]+) -->.*?<!-- end -->", fill, text), "utf-8")
