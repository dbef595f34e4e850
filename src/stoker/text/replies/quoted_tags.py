"""Tells a slip from a quotation, when a value between tags holds more tags.

`<parameter=b>` inside the value of `a` may begin the next argument, because the model dropped the
closing tag of `a`. Or the model may be writing a file about tool calls. Only the rest of the reply
can tell, so the parser waits for it and asks here. Tags are taken for text whenever they balance.

One pass from the reply's end tabulates what lies after each tag. Each question then takes
constant time, however many tags there are.
"""

import re
from bisect import bisect_left
from collections.abc import Container, Iterator, Set
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

from stoker.text.formats import Tags, is_name
from stoker.text.markers import markers, padded_atoms
from stoker.text.replies.scanner import SPACE
from stoker.text.replies.values import as_other_type
from stoker.text.schemas import Tool

# A head begins a call and a tail ends it. An opening begins a value and a closing ends it.
# A stray is a key's tag that is part of no opening, or a misspelt closing.
_Kind = Literal["head", "tail", "opening", "closing", "stray"]
_KINDS: tuple[_Kind, ...] = ("head", "tail", "opening", "closing", "stray")


class Value(NamedTuple):
    """The value that is being read."""

    tool: Tool
    key: str
    given: Set[str]  # the call's keys so far, with this one
    start: int  # the position in the reply
    on_lines: bool  # it began on a new line, so the tags after it begin lines too


class End(NamedTuple):
    value: int  # the position at which the value ends
    markup: int  # where reading goes on: after the closing tag, or at `value` if that is missing


@dataclass(slots=True)
class _Tag:
    kind: _Kind
    start: int
    end: int
    word: str  # a head's name or an opening's key, if it has one
    keys: dict[str, int]  # for each key of the call that this tag is in, where it last occurs
    complete: bool = False  # this is an opening that lacks none of its tags
    regular: bool = False  # this is a closing that an argument, a tail or the reply's end follows
    doubled: bool = False  # only more closings stand between this tag and a regular one
    after: "_Tag | None" = None  # the next tag
    touches_next: bool = False  # only white space lies before the next tag
    # These are the first of their kind from this tag on.
    next_regular: "_Tag | None" = None
    next_head: "_Tag | None" = None
    next_unmatched: "_Tag | None" = None  # a closing whose opening lies before this tag
    follows_closing: bool = False


