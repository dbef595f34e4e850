"""Draws a sweep as SVG: throughput and latencies against load."""

import math
from collections.abc import Iterator, Sequence

from stoker.cli.bench import svg
from stoker.cli.bench.report import LATENCY_TITLES, is_pooling, load_label, named_percentiles
from stoker.cli.client.http import Json

_COLOURS = ("#1f6feb", "#d9730d", "#b3261e", "#6e40c9")
_MAX_TICKS = 5  # above zero, on the vertical axis

# These are in pixels. A panel is one plotting area with its margins.
_PANEL_WIDTH = 380
_AREA_WIDTH = 290
_AREA_HEIGHT = 220
_LEFT_MARGIN = 64
_TOP_MARGIN = 84
_BOTTOM_MARGIN = 90


def plot(results: list[Json], percentiles: Sequence[float]) -> str:
    # Each panel maps the names in its legend to keys of a result.
    if is_pooling(results[0]):
        panels = {"Inputs/s": {"": "input_sequence_throughput"}}
        metrics = ["e2el"]
    else:
        panels = {"Output tokens/s": {"": "output_throughput"}}
        metrics = ["ttft", "itl"]
    for metric in metrics:
        curves = {name: f"{name}_{metric}_ms" for name in named_percentiles(percentiles)}
        panels[f"{LATENCY_TITLES[metric]} (ms)"] = curves

    title = f"{results[0]['model_id']}, {results[0]['dataset_name']} prompts"
    elements = [svg.text(title, x=16, y=24, attributes='font-size="15"')]
    for index, (heading, curves) in enumerate(panels.items()):
        left = index * _PANEL_WIDTH + _LEFT_MARGIN
        elements.append(f'<g transform="translate({left} {_TOP_MARGIN})">')
        elements.append(svg.text(heading, x=0, y=-30, attributes='font-weight="bold"'))
        elements.extend(_panel(results, curves))
        elements.append("</g>")
    height = _TOP_MARGIN + _AREA_HEIGHT + _BOTTOM_MARGIN
    return svg.document(elements, width=len(panels) * _PANEL_WIDTH, height=height)


def _panel(results: list[Json], curves: dict[str, str]) -> Iterator[str]:
    """Yields the axes, curves and legend, relative to the plotting area's top left corner."""
    highest = max(result[key] or 0 for result in results for key in curves.values()) or 1
    tick_step = _tick_step(highest)
    num_ticks = math.ceil(highest / tick_step)

    def y_of(value: float) -> float:
        return round(_AREA_HEIGHT * (1 - value / (num_ticks * tick_step)), 1)

    for tick in range(num_ticks + 1):
        value = tick * tick_step
        yield f'<path d="M0 {y_of(value)}h{_AREA_WIDTH}" stroke="#ddd"/>'
        yield svg.text(f"{value:,g}", x=-8, y=y_of(value) + 4, attributes='text-anchor="end"')

    x_positions = [_AREA_WIDTH * (index + 0.5) / len(results) for index in range(len(results))]
    label_y = _AREA_HEIGHT + 16
    for x, result in zip(x_positions, results, strict=True):
        slanted = f'text-anchor="end" transform="rotate(-35 {x:.1f} {label_y})"'
        yield svg.text(load_label(result), x=x, y=label_y, attributes=slanted)

    for index, (name, key) in enumerate(curves.items()):
        colour = _COLOURS[index % len(_COLOURS)]
        points = [
            (round(x, 1), y_of(result[key]))
            for x, result in zip(x_positions, results, strict=True)
            if result[key] is not None
        ]
        path = " ".join(f"{x},{y}" for x, y in points)
        yield f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>'
        for x, y in points:
            yield f'<circle cx="{x}" cy="{y}" r="3" fill="{colour}"/>'
        yield svg.text(name, x=60 * index, y=-12, attributes=f'fill="{colour}"')


def _tick_step(highest: float) -> float:
    """Returns the smallest round step, such as 0.2, 5 or 100, whose ticks reach `highest`."""
    power_of_ten: float = 10 ** math.floor(math.log10(highest / _MAX_TICKS))
    steps = (power_of_ten * factor for factor in (1, 2, 5, 10))
    return next(step for step in steps if _MAX_TICKS * step >= highest)
