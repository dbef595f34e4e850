"""Reads a `--config` file, which is YAML that maps flags to their values.

This uses PyYAML's nodes and not `yaml.safe_load`, for two reasons. A node knows its line, which
each error names. It also keeps a scalar as it was written, where YAML would read the API key 0123
as 83 and the model name 1.10 as 1.1.
"""

import argparse
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import yaml

from stoker.contract.errors import StartupError
from stoker.contract.files import read_text

_TRUE_WORDS = ("true", "yes", "on", "1")
_FALSE_WORDS = ("false", "no", "off", "0")


class ConfigEntry(NamedTuple):
    origin: str  # the file and line, as an error names them
    flag: str
    words: list[str]  # the flag and its values, as they would stand on a command line


def read_config_file(path: Path, actions: Mapping[str, argparse.Action]) -> list[ConfigEntry]:
    """Returns the entries that set something. `actions` maps the parser's flags to its actions."""
    text = read_text(path)
    entries = []
    line = 1
    try:
        loader = yaml.SafeLoader(text)
        for key, value in _top_level_pairs(loader, path):
            line = key.start_mark.line + 1
            origin = f"{path}, line {line}"
            flag, json_path = _split_key(_as_text(loader, key))
            if flag == "--config":
                raise StartupError(f"{origin}: one config file cannot name another")
            words = _as_words(
                loader, value, flag=flag, json_path=json_path, action=actions.get(flag)
            )
            if words:
                entries.append(ConfigEntry(origin, flag, words))
    except StartupError:  # This is a ValueError too, but it already has its message.
        raise
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        line, cause = _locate_error(error, text, default_line=line)
        raise StartupError(f"{path}, line {line}: not valid YAML ({cause})") from None
    return entries


def _top_level_pairs(loader: yaml.SafeLoader, path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    root = loader.get_single_node()
    if root is None or _is_null(root):
        return []
    if not isinstance(root, yaml.MappingNode):
        origin = f"{path}, line {root.start_mark.line + 1}"
        raise StartupError(f"{origin}: the file must map flags to values, as in `port: 8000`")
    loader.flatten_mapping(root)  # This expands YAML's merge key, `<<`.
    return list(root.value)


def _split_key(key: str) -> tuple[str, str]:
    """Splits a key such as `hf_overrides.a.b` into its flag and its JSON path, `.a.b`."""
    name, dot, rest = key.lstrip("-").partition(".")
    flag = "--" + name.lower().replace("_", "-").replace("model-tag", "model")
    return flag, dot + rest


def _as_words(
    loader: yaml.SafeLoader,
    value: yaml.Node,
    *,
    flag: str,
    json_path: str,
    action: argparse.Action | None,
) -> list[str]:
    """Returns the command line for one entry. It is empty if the entry has no value."""
    nargs = action.nargs if action else None
    is_list = nargs == "+" and isinstance(value, yaml.SequenceNode)
    if _is_null(value) or (is_list and not value.value):
        # An API key that a deployment tool failed to fill in must not leave the server open, so
        # it is passed on as an empty key, which is refused.
        return ["--api-key="] if flag == "--api-key" else []
    if is_list:
        return [flag, *(_as_text(loader, item) for item in value.value)]

    text = _as_text(loader, value)
    if nargs == 0 and text.lower() in _TRUE_WORDS:
        return [flag]
    if nargs == 0 and text.lower() in _FALSE_WORDS:
        return [_negated(flag)]
    if json_path and value.tag.endswith(":bool"):  # YAML's `yes` must become JSON's `true`.
        text = json.dumps(text.lower() in _TRUE_WORDS)
    return [f"{flag}{json_path}={text}"]


def _negated(flag: str) -> str:
    if flag.startswith("--no-"):
        return "--" + flag.removeprefix("--no-")
    return "--no-" + flag.removeprefix("--")


def _as_text(loader: yaml.SafeLoader, node: yaml.Node) -> str:
    """Returns a scalar as it was written, and a list or a mapping as JSON."""
    if isinstance(node, yaml.ScalarNode):
        return str(node.value)
    return json.dumps(loader.construct_object(node, deep=True), default=str)


def _is_null(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")


def _locate_error(error: Exception, text: str, default_line: int) -> tuple[int, str]:
    """Returns the line at which PyYAML failed, and the cause in one line."""
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        line = error.problem_mark.line + 1
        cause = ", ".join(part for part in (error.context, error.problem) if part)
        if error.context_mark and error.context_mark.line + 1 != line:
            cause += f"; see also line {error.context_mark.line + 1}"
        return line, cause
    cause = str(error).splitlines()[0]
    if isinstance(error, yaml.reader.ReaderError):  # a character that YAML forbids
        return text.count("\n", 0, error.position) + 1, cause
    return default_line, cause
