"""Parses tool calls whose arguments are a JSON object.

A call is either one object, as in `{"name": "f", "arguments": {...}}`, or a name before its
arguments, as in `f[ARGS]{...}`.
"""

import re
from collections.abc import Container, Mapping
from typing import NamedTuple

from stoker.text.format_types import NAME_CHARACTERS, ToolFormat
from stoker.text.json_text import json_string, parse_json
from stoker.text.markers import markers
from stoker.text.replies.deltas import DeltaBuffer
from stoker.text.replies.json_repair import QUOTES, JsonRepairer, repair_json
from stoker.text.replies.scanner import SPACE, Parsing, Scanner, Sink, discard
from stoker.text.tools import Tool

_BEFORE_FIRST_CALL = re.compile(r"[\s,;\[]*")
_BETWEEN_CALLS = re.compile(r"[\s,;]*")
_UNQUOTED_KEY = re.compile(r"\w*")
_ARGUMENTS_KEYS = ("arguments", "parameters")
_WRONG_ARGUMENTS_KEYS = ("args", "params", "input")  # these count only if the right key is absent
_CALL_KEYS = ("name", "type", "id", *_ARGUMENTS_KEYS)


class _Header(NamedTuple):
    """The part of a call up to the end of its name."""

    name: str
    in_object: bool = True  # the name is a member of an object, and does not stand before one
    arguments: str | None = None  # their JSON, if they came before the name


