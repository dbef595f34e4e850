"""Splits a streamed reply into reasoning, text and tool calls, for every format.

A reply is an optional reasoning block and then the answer, which is text and calls. A reply that is
a series of messages with headers is left to `channels.py`. Models drop, double and misplace
markers. The parser recovers from that as it reads, in the ways that the format allows, and no
recovery changes how well-formed output is read.
"""

import re

from stoker.text.format_types import ReasoningFormat, ToolFormat
from stoker.text.markers import Markers, markers
from stoker.text.replies.answer import AnswerText
from stoker.text.replies.channels import ChannelReader
from stoker.text.replies.deltas import DeltaBuffer, ReplyDelta
from stoker.text.replies.json_calls import JsonCallParser
from stoker.text.replies.named_calls import NamedCallParser
from stoker.text.replies.scanner import SPACE, Parsing, Scanner, StreamingRstrip, discard
from stoker.text.replies.shape import ReplyShape
from stoker.text.replies.tagged_calls import TaggedCallParser

__all__ = ["ReplyDelta", "ReplyParser", "ReplyShape"]

_CallParser = JsonCallParser | NamedCallParser | TaggedCallParser

_NEWLINES = re.compile(r"\n*")
# These match the two characters before a marker that the model is only mentioning.
_IN_SENTENCE = re.compile(r"[^\s.!?] ")  # before a reasoning marker in the answer
_AFTER_WORD_OR_BACKTICK = re.compile(r"\w |.?`", re.DOTALL)  # before an opener in the reasoning


