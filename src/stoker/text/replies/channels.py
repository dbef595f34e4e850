"""Parses a reply that is a series of messages, as gpt-oss and Muse Glimmer write theirs.

A message is a header and a body, as in `<|start|>assistant<|channel|>final<|message|>Hi<|end|>`.
The header names a channel or a recipient, which makes the body reasoning, text or a call. Its parts
are read in any number and order, so a tag that is dropped or doubled does no harm.
"""

import re
from typing import Literal, NamedTuple

from stoker.text.format_types import NAME_CHARACTERS, is_plausible_name
from stoker.text.markers import Markers, markers
from stoker.text.replies.deltas import DeltaBuffer
from stoker.text.replies.named_calls import NamedCallParser
from stoker.text.replies.scanner import SPACE, Parsing, Scanner
from stoker.text.replies.shape import ReplyShape
from stoker.text.replies.tagged_calls import TaggedCallParser

_RECIPIENT_START = "to="
_WORD = re.compile(r"[\w.-]*")
_UP_TO_BODY = re.compile(r"[^<{\n]*")
_BEFORE_MENTION = (" ", "`", '"', "'")  # a tag after one of these may only be mentioned

_Kind = Literal["reasoning", "text"]


class _Header(NamedTuple):
    kind: _Kind  # what the body is, unless it is a call
    tool: str = ""  # the name of the tool that the message is addressed to
    is_known: bool = True  # it names a channel of the format, or a recipient


_TEXT = _Header("text")


