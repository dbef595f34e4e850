"""Splits a reply into reasoning, text and tool calls as it arrives, for every format.

Models drop, double and misplace tags. The parser recovers from that as it reads, in the ways that
the format's description allows, and never changes how well-formed output is read.
"""

import re
from typing import Literal, NamedTuple

from stoker.text.formats import ReasoningFormat, Stage, ToolFormat
from stoker.text.markers import Markers, markers
from stoker.text.replies.answer import AnswerText
from stoker.text.replies.json_calls import JsonCalls
from stoker.text.replies.pieces import Piece, Pieces
from stoker.text.replies.scanner import SPACE, Reading, Scanner, Trailing, discard
from stoker.text.replies.tagged_calls import TaggedCalls
from stoker.text.schemas import Tool

__all__ = ["Piece", "ReplyParser", "ReplyShape"]

_NEWLINES = re.compile(r"\n*")
_IN_SENTENCE = re.compile(r"[^\s.!?] ")  # the text before a marker that a sentence names
_AFTER_WORD = re.compile(r"\w |.?`", re.DOTALL)  # the text before a call that a thought quotes


class ReplyShape(NamedTuple):
    """What a reply may hold. By default, only text."""

    reasoning: ReasoningFormat | None = None
    stage: Stage = "answer"
    calls: ToolFormat | None = None
    tools: dict[str, Tool] = {}  # noqa: RUF012
    parallel: bool = True
    # What a grammar holds the answer to: calls, a format (or else calls), or text and strict calls.
    bound: Literal["calls", "format", "strict"] | None = None

    @property
    def has_free_text(self) -> bool:
        """Whether the model may write what it likes in the answer, and so may slip there."""
        return self.bound in (None, "strict")


