"""The text of `--help`: a line or two for each flag, in groups."""

import argparse
import shutil
import textwrap
from collections.abc import Collection

_COLUMN = 34  # at which the descriptions begin


def help_text(parser: argparse.ArgumentParser, rare: Collection[str], topic: str | None) -> str:
    """Without a topic, it leaves out the flags whose `dest` is in `rare`."""
    width = max(60, min(100, shutil.get_terminal_size().columns))
    word = (topic or "").lower().replace("_", "-")
    lines = []
    for group in parser._action_groups:
        entries = [
            line
            for action in group._group_actions
            if action.help
            and (word == "all" or word in f"{group.title} {action.option_strings}")
            and (word or action.dest not in rare)
            for line in _entry(action, width)
        ]
        own = group in (parser._positionals, parser._optionals)
        lines += ([] if own else ["", f"{group.title}:"]) + entries if entries else []
    if word and not lines:
        return help_text(parser, rare, None)
    if rare and not word:
        lines += ["", "--help=all lists every flag, and --help=WORD those with that word."]
    heading = [f"usage: {parser.usage}", "", parser.description or ""]
    return "\n".join([*heading, *[""] * bool(lines[0]), *lines, ""])


def _entry(action: argparse.Action, width: int) -> list[str]:
    value = str(action.metavar or action.dest.upper()) + " ..." * (action.nargs == "+")
    names = [name for name in action.option_strings if not name.startswith("--no-")]
    head = f"  {', '.join(names)} {value * (action.nargs != 0)}" if names else f"  {value}"
    lines = textwrap.wrap(
        (action.help or "") % vars(action), width - _COLUMN, break_on_hyphens=False
    )
    if len(head.rstrip()) + 2 > _COLUMN:
        return [head.rstrip(), *(" " * _COLUMN + line for line in lines)]
    return [(head if n == 0 else "").ljust(_COLUMN) + line for n, line in enumerate(lines)]
