"""Writing for a person at a terminal, in a way that also reads well in a pipe."""

import os
import re
import sys
from collections.abc import Sequence
from typing import TextIO

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    """Text from a model or a server, without the characters that give a terminal orders."""
    return _CONTROLS.sub("", text)


def dim(text: str, stream: TextIO) -> str:
    styled = stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return f"\x1b[2m{text}\x1b[0m" if styled else text


def note(text: str) -> None:
    """Something beside the command's result."""
    print(dim(harmless(text), sys.stderr), file=sys.stderr, flush=True)


def table(rows: Sequence[Sequence[str]], align: str = "<") -> str:
    """`align` has a `<` or `>` for the first columns. The others are set to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    layout = "  ".join(
        f"{{:{side}{width}}}"
        for side, width in zip(align.ljust(len(widths), ">"), widths, strict=True)
    )
    return "\n".join(layout.format(*row).rstrip() for row in rows)
