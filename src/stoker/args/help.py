"""`--help`, which lists the common flags, and `--help=WORD`, which searches all of them."""

import argparse
import shutil
from collections.abc import Collection, Mapping

_SHORT_HELP_FOOTER = "--help=all lists every flag, and --help=WORD those with that word."


def make_formatter(prog: str) -> argparse.HelpFormatter:
    width = max(60, min(100, shutil.get_terminal_size().columns))
    return argparse.RawDescriptionHelpFormatter(prog, max_help_position=34, width=width)


def print_help(
    parser: argparse.ArgumentParser,
    *,
    group_titles: Mapping[argparse.Action, str],
    long_help_only: Collection[str],
    topic: str | None,
) -> None:
    """Prints the flags that match `topic`, or the short help if none does.

    This hides the other flags for good, so the parser should exit afterwards.
    """
    word = (topic or "").lower().replace("_", "-")
    documented = [action for action in group_titles if action.help]
    if word == "all":
        shown = documented
    elif word:
        shown = [
            action
            for action in documented
            if any(word in name for name in (group_titles[action], *action.option_strings))
        ]
    else:
        shown = []
    if not shown:
        shown = [action for action in documented if action.dest not in long_help_only]
        if len(shown) < len(documented):
            parser.epilog = _SHORT_HELP_FOOTER
    for action in group_titles:
        if action not in shown:
            action.help = argparse.SUPPRESS
    parser.print_help()