class Outline:
    def __init__(self, reply: str, tags: Tags, names: Container[str], *, cut: bool) -> None:
        self._reply = reply
        self._form = tags
        self._names = names
        self._cut = cut
        self._tags = [_tag(match) for match in _lexer(tags).finditer(reply)]
        self._starts = [tag.start for tag in self._tags]
        after = None
        for tag in reversed(self._tags):
            self._link(tag, after)
            after = tag

    def keys_from(self, position: int) -> set[str]:
        """The keys of the call whose first argument begins at this position."""
        first = next(self._from(position), None)
        return set(first.keys) if first else set()

    def before_indent(self, position: int) -> int:
        """The line break before a position, if only blanks lie between. Otherwise the position."""
        line_break = self._reply.rfind("\n", 0, position)
        is_indent = line_break >= 0 and self._reply[line_break:position].isspace()
        return line_break if is_indent else position

    def repeated_opening_end(self, value: Value, position: int, *, lacks_tag: bool) -> int | None:
        """Where the tag that a value begins with ends, if it is the value's own opening again.

        With `lacks_tag` the value had no opening tag, so another tag may stand in for that.
        """
        tag = next(self._from(position), None)
        if tag is None or tag.start != position or self._quotation_end(tag, placed=True):
            return None
        if tag.kind == "opening":
            return tag.end if tag.word in ("", value.key) else None
        stands_in = tag.kind == "stray" or (
            tag.kind == "closing" and tag.after and tag.after.regular and not tag.touches_next
        )
        return tag.end if stands_in and lacks_tag else None

    def end_of(self, value: Value, position: int) -> End | None:
        """Where a value ends, given that it reaches `position`. None if it never does."""
        reply, form = self._reply, self._form
        opening = (form.value_start or form.key_start).rstrip("=>")  # XML may add attributes
        unclosed, counted = 0, value.start
        strays_start = None  # of the stray tags just before this one
        for tag in self._from(position):
            if tag.regular:
                return End(tag.start, tag.end)
            placed = not value.on_lines or reply[tag.start - 1] == "\n"
            if closing := self._quotation_end(tag, placed=placed):
                return End(closing.start, closing.end)
            unclosed += reply.count(opening, counted, tag.start)
            unclosed -= reply.count(form.value_end, counted, tag.start)
            counted = tag.start
            if self._ends(value, tag, placed=placed, in_quotation=unclosed > 0):
                end = tag.start if strays_start is None else strays_start
                return End(end, tag.end if tag.kind == "closing" else end)
            is_stray = tag.kind == "stray" or (tag.kind == "opening" and not tag.word)
            if not is_stray or not tag.touches_next:
                strays_start = None
            elif strays_start is None:
                strays_start = tag.start
        return None

    def _ends(self, value: Value, tag: _Tag, *, placed: bool, in_quotation: bool) -> bool:
        """Whether the model slipped, and the value ends at this tag."""
        if tag.kind == "opening":
            return placed and self._begins_argument(value, tag)
        if tag.kind == "head":
            return placed and tag.word in self._names and self._is_never_closed(tag)
        if tag.kind == "stray":
            return False
        if tag.kind == "closing" and placed and not in_quotation:
            if tag.doubled or self._precedes_bare_key(value, tag):
                return True
            if self._precedes_keyless_value(value, tag) or self._precedes_remark(value, tag):
                return True
        after = tag.after
        ends_later = after and after.kind in ("closing", "tail") and not tag.touches_next
        return self._is_never_closed(tag) and not ends_later

    def _quotation_end(self, tag: _Tag, *, placed: bool) -> _Tag | None:
        """The value's own closing tag, if the tags from this one up to it are balanced."""
        closing = tag.next_unmatched
        if tag.kind not in ("head", "opening") or not closing or not closing.regular:
            return None
        # Far away, a closing that follows another is more likely doubled than this value's.
        is_far = closing is not tag.next_regular
        return None if is_far and (closing.follows_closing or not placed) else closing

    def _begins_argument(self, value: Value, tag: _Tag) -> bool:
        """Whether an opening is that of an argument which the call takes and has nowhere else."""
        key = value.tool.key_for(tag.word)
        if not tag.complete or key in value.given or tag.keys[tag.word] > tag.start:
            return False
        closing = tag.after.next_unmatched if tag.after else None
        closes_well = not closing or closing.regular or closing.doubled or not closing.next_regular
        return closes_well and value.tool.takes(key)

    def _is_never_closed(self, tag: _Tag) -> bool:
        """Whether every regular closing after this tag belongs to a later call."""
        closing, head = tag.next_regular, tag.next_head
        if not closing:
            return not self._cut
        if not head or head.start > closing.start or self._quotation_end(head, placed=True):
            return False
        return not head.next_unmatched or head.next_unmatched.start > closing.start

    def _precedes_bare_key(self, value: Value, closing: _Tag) -> bool:
        """Whether the next key follows without its opening tag, or with a wrong one."""
        match = _bare_key(self._form).match(self._reply, closing.end)
        if not match:
            return False
        key = value.tool.key_for(match["key"])
        return bool(self._form.value_start) or (value.tool.lists(key) and key not in value.given)

    def _precedes_keyless_value(self, value: Value, closing: _Tag) -> bool:
        """Whether another value follows, whose key was dropped with the tag that holds it."""
        after = closing.after
        if self._form.value_start or not after or not after.regular:
            return False
        absent = value.tool.listed_keys() - value.given - closing.keys.keys()
        left_empty_line = self._reply.startswith("\n\n", closing.end)
        if absent if left_empty_line else absent & value.tool.required_keys():
            return True
        # Otherwise one text may be quoting the tag, unless the rest has an absent argument's type.
        rest = self._reply[closing.end : after.start]
        types = {kind for key in absent for kind in value.tool.types_of(key)}
        return bool(types and as_other_type(rest, types))

    def _precedes_remark(self, value: Value, closing: _Tag) -> bool:
        """Whether mere text stands between a closing and the next argument or the call's end."""
        after = closing.after
        if after and after.kind == "opening":
            is_quoted = self._quotation_end(after, placed=True)
            return not is_quoted and self._begins_argument(value, after)
        return bool(after and after.kind == "tail" and self._is_never_closed(closing))

    def _from(self, position: int) -> Iterator[_Tag]:
        first = bisect_left(self._starts, position)
        return (self._tags[index] for index in range(first, len(self._tags)))

    def _link(self, tag: _Tag, after: _Tag | None) -> None:
        """Fills in what lies after a tag, from the same facts about the next one."""
        space = SPACE.match(self._reply, tag.end)
        assert space
        if after:
            tag.after = after
            tag.touches_next = space.end() >= after.start
            tag.next_regular = after.next_regular
            tag.next_head = after.next_head
            tag.next_unmatched = after.next_unmatched
            begins_call = after.kind == "head" and after.word in self._names
            ends_call = tag.kind == "closing" and after.kind == "tail" and tag.touches_next
            if not begins_call and not ends_call:
                tag.keys = after.keys
        if tag.kind == "closing":
            followers = markers(padded=self._form.after_value).whole_or_begun
            at_end = space.end() == len(self._reply)
            tag.regular = at_end or bool(followers.match(self._reply, space.end()))
            tag.next_unmatched = tag
            if tag.regular:
                tag.next_regular = tag
            if after and tag.touches_next:
                after.follows_closing = True
                tag.doubled = after.kind == "closing" and (after.regular or after.doubled)
        elif tag.kind == "opening":
            if tag.word:
                tag.keys.setdefault(tag.word, tag.start)
            own = tag.next_unmatched
            tag.next_unmatched = own.after.next_unmatched if own and own.after else None
        elif tag.kind == "head" and (tag.word in self._names or is_name(tag.word)):
            tag.next_head = tag


