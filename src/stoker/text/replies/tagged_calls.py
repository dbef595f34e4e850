"""Reads calls whose arguments each stand between tags, and rewrites those as a JSON object.

Outside a value a tag is always markup, so one that is missing, doubled or padded is made good on
the spot. Inside a value a tag may be text, and `outline.py` decides.
"""

import re
from collections.abc import Mapping

from stoker.text.formats import ToolFormat, is_name
from stoker.text.grammar.arguments import is_raw
from stoker.text.markers import markers
from stoker.text.replies.json_repair import JsonMender
from stoker.text.replies.pieces import Pieces
from stoker.text.replies.quoted_tags import Outline, Value
from stoker.text.replies.scanner import SPACE, Reading, Scanner, Sink, Trailing, discard
from stoker.text.replies.values import as_other_type, converted, quoted
from stoker.text.schemas import Tool

_NAME = re.compile(r"[^<>\n]*")
_BLANKS = re.compile(r"[ \t\r]*")
# What follows `<parameter` where a model writes `<parameter name="path">` or `<parameter>path>`.
_MISSPELT_KEY = re.compile(r"""\s*(?:name\s*=|:)?\s*["']?([^"']*)["']?\s*""")
_NULLS = ("null", "None")
_AROUND_MENTION = (" ", "`")


