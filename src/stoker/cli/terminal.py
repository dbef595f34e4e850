"""Formats text for a terminal, in a way that also reads well in a pipe."""

import os
import re
import sys
from collections.abc import Sequence
from typing import TextIO

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline


def strip_control_characters(text: str) -> str:
    """Makes text from a model or a server safe to print, by breaking its escape sequences."""
    return _CONTROL_CHARACTERS.sub("", text)


def dim(text: str, stream: TextIO) -> str:
    """Returns the text in a faint style, if `stream` is a terminal that shows styles."""
    if not stream.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return text
    return f"\x1b[2m{text}\x1b[0m"


def note(text: str) -> None:
    """Prints a remark to stderr, so that stdout holds only the command's result."""
    print(dim(strip_control_characters(text), sys.stderr), file=sys.stderr, flush=True)


def table(rows: Sequence[Sequence[str]], align: str = "<") -> str:
    """Returns the rows with their cells padded into columns.

    `align` has a `<` (left) or `>` (right) for each leading column. The rest are right-aligned.
    """
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sides = align.ljust(len(widths), ">")
    lines = []
    for row in rows:
        cells = zip(row, sides, widths, strict=True)
        lines.append("  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip())
    return "\n".join(lines)
