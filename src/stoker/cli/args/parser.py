"""argparse with vLLM's spellings."""

import argparse
import copy
import json
import re
import sys
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any, NoReturn

from stoker.cli.args.help import help_text
from stoker.contract.errors import StartupError, short_repr
from stoker.contract.files import user_path
from stoker.contract.settings import merged
from stoker.contract.vllm.flag_names import closest_flag, is_vllm_flag


class Parser(argparse.ArgumentParser):
    """Underscores stand for dashes in flags, and a mistake gets one line."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would stop working when a flag is added.
        super().__init__(allow_abbrev=False, add_help=False, **options)
        self.add_argument("-h", "--help", nargs="?", action=_Help, default=argparse.SUPPRESS)
        self.rare: set[str] = set()  # the `dest` of each flag that the short help leaves out
        self._where = ""  # the file and line of the words being parsed

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        """Nothing unknown is let through. The command line wins over a `--config` file."""
        words = list(_respelt(iter(sys.argv[1:] if args is None else args)))
        parsed = self._parse(words, copy.copy(namespace))
        if "--config" not in self._option_string_actions or parsed.config is None:
            return parsed, []
        from stoker.cli.args.config import read_flags

        try:
            entries = list(read_flags(user_path(parsed.config), self._option_string_actions))
        except StartupError as error:
            self.error(str(error))
        for where, _, saved in entries:
            self._where = f"{where}: "
            namespace = self._parse(list(_respelt(iter(saved))), namespace)
        self._where = ""
        typed = {self._option_string_actions.get(word.partition("=")[0]) for word in words}
        parsed = self._parse(words, namespace)
        parsed.origins = {  # for the errors that come once the values are put to use
            flag: where
            for where, flag, _ in entries
            if self._option_string_actions[flag] not in typed
        }
        return parsed, []

    def _parse(self, words: list[str], namespace: Any) -> Any:
        # This comes first, since argparse would take vLLM's `-dc` as short for `-dcp`.
        for name in (word.partition("=")[0] for word in words):
            if is_vllm_flag(name) and name not in self._option_string_actions:
                self.error(f"the flag {short_repr(name)} is one of vLLM's, and is not supported")
        parsed, unknown = super().parse_known_args(words, namespace)
        if flags := [word.partition("=")[0] for word in unknown if word.startswith("-")]:
            close = closest_flag(flags[0], self._option_string_actions)
            hint = f"did you mean {close}?" if close else "--help lists the flags"
            self.error(f"the flag {short_repr(flags[0])} is not supported; {hint}")
        if unknown:
            self.error(f"unexpected argument {short_repr(unknown[0])}")
        return parsed

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"stoker: error: {self._where}{message}\n")


class _Help(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, topic: Any, option_string: Any = None) -> None:
        parser._print_message(help_text(parser, parser.rare, topic), sys.stdout)
        parser.exit()


class JsonObject(argparse.Action):
    """A flag whose value is a JSON object. Repeats are merged, which makes dotted forms add up."""

    def __call__(self, parser: Any, namespace: Any, text: Any, option_string: Any = None) -> None:
        value = _json_or_text(text)
        if not isinstance(value, dict):
            raise argparse.ArgumentError(self, f"{text!r} is not a JSON object")
        setattr(namespace, self.dest, merged(getattr(namespace, self.dest, None), value))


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
        if not re.match(r"--|-[a-z]+\.", word):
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
    pattern = r"(\d+(?:_\d+)*(?:\.\d+)?) ?(?:([kmgt])(i?b)?)?"
    match = re.fullmatch(pattern, text.strip(), re.IGNORECASE)
    if not match or ("." in match[1] and not match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number such as 4096, 32k or 4G")
    digits, prefix, unit = match.groups()
    if not prefix:
        return int(digits)
    binary = unit.lower() == "ib" if unit else prefix.isupper()
    return int(Decimal(digits) * (1024 if binary else 1000) ** (1 + "kmgt".index(prefix.lower())))


def amount_or_auto(text: str) -> int | None:
    return None if text.lower() in ("auto", "-1") else amount(text)


def positive(text: str) -> int:
    if not (count := amount(text)):
        raise argparse.ArgumentTypeError("it must be at least 1")
    return count