class ReplyParser:
    """Parses one choice. Call `feed` for each token and then `finish`, and `take` at any time."""

    def __init__(self, shape: ReplyShape) -> None:
        self._thinking = shape.phase == "thinking"
        self._channel_reader: ChannelReader | None = None
        self._shape = shape
        self._scanner = Scanner()
        self._deltas = DeltaBuffer(expects_calls=bool(shape.tool_format), parallel=shape.parallel)
        self._num_quoted_starts = 0  # reasoning start markers in the answer that are still open
        self._answer_end = ""  # the closing tag, if the answer began with an opening one
        self._parsing = self._read_reply()

    @property
    def thinking(self) -> bool:
        """Returns whether the text fed so far ends in reasoning."""
        return self._channel_reader.thinking if self._channel_reader else self._thinking

    @property
    def num_calls(self) -> int:
        """Returns how many calls have begun, not counting any that were dropped."""
        return self._deltas.num_calls

    @property
    def call_is_open(self) -> bool:
        """Returns whether the reply so far stops inside the arguments of its last call."""
        return self._deltas.call_is_open

    def feed(self, text: str) -> None:
        self._scanner.feed(text)
        next(self._parsing, None)

    def finish(self, *, truncated: bool) -> None:
        """Ends the reply. `truncated` says that a length limit ended it, and not the model."""
        self._scanner.finish(truncated=truncated)
        next(self._parsing, None)

    def take(self) -> list[ReplyDelta]:
        """Returns the deltas that have become certain since the last `take`."""
        return self._deltas.take()

    def _read_reply(self) -> Parsing[None]:
        shape = self._shape
        tool_format = shape.tool_format
        if not tool_format and not shape.reasoning:
            yield from self._scanner.read_until(markers(), self._deltas.add_text)
            return
        if tool_format:
            self._call_parser = self._make_call_parser(tool_format)
        if shape.channels:
            call_parser = self._call_parser if tool_format else None
            assert not isinstance(call_parser, JsonCallParser)
            self._channel_reader = ChannelReader(self._scanner, self._deltas, shape, call_parser)
            yield from self._channel_reader.read()
            return
        # A call without an opener has escaped any grammar, so it cannot be an enforced tool's.
        self._unenforced_names = {name for name, tool in shape.tools.items() if not tool.enforced}
        call_starts = []
        if tool_format and tool_format.without_opener == "by_name" and shape.has_free_text:
            call_starts = [tool_format.name_lead + name for name in self._unenforced_names]
        self._text = AnswerText(call_starts, self._deltas.add_text)
        if shape.reasoning and shape.phase != "answer":
            yield from self._read_reasoning(shape.reasoning)
        yield from self._read_answer()

    def _markers(self, *texts: str, padded: tuple[str, ...] = ()) -> Markers:
        """Returns markers that may be padded, unless a grammar knows them by their exact text."""
        if self._shape.constraint:
            return markers(*texts, padded=padded)
        return markers(padded=(*texts, *padded))

    def _make_call_parser(self, tool_format: ToolFormat) -> _CallParser:
        shape = self._shape
        if tool_format.has_name_in_header:
            return NamedCallParser(self._scanner, self._deltas, tool_format, tools=shape.tools)
        if not tool_format.has_tagged_arguments:
            return JsonCallParser(self._scanner, self._deltas, tool_format, tools=shape.tools)
        return TaggedCallParser(
            self._scanner,
            self._deltas,
            tool_format,
            tools=shape.tools,
            reasoning_end=shape.reasoning.end if shape.reasoning else "",
        )

    def _read_reasoning(self, reasoning: ReasoningFormat) -> Parsing[None]:
        """Reads the reasoning blocks at the reply's start, if there are any."""
        scanner = self._scanner
        shape = self._shape
        start_marker = self._markers(reasoning.start)
        # Under a grammar, the worker lets only line breaks come before the marker.
        yield from scanner.read_while(_NEWLINES if shape.constraint else SPACE)
        # A label on a line of its own has lost the marker before it.
        lone_label = markers(f"{reasoning.label}\n" if reasoning.label else "")
        is_opened = (yield from scanner.accept(start_marker)) or (
            not shape.constraint and (yield from scanner.accept(lone_label))
        )
        if not is_opened:
            if scanner.truncated and scanner.drop_partial_marker(start_marker, min_length=2):
                self._thinking = False
                return
            if shape.phase == "undecided" and not shape.has_free_text:
                return  # the skipped line breaks are no part of what the grammar describes
            scanner.seek(0)
            if shape.phase == "undecided":
                return
        yield from self._read_reasoning_block(reasoning)
        # A model may begin to reason again before it has answered anything.
        while not shape.constraint and (yield from scanner.accept_after_space(start_marker)):
            yield from self._read_reasoning_block(reasoning)
        if reasoning.answer_start and shape.has_free_text:
            yield from self._read_answer_start(reasoning)

    def _read_answer_start(self, reasoning: ReasoningFormat) -> Parsing[None]:
        """Reads the tag that opens the answer after reasoning, if it is there."""
        scanner = self._scanner
        tag = self._markers(reasoning.answer_start)
        if (yield from scanner.accept_after_space(tag)):
            self._answer_end = reasoning.answer_end
            yield from scanner.read_while(_NEWLINES)
        elif scanner.truncated:
            scanner.drop_partial_marker(tag, min_length=2)

    def _read_reasoning_block(self, reasoning: ReasoningFormat) -> Parsing[None]:
        """Reads up to the answer, which may begin with a call that ended the block."""
        scanner = self._scanner
        shape = self._shape
        self._thinking = True
        yield from scanner.skip_all(self._markers(reasoning.start))
        if reasoning.label and scanner.position > 0:
            yield from self._read_label(reasoning.label)
        padding = SPACE if " " in reasoning.padding else _NEWLINES
        if reasoning.padding:
            yield from scanner.read_while(padding)
        # A grammar starts only at the end marker, so under one a call before that is reasoning.
        opener = shape.tool_format.openers[0] if shape.tool_format and not shape.constraint else ""
        stops = self._markers(reasoning.end, opener)
        droppable = stops if reasoning.ends_at_call else markers(reasoning.end)
        text = StreamingRstrip(reasoning.padding, self._deltas.add_reasoning)
        while True:
            marker = yield from scanner.read_until(stops, text.push, drop_partial=droppable)
            if marker in ("", reasoning.end):
                break
            opener_start = scanner.marker_start
            before = scanner.text_since(max(0, opener_start - 2))[: min(2, opener_start)]
            in_sentence = bool(_AFTER_WORD_OR_BACKTICK.fullmatch(before))
            if (yield from self._call_ends_reasoning(reasoning, opener, in_sentence=in_sentence)):
                scanner.seek(opener_start)
                break
            text.push(scanner.text_since(opener_start))
        self._thinking = False
        # White space other than line breaks may be the start of what a grammar describes.
        yield from scanner.read_while(padding if shape.has_free_text else _NEWLINES)

    def _read_label(self, label: str) -> Parsing[None]:
        """Reads the word that follows the start of reasoning, if it is there."""
        scanner = self._scanner
        is_there = yield from scanner.accept_after_space(markers(label))
        if not is_there and scanner.truncated:
            scanner.drop_partial_marker(markers(label))

    def _call_ends_reasoning(
        self, reasoning: ReasoningFormat, opener: str, *, in_sentence: bool
    ) -> Parsing[bool]:
        """Returns whether the opener just read begins a call, and is not part of the reasoning."""
        scanner = self._scanner
        if not scanner.may_look_far_ahead:
            return False
        start = scanner.position
        # The first tokens of what is probably a call must not count as reasoning tokens.
        self._thinking = not reasoning.ends_at_call
        name = yield from self._call_parser.read_name(opener)
        is_partial_call = (
            not name
            and (yield from self._ended_inside_call(start))
            and reasoning.end not in scanner.text_since(start)
        )
        scanner.seek(start)
        is_expected = reasoning.ends_at_call and name in self._shape.tools
        if (reasoning.ends_at_call and is_partial_call) or (is_expected and not in_sentence):
            return True
        self._thinking = True
        if not name:
            return False
        # The model may only be planning a call. It has made one if it never ends the reasoning.
        ends_later = bool((yield from scanner.read_until(self._markers(reasoning.end), discard)))
        if ends_later and is_expected:  # a call in a sentence also counts if no answer follows
            yield from scanner.read_while(SPACE)
            if not (yield from scanner.peek()) and not scanner.truncated:
                ends_later = False
        scanner.seek(start)
        return not ends_later and (reasoning.ends_at_call or not scanner.truncated)

    def _ended_inside_call(self, start: int) -> Parsing[bool]:
        """Returns whether the reply ended before the text from `start` on could become a call."""
        scanner = self._scanner
        if (yield from scanner.peek()):
            return False
        return scanner.truncated or not scanner.text_since(start).strip()

    def _read_answer(self) -> Parsing[None]:
        scanner = self._scanner
        shape = self._shape
        text = self._text
        marker = ""
        # To a grammar, a bare list after the answer's tag is free text, and so it is no call.
        if not (self._answer_end and shape.constraint):
            marker = yield from self._read_leading_opener()
        openers = shape.tool_format.openers if shape.tool_format else ()
        if shape.constraint == "format" and not marker:
            openers = ()  # the answer is structured output, whose strings may quote an opener
        stops = self._answer_markers(openers)
        droppable = markers(*openers, self._answer_end)
        while True:
            if not marker:
                marker = yield from scanner.read_until(stops, text.push, drop_partial=droppable)
            if not marker:
                break
            next_marker = ""
            if marker in openers:
                text.flush()
                if not (yield from self._read_calls_after_opener(marker)):
                    return
            elif marker == self._answer_end:
                yield from self._handle_answer_end(openers)
            elif shape.reasoning and marker in (shape.reasoning.start, shape.reasoning.end):
                next_marker = yield from self._handle_reasoning_marker(shape.reasoning, marker)
            else:
                yield from self._read_calls_without_opener()
            marker = next_marker
        text.flush()
        self._deltas.end_text()

    def _answer_markers(self, openers: tuple[str, ...]) -> Markers:
        """Returns the markers at which the answer's text has to be interrupted."""
        shape = self._shape
        if not shape.has_free_text:
            return markers(*openers)
        reasoning = (shape.reasoning.start, shape.reasoning.end) if shape.reasoning else ()
        without_opener = shape.tool_format.markers_without_opener if shape.tool_format else ()
        return self._markers(*openers, *reasoning, self._answer_end, padded=without_opener)

    def _read_leading_opener(self) -> Parsing[str]:
        """Reads and returns an opener at the answer's start.

        If there is none, it reads any calls that need no opener in that place, and returns "".
        """
        scanner = self._scanner
        tool_format = self._shape.tool_format
        if not tool_format:
            return ""
        only_calls = self._shape.constraint == "calls"
        start = scanner.position
        openers = markers(*tool_format.openers)
        yield from scanner.read_while(SPACE)
        if (yield from scanner.peek_marker(openers)):
            return (yield from scanner.read_until(openers, discard))
        if only_calls and scanner.drop_partial_marker(openers):
            return ""
        if scanner.truncated and scanner.drop_partial_marker(openers, min_length=2):
            return ""
        if (
            tool_format.bare_start
            and (yield from scanner.peek()) == tool_format.bare_start
            and scanner.may_look_far_ahead
            and (yield from self._call_parser.read(opener=""))
        ):
            yield from self._resume_text()
        elif not only_calls:
            scanner.seek(start)
        return ""

    def _read_calls_after_opener(self, opener: str) -> Parsing[bool]:
        """Reads what follows an opener. Returns False if the rest of the reply is to be dropped."""
        scanner = self._scanner
        opener_start = scanner.marker_start
        opener_end = scanner.position
        if (yield from self._call_parser.read(opener)):
            yield from self._resume_text()
            return True
        if self._shape.constraint == "calls" or (yield from self._ended_inside_call(opener_end)):
            return False
        if scanner.may_look_far_ahead:  # it only looked like a call, but one may begin inside it
            scanner.seek(opener_end)
        self._text.push(scanner.text_since(opener_start))
        return True

    def _read_calls_without_opener(self) -> Parsing[None]:
        """Reads calls if the marker just read is part of one that lost its opener.

        Otherwise the marker is text.
        """
        scanner = self._scanner
        parser = self._call_parser
        tool_format = self._shape.tool_format
        assert tool_format
        marker_end = scanner.position
        name = self._text.take_name()
        start = scanner.marker_start - len(name)
        if scanner.may_look_far_ahead and not self._text.in_code:
            scanner.seek(start)
            is_call = bool(name)
            # A name before a tag shows a call at once. Before a mere bracket, it may be prose.
            is_uncertain = tool_format.without_opener != "by_name" or (
                is_call and tool_format.has_name_in_header
            )
            if is_uncertain and not isinstance(parser, TaggedCallParser):
                is_call = yield from parser.is_call_without_opener(self._unenforced_names)
                scanner.seek(start)
            if is_call and (yield from parser.read(opener="")):
                yield from self._resume_text()
                return
            scanner.seek(start)
            scanner.take(marker_end - start)
        self._text.push(scanner.text_since(start))

    def _resume_text(self) -> Parsing[None]:
        """Skips the white space after calls."""
        yield from self._scanner.read_while(SPACE)
        self._text.restart()

    def _handle_answer_end(self, openers: tuple[str, ...]) -> Parsing[None]:
        """Keeps the answer's closing tag as text, unless the reply's end or a call follows it."""
        scanner = self._scanner
        tag_start = scanner.marker_start
        yield from scanner.read_while(SPACE)
        if (yield from scanner.peek()) and not (yield from scanner.peek_marker(markers(*openers))):
            self._text.push(scanner.text_since(tag_start))

    def _handle_reasoning_marker(self, reasoning: ReasoningFormat, marker: str) -> Parsing[str]:
        """Keeps a reasoning marker in the answer as text, unless it is a stray end marker.

        Returns the opener that follows a stray end marker, or "".
        """
        scanner = self._scanner
        text = self._text
        as_written = scanner.text_since(scanner.marker_start)
        text.flush()
        if marker == reasoning.start:
            self._num_quoted_starts += 1
        elif self._num_quoted_starts:
            self._num_quoted_starts -= 1
        elif not (yield from self._marker_is_quoted()):
            if text.is_blank or text.ending.endswith("\n"):
                yield from scanner.read_while(_NEWLINES)
            if self._shape.constraint:
                return ""
            return (yield from self._read_leading_opener())
        text.push(as_written)
        return ""

    def _marker_is_quoted(self) -> Parsing[bool]:
        """Returns whether the marker just read is in code, in quotes or inside a sentence."""
        text = self._text
        if text.in_code:
            return True
        after = yield from self._scanner.peek()
        if after in ('"', "'") and text.ending.endswith(after):
            return True
        return bool(after and after in " .,;:)?" and _IN_SENTENCE.fullmatch(text.ending))
