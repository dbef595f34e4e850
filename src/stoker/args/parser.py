"""An argparse parser that accepts vLLM's spellings, and the types of its flags' values."""

import argparse
import copy
import json
import re
import sys
from collections.abc import Container, Iterable, Iterator
from decimal import Decimal
from typing import Any, NoReturn

from stoker.args.help import make_formatter, print_help
from stoker.contract.errors import StartupError, short_repr
from stoker.contract.files import user_path
from stoker.contract.settings import merged
from stoker.contract.vllm.flag_names import closest_flag, is_vllm_flag

_AMOUNT = re.compile(
    r"(?P<digits>\d+(?:_\d+)*(?:\.\d+)?) ?(?:(?P<prefix>[kmgt])(?P<unit>i?b)?)?", re.IGNORECASE
)
_PREFIX_POWERS = {"k": 1, "m": 2, "g": 3, "t": 4}


class Parser(argparse.ArgumentParser):
    """Accepts `--a_b` for `--a-b`, dotted JSON keys and `--config`. Each error is one line."""

    def __init__(self, **options: Any) -> None:
        # argparse has no public list of a parser's arguments, so they are recorded here.
        self.actions_by_flag: dict[str, argparse.Action] = {}
        self.group_titles: dict[argparse.Action, str] = {}  # "" for an argument in no group
        self.long_help_only: set[str] = set()  # the `dest` of each flag that plain --help omits
        self._error_prefix = ""  # the file and line, while an entry of `--config` is parsed
        # An abbreviation that works today would stop working when a flag is added.
        super().__init__(
            allow_abbrev=False, add_help=False, formatter_class=make_formatter, **options
        )
        self.add_argument("-h", "--help", nargs="?", action=_Help, default=argparse.SUPPRESS)

    def add_argument(self, *names: Any, **options: Any) -> argparse.Action:
        return self._record(super().add_argument(*names, **options), group_title="")

    def add_argument_group(self, title: str | None = None, *args: Any, **kwargs: Any) -> Any:
        """Returns a group whose arguments are recorded too."""
        group: Any = super().add_argument_group(title, *args, **kwargs)
        add_to_group = group.add_argument

        def add_and_record(*names: str, **options: Any) -> argparse.Action:
            return self._record(add_to_group(*names, **options), group_title=title or "")

        group.add_argument = add_and_record
        return group

    def _record(self, action: argparse.Action, group_title: str) -> argparse.Action:
        self.group_titles[action] = group_title
        for flag in action.option_strings:
            self.actions_by_flag[flag] = action
        return action

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        """Refuses unknown arguments, unlike argparse's method, so none is ever returned."""
        words = list(_normalise(sys.argv[1:] if args is None else args))
        parsed = self._parse_strictly(words, copy.copy(namespace))
        if "--config" in self.actions_by_flag and parsed.config is not None:
            parsed = self._parse_with_config(parsed.config, words, namespace)
        return parsed, []

    def _parse_with_config(self, path: str, words: list[str], namespace: Any) -> Any:
        """Parses the file's entries and then the command line, which therefore wins.

        The result's `origins` maps each flag whose value came from the file to its file and line.
        An error that is raised later, when the value is used, can then point there.
        """
        from stoker.args.config import read_config_file  # PyYAML is slow to import.

        try:
            entries = read_config_file(user_path(path), self.actions_by_flag)
        except StartupError as error:
            self.error(str(error))
        for entry in entries:
            self._error_prefix = f"{entry.origin}: "
            namespace = self._parse_strictly(list(_normalise(entry.words)), namespace)
        self._error_prefix = ""
        parsed = self._parse_strictly(words, namespace)

        on_command_line = {self.actions_by_flag.get(_flag_name(word)) for word in words}
        parsed.origins = {
            entry.flag: entry.origin
            for entry in entries
            if self.actions_by_flag[entry.flag] not in on_command_line
        }
        return parsed

    def _parse_strictly(self, words: list[str], namespace: Any) -> Any:
        # This check comes first, since argparse would take vLLM's `-dc` as short for `-dcp`.
        for name in map(_flag_name, words):
            if is_vllm_flag(name) and name not in self.actions_by_flag:
                self.error(f"the flag {short_repr(name)} is one of vLLM's, and is not supported")
        parsed, unknown = super().parse_known_args(words, namespace)
        for word in unknown:
            if word.startswith("-"):
                name = _flag_name(word)
                suggestion = closest_flag(name, self.actions_by_flag)
                hint = f"did you mean {suggestion}?" if suggestion else "--help lists the flags"
                self.error(f"the flag {short_repr(name)} is not supported; {hint}")
        for action in self.group_titles:
            # argparse fills a list of positionals only with the words before the next flag.
            if action.nargs == "*" and not action.option_strings:
                setattr(parsed, action.dest, [*getattr(parsed, action.dest), *unknown])
                return parsed
        if unknown:
            self.error(f"unexpected argument {short_repr(unknown[0])}")
        return parsed

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"stoker: error: {self._error_prefix}{message}\n")


