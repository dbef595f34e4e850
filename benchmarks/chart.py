"""The races as an SVG picture: a panel for each model and workload, and a bar for each server."""

from collections.abc import Iterator
from html import escape

from race import WORKLOADS, Row

COLOURS = {"Stoker": "#d9540d", "llama.cpp": "#57606a", "vLLM": "#afb8c1"}
UNITS = {"agent": "turns/minute"}
LEFT, TOP, PANEL, BAR, LINE = 100, 34, 170, 115, 17  # pixels


def chart(races: dict[str, dict[str, Row]]) -> str:
    parts = [
        _text(LEFT + place * PANEL, 20, f"{name} ({UNITS.get(name, 'tokens/s')})")
        for place, name in enumerate(WORKLOADS)
    ]
    top = TOP
    for model, servers in races.items():
        parts += [_text(12, top + 14, model, 'font-weight="bold"'), *_bars(servers, top + 22)]
        top += 34 + LINE * len(servers)
    size = f'viewBox="0 0 {LEFT + len(WORKLOADS) * PANEL} {top}"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([opening, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>"])


def _bars(servers: dict[str, Row], top: int) -> Iterator[str]:
    """Each panel has a scale of its own, from zero to its best figure."""
    for line, (server, row) in enumerate(servers.items()):
        y = top + line * LINE
        yield _text(LEFT - 8, y + 11, server, 'text-anchor="end"')
        for place, name in enumerate(WORKLOADS):
            x = LEFT + place * PANEL
            width = BAR * row[name] / max(each[name] for each in servers.values())
            yield f'<path d="M{x} {y}h{width:.1f}v13H{x}z" fill="{COLOURS[server]}"/>'
            yield _text(x + width + 4, y + 11, f"{row[name]:.1f}")


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(text)}</text>'
