"""argparse with vLLM's spellings."""

import argparse
import re
import sys
from collections.abc import Iterable
from decimal import Decimal
from typing import Any, NoReturn


class Parser(argparse.ArgumentParser):
    """Underscores stand for dashes in flags, and a mistake gets one line."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would stop working when a flag is added.
        super().__init__(allow_abbrev=False, **options)

    def parse_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        words = sys.argv[1:] if args is None else args
        dashed = [re.sub(r"^--[^=]+", lambda flag: flag[0].replace("_", "-"), w) for w in words]
        return super().parse_args(dashed, namespace)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"stoker: error: {message}\n")


def amount(text: str) -> int:
    """A count as vLLM reads it, where `32k` is 32,000 and `32K` is 32,768; also `4GiB`, `4GB`."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?b)?)?", text.strip(), re.IGNORECASE)
    if not match or ("." in match[1] and not match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number such as 4096, 32k or 4G")
    digits, prefix, unit = match.groups()
    if not prefix:
        return int(digits)
    binary = unit.lower() == "ib" if unit else prefix.isupper()
    return int(Decimal(digits) * (1024 if binary else 1000) ** (1 + "kmgt".index(prefix.lower())))


def amount_or_auto(text: str) -> int | None:
    return None if text.lower() in ("auto", "-1") else amount(text)
