"""Draws the results of `race.py` as SVG: a panel for each model and workload, a bar per server."""

from collections.abc import Iterator

from race import WORKLOADS, Row

from stoker.cli.bench import svg

COLOURS = {
    "Stoker": "#d9540d",
    "llama.cpp": "#57606a",
    "ik_llama.cpp": "#8c959f",
    "OpenVINO": "#6e8fb3",
    "vLLM": "#afb8c1",
}
UNITS = {"agent": "turns/minute"}  # The other workloads count tokens/s.

# These are in pixels.
LEFT_MARGIN = 100
HEADING_HEIGHT = 34
PANEL_WIDTH = 170
LONGEST_BAR = 115
LINE_HEIGHT = 17


def chart(races: dict[str, dict[str, Row]]) -> str:
    """`races` maps each model's title to the figures of each server."""
    elements = []
    for index, workload in enumerate(WORKLOADS):
        heading = f"{workload} ({UNITS.get(workload, 'tokens/s')})"
        elements.append(svg.text(heading, x=LEFT_MARGIN + index * PANEL_WIDTH, y=20))
    top = HEADING_HEIGHT
    for model, rows in races.items():
        elements.append(svg.text(model, x=12, y=top + 14, attributes='font-weight="bold"'))
        elements.extend(_bars(rows, top + 22))
        top += HEADING_HEIGHT + LINE_HEIGHT * len(rows)
    return svg.document(elements, width=LEFT_MARGIN + len(WORKLOADS) * PANEL_WIDTH, height=top)


def _bars(rows: dict[str, Row], top: int) -> Iterator[str]:
    """Yields one model's bars. Each panel has its own scale, from zero to its best figure."""
    best = {workload: max(row.get(workload, 0) for row in rows.values()) for workload in WORKLOADS}
    for line, (server, row) in enumerate(rows.items()):
        y = top + line * LINE_HEIGHT
        yield svg.text(server, x=LEFT_MARGIN - 8, y=y + 11, attributes='text-anchor="end"')
        for index, workload in enumerate(WORKLOADS):
            if workload not in row:
                continue
            x = LEFT_MARGIN + index * PANEL_WIDTH
            width = LONGEST_BAR * row[workload] / best[workload]
            yield f'<path d="M{x} {y}h{width:.1f}v13H{x}z" fill="{COLOURS[server]}"/>'
            yield svg.text(f"{row[workload]:.1f}", x=x + width + 4, y=y + 11)