def _tag(match: re.Match[str]) -> _Tag:
    groups = match.groupdict()
    kind = next(kind for kind in _KINDS if groups[kind] is not None)
    word = (groups["name"] or groups["key"] or "").strip()
    complete = bool(word) and groups["value_start"] is not None
    return _Tag(kind, match.start(), match.end(), word, {}, complete)


def _pattern(*tags: str) -> str:
    return "|".join("".join(padded_atoms(tag)) for tag in tags if tag) or "(?!)"


@cache
def _lexer(form: Tags) -> re.Pattern[str]:
    key = f"{_pattern(form.key_start)}(?P<key>[^<>]{{0,256}}?){_pattern(form.key_end)}"
    if form.value_start:
        value_start = _pattern(form.value_start)
        opening = rf"{key}(?P<value_start>\s*{value_start})?|{value_start}"
        stray = _pattern(form.key_start, form.key_end)
    else:
        opening = f"{key}(?P<value_start>)"
        stray = _pattern(form.key_start)
    return re.compile(
        rf"(?P<head>(?:(?:{_pattern(*form.call_starts)})\s*){{1,3}})(?=(?P<name>[^<>\n]{{0,256}}))"
        f"|(?P<tail>{_pattern(*form.call_ends)})"
        f"|(?P<opening>{opening})"
        f"|(?P<closing>{_pattern(form.value_end)})"
        rf"|(?P<stray>{stray}|{_pattern(form.value_end_stem)}[^<>\s]{{0,256}}>?)"
    )


@cache
def _bare_key(form: Tags) -> re.Pattern[str]:
    value_start = rf"\s*{_pattern(form.value_start)}" if form.value_start else ""
    wrong_tag = _pattern(form.value_start)
    if not form.value_start:
        wrong_tag = rf"{re.escape(form.key_start_stem)}(?: name=|>)"
    return re.compile(
        rf"\s*(?:{wrong_tag})?(?P<key>[^<>\s][^<>\n]{{0,255}}){_pattern(form.key_end)}{value_start}"
    )
