"""Parses tool calls whose arguments each stand between tags, and emits those as a JSON object.

Outside a value a tag is always markup, so the parser recovers at once from one that is missing,
doubled or padded. Inside a value a tag may be quoted text, and `tag_index.py` decides.
"""

import re
from collections.abc import Mapping

from stoker.text.format_types import ToolFormat, is_plausible_name
from stoker.text.grammar.arguments import is_raw
from stoker.text.json_text import json_string
from stoker.text.markers import markers
from stoker.text.replies.deltas import DeltaBuffer
from stoker.text.replies.json_repair import JsonRepairer
from stoker.text.replies.scanner import SPACE, Parsing, Scanner, Sink, StreamingRstrip, discard
from stoker.text.replies.tag_index import OpenValue, TagIndex
from stoker.text.replies.values import to_json, to_non_string_json
from stoker.text.tools import Tool

_MAX_NAME_LENGTH = 256  # characters; requests may not offer a tool with a longer name
_NAME = re.compile(r"[^<>\n]*")
_BLANKS = re.compile(r"[ \t\r]*")
# This is what follows `<parameter` in `<parameter name="path">` or `<parameter>path>`.
_MISSPELT_KEY = re.compile(r"""\s*(?:name\s*=|:)?\s*["']?([^"']*)["']?\s*""")
_STRING_ATTRIBUTE = re.compile(r"""\sstring\s*=\s*["']?true""")
_NULLS = ("null", "None")
_AROUND_MENTION = (" ", "`")  # a tag between these characters is only being mentioned