class JsonCallParser:
    """Where a method takes `names`, a call must have one of them. None allows any name."""

    def __init__(
        self,
        scanner: Scanner,
        deltas: DeltaBuffer,
        tool_format: ToolFormat,
        *,
        tools: Mapping[str, Tool],
    ) -> None:
        self._scanner = scanner
        self._deltas = deltas
        self._format = tool_format
        self._tools = tools

    def read_name(self, opener: str) -> Parsing[str]:
        """Reads and returns the name of the call after an opener, or "" if no call follows."""
        header = yield from self._read_first_header(names=None)
        return header.name if header else ""

    def read(self, opener: str) -> Parsing[bool]:
        """Reads one call or a list of them, and returns whether there was any.

        If `opener` is empty the JSON may be mere text, so only the request's tools make a call.
        """
        scanner = self._scanner
        names = None if opener else self._tools
        header = yield from self._read_first_header(names)
        if not header:
            return False
        self._deltas.begin_call(header.name)
        if not header.in_object:
            if (yield from self._read_value(self._deltas.add_arguments)):
                self._deltas.end_call()
            return True
        yield from self._read_rest_of_object(header)
        while True:
            yield from scanner.read_while(_BETWEEN_CALLS)
            start = scanner.position
            if (yield from scanner.peek()) != "{":
                break
            header = yield from self._read_object_header(names)
            if not header:
                if not (yield from scanner.is_truncated_here()) and scanner.may_look_far_ahead:
                    scanner.seek(start)
                break
            self._deltas.begin_call(header.name)
            yield from self._read_rest_of_object(header)
        closers = markers("]", "}", padded=self._format.closers)
        yield from scanner.skip_all(closers)
        yield from scanner.read_while(SPACE)
        scanner.drop_partial_marker(closers)
        return True

    def is_call_without_opener(self, names: Container[str]) -> Parsing[bool]:
        """Reads JSON in the answer, and returns whether it is a call whose opener was dropped."""
        scanner = self._scanner
        start = scanner.position
        if not (yield from self._read_first_header(names)):
            return False
        scanner.seek(start)
        if not (yield from self._read_value(discard)):
            return False
        if self._format.without_opener == "before_closer":
            return bool((yield from scanner.peek_marker(markers(padded=self._format.closers))))
        written = scanner.text_since(start)
        yield from scanner.read_while(SPACE)
        has_arguments = any(f'"{key}"' in written for key in _ARGUMENTS_KEYS)
        return has_arguments and not (yield from scanner.peek()) and not scanner.truncated

    def _read_first_header(self, names: Container[str] | None) -> Parsing[_Header | None]:
        scanner = self._scanner
        yield from scanner.skip_all(markers(padded=self._format.openers))
        yield from scanner.read_while(_BEFORE_FIRST_CALL)
        if self._format.name_ends and (yield from scanner.peek()) != "{":
            header = yield from self._read_name_before_object()
            return header if header and (names is None or header.name in names) else None
        return (yield from self._read_object_header(names))

    def _read_name_before_object(self) -> Parsing[_Header | None]:
        """Reads a name, and perhaps a call id, up to the arguments."""
        scanner = self._scanner
        name_ends = self._format.name_ends
        id_length = self._format.id_length
        name = yield from scanner.read_while(NAME_CHARACTERS)
        if name not in self._tools and name[:-id_length] in self._tools:
            call_id = name[-id_length:]
            if call_id.isalnum() and not call_id.isalpha():  # the marker before the id was dropped
                name = name.removesuffix(call_id)
        while (yield from scanner.accept_after_space(markers(padded=name_ends))):
            yield from scanner.read_while(SPACE)
            yield from scanner.read_while(NAME_CHARACTERS)
        yield from scanner.read_while(SPACE)
        scanner.drop_partial_marker(markers(*name_ends))
        if name and (yield from scanner.peek()) == "{":
            return _Header(name, in_object=False)
        return None

    def _read_object_header(self, names: Container[str] | None) -> Parsing[_Header | None]:
        """Reads an object as far as the value of its `name`."""
        if not (yield from self._scanner.accept(markers("{"))):
            return None
        if names is None:
            yield from self._scanner.skip_all(markers("{"))
        arguments = None
        while (key := (yield from self._read_key())) is not None:
            if names is not None and key not in _CALL_KEYS:
                return None
            value, is_complete = yield from self._collect_value()
            if not is_complete:
                return None
            if key == "name":
                name = _string_value(value)
                is_allowed = names is None or name in names
                return _Header(name, arguments=arguments) if name and is_allowed else None
            if key in _ARGUMENTS_KEYS and arguments is None:
                arguments = value
        return None

    def _read_rest_of_object(self, header: _Header) -> Parsing[None]:
        """Reads the members after the name. Arguments among them are streamed as they arrive."""
        deltas = self._deltas
        has_arguments = header.arguments is not None
        if header.arguments is not None:
            deltas.add_arguments(_as_object(header.arguments))
        tool = self._tools.get(header.name, Tool(header.name, {}))
        misplaced: list[str] = []  # arguments of the tool that stand directly beside the name
        under_wrong_key = ""
        is_complete = True
        while is_complete:
            key = yield from self._read_key()
            if key is None and not has_arguments:
                key = yield from self._recover_arguments_key()
            if key is None:
                break
            if key in _ARGUMENTS_KEYS and not has_arguments:
                has_arguments = True
                is_complete = yield from self._read_arguments()
                continue
            value, is_complete = yield from self._collect_value()
            if tool.declares(key) and key not in _CALL_KEYS:
                misplaced.append(f"{json_string(key)}: {value}")
            elif key in _WRONG_ARGUMENTS_KEYS:
                under_wrong_key = value
        is_closed = is_complete and (yield from self._scanner.accept(markers("}")))
        if not has_arguments:
            if not is_closed and (yield from self._scanner.is_truncated_here()):
                return
            deltas.add_arguments(_as_object(under_wrong_key or "{" + ", ".join(misplaced) + "}"))
        if is_complete:
            deltas.end_call()

    def _read_arguments(self) -> Parsing[bool]:
        """Emits the value of the arguments' key as an object. Returns whether the value ended."""
        scanner = self._scanner
        # The object may be in a string whose quotes the model did not escape.
        in_quotes = yield from scanner.peek_marker(markers('"{"'))
        if in_quotes:
            scanner.take(1)
        if (yield from scanner.peek()) == "{":
            is_complete = yield from self._read_value(self._deltas.add_arguments)
            if in_quotes:
                yield from scanner.accept(markers('"'))
            return is_complete
        value, is_complete = yield from self._collect_value()
        self._deltas.add_arguments(_as_object(value))
        return is_complete

    def _recover_arguments_key(self) -> Parsing[str | None]:
        """Reads up to arguments that lack their key, or follow a brace that came too early."""
        scanner = self._scanner
        if (yield from scanner.peek()) == "{":
            return _ARGUMENTS_KEYS[0]
        start = scanner.position
        if (yield from scanner.accept(markers("}"))):
            key = yield from self._read_key()
            if key in _ARGUMENTS_KEYS:
                return key
        scanner.seek(start)
        return None

    def _read_key(self) -> Parsing[str | None]:
        """Reads up to an object's next value, and returns its key. Returns None if none follows."""
        scanner = self._scanner
        yield from scanner.skip_all(markers(","))
        yield from scanner.read_while(SPACE)
        if (yield from scanner.peek()) in QUOTES:
            written, _ = yield from self._collect_value()
            key = _string_value(written)
        else:
            start = scanner.position
            key = yield from scanner.read_while(_UNQUOTED_KEY)
            if key not in _CALL_KEYS:
                scanner.seek(start)
                return None
        yield from scanner.read_while(SPACE)
        if not (yield from scanner.accept(markers(":"))) and (yield from scanner.peek()) != "{":
            return None
        yield from scanner.read_while(SPACE)
        return key if (yield from scanner.peek()) else None

    def _read_value(self, sink: Sink) -> Parsing[bool]:
        """Streams one value to the sink as repaired JSON. Returns whether the value ended."""
        repairer = JsonRepairer(
            self._scanner, sink, openers=self._format.openers, closers=self._format.closers
        )
        return repairer.read()

    def _collect_value(self) -> Parsing[tuple[str, bool]]:
        """Reads one value, and returns its repaired JSON and whether it ended."""
        chunks: list[str] = []
        is_complete = yield from self._read_value(chunks.append)
        return "".join(chunks), is_complete


def _string_value(written: str) -> str:
    """Returns the value of a JSON string, or "" for any other JSON."""
    try:
        return str(parse_json(written)) if written.startswith('"') else ""
    except ValueError:
        return ""


def _as_object(written: str) -> str:
    """Returns arguments as a JSON object. Some models put that in a string, or write null."""
    inner = _string_value(written).lstrip()
    if inner.startswith("{"):
        return repair_json(inner)
    return written if written.startswith("{") else "{}"