class ChannelReader:
    """Reads a whole reply. `call_parser` is None if the request allows no calls."""

    def __init__(
        self,
        scanner: Scanner,
        deltas: DeltaBuffer,
        shape: ReplyShape,
        call_parser: NamedCallParser | TaggedCallParser | None,
    ) -> None:
        channels = shape.channels
        assert channels
        self.thinking = False  # whether the text so far ends in reasoning
        self._scanner = scanner
        self._deltas = deltas
        self._shape = shape
        self._channels = channels
        self._call_parser = call_parser
        self._channel_names = (channels.reasoning, *channels.answers)
        self._ends = (channels.end, *channels.turn_ends)
        tags = (*channels.header_tags, channels.body_start)
        self._header_parts = markers(_RECIPIENT_START, channels.role, padded=tags)
        self._ends_and_parts = markers(_RECIPIENT_START, channels.role, padded=(*tags, *self._ends))
        self._body_start = markers(padded=(channels.body_start,))
        # A grammar and the worker know the end of a message only by its exact text.
        self._body_stops = markers(channels.end)
        if not shape.constraint:
            self._body_stops = markers(padded=(*self._ends, *channels.header_tags))
        self._earlier_kinds: set[_Kind] = set()  # those of which an earlier message had any text

    def read(self) -> Parsing[None]:
        header: _Header | None
        if self._shape.phase == "thinking":
            header = _Header("reasoning")
        elif self._shape.begins_in_text:
            header = _TEXT
        else:
            header = (yield from self._read_header()) or _TEXT
        while header:
            if header.tool and (yield from self._read_calls(header.tool)):
                header = (yield from self._read_header()) or _TEXT
            else:
                self.thinking = header.kind == "reasoning"
                header = yield from self._read_body(header.kind)
        self._deltas.end_text()

    def _read_header(self) -> Parsing[_Header | None]:
        """Reads a header, with any ends of a message before it.

        If no header comes next, this reads only the tags that do, and returns None.
        """
        scanner = self._scanner
        channels = self._channels
        start = scanner.position
        after_tags = start
        words: list[str] = []
        recipient = ""
        while True:
            before_part = scanner.position
            yield from scanner.read_while(SPACE)
            part = yield from scanner.accept(self._ends_and_parts)
            if part == channels.body_start:
                if not self._shape.constraint:
                    yield from scanner.skip_all(self._body_start)
                return self._header_of(words, recipient)
            if part == _RECIPIENT_START:
                recipient = yield from self._read_recipient()
            elif part and (part != channels.role or start < after_tags == before_part):
                after_tags = scanner.position
            if part:
                continue
            word_start = scanner.position
            if (yield from self._is_cut(self._ends_and_parts)):
                return None
            word = yield from scanner.read_while(_WORD)
            # In a message to a tool, the body's type may follow the channel's name without a tag.
            precedes_type = word in self._channel_names and recipient and channels.type_tag
            if not (
                precedes_type or (word and (yield from scanner.peek_marker(self._header_parts)))
            ):
                break
            words.append(word)

        # The header has no `body_start`, so the last word may run on into the body.
        has_begun = after_tags > start or bool(recipient)
        if has_begun and (yield from self._is_cut(self._header_parts)):
            return None
        known_word = ""
        if after_tags > start and channels.type_tag:
            known_word = next(filter(word.startswith, (*self._channel_names, "json")), "")
        header = self._header_of([*words, known_word], recipient)
        if header.tool in self._shape.tools or {known_word, recipient} & {*self._channel_names}:
            scanner.seek(word_start + len(known_word) if known_word else before_part)
            return header
        scanner.seek(after_tags)
        return None

    def _is_cut(self, expected: Markers) -> Parsing[bool]:
        """Returns whether a length limit ended the reply here, or inside an expected marker.

        It skips white space, and the part of that marker.
        """
        scanner = self._scanner
        yield from scanner.read_while(SPACE)
        yield from scanner.peek_marker(expected)
        if scanner.truncated:
            scanner.drop_partial_marker(expected)
        return (yield from scanner.is_truncated_here())

    def _read_recipient(self) -> Parsing[str]:
        """Reads the name after `to=`, which runs on into the next word if a tag was dropped."""
        scanner = self._scanner
        start = scanner.position
        # A model that repeats `to=` without end would have its line read once for each.
        extent = _UP_TO_BODY if scanner.may_look_far_ahead else NAME_CHARACTERS
        written = yield from scanner.read_while(extent)
        if (yield from self._is_cut(self._header_parts)):
            return written
        has_body_start = bool((yield from scanner.peek_marker(self._body_start)))
        match = NAME_CHARACTERS.match(written)
        recipient = match[0] if match else ""
        prefix = self._channels.tool_prefix
        offered = [prefix + name for name in self._shape.tools if written.startswith(prefix + name)]
        longest = max(offered, key=len, default="")
        rest = written.removeprefix(longest)
        if longest and (len(longest) >= len(recipient) or rest.startswith(self._channel_names)):
            recipient = longest
        elif not has_body_start and not prefix:
            recipient = next(filter(written.startswith, self._channel_names), recipient)
        scanner.seek(start + len(recipient))
        return recipient

    def _header_of(self, words: list[str], recipient: str) -> _Header:
        channels = self._channels
        kind: _Kind = "reasoning" if channels.reasoning in (*words, recipient) else "text"
        name = recipient.removeprefix(channels.tool_prefix)
        if recipient in self._channel_names or not recipient.startswith(channels.tool_prefix):
            # Without the prefix, this may be a built-in tool such as `python`, which nobody runs.
            is_call = recipient in self._shape.tools and recipient not in self._channel_names
        else:
            is_call = name in self._shape.tools or is_plausible_name(name)
        is_known = bool(recipient) or any(word in self._channel_names for word in words)
        return _Header(kind, tool=name if is_call else "", is_known=is_known)

    def _read_calls(self, tool: str) -> Parsing[bool]:
        """Reads the calls in a message to a tool. Returns False if its body is not a call."""
        scanner = self._scanner
        parser = self._call_parser
        tool_format = self._shape.tool_format
        if not parser or not tool_format:
            return False
        self.thinking = False
        if isinstance(parser, NamedCallParser):
            return (yield from parser.read_body(tool))
        num_read = 0
        while not num_read or (yield from scanner.peek_marker(markers(padded=tool_format.openers))):
            start = scanner.position
            if not (yield from parser.read(opener="", recipient=tool)):
                if not (yield from scanner.is_truncated_here()):
                    scanner.seek(start)
                break
            num_read += 1
        return num_read > 0

    def _read_body(self, kind: _Kind) -> Parsing[_Header | None]:
        """Streams a message's text. Returns the next header, or None at the reply's end."""
        scanner = self._scanner
        shape = self._shape
        add = self._deltas.add_reasoning if kind == "reasoning" else self._deltas.add_text
        separator = "\n" if kind in self._earlier_kinds else ""

        def push(text: str) -> None:
            nonlocal separator
            if text:
                add(separator + text)
                separator = ""
                self._earlier_kinds.add(kind)

        stops = self._body_stops
        is_format = kind == "text" and shape.constraint == "format"
        if is_format and not (yield from scanner.peek_marker(stops)):
            stops = markers()  # the answer is structured output, whose strings may quote a tag
        while tag := (yield from scanner.read_until(stops, push, drop_partial=stops)):
            tag_start = scanner.marker_start
            tag_end = scanner.position
            before = scanner.text_since(tag_start - 1)[0] if tag_start else ""
            scanner.seek(tag_start)
            header = yield from self._read_header()
            if (header and header.is_known) or not (yield from scanner.peek()):
                return header
            if before in _BEFORE_MENTION and not shape.constraint:
                if scanner.may_look_far_ahead:
                    scanner.seek(tag_end)
                push(scanner.text_since(tag_start))
            elif header or tag in self._ends:
                return header or _TEXT
        return None