class TaggedCallParser:
    """`reasoning_end` is the marker that ends reasoning. It also ends a call that was left open."""

    def __init__(
        self,
        scanner: Scanner,
        deltas: DeltaBuffer,
        tool_format: ToolFormat,
        *,
        tools: Mapping[str, Tool],
        reasoning_end: str,
    ) -> None:
        tags = tool_format.tags
        self._scanner = scanner
        self._deltas = deltas
        self._tools = tools
        self._reasoning_end = reasoning_end
        self._tags = tags
        self._calls_share_opener = bool(tool_format.prefix)
        self._key_says_string = False  # the last key's tag has the attribute `string="true"`
        self._call_starts = markers(padded=tags.call_starts)
        self._call_ends = markers(padded=tags.call_ends)
        self._key_start = markers(padded=(tags.key_start,))
        self._key_end = markers(padded=(tags.key_end,))
        self._value_start = markers(padded=(tags.value_start,))
        self._value_end = markers(padded=(tags.value_end,))
        self._after_value = markers(padded=tags.after_value)
        self._any_tag = markers(padded=tags.all)
        self._any_tag_in_value = markers(
            padded=tuple(tags.value_end_stem if tag == tags.value_end else tag for tag in tags.all)
        )
        self._tag_index: TagIndex | None = None
        # Once a value's end had to be recovered, the grammar no longer describes what follows.
        self._has_left_grammar = False

    def read(self, opener: str, *, recipient: str = "") -> Parsing[bool]:
        """Reads the call after an opener, which may be empty. Returns whether there was a call.

        `recipient` is the tool to which the call's message is addressed, if there is one.
        """
        scanner = self._scanner
        name = yield from self.read_name(opener, recipient=recipient)
        is_call = bool(name)
        while name:
            yield from self._read_arguments(name)
            name = ""
            # A later call of the same block has no other opener than the tag with its name.
            if self._calls_share_opener and (yield from scanner.peek_marker(self._key_start)):
                name = yield from self._infer_name_from_keys()
        return is_call

    def _read_arguments(self, name: str) -> Parsing[None]:
        """Emits a call, and reads to the end of its closing tags."""
        scanner = self._scanner
        deltas = self._deltas
        deltas.begin_call(name)
        tool = self._tools.get(name, Tool(name, {}))
        seen_keys: set[str] = set()
        is_complete = True
        while is_complete:
            key = yield from self._read_next_key(tool, seen_keys)
            if key is None:
                break
            lacks_start_tag = not (yield from self._read_value_start())
            if (yield from scanner.is_truncated_here()) and lacks_start_tag:
                return
            before_key = ", " if seen_keys else "{"
            deltas.add_arguments(f"{before_key}{json_string(key)}: ")
            seen_keys.add(key)
            is_complete = yield from self._read_value(
                tool, key, seen_keys, lacks_start_tag=lacks_start_tag
            )
        if (yield from scanner.is_truncated_here()):
            return
        deltas.add_arguments("}" if seen_keys else "{}")
        if is_complete:
            deltas.end_call()
        yield from scanner.skip_all(markers(padded=(*self._tags.call_ends, self._tags.value_end)))
        yield from scanner.read_while(SPACE)
        scanner.drop_partial_marker(self._call_ends)

    def read_name(self, opener: str, *, recipient: str = "") -> Parsing[str]:
        """Reads up to the arguments of the call after an opener, and returns its name.

        Returns "" if no call follows.
        """
        scanner = self._scanner
        tags = self._tags
        last_tag = opener or tags.call_starts[-1]
        while tag := (yield from scanner.accept_after_space(self._call_starts)):
            last_tag = tag
        is_padded = bool((yield from scanner.read_while(SPACE)))
        scanner.drop_partial_marker(self._call_starts)
        if recipient in self._tools and (yield from scanner.peek_marker(self._after_value)):
            return recipient
        if tags.name_end and (yield from scanner.peek_marker(self._key_start)):
            return (yield from self._infer_name_from_keys())
        name_start = scanner.position
        name = tags.label((yield from scanner.read_while(_NAME))).rstrip()
        namespace, _, short_name = name.partition(".")
        # Muse's prompt offers the tool `f` as the namespace `f.*`, so the model may write `f.f`.
        if recipient and namespace == short_name and name not in self._tools:
            name = short_name
        is_known = name in self._tools
        if not is_known and tags.value_start and (yield from scanner.peek_marker(self._key_end)):
            name = self._split_name_from_key(name)
            scanner.seek(name_start + len(name))
            return name
        # An unknown name makes a call only in faultless markup. Otherwise it is probably prose.
        follows_its_tag = last_tag == tags.call_starts[-1] and not is_padded
        if not is_known and not (follows_its_tag and is_plausible_name(name)):
            return ""
        # Where no tag ends the name, a repeated start could also be a second call after one that
        # lost its end. That is ruled out only if the tool requires arguments.
        if tags.name_end or (is_known and self._tools[name].required_keys()):
            yield from self._read_name_end(name)
        yield from scanner.read_while(SPACE)
        if (yield from scanner.peek_marker(self._after_value)):
            return name
        scanner.drop_partial_marker(self._after_value)
        return name if is_known and (yield from self._is_malformed_call()) else ""

    def _read_name_end(self, name: str) -> Parsing[None]:
        """Reads the end of the tag that holds the name, and that whole tag again if it repeats."""
        scanner = self._scanner
        name_start = markers(self._tags.call_starts[-1])
        name_end = markers(self._tags.name_end)
        while True:
            yield from scanner.skip_all(name_end)
            start = scanner.position
            repeats = yield from scanner.accept_after_space(name_start)
            written = (yield from scanner.read_while(_NAME)) if repeats else ""
            if self._tags.label(written).strip() != name:
                scanner.seek(start)
                return

    def _split_name_from_key(self, joined: str) -> str:
        """Returns the tool's name in a name and a key that lost the tag between them, or "".

        A tool that declares the key wins over one that only accepts it, and then the longer name.
        """
        prefixes = (joined[:end] for end in range(min(len(joined), _MAX_NAME_LENGTH), 0, -1))
        names = [prefix for prefix in prefixes if prefix in self._tools]
        for has_key in (Tool.declares, Tool.accepts):
            for name in names:
                if has_key(self._tools[name], joined.removeprefix(name).strip()):
                    return name
        return ""

    def _infer_name_from_keys(self) -> Parsing[str]:
        """Returns the one tool that fits the keys of a call which lost its name, or ""."""
        index = yield from self._wait_for_tag_index()
        keys = index.call_keys(self._scanner.position)
        candidates = [
            tool.name
            for tool in self._tools.values()
            if keys and all(map(tool.declares, keys)) and tool.required_keys() <= keys
        ]
        return candidates[0] if len(candidates) == 1 else ""

    def _is_malformed_call(self) -> Parsing[bool]:
        """Returns whether a name begins a call, though no argument or call end follows it."""
        scanner = self._scanner
        tags = self._tags
        if not (yield from scanner.peek()):
            return not scanner.truncated
        if (yield from scanner.peek_marker(self._call_starts)):
            return True
        start = scanner.position
        tag = yield from scanner.read_until(markers(self._reasoning_end, padded=tags.all), discard)
        scanner.seek(start)
        return tag in (tags.key_end, tags.value_end)

    def _read_next_key(self, tool: Tool, seen_keys: set[str]) -> Parsing[str | None]:
        """Reads up to the end of the next key and returns it, or None if the arguments are over."""
        scanner = self._scanner
        tags = self._tags
        stops = markers(self._reasoning_end, padded=tags.all)
        while True:
            yield from scanner.read_while(SPACE)
            scanner.drop_partial_marker(self._after_value)
            start = scanner.position
            self._key_says_string = False
            if (yield from scanner.accept(self._key_start)):
                key = yield from self._read_key()
                if key is not None:
                    if tags.has_attributes and _STRING_ATTRIBUTE.search(key):
                        self._key_says_string = True
                    return tool.normalise_key(tags.label(key))
                continue
            key = yield from self._read_key_without_start(tool)
            if key is not None:
                return key
            scanner.seek(start)
            skipped: list[str] = []
            tag = yield from scanner.read_until(stops, skipped.append)
            if tag == tags.value_end and not tags.value_start:
                key = yield from self._infer_key(tool, seen_keys, "".join(skipped))
                if key:
                    index = yield from self._wait_for_tag_index()
                    scanner.seek(index.before_indent(start))
                    return key
            if tag in ("", self._reasoning_end, *tags.call_starts):
                scanner.seek(start)  # the call's end was dropped, and this is the answer again
                return None
            if tag in tags.call_ends:
                scanner.seek(scanner.marker_start)
                return None
            if tag == tags.key_start:
                scanner.seek(scanner.marker_start)
            # Anything else is a stray tag, or a value whose key is unknown. Both are skipped.

    def _infer_key(self, tool: Tool, seen_keys: set[str], text: str) -> Parsing[str]:
        """Returns the one absent key that fits a value which lost its opening tag, or ""."""
        if not text.strip() or self._tags.key_start_stem in text or tool.strict:
            return ""
        index = yield from self._wait_for_tag_index()
        absent = tool.declared_keys() - seen_keys - index.call_keys(self._scanner.marker_start)
        candidates = {key for key in absent if _may_hold(tool.types_of(key), text)}
        candidates = (candidates & tool.required_keys()) or candidates
        return candidates.pop() if len(candidates) == 1 else ""

    def _read_key(self) -> Parsing[str | None]:
        """Reads a key and its end tag. Returns the key, or None if no value can follow."""
        scanner = self._scanner
        tags = self._tags
        yield from scanner.skip_all(self._key_start)
        chunks: list[str] = []
        if tags.value_start:
            tag = yield from scanner.read_until(self._any_tag, chunks.append)
            if tag == tags.key_end or (
                tag == tags.value_end and (yield from scanner.peek_marker(self._value_start))
            ):
                yield from scanner.skip_all(self._key_end)
                return "".join(chunks)
        else:
            chunks.append((yield from scanner.read_while(SPACE)))
            stops = markers(tags.key_end, "\n", padded=tags.all)
            tag = yield from scanner.read_until(stops, chunks.append)
            if tag == "\n" and not (yield from scanner.accept_after_space(self._key_end)):
                scanner.seek(scanner.position - 1)  # the line break is the one before the value
            if tag in (tags.key_end, "\n"):
                return "".join(chunks)
        if not tag:
            return None
        scanner.seek(scanner.marker_start)
        return "".join(chunks) if tag == tags.value_start else None

    def _read_key_without_start(self, tool: Tool) -> Parsing[str | None]:
        """Reads and returns a key whose start tag is missing or misspelt, if one comes next."""
        scanner = self._scanner
        tags = self._tags
        if not tags.value_start and (yield from scanner.accept(markers(tags.key_start_stem))):
            yield from scanner.accept(markers(">", "=" if tags.has_attributes else ""))
            match = _MISSPELT_KEY.fullmatch((yield from scanner.read_while(_NAME)))
            is_closed = yield from scanner.accept(self._key_end)
            return match[1].strip() if match and is_closed else None
        key = tool.normalise_key(tags.label((yield from scanner.read_while(_NAME))))
        is_closed = yield from scanner.accept_after_space(self._key_end)
        if is_closed and (tool.declares(key) or (key and tags.value_start)):
            return key
        if tool.declares(key) and (yield from scanner.peek_marker(self._value_start)):
            return key
        return None

    def _read_value_start(self) -> Parsing[bool]:
        """Reads the value's start tag. Returns False if the format has one and it is missing."""
        scanner = self._scanner
        if not self._tags.value_start or (yield from scanner.accept_after_space(self._value_start)):
            return True
        yield from scanner.accept(markers(self._tags.key_gap))
        if scanner.truncated:
            scanner.drop_partial_marker(self._value_start)
        return False

    def _read_line_break(self) -> Parsing[str]:
        """Reads and returns the line break that the format puts before a value, if it is there."""
        scanner = self._scanner
        start = scanner.position
        if self._tags.value_on_own_lines:
            blanks = yield from scanner.read_while(_BLANKS)
            if (yield from scanner.accept(markers("\n"))):
                return "\r\n" if blanks.endswith("\r") else "\n"
            scanner.seek(start)
        return ""

    def _read_value(
        self, tool: Tool, key: str, seen_keys: set[str], *, lacks_start_tag: bool
    ) -> Parsing[bool]:
        """Emits a value as JSON, and returns whether the value ended.

        Only the tool's schema tells the string 1 from the number. A string is streamed as it
        arrives, and any other value is converted once it has ended.
        """
        scanner = self._scanner
        emit = self._deltas.add_arguments
        line_break = yield from self._read_line_break()
        if tool.enforced and not self._has_left_grammar and not is_raw(tool, key):
            is_complete = yield from JsonRepairer(scanner, emit, closers=self._tags.all).read()
            yield from scanner.accept_after_space(self._value_end)
            return is_complete
        value = OpenValue(
            tool, key, seen_keys=seen_keys, start=scanner.position, on_own_lines=bool(line_break)
        )
        while not tool.strict and (
            yield from self._skip_repeated_opening(value, lacks_start_tag=lacks_start_tag)
        ):
            line_break = yield from self._read_line_break()
            value = value._replace(start=scanner.position, on_own_lines=bool(line_break))
        types = tool.types_of(key)
        if self._key_says_string and not tool.enforced and (not types or "string" in types):
            types = {"string"}
        is_string = "string" in types and types <= {"string", "null"}
        if is_string and not ("null" in types and (yield from self._may_be_null())):
            emit('"')
            is_complete = yield from self._read_value_text(
                value, line_break, lambda text: emit(json_string(text)[1:-1])
            )
            if is_complete or not scanner.truncated:
                emit('"')
            return is_complete
        chunks: list[str] = []
        is_complete = yield from self._read_value_text(value, line_break, chunks.append)
        if is_complete or not scanner.truncated:
            text = "".join(chunks)
            emit(json_string(text) if is_string and text not in _NULLS else to_json(text, types))
        return is_complete

    def _skip_repeated_opening(self, value: OpenValue, *, lacks_start_tag: bool) -> Parsing[bool]:
        """Skips a repeat of the value's opening tag, and returns whether there was one."""
        scanner = self._scanner
        tags = self._tags
        openings = (tags.key_start, tags.value_start, tags.value_end if lacks_start_tag else "")
        if not (yield from scanner.peek_marker(markers(padded=openings))):
            return False
        index = yield from self._wait_for_tag_index()
        yield from scanner.read_while(SPACE)
        end = index.repeated_opening_end(value, scanner.position, lacks_start_tag=lacks_start_tag)
        scanner.seek(value.start)
        if end is None:
            return False
        scanner.take(end - scanner.position)
        return True

    def _may_be_null(self) -> Parsing[bool]:
        """Returns whether the value is a word for null before a tag or the reply's end."""
        scanner = self._scanner
        start = scanner.position
        word = yield from scanner.accept(markers(*_NULLS))
        yield from scanner.read_while(SPACE)
        may_be_null = bool(word) and (yield from scanner.peek()) in ("", "<")
        scanner.seek(start)
        return may_be_null

    def _read_value_text(self, value: OpenValue, line_break: str, sink: Sink) -> Parsing[bool]:
        """Streams a value's text without the layout around it. Returns whether the value ended.

        `line_break` is the one that stood before the value, if any.
        """
        scanner = self._scanner
        tags = self._tags
        text = StreamingRstrip(" \t\r\n", sink)
        # A grammar has held a strict tool's values to the schema, so they need no recovery.
        stops = self._value_end if value.tool.strict else self._any_tag_in_value
        lacks_end_tag = False
        while tag := (
            yield from scanner.read_until(stops, text.push, drop_partial=self._value_end)
        ):
            tag_start = scanner.marker_start
            if tag == tags.value_end_stem:  # it may be the whole tag, or a misspelling of it
                stem = scanner.text_since(tag_start)
                scanner.seek(tag_start)
                tag = (yield from scanner.accept(self._value_end)) or scanner.take(len(stem))
            if tag == tags.value_end and (yield from self._argument_or_end_follows()):
                break
            if value.tool.strict or (yield from self._is_mention(value, tag_start)):
                text.push(scanner.text_since(tag_start))
                continue
            index = yield from self._wait_for_tag_index()
            scanner.seek(tag_start)
            if end := index.value_end(value, tag_start):
                text.push(scanner.take(end.position - tag_start))
                lacks_end_tag = not scanner.take(end.resume_at - end.position)
                self._has_left_grammar = True
                break
            stops = markers()  # the value runs to the end of the reply
        trailing_space = text.take_held()
        if tags.value_on_own_lines:
            before, found, indent = trailing_space.rpartition(line_break or "\n")
            if found and (line_break or not indent):
                trailing_space = before
        if lacks_end_tag:  # the line of the dropped tag may have been left behind, empty
            trailing_space = trailing_space.removesuffix(tags.argument_gap)
        sink(trailing_space)
        return bool(tag)

    def _argument_or_end_follows(self) -> Parsing[bool]:
        """Returns whether an argument, the call's end or the reply's end comes next."""
        scanner = self._scanner
        if (yield from scanner.peek_marker(self._after_value)):
            return True
        start = scanner.position
        yield from scanner.read_while(SPACE)
        scanner.drop_partial_marker(self._after_value)
        at_end = not (yield from scanner.peek())
        scanner.seek(start)
        return at_end

    def _is_mention(self, value: OpenValue, tag_start: int) -> Parsing[bool]:
        """Returns whether the tag just read is clearly text, so that the value can stream on."""
        scanner = self._scanner
        before = scanner.text_since(tag_start - 1)[0]
        after = yield from scanner.peek()
        if value.on_own_lines:
            inside_text = before != "\n"
        else:
            inside_text = before in _AROUND_MENTION and after in _AROUND_MENTION
        if not inside_text or (yield from scanner.peek_marker(self._any_tag)):
            return False
        return not (yield from self._argument_or_end_follows())

    def _wait_for_tag_index(self) -> Parsing[TagIndex]:
        """Returns the index of the whole reply's tags. Streaming pauses until the reply ends."""
        if self._tag_index is None:
            reply = yield from self._scanner.whole_reply()
            self._tag_index = TagIndex(
                reply, self._tags, tool_names=self._tools, truncated=self._scanner.truncated
            )
        return self._tag_index


def _may_hold(types: set[str], text: str) -> bool:
    """Returns whether an argument of these types can have this text as its value."""
    return not types or "string" in types or bool(to_non_string_json(text, types))