class ReplyParser:
    def __init__(self, shape: ReplyShape) -> None:
        self.thinking = shape.stage == "thinking"
        self._shape = shape
        self._scan = Scanner()
        self._pieces = Pieces(expects_calls=bool(shape.calls), parallel=shape.parallel)
        self._quoted_thoughts = 0  # start markers in the answer that no end marker has matched
        self._reading = self._reply()

    @property
    def calls(self) -> int:
        """How many calls have been passed on."""
        return self._pieces.calls

    @property
    def call_is_open(self) -> bool:
        """Whether the reply has stopped inside the arguments of the last call passed on."""
        return self._pieces.call_is_open

    def feed(self, text: str) -> None:
        self._scan.feed(text)
        next(self._reading, None)

    def finish(self, *, cut: bool) -> None:
        """`cut` says that a limit ended the reply, and not the model."""
        self._scan.finish(cut=cut)
        next(self._reading, None)

    def take(self) -> list[Piece]:
        """The pieces that have become certain since the last call."""
        return self._pieces.take()

    def _reply(self) -> Reading[None]:
        scan, shape = self._scan, self._shape
        if not shape.calls and not shape.reasoning:
            yield from scan.until(markers(), self._pieces.text)
            return
        # A call without an opener has escaped any grammar, so it cannot be a strict tool's.
        self._lax_names = {name for name, tool in shape.tools.items() if not tool.enforced}
        by_name = shape.calls and shape.calls.without_opener == "by_name" and shape.has_free_text
        self._text = AnswerText(self._lax_names if by_name else (), self._pieces.text)
        if shape.calls:
            self._calls = self._call_reader(shape.calls)
        if shape.reasoning and shape.stage != "answer":
            yield from self._reasoning(shape.reasoning)
        yield from self._answer()

    def _markers(self, *texts: str, padded: tuple[str, ...] = ()) -> Markers:
        """A grammar knows a marker only by its exact text, so under one no padding is allowed."""
        if self._shape.bound:
            return markers(*texts, padded=padded)
        return markers(padded=(*texts, *padded))

    def _call_reader(self, form: ToolFormat) -> JsonCalls | TaggedCalls:
        shape = self._shape
        if not form.argument:
            return JsonCalls(self._scan, self._pieces, form, shape.tools)
        thought_end = shape.reasoning.end if shape.reasoning else ""
        return TaggedCalls(self._scan, self._pieces, form, shape.tools, thought_end)

    def _reasoning(self, form: ReasoningFormat) -> Reading[None]:
        scan, shape = self._scan, self._shape
        start = self._markers(form.start)
        # Under a grammar, the worker lets only line breaks come before the marker.
        yield from scan.run(_NEWLINES if shape.bound else SPACE)
        if not (yield from scan.accept(start)):
            before_stub = scan.position
            if scan.cut:
                scan.drop_stub(start, shortest=2)
            if scan.position > before_stub:
                self.thinking = False
                return
            if shape.stage == "undecided" and not shape.has_free_text:
                return
            scan.seek(0)
            if shape.stage == "undecided":
                return
        yield from self._thought(form)
        # A model may think again before it has said anything.
        while not shape.bound and (yield from scan.accept_after_space(start)):
            yield from self._thought(form)

    def _thought(self, form: ReasoningFormat) -> Reading[None]:
        """Reads up to the answer, which may begin with a call that ended the thought."""
        scan, shape = self._scan, self._shape
        self.thinking = True
        yield from scan.skip_all(self._markers(form.start))
        if form.padding:
            yield from scan.run(_NEWLINES)
        # A grammar starts only at the end marker, so under one a call is mere thought until then.
        opener = shape.calls.openers[0] if shape.calls and not shape.bound else ""
        ends = self._markers(form.end, opener)
        stubs = ends if form.ends_at_call else markers(form.end)
        thought = Trailing(form.padding, self._pieces.reasoning)
        while (yield from scan.until(ends, thought.push, stubs)) not in ("", form.end):
            opener_start = scan.marker_start
            before = scan.since(max(0, opener_start - 2))[: min(2, opener_start)]
            is_quoted = bool(_AFTER_WORD.fullmatch(before))
            if (yield from self._call_ends_thought(form, opener, is_quoted=is_quoted)):
                scan.seek(opener_start)
                break
            thought.push(scan.since(opener_start))
        self.thinking = False
        yield from scan.run(_NEWLINES)

    def _call_ends_thought(
        self, form: ReasoningFormat, opener: str, *, is_quoted: bool
    ) -> Reading[bool]:
        """Whether the opener just read begins a call, and is not merely named in the thought."""
        scan = self._scan
        if not scan.may_look_far:
            return False
        start = scan.position
        self.thinking = not form.ends_at_call  # so that a call's first tokens are not counted
        name = yield from self._calls.read_name(opener)
        stub = not name and (yield from self._ended_in_call(start))
        stub = stub and form.end not in scan.since(start)
        scan.seek(start)
        is_expected = form.ends_at_call and name in self._shape.tools
        if (form.ends_at_call and stub) or (is_expected and not is_quoted):
            return True
        self.thinking = True
        if not name:
            return False
        # The model may be drafting a call. It has made one if it never ends the thought.
        ends_later = yield from scan.until(self._markers(form.end), discard)
        if ends_later and is_expected:  # a call in a sentence also counts if no answer follows
            yield from scan.run(SPACE)
            if not (yield from scan.peek()) and not scan.cut:
                ends_later = ""
        scan.seek(start)
        return not ends_later and (form.ends_at_call or not scan.cut)

    def _ended_in_call(self, start: int) -> Reading[bool]:
        """Whether the reply ended before the text since an opener could become a call."""
        scan = self._scan
        return not (yield from scan.peek()) and (scan.cut or not scan.since(start).strip())

    def _answer(self) -> Reading[None]:
        scan, shape, text = self._scan, self._shape, self._text
        marker = yield from self._leading_opener()
        openers = shape.calls.openers if shape.calls else ()
        if shape.bound == "format" and not marker:  # text in a format may well quote an opener
            openers = ()
        stops, stubs = self._answer_markers(openers), markers(*openers)
        while marker or (marker := (yield from scan.until(stops, text.push, stubs))):
            following = ""
            if marker in openers:
                text.flush()
                if not (yield from self._opened_calls(marker)):
                    return
            elif shape.reasoning and marker in (shape.reasoning.start, shape.reasoning.end):
                following = yield from self._reasoning_marker(shape.reasoning, marker)
            else:
                yield from self._calls_without_opener()
            marker = following
        text.flush()
        self._pieces.end_text()

    def _answer_markers(self, openers: tuple[str, ...]) -> Markers:
        shape = self._shape
        if not shape.has_free_text:
            return markers(*openers)
        reasoning = (shape.reasoning.start, shape.reasoning.end) if shape.reasoning else ()
        signs = shape.calls.signs_without_opener if shape.calls else ()
        return self._markers(*openers, *reasoning, padded=signs)

    def _leading_opener(self) -> Reading[str]:
        """Reads an opener at the answer's start, or else calls that need none there."""
        scan, shape = self._scan, self._shape
        if not shape.calls:
            return ""
        start, openers = scan.position, markers(*shape.calls.openers)
        yield from scan.run(SPACE)
        if (yield from scan.sees(openers)):
            return (yield from scan.until(openers, discard))
        before_stub = scan.position
        if shape.bound == "calls" or scan.cut:
            scan.drop_stub(openers, shortest=1 if shape.bound == "calls" else 2)
        if scan.position > before_stub:
            return ""
        may_be_bare = shape.calls.bare and (yield from scan.peek()) == shape.calls.bare
        if may_be_bare and scan.may_look_far and (yield from self._calls.read("")):
            yield from self._after_calls()
        elif shape.bound != "calls":
            scan.seek(start)
        return ""

    def _opened_calls(self, opener: str) -> Reading[bool]:
        """Reads what follows an opener. Returns False if the rest of the reply is to be dropped."""
        scan = self._scan
        opener_start, start = scan.marker_start, scan.position
        if (yield from self._calls.read(opener)):
            yield from self._after_calls()
            return True
        if self._shape.bound == "calls" or (yield from self._ended_in_call(start)):
            return False
        if scan.may_look_far:  # it only looked like a call, but one may begin inside it
            scan.seek(start)
        self._text.push(scan.since(opener_start))
        return True

    def _calls_without_opener(self) -> Reading[None]:
        """Reads calls if the marker just read shows that they have lost their opener."""
        scan, text, calls = self._scan, self._text, self._calls
        marker_start, marker_end = scan.marker_start, scan.position
        name = text.take_name()
        start = marker_start - len(name)
        if scan.may_look_far and not text.in_code:
            scan.seek(start)
            is_call = bool(name)
            assert self._shape.calls
            if isinstance(calls, JsonCalls) and self._shape.calls.without_opener != "by_name":
                is_call = yield from calls.lost_its_opener(self._lax_names)
                scan.seek(start)
            if is_call and (yield from calls.read("")):
                yield from self._after_calls()
                return
            scan.seek(start)
            scan.take(marker_end - start)
        text.push(scan.since(start))

    def _after_calls(self) -> Reading[None]:
        yield from self._scan.run(SPACE)
        self._text.restart()

    def _reasoning_marker(self, form: ReasoningFormat, marker: str) -> Reading[str]:
        """Drops an end marker that the answer does not quote. Returns an opener that follows."""
        scan, text = self._scan, self._text
        written = scan.since(scan.marker_start)
        text.flush()
        if marker == form.start:
            self._quoted_thoughts += 1
        elif self._quoted_thoughts:
            self._quoted_thoughts -= 1
        elif not (yield from self._is_quoted()):
            if text.is_blank or text.last.endswith("\n"):
                yield from scan.run(_NEWLINES)
            return "" if self._shape.bound else (yield from self._leading_opener())
        text.push(written)
        return ""

    def _is_quoted(self) -> Reading[bool]:
        """Whether the marker just read is in code, in quotes or in the middle of a sentence."""
        text = self._text
        if text.in_code:
            return True
        after = yield from self._scan.peek()
        if after in ('"', "'") and text.last.endswith(after):
            return True
        return bool(after and after in " .,;:)?" and _IN_SENTENCE.fullmatch(text.last))
