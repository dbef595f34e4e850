"""The SVG elements that `stoker bench --plot` and benchmarks/chart.py both draw with."""

from collections.abc import Iterable
from html import escape


def document(elements: Iterable[str], *, width: int, height: int) -> str:
    """Returns an SVG file that shows the elements on a white background."""
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" '
        'font-family="sans-serif" font-size="12">'
    )
    background = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([opening, background, *elements, "</svg>"])


def text(content: str, *, x: float, y: float, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(content)}</text>'
