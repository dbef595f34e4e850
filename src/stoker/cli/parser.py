"""argparse with vLLM's spellings."""

import argparse
import json
import re
import sys
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any, NoReturn


class Parser(argparse.ArgumentParser):
    """Underscores stand for dashes in flags, and a mistake gets one line."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would stop working when a flag is added.
        super().__init__(allow_abbrev=False, **options)

    def parse_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        words = sys.argv[1:] if args is None else args
        return super().parse_args(list(_respelt(iter(words))), namespace)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"stoker: error: {message}\n")


class JsonObject(argparse.Action):
    """A flag whose value is a JSON object. Repeats are merged, which makes dotted forms add up."""

    def __call__(self, parser: Any, namespace: Any, text: Any, option_string: Any = None) -> None:
        value = _json_or_text(text)
        if not isinstance(value, dict):
            raise argparse.ArgumentError(self, f"{text!r} is not a JSON object")
        setattr(namespace, self.dest, _merged(getattr(namespace, self.dest, None), value))


def _merged(old: Any, new: Any) -> Any:
    if not isinstance(old, dict) or not isinstance(new, dict):
        return new
    return old | {key: _merged(old.get(key), value) for key, value in new.items()}


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _respelt(words: Iterator[str]) -> Iterator[str]:
    """`--a_b.c 1` becomes `--a-b={"c": 1}`."""
    for word in words:
        if not word.startswith("--"):
            yield word
            continue
        path, equals, text = word.partition("=")
        flag, *keys = path.split(".")
        if keys:
            value = _json_or_text(text if equals else next(words, ""))
            for key in reversed(keys):
                value = {key: value}
            equals, text = "=", json.dumps(value)
        yield flag.replace("_", "-") + equals + text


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
