"""A `--config` file: YAML that maps flags to their values."""

import argparse
import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import yaml

from stoker.contract.errors import StartupError
from stoker.contract.files import read_text

_SWITCH_WORDS = dict.fromkeys(("true", "yes", "on", "1"), True)
_SWITCH_WORDS |= dict.fromkeys(("false", "no", "off", "0"), False)


def read_flags(
    path: Path, actions: Mapping[str, argparse.Action]
) -> Iterator[tuple[str, str, list[str]]]:
    """Each entry's file and line, its flag, and the words that a command line would have for it."""
    text, line = read_text(path), 1
    try:
        loader = yaml.SafeLoader(text)
        if (root := loader.get_single_node()) is None or _is_null(root):
            return
        if not isinstance(root, yaml.MappingNode):
            where = f"{path}, line {root.start_mark.line + 1}"
            raise StartupError(f"{where}: the file must map flags to values, as in `port: 8000`")
        loader.flatten_mapping(root)
        for key, value in root.value:
            line = key.start_mark.line + 1
            name, dot, keys = _text(loader, key).lstrip("-").partition(".")
            flag = "--" + name.lower().replace("_", "-").replace("model-tag", "model")
            if flag == "--config":
                raise StartupError(f"{path}, line {line}: one config file cannot name another")
            if words := _words(loader, flag, dot + keys, actions.get(flag), value):
                yield f"{path}, line {line}", flag, words
    except StartupError:
        raise
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        cause = str(error).splitlines()[0]
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            line = error.problem_mark.line + 1
            cause = ", ".join(filter(None, [error.context, error.problem]))
            if error.context_mark and error.context_mark.line + 1 != line:
                cause += f"; see also line {error.context_mark.line + 1}"
        elif isinstance(error, yaml.reader.ReaderError):
            line = text.count("\n", 0, error.position) + 1
        raise StartupError(f"{path}, line {line}: not valid YAML ({cause})") from None


def _words(
    loader: yaml.SafeLoader, flag: str, keys: str, action: argparse.Action | None, value: yaml.Node
) -> list[str]:
    many = action is not None and action.nargs == "+" and isinstance(value, yaml.SequenceNode)
    if _is_null(value) or (many and not value.value):
        # A key that a deployment tool failed to fill in must not leave the server open.
        return ["--api-key="] if flag == "--api-key" else []
    if many:
        return [flag, *(_text(loader, each) for each in value.value)]
    text = _text(loader, value)
    if action and action.nargs == 0 and text.lower() in _SWITCH_WORDS:
        negated = "--" + flag[5:] if flag.startswith("--no-") else "--no-" + flag[2:]
        return [flag if _SWITCH_WORDS[text.lower()] else negated]
    if keys and value.tag.endswith(":bool"):  # a part of a JSON value
        text = json.dumps(_SWITCH_WORDS[text.lower()])
    return [f"{flag}{keys}={text}"]


def _text(loader: yaml.SafeLoader, node: yaml.Node) -> str:
    """A lone value stays as it is written: to YAML, the key 0123 is 83 and the name 1.10 is 1.1."""
    if isinstance(node, yaml.ScalarNode):
        return str(node.value)
    return json.dumps(loader.construct_object(node, deep=True), default=str)


def _is_null(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")