class FlexibleArgumentParser(argparse.ArgumentParser):
    """A parser for users' scripts, which takes `--a_b` for `--a-b`, and dotted JSON keys."""

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        words = sys.argv[1:] if args is None else args
        own_flags = self._option_string_actions  # a script may itself spell a flag as `--a_b`
        return super().parse_known_args(list(_normalise(words, own_flags)), namespace)


class _Help(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, topic: Any, option_string: Any = None) -> None:
        print_help(
            parser,
            group_titles=parser.group_titles,
            long_help_only=parser.long_help_only,
            topic=topic,
        )
        parser.exit()


class JsonObject(argparse.Action):
    """Stores a JSON object. Repeats are merged, so `--flag.a 1 --flag.b 2` sets both keys."""

    def __call__(self, parser: Any, namespace: Any, text: Any, option_string: Any = None) -> None:
        value = _json_or_text(text)
        if not isinstance(value, dict):
            raise argparse.ArgumentError(self, f"{text!r} is not a JSON object")
        setattr(namespace, self.dest, merged(getattr(namespace, self.dest, None), value))


def _flag_name(word: str) -> str:
    return word.partition("=")[0]


def _normalise(words: Iterable[str], kept: Container[str] = ()) -> Iterator[str]:
    """Rewrites vLLM's spellings for argparse: `--a_b.c 1` becomes `--a-b={"c": 1}`."""
    remaining = iter(words)
    for word in remaining:
        # Only long flags, and short ones with a dotted key such as `-sc.method`, can change.
        if not re.match(r"--|-[a-z]+\.", word) or _flag_name(word) in kept:
            yield word
            continue
        dotted_name, equals, text = word.partition("=")
        flag, *keys = dotted_name.split(".")
        flag = flag.replace("_", "-")
        if not keys:
            yield flag + equals + text
            continue
        value = _json_or_text(text if equals else next(remaining, ""))
        for key in reversed(keys):
            value = {key: value}
        yield f"{flag}={json.dumps(value)}"


def _json_or_text(text: str) -> Any:
    """Reads a value as vLLM does: `1` and `[1]` are JSON, and `ngram` is a string as it stands."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


# The functions below are given to argparse as a flag's `type`.


def string_list(text: str) -> list[str]:
    """Parses a JSON list, as vLLM takes for the CORS flags. Other text is a list of one item."""
    value = _json_or_text(text)
    return [str(item) for item in value] if isinstance(value, list) else [text]


def amount(text: str) -> int:
    """Parses a count as vLLM does, where `32k` is 32,000 and `32K` is 32,768.

    With a unit, the unit decides: `4GB` is decimal and `4GiB` is binary.
    """
    match = _AMOUNT.fullmatch(text.strip())
    if not match or ("." in match["digits"] and not match["prefix"]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number such as 4096, 32k or 4G")
    digits, prefix, unit = match.groups()
    if not prefix:
        return int(digits)
    is_binary = unit.lower() == "ib" if unit else prefix.isupper()
    base = 1024 if is_binary else 1000
    return int(Decimal(digits) * base ** _PREFIX_POWERS[prefix.lower()])


def amount_or_auto(text: str) -> int | None:
    return None if text.lower() in ("auto", "-1") else amount(text)


def positive(text: str) -> int:
    """Parses an `amount` that must not be zero."""
    count = amount(text)
    if count == 0:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return count
