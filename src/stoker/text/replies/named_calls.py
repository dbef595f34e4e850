"""Parses tool calls whose name stands in a header before the arguments.

The arguments are a JSON object, as in `<|tool_call_begin|>functions.f:0<|...|>{"a": 1}`, or are in
a notation, as in `[f(a=1)]`. A header's tags are skipped in any number and order, so one that is
dropped or doubled does no harm.
"""

import re
from collections.abc import Container, Mapping
from typing import NamedTuple

from stoker.text.format_types import ToolFormat, is_plausible_name, layout_tags
from stoker.text.markers import markers
from stoker.text.replies.deltas import DeltaBuffer
from stoker.text.replies.json_repair import JsonRepairer
from stoker.text.replies.notation_repair import NotationRepairer
from stoker.text.replies.raw_quotes import RawQuotes
from stoker.text.replies.scanner import SPACE, Parsing, Scanner
from stoker.text.tools import Tool

_NAME = re.compile(r"[^<>\n{(\[\]`]*")
_INDEX = re.compile(r":\d+$")
_BETWEEN_CALLS = re.compile(r"[\s,;)}]*")  # the brackets are those that a model has doubled


class _Calls(NamedTuple):
    """What one run of calls turned out to be."""

    is_any: bool
    is_closed: bool = False  # a closing tag ended the run


class NamedCallParser:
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
        before_name, after_name, _ = tool_format.call_parts
        self._is_list = not before_name  # only the first call of a run has markers before it
        list_start = "[" if self._is_list else ""
        header_tags = dict.fromkeys([*tool_format.openers, *layout_tags(before_name)])
        self._header_tags = markers(list_start, padded=tuple(header_tags))
        # This is the header's own word, such as `functions.` or `call:`.
        self._name_prefix = re.sub("<[^<>]+>", "", before_name)
        self._has_index = "{index}" in after_name
        name_ends = layout_tags(after_name)
        language = "json" if "```" in name_ends else ""
        self._name_ends = markers(language, padded=tuple(name_ends))
        self._closers = markers(padded=tool_format.closers)
        self._call_ends = markers("]" if self._is_list else "", padded=tool_format.closers)
        notation = tool_format.notation
        self._quotes = RawQuotes(scanner, notation.raw_quote if notation else "")

    def read_name(self, opener: str) -> Parsing[str]:
        """Reads and returns the name of the call after an opener, or "" if no call follows."""
        return self._read_header(names=None)

    def read(self, opener: str) -> Parsing[bool]:
        """Reads a run of calls, and returns whether there was any.

        If `opener` is empty they may be mere text, so only the request's tools make a call.
        """
        calls = yield from self._read_calls(self._deltas, None if opener else self._tools)
        return calls.is_any

    def is_call_without_opener(self, names: Container[str]) -> Parsing[bool]:
        """Reads on, and returns whether calls come next that end in their closing tag."""
        discarded = DeltaBuffer(expects_calls=True, parallel=True)
        calls = yield from self._read_calls(discarded, names)
        return calls.is_closed

    def read_body(self, name: str) -> Parsing[bool]:
        """Reads the arguments in a message to this tool. Returns whether they make a call."""
        if not (yield from self._arguments_follow(name)):
            return False
        yield from self._read_arguments(self._deltas, name)
        yield from self._scanner.read_while(_BETWEEN_CALLS)
        return True

    def _read_calls(self, deltas: DeltaBuffer, names: Container[str] | None) -> Parsing[_Calls]:
        scanner = self._scanner
        name = yield from self._read_header(names)
        if not name:
            return _Calls(is_any=False)
        # A later call of a block is known by its name, even if it has lost its own tags.
        later_names = names if self._is_list else self._tools
        while True:
            yield from self._read_arguments(deltas, name)
            ends = yield from self._read_call_ends()
            # Without a suffix, calls stand alone and not in a block.
            if not self._format.suffix or any(end in self._format.suffix for end in ends):
                return _Calls(is_any=True, is_closed=bool(ends - {"]"}))
            start = scanner.position
            name = yield from self._read_header(later_names)
            if not name:
                if not (yield from scanner.is_truncated_here()):
                    scanner.seek(start)
                return _Calls(is_any=True)

    def _read_call_ends(self) -> Parsing[set[str]]:
        """Reads all that stands between a call's arguments and the next header or text.

        Returns the closing markers among it.
        """
        scanner = self._scanner
        ends = set()
        yield from scanner.read_while(_BETWEEN_CALLS)
        while end := (yield from scanner.accept_after_space(self._call_ends)):
            ends.add(end)
        yield from scanner.read_while(SPACE)
        scanner.drop_partial_marker(self._call_ends)
        return ends

    def _read_header(self, names: Container[str] | None) -> Parsing[str]:
        """Reads up to a call's arguments and returns its name, or "" if this is no call."""
        scanner = self._scanner
        written = yield from self._read_word()
        if written.strip() == self._name_prefix:  # a tag may stand between the two
            written = self._name_prefix + (yield from self._read_word())
        name = self._name_in(written.strip())
        # In prose, a space often stands between a word and a bracket.
        is_plausible = is_plausible_name(name) and not (self._is_list and written.endswith(" "))
        is_allowed = (name in self._tools or is_plausible) if names is None else name in names
        if not is_allowed:
            return ""
        yield from scanner.skip_all(self._name_ends)
        return name if (yield from self._arguments_follow(name)) else ""

    def _read_word(self) -> Parsing[str]:
        """Skips the header's tags, and reads the text after them."""
        scanner = self._scanner
        yield from scanner.skip_all(self._header_tags)
        yield from scanner.read_while(SPACE)
        word = yield from scanner.read_while(_NAME)
        if scanner.truncated:
            scanner.drop_partial_marker(self._header_tags)
        return word

    def _name_in(self, written: str) -> str:
        """Returns the tool's name without the header's word before it and the index after it."""
        if self._has_index:
            written = _INDEX.sub("", written)
        if written.startswith(self._name_prefix):
            return written.removeprefix(self._name_prefix).lstrip()
        return written if written in self._tools else written.lstrip("_:").removeprefix("call:")

    def _arguments_follow(self, name: str) -> Parsing[bool]:
        """Skips white space, and returns whether arguments come next, or the end of a call."""
        scanner = self._scanner
        yield from scanner.read_while(SPACE)
        scanner.drop_partial_marker(self._name_ends)
        char = yield from scanner.peek()
        if char == self._format.arguments_start or (self._format.notation and char == "("):
            return True
        if name not in self._tools:
            return False
        if not char:  # the token that ends a message is not among the reply's text
            return bool(self._format.channels) and not scanner.truncated
        return bool((yield from scanner.peek_marker(self._closers)))

    def _read_arguments(self, deltas: DeltaBuffer, name: str) -> Parsing[None]:
        """Emits a call whose header has been read."""
        scanner = self._scanner
        tool_format = self._format
        deltas.begin_call(name)
        is_complete = True
        if (yield from scanner.peek()) not in ("{", "("):
            deltas.add_arguments("{}")
        elif tool_format.notation:
            tool = self._tools.get(name, Tool(name, {}))
            is_complete = yield from NotationRepairer(
                scanner, deltas.add_arguments, tool_format, tool=tool, quotes=self._quotes
            ).read()
        else:
            is_complete = yield from JsonRepairer(
                scanner,
                deltas.add_arguments,
                openers=tool_format.openers,
                closers=tool_format.closers,
            ).read()
        if is_complete:
            deltas.end_call()
