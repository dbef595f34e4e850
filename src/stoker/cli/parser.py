"""argparse with vLLM's spellings."""

import argparse
import copy
import difflib
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any, NoReturn

from stoker.contract.errors import StartupError, brief
from stoker.contract.files import read_text
from stoker.contract.settings import merged


class Parser(argparse.ArgumentParser):
    """Underscores stand for dashes in flags, and a mistake gets one line."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would stop working when a flag is added.
        super().__init__(allow_abbrev=False, **options)

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        """Nothing unknown is let through. The command line wins over a `--config` file."""
        words = list(_respelt(iter(sys.argv[1:] if args is None else args)))
        parsed = self._parse(words, copy.copy(namespace))
        if "--config" in self._option_string_actions and parsed.config:
            try:
                saved = self._parse(list(self._words_in(Path(parsed.config))), namespace)
            except StartupError as error:
                self.error(str(error))
            parsed = self._parse(words, saved)
        return parsed, []

    def _parse(self, words: list[str], namespace: Any) -> Any:
        parsed, unknown = super().parse_known_args(words, namespace)
        if flags := [word.partition("=")[0] for word in unknown if word.startswith("-")]:
            close = difflib.get_close_matches(flags[0].lower(), self._option_string_actions, 1, 0.7)
            hint = f"did you mean {close[0]}?" if close else "--help lists the flags"
            self.error(f"the flag {brief(flags[0])} is not supported; {hint}")
        if unknown:
            self.error(f"unexpected argument {brief(unknown[0])}")
        return parsed

    def _words_in(self, path: Path) -> Iterator[str]:
        """A YAML file of flags, as the words of a command line."""
        import yaml

        try:
            flags = yaml.safe_load(read_text(path.expanduser())) or {}
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            if isinstance(error, StartupError):
                raise
            raise StartupError(
                f"{path} is not valid YAML: {' '.join(str(error).split())}"
            ) from None
        if not isinstance(flags, Mapping):
            raise StartupError(f"{path} must map flags to their values, as in `port: 8000`")
        for key, value in flags.items():
            name, dot, keys = str(key).lstrip("-").partition(".")
            name = "--" + name.lower().replace("_", "-")
            action = self._option_string_actions.get(name)
            text = value if isinstance(value, str) else json.dumps(value, default=str)
            if value is None:
                continue
            if action and action.nargs == 0 and text.lower() in ("true", "false"):
                yield name if text.lower() == "true" else _negated(name)
            elif action and action.nargs == "+" and isinstance(value, list):
                yield from (name, *map(str, value)) if value else ()
            else:
                yield from _respelt(iter([f"{name}{dot}{keys}={text}"]))

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"stoker: error: {message}\n")


class JsonObject(argparse.Action):
    """A flag whose value is a JSON object. Repeats are merged, which makes dotted forms add up."""

    def __call__(self, parser: Any, namespace: Any, text: Any, option_string: Any = None) -> None:
        value = _json_or_text(text)
        if not isinstance(value, dict):
            raise argparse.ArgumentError(self, f"{text!r} is not a JSON object")
        setattr(namespace, self.dest, merged(getattr(namespace, self.dest, None), value))


def _negated(flag: str) -> str:
    return "--" + flag[5:] if flag.startswith("--no-") else "--no-" + flag[2:]


def words_or_json(text: str) -> list[str]:
    """vLLM takes some lists as one word of JSON."""
    value = _json_or_text(text)
    return [str(each) for each in value] if isinstance(value, list) else [text]


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _respelt(words: Iterator[str]) -> Iterator[str]:
    """`--a_b.c 1` becomes `--a-b={"c": 1}`."""
    for word in words:
        if not word.startswith(("--", "-cc.")):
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
