"""A sweep as an SVG picture: throughput and two latencies, each against the load."""

import math
from collections.abc import Iterator, Sequence
from html import escape

from stoker.cli.bench.report import LATENCIES, label, statistic_names
from stoker.cli.client.http import Json

_COLOURS = ("#1f6feb", "#d9730d", "#b3261e", "#6e40c9")
_LEFT, _TOP, _WIDTH, _HEIGHT, _PANEL = 64, 84, 290, 220, 380  # pixels


def plot(results: list[Json], percentiles: Sequence[float]) -> str:
    panels = {"Output tokens/s": {"": "output_throughput"}} | {
        f"{LATENCIES[metric]} (ms)": {n: f"{n}_{metric}_ms" for n in statistic_names(percentiles)}
        for metric in ("ttft", "itl")
    }
    title = f"{results[0]['model_id']}, {results[0]['dataset_name']} prompts"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {3 * _PANEL} {_TOP + _HEIGHT + 90}" '
        'font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>',
        _text(16, 24, title, 'font-size="15"'),
    ]
    for place, (heading, series) in enumerate(panels.items()):
        parts.append(f'<g transform="translate({place * _PANEL + _LEFT} {_TOP})">')
        parts += [_text(0, -30, heading, 'font-weight="bold"'), *_panel(results, series), "</g>"]
    return "\n".join([*parts, "</svg>"])


def _panel(results: list[Json], series: dict[str, str]) -> Iterator[str]:
    highest = max(result[key] or 0 for result in results for key in series.values()) or 1
    unit = 10 ** math.floor(math.log10(highest / 5))
    step = next(unit * digit for digit in (1, 2, 5, 10) if 5 * unit * digit >= highest)
    steps = math.ceil(highest / step)
    for tick in range(steps + 1):
        y = _HEIGHT * (1 - tick / steps)
        yield f'<path d="M0 {y:.1f}h{_WIDTH}" stroke="#ddd"/>'
        yield _text(-8, y + 4, f"{tick * step:,g}", 'text-anchor="end"')
    places = [_WIDTH * (index + 0.5) / len(results) for index in range(len(results))]
    for x, result in zip(places, results, strict=True):
        turn = f'text-anchor="end" transform="rotate(-35 {x:.1f} {_HEIGHT + 16})"'
        yield _text(x, _HEIGHT + 16, label(result), turn)
    for index, (name, key) in enumerate(series.items()):
        colour = _COLOURS[index % len(_COLOURS)]
        points = [
            (round(x, 1), round(_HEIGHT * (1 - result[key] / (steps * step)), 1))
            for x, result in zip(places, results, strict=True)
            if result[key] is not None
        ]
        line = " ".join(f"{x},{y}" for x, y in points)
        yield f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>'
        yield from (f'<circle cx="{x}" cy="{y}" r="3" fill="{colour}"/>' for x, y in points)
        yield _text(60 * index, -12, name, f'fill="{colour}"')


def _text(x: float, y: float, text: str, style: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(text)}</text>'
