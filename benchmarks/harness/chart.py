"""The chart of docs/performance.md: for each workload, the servers' latency and throughput."""

from collections.abc import Iterator
from html import escape
from statistics import median

from .results import Results
from .systems import SYSTEMS
from .tables import UNMEASURED, number
from .targets import P50, RATE, rounds_of

WORKLOADS = {"hop": "hop: 64 bytes", "big": "big: 4 MB", "embed": "embed: one sentence"}
MEASURES = {P50: "p50 alone, ms (less is better)", RATE: "requests a second, loaded"}
OURS, THEIRS, INK = "#1f6feb", "#afb8c1", "#1f2328"
COLOURS = {
    "stagewise": OURS,
    "stream": "#79b0ff",
    "triton": THEIRS,
    "mosec": THEIRS,
    "ray-serve": THEIRS,
}
LABELS, PANEL, BAR, ROW, MARGIN = 180, 330, 260, 22, 16
WIDTH = LABELS + PANEL * len(MEASURES)


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{style}>{escape(words)}</text>'


def panel(rounds: dict[str, list[float]], left: int, top: int) -> Iterator[str]:
    """A bar for each median, from zero, and a line from the least round to the greatest."""
    scale = BAR / max(map(max, rounds.values()))
    for row, (system, values) in enumerate(rounds.items()):
        y, low, high = top + row * ROW, left + min(values) * scale, left + max(values) * scale
        width, colour = median(values) * scale, COLOURS[system]
        yield f'<rect x="{left}" y="{y - 12}" width="{width:.1f}" height="16" fill="{colour}"/>'
        yield f'<path d="M{low:.1f} {y - 4}H{high:.1f}" stroke="{INK}"/>'
        yield text(high + 6, y, number(median(values)))


def draw_chart(results: Results) -> str:
    shapes, top = [], 2 * MARGIN
    for workload, title in WORKLOADS.items():
        systems = [system for system in COLOURS if system in results.section(workload)]
        if not systems:
            continue
        shapes.append(text(MARGIN, top, title, ' font-weight="bold"'))
        for row, system in enumerate(systems, 1):
            shapes.append(text(MARGIN, top + row * ROW, SYSTEMS[system].title))
        for column, (key, heading) in enumerate(MEASURES.items()):
            left = LABELS + column * PANEL
            rounds = {system: rounds_of(results, workload, system, *key) for system in systems}
            shapes += [text(left, top, heading, ' fill="#59636e"'), *panel(rounds, left, top + ROW)]
        top += (len(systems) + 2) * ROW
    height = top - ROW if shapes else top + MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
            f'viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12" fill="{INK}">',
            "<title>Latency and throughput of Stagewise and its peers</title>",
            '<rect width="100%" height="100%" fill="white"/>',
            *(shapes or [text(MARGIN, top, UNMEASURED)]),
            "</svg>\n",
        ]
    )