class TaggedCalls:
    def __init__(
        self,
        scan: Scanner,
        pieces: Pieces,
        form: ToolFormat,
        tools: Mapping[str, Tool],
        thought_end: str,
    ) -> None:
        self._scan = scan
        self._pieces = pieces
        self._tools = tools
        self._thought_end = thought_end
        self._tags = tags = form.tags
        self._call_starts = markers(padded=tags.call_starts)
        self._call_ends = markers(padded=tags.call_ends)
        self._key_start = markers(padded=(tags.key_start,))
        self._key_end = markers(padded=(tags.key_end,))
        self._value_start = markers(padded=(tags.value_start,))
        self._value_end = markers(padded=(tags.value_end,))
        self._after_value = markers(padded=tags.after_value)
        self._any_tag = markers(padded=tags.all)
        self._in_value = markers(
            padded=tuple(tags.value_end_stem if tag == tags.value_end else tag for tag in tags.all)
        )
        self._outline: Outline | None = None
        self._slipped = False  # a value's end was recovered, so no grammar held what follows

    def read(self, opener: str) -> Reading[bool]:
        """Reads one call, and says whether there was one."""
        scan, pieces = self._scan, self._pieces
        if not (name := (yield from self.read_name(opener))):
            return False
        pieces.begin_call(name)
        tool = self._tools.get(name, Tool(name, {}))
        given: set[str] = set()
        whole = True
        while whole and (key := (yield from self._next_key(tool, given))) is not None:
            lacks_tag = not (yield from self._open_value())
            if (yield from scan.was_cut()) and lacks_tag:
                return True
            pieces.arguments(f"{', ' if given else '{'}{quoted(key)}: ")
            given.add(key)
            whole = yield from self._value(tool, key, given, lacks_tag=lacks_tag)
        if (yield from scan.was_cut()):
            return True
        pieces.arguments("}" if given else "{}")
        if whole:
            pieces.end_call()
        yield from scan.skip_all(markers(padded=(*self._tags.call_ends, self._tags.value_end)))
        yield from scan.run(SPACE)
        scan.drop_stub(self._call_ends)
        return True

    def read_name(self, opener: str) -> Reading[str]:
        """Reads up to the arguments of the call that follows an opener. Returns its name."""
        scan, tags = self._scan, self._tags
        last_start = opener or tags.call_starts[-1]
        while start := (yield from scan.accept_after_space(self._call_starts)):
            last_start = start
        is_padded = bool((yield from scan.run(SPACE)))
        scan.drop_stub(self._call_starts)
        if tags.name_end and (yield from scan.sees(self._key_start)):
            return (yield from self._name_from_keys())
        name_start = scan.position
        written = (yield from scan.run(_NAME)).rstrip()
        offered = written in self._tools
        if not offered and tags.value_start and (yield from scan.sees(self._key_end)):
            name = self._name_before_key(written)
            scan.seek(name_start + len(name))
            return name
        # An unknown name makes a call only in faultless markup. Otherwise it is probably prose.
        after_its_tag = last_start == tags.call_starts[-1]
        if not offered and (not is_name(written) or not after_its_tag or is_padded):
            return ""
        # Where no tag ends the name, a call without arguments may have lost its end instead.
        if tags.name_end or (offered and self._tools[written].required_keys()):
            yield from self._end_name(written)
        yield from scan.run(SPACE)
        if (yield from scan.sees(self._after_value)):
            return written
        scan.drop_stub(self._after_value)
        return written if offered and (yield from self._slipped_call_follows()) else ""

    def _end_name(self, name: str) -> Reading[None]:
        """Reads the end of the tag that holds the name, and that whole tag again if it repeats."""
        scan, name_end = self._scan, markers(self._tags.name_end)
        while True:
            yield from scan.skip_all(name_end)
            start = scan.position
            repeats = yield from scan.accept_after_space(markers(self._tags.call_starts[-1]))
            if not repeats or (yield from scan.run(_NAME)).strip() != name:
                scan.seek(start)
                return

    def _name_before_key(self, joined: str) -> str:
        """Splits a name from the first key, when the tag between them was dropped."""
        names = [joined[:end] for end in range(min(len(joined), 256), 0, -1)]
        names = [name for name in names if name in self._tools]
        fitting = (name for name in names if self._tools[name].lists(joined[len(name) :].strip()))
        takers = (name for name in names if self._tools[name].takes(joined[len(name) :].strip()))
        return next(fitting, "") or next(takers, "")

    def _name_from_keys(self) -> Reading[str]:
        """The name was dropped with its tag. The keys tell it if they fit just one tool."""
        outline = yield from self._outlined()
        keys = outline.keys_from(self._scan.position)
        fitting = [
            tool.name
            for tool in self._tools.values()
            if keys and all(map(tool.lists, keys)) and tool.required_keys() <= keys
        ]
        return fitting[0] if len(fitting) == 1 else ""

    def _slipped_call_follows(self) -> Reading[bool]:
        """Whether a name is a call's though neither an argument nor the call's end follows it."""
        scan, tags = self._scan, self._tags
        if not (yield from scan.peek()):
            return not scan.cut
        if (yield from scan.sees(self._call_starts)):
            return True
        start = scan.position
        tag = yield from scan.until(markers(self._thought_end, padded=tags.all), discard)
        scan.seek(start)
        return tag in (tags.key_end, tags.value_end)

    def _next_key(self, tool: Tool, given: set[str]) -> Reading[str | None]:
        """Reads up to the end of the next key. Returns None at the end of the arguments."""
        scan, tags = self._scan, self._tags
        stops = markers(self._thought_end, padded=tags.all)
        while True:
            yield from scan.run(SPACE)
            scan.drop_stub(self._after_value)
            start = scan.position
            if (yield from scan.accept(self._key_start)):
                if (key := (yield from self._key())) is not None:
                    return tool.key_for(key)
                continue
            if (key := (yield from self._key_without_start(tool))) is not None:
                return key
            scan.seek(start)
            skipped: list[str] = []
            tag = yield from scan.until(stops, skipped.append)
            lacks_key = tag == tags.value_end and not tags.value_start
            if lacks_key and (key := (yield from self._lost_key(tool, given, "".join(skipped)))):
                scan.seek((yield from self._outlined()).before_indent(start))
                return key
            if tag in ("", self._thought_end, *tags.call_starts):
                scan.seek(start)  # the call's end was dropped, and this is the answer again
                return None
            if tag == tags.key_start or tag in tags.call_ends:
                scan.seek(scan.marker_start)
                if tag in tags.call_ends:
                    return None
            # What remains is a stray tag, or a value whose key cannot be told. Both are skipped.

    def _lost_key(self, tool: Tool, given: set[str], text: str) -> Reading[str]:
        """The key of a value whose opening tag was dropped, if just one absent argument fits."""
        if not text.strip() or self._tags.key_start_stem in text or tool.strict:
            return ""
        outline = yield from self._outlined()
        absent = tool.listed_keys() - given - outline.keys_from(self._scan.marker_start)
        fitting = {key for key in absent if _may_hold(tool.types_of(key), text)}
        fitting = fitting & tool.required_keys() or fitting
        return fitting.pop() if len(fitting) == 1 else ""

    def _key(self) -> Reading[str | None]:
        """Reads a key and its closing tag. Returns None if no value can follow."""
        scan, tags = self._scan, self._tags
        yield from scan.skip_all(self._key_start)
        written: list[str] = []
        if tags.value_start:
            tag = yield from scan.until(self._any_tag, written.append)
            if tag == tags.key_end or (
                tag == tags.value_end and (yield from scan.sees(self._value_start))
            ):
                yield from scan.skip_all(self._key_end)
                return "".join(written)
        else:
            written.append((yield from scan.run(SPACE)))
            ends = markers(tags.key_end, "\n", padded=tags.all)
            tag = yield from scan.until(ends, written.append)
            if tag == "\n" and not (yield from scan.accept_after_space(self._key_end)):
                scan.seek(scan.position - 1)
            if tag in (tags.key_end, "\n"):
                return "".join(written)
        if tag:
            scan.seek(scan.marker_start)
        return "".join(written) if tag and tag == tags.value_start else None

    def _key_without_start(self, tool: Tool) -> Reading[str | None]:
        """Reads a key whose opening tag is missing or misspelt."""
        scan, tags = self._scan, self._tags
        if not tags.value_start and (yield from scan.accept(markers(tags.key_start_stem))):
            yield from scan.accept(markers(">"))
            match = _MISSPELT_KEY.fullmatch((yield from scan.run(_NAME)))
            closed = yield from scan.accept(self._key_end)
            return match[1].strip() if match and closed else None
        key = tool.key_for((yield from scan.run(_NAME)))
        closed = yield from scan.accept_after_space(self._key_end)
        if closed and (tool.lists(key) or (key and tags.value_start)):
            return key
        return key if tool.lists(key) and (yield from scan.sees(self._value_start)) else None

    def _open_value(self) -> Reading[bool]:
        """Reads the value's opening tag. Returns False if the format has one and it is missing."""
        scan, tags = self._scan, self._tags
        if not tags.value_start or (yield from scan.accept_after_space(self._value_start)):
            return True
        yield from scan.accept(markers(tags.key_gap))
        if scan.cut:
            scan.drop_stub(self._value_start)
        return False

    def _line_break(self) -> Reading[str]:
        """Reads and returns the line break that the format puts before a value, if it is there."""
        scan = self._scan
        start = scan.position
        if self._tags.value_on_lines:
            blanks = yield from scan.run(_BLANKS)
            if (yield from scan.accept(markers("\n"))):
                return "\r\n" if blanks.endswith("\r") else "\n"
            scan.seek(start)
        return ""

    def _value(self, tool: Tool, key: str, given: set[str], *, lacks_tag: bool) -> Reading[bool]:
        """Only the tool's schema tells the string 1 from the number. Says if the value ended."""
        scan, arguments = self._scan, self._pieces.arguments
        line_break = yield from self._line_break()
        if tool.enforced and not self._slipped and not is_raw(tool, key):
            whole = yield from JsonMender(scan, arguments, closers=self._tags.all).read()
            yield from scan.accept_after_space(self._value_end)
            return whole
        value = Value(tool, key, given, scan.position, bool(line_break))
        while not tool.strict and (yield from self._skip_repeated_opening(value, lacks_tag)):
            line_break = yield from self._line_break()
            value = value._replace(start=scan.position, on_lines=bool(line_break))
        types = tool.types_of(key)
        is_string = "string" in types and types <= {"string", "null"}
        if is_string and not ("null" in types and (yield from self._may_be_null())):
            arguments('"')
            whole = yield from self._text(
                value, line_break, lambda text: arguments(quoted(text)[1:-1])
            )
            arguments('"' if whole or not scan.cut else "")
            return whole
        parts: list[str] = []
        whole = yield from self._text(value, line_break, parts.append)
        if whole or not scan.cut:
            text = "".join(parts)
            arguments(quoted(text) if is_string and text not in _NULLS else converted(text, types))
        return whole

    def _skip_repeated_opening(self, value: Value, lacks_tag: bool) -> Reading[bool]:
        scan, tags = self._scan, self._tags
        openings = (tags.key_start, tags.value_start, tags.value_end if lacks_tag else "")
        if not (yield from scan.sees(markers(padded=openings))):
            return False
        outline = yield from self._outlined()
        yield from scan.run(SPACE)
        end = outline.repeated_opening_end(value, scan.position, lacks_tag=lacks_tag)
        scan.seek(value.start)
        if end is not None:
            scan.take(end - scan.position)
        return end is not None

    def _may_be_null(self) -> Reading[bool]:
        scan = self._scan
        start = scan.position
        spelt = yield from scan.accept(markers(*_NULLS))
        yield from scan.run(SPACE)
        may_be = bool(spelt) and (yield from scan.peek()) in ("", "<")
        scan.seek(start)
        return may_be

    def _text(self, value: Value, line_break: str, sink: Sink) -> Reading[bool]:
        """Passes on a value's text without the layout around it, and says whether it ended."""
        scan, tags = self._scan, self._tags
        text = Trailing(" \t\r\n", sink)
        # A grammar has held a strict tool's values to the schema, so they are never reread.
        stops = self._value_end if value.tool.strict else self._in_value
        closed = True
        while tag := (yield from scan.until(stops, text.push, stubs=self._value_end)):
            tag_start = scan.marker_start
            if tag == tags.value_end_stem:  # it may be the whole tag, or a misspelling of it
                stem = scan.since(tag_start)
                scan.seek(tag_start)
                tag = (yield from scan.accept(self._value_end)) or scan.take(len(stem))
            if tag == tags.value_end and (yield from self._is_followed_regularly()):
                break
            if value.tool.strict or (yield from self._is_mention(value, tag_start)):
                text.push(scan.since(tag_start))
                continue
            outline = yield from self._outlined()
            scan.seek(tag_start)
            if end := outline.end_of(value, tag_start):
                text.push(scan.take(end.value - tag_start))
                closed = bool(scan.take(end.markup - end.value))
                self._slipped = True
                break
            stops = markers()
        ending = text.take()
        if tags.value_on_lines:
            before, found, indent = ending.rpartition(line_break or "\n")
            if found and (line_break or not indent):
                ending = before
        if tag and not closed:  # the line of the dropped tag may have been left behind, empty
            ending = ending.removesuffix(tags.argument_gap)
        sink(ending)
        return bool(tag)

    def _is_followed_regularly(self) -> Reading[bool]:
        """Whether an argument, the call's end or the reply's end comes next."""
        scan = self._scan
        if (yield from scan.sees(self._after_value)):
            return True
        start = scan.position
        yield from scan.run(SPACE)
        scan.drop_stub(self._after_value)
        at_end = not (yield from scan.peek())
        scan.seek(start)
        return at_end

    def _is_mention(self, value: Value, tag_start: int) -> Reading[bool]:
        """Whether the tag just read stands amid text, so that the value can stream on."""
        scan = self._scan
        before = scan.since(tag_start - 1)[0]
        after = yield from scan.peek()
        if value.on_lines:
            amid_text = before != "\n"
        else:
            amid_text = before in _AROUND_MENTION and after in _AROUND_MENTION
        if not amid_text or (yield from scan.sees(self._any_tag)):
            return False
        return not (yield from self._is_followed_regularly())

    def _outlined(self) -> Reading[Outline]:
        if self._outline is None:
            reply = yield from self._scan.whole_reply()
            self._outline = Outline(reply, self._tags, self._tools, cut=self._scan.cut)
        return self._outline


def _may_hold(types: set[str], text: str) -> bool:
    return not types or "string" in types or bool(as_other_type(text, types))
