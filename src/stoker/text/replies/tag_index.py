"""Decides where a value between tags ends, when more tags occur inside it.

`<parameter=b>` inside the value of `a` may begin the next argument, because the model dropped the
closing tag of `a`. Or the model may be writing a file about tool calls, and quoting the tag. Only
the rest of the reply can tell, so the parser waits for it and asks here. Tags are taken for quoted
text whenever they balance.

One pass from the reply's end records what lies after each tag. Each question about a tag then takes
constant time, however many tags there are.
"""

import re
from bisect import bisect_left
from collections.abc import Container, Iterator, Set
from dataclasses import dataclass, field
from functools import cache
from typing import Literal, NamedTuple, get_args

from stoker.text.format_types import Tags, is_plausible_name
from stoker.text.markers import NEVER_MATCHES, markers, padded_atoms
from stoker.text.replies.scanner import SPACE
from stoker.text.replies.values import to_non_string_json
from stoker.text.tools import Tool

# An "opening" is the markup before a value, with its key, and a "closing" is the tag after a value.
# A "stray" is a key's tag that is part of no opening, or a misspelt closing.
_TagKind = Literal["call_start", "call_end", "opening", "closing", "stray"]
_TAG_KINDS: tuple[_TagKind, ...] = get_args(_TagKind)


class OpenValue(NamedTuple):
    """The argument whose value is being read."""

    tool: Tool
    key: str
    seen_keys: Set[str]  # the call's keys so far, including this one
    start: int  # the value's position in the reply
    on_own_lines: bool  # the value began on a new line, so the real tags after it begin lines too


class ValueEnd(NamedTuple):
    position: int  # where the value's text ends
    resume_at: int  # after the closing tag, or at `position` if that tag is missing


@dataclass(slots=True)
class _Tag:
    kind: _TagKind
    start: int
    end: int
    label: str  # the tool's name in a call start, or the key in an opening, if there is one
    is_complete: bool  # this is an opening that lacks none of its tags
    # This maps each key of the surrounding call to the position of its last opening. The tags of
    # one call share the dictionary.
    keys: dict[str, int] = field(default_factory=dict)
    # A closing is regular if the next argument, the call's end or the reply's end follows it.
    is_regular: bool = False
    is_doubled: bool = False  # only more closings stand between this closing and a regular one
    follows_closing: bool = False  # only white space lies between a closing and this tag
    touches_next: bool = False  # only white space lies between this tag and the next
    next_tag: "_Tag | None" = None
    # Each of these is the first of its sort from this tag on, which may be this tag itself.
    next_regular: "_Tag | None" = None
    next_call_start: "_Tag | None" = None
    next_unmatched: "_Tag | None" = None  # a closing whose opening lies before this tag


class TagIndex:
    """All the tags of a finished reply.

    A tag is `well_placed` if it stands where the format puts real tags. After a value that began on
    its own line, that means at the start of a line.
    """

    def __init__(
        self, reply: str, tags: Tags, *, tool_names: Container[str], truncated: bool
    ) -> None:
        self._reply = reply
        self._format = tags
        self._tool_names = tool_names
        self._truncated = truncated
        self._tags = [_tag_of_match(match, tags) for match in _tag_regex(tags).finditer(reply)]
        self._starts = [tag.start for tag in self._tags]
        next_tag = None
        for tag in reversed(self._tags):
            self._link(tag, next_tag)
            next_tag = tag

    def call_keys(self, position: int) -> set[str]:
        """Returns the keys of the call that the first tag from this position on belongs to."""
        first = next(self._tags_from(position), None)
        return set(first.keys) if first else set()

    def before_indent(self, position: int) -> int:
        """Moves a position back over the blanks that indent it, to where a value would begin."""
        line_break = self._reply.rfind("\n", 0, position)
        is_indent = line_break >= 0 and self._reply[line_break:position].isspace()
        if not is_indent:
            return position
        return line_break if self._format.value_on_own_lines else line_break + 1

    def repeated_opening_end(
        self, value: OpenValue, position: int, *, lacks_start_tag: bool
    ) -> int | None:
        """Returns the end of the tag at `position`, if it only repeats the value's own opening.

        If the value `lacks_start_tag`, a wrong tag there counts too, as standing in for that one.
        """
        tag = next(self._tags_from(position), None)
        if tag is None or tag.start != position or self._quotation_end(tag, well_placed=True):
            return None
        if tag.kind == "opening":
            return tag.end if tag.label in ("", value.key) else None
        has_own_closing = tag.next_tag and tag.next_tag.is_regular and not tag.touches_next
        stands_in = tag.kind == "stray" or (tag.kind == "closing" and has_own_closing)
        return tag.end if stands_in and lacks_start_tag else None

    def value_end(self, value: OpenValue, position: int) -> ValueEnd | None:
        """Returns where a value ends, given that it reaches `position`. None if it never does."""
        reply = self._reply
        tags = self._format
        # XML may add attributes to an opening.
        opening_stem = tags.value_start.removesuffix(">") or tags.key_start_stem
        num_unclosed = 0  # quoted openings in the value that no closing has matched
        counted_up_to = value.start
        strays_start = None  # where the run of stray tags just before the current tag begins
        for tag in self._tags_from(position):
            if tag.is_regular:
                return ValueEnd(tag.start, resume_at=tag.end)
            well_placed = not value.on_own_lines or reply[tag.start - 1] == "\n"
            if closing := self._quotation_end(tag, well_placed=well_placed):
                return ValueEnd(closing.start, resume_at=closing.end)
            num_unclosed += reply.count(opening_stem, counted_up_to, tag.start)
            num_unclosed -= reply.count(tags.value_end, counted_up_to, tag.start)
            counted_up_to = tag.start
            if self._ends_value(value, tag, well_placed=well_placed, in_quotation=num_unclosed > 0):
                end = tag.start if strays_start is None else strays_start
                return ValueEnd(end, resume_at=tag.end if tag.kind == "closing" else end)
            is_stray = tag.kind == "stray" or (tag.kind == "opening" and not tag.label)
            if not is_stray or not tag.touches_next:
                strays_start = None
            elif strays_start is None:
                strays_start = tag.start
        return None

    def _ends_value(
        self, value: OpenValue, tag: _Tag, *, well_placed: bool, in_quotation: bool
    ) -> bool:
        """Returns whether the value ends at this tag because the markup around it is malformed."""
        if tag.kind == "opening":
            return well_placed and self._begins_argument(value, tag)
        if tag.kind == "call_start":
            return well_placed and tag.label in self._tool_names and self._is_never_closed(tag)
        if tag.kind == "stray":
            return False
        if tag.kind == "closing" and well_placed and not in_quotation:
            if tag.is_doubled or self._precedes_untagged_key(value, tag):
                return True
            if self._precedes_keyless_value(value, tag) or self._precedes_remark(value, tag):
                return True
        later = tag.next_tag
        ends_later = later and later.kind in ("closing", "call_end") and not tag.touches_next
        return self._is_never_closed(tag) and not ends_later

    def _quotation_end(self, tag: _Tag, *, well_placed: bool) -> _Tag | None:
        """Returns the value's own closing, if the tags from this one up to it are balanced."""
        closing = tag.next_unmatched
        if tag.kind not in ("call_start", "opening") or not closing or not closing.is_regular:
            return None
        # Far away, a closing that follows another is more likely doubled than this value's.
        is_far = closing is not tag.next_regular
        return None if is_far and (closing.follows_closing or not well_placed) else closing

    def _begins_argument(self, value: OpenValue, opening: _Tag) -> bool:
        """Returns whether the opening's key is one that the call accepts and has nowhere else."""
        key = value.tool.normalise_key(opening.label)
        if not opening.is_complete or key in value.seen_keys:
            return False
        if opening.keys[opening.label] > opening.start:  # the key occurs again later in the call
            return False
        closing = opening.next_tag.next_unmatched if opening.next_tag else None
        closes_well = (
            not closing or closing.is_regular or closing.is_doubled or not closing.next_regular
        )
        return closes_well and value.tool.accepts(key)

    def _is_never_closed(self, tag: _Tag) -> bool:
        """Returns whether every regular closing after this tag belongs to a later call."""
        closing = tag.next_regular
        if not closing:
            return not self._truncated
        call_start = tag.next_call_start
        if not call_start or call_start.start > closing.start:
            return False
        if self._quotation_end(call_start, well_placed=True):
            return False
        return not call_start.next_unmatched or call_start.next_unmatched.start > closing.start

    def _precedes_untagged_key(self, value: OpenValue, closing: _Tag) -> bool:
        """Returns whether the next key follows without its start tag, or with a wrong one."""
        match = _untagged_key_regex(self._format).match(self._reply, closing.end)
        if not match:
            return False
        if self._format.value_start:  # the two tags after the key are evidence enough
            return True
        key = value.tool.normalise_key(self._format.label(match["key"]))
        return value.tool.declares(key) and key not in value.seen_keys

    def _precedes_keyless_value(self, value: OpenValue, closing: _Tag) -> bool:
        """Returns whether another value follows, whose key was dropped along with its tag."""
        next_tag = closing.next_tag
        if self._format.value_start or not next_tag or not next_tag.is_regular:
            return False
        absent = value.tool.declared_keys() - value.seen_keys - closing.keys.keys()
        # The dropped tag may have left its line behind, empty.
        gap = "\n\n" if self._format.value_on_own_lines else self._format.argument_gap
        if absent and self._reply.startswith(gap, closing.end):
            return True
        if absent & value.tool.required_keys():
            return True
        # Otherwise one text may be quoting the tag, unless the rest has an absent argument's type.
        rest = self._reply[closing.end : next_tag.start]
        types = {json_type for key in absent for json_type in value.tool.types_of(key)}
        return bool(types and to_non_string_json(rest, types))

    def _precedes_remark(self, value: OpenValue, closing: _Tag) -> bool:
        """Returns whether only prose lies between a closing and the next argument or call end."""
        next_tag = closing.next_tag
        if next_tag and next_tag.kind == "opening":
            is_quoted = self._quotation_end(next_tag, well_placed=True)
            return not is_quoted and self._begins_argument(value, next_tag)
        return bool(next_tag and next_tag.kind == "call_end" and self._is_never_closed(closing))

    def _tags_from(self, position: int) -> Iterator[_Tag]:
        first = bisect_left(self._starts, position)
        return (self._tags[index] for index in range(first, len(self._tags)))

    def _link(self, tag: _Tag, next_tag: _Tag | None) -> None:
        """Fills in what lies after a tag, from the same facts about the next one."""
        space = SPACE.match(self._reply, tag.end)
        assert space
        if next_tag:
            tag.next_tag = next_tag
            tag.touches_next = space.end() >= next_tag.start
            tag.next_regular = next_tag.next_regular
            tag.next_call_start = next_tag.next_call_start
            tag.next_unmatched = next_tag.next_unmatched
            begins_call = next_tag.kind == "call_start" and next_tag.label in self._tool_names
            ends_call = tag.kind == "closing" and next_tag.kind == "call_end" and tag.touches_next
            if not begins_call and not ends_call:
                tag.keys = next_tag.keys
        if tag.kind == "closing":
            self._link_closing(tag, after_space=space.end())
        elif tag.kind == "opening":
            if tag.label:
                tag.keys.setdefault(tag.label, tag.start)
            # This opening matches the first unmatched closing, so the search goes on after that.
            own_closing = tag.next_unmatched
            after_own = own_closing.next_tag if own_closing else None
            tag.next_unmatched = after_own.next_unmatched if after_own else None
        elif tag.kind == "call_start" and (
            tag.label in self._tool_names or is_plausible_name(tag.label)
        ):
            tag.next_call_start = tag

    def _link_closing(self, tag: _Tag, *, after_space: int) -> None:
        followers = markers(padded=self._format.after_value).complete_or_partial
        at_end = after_space == len(self._reply)
        tag.is_regular = at_end or bool(followers.match(self._reply, after_space))
        tag.next_unmatched = tag
        if tag.is_regular:
            tag.next_regular = tag
        later = tag.next_tag
        if later and tag.touches_next:
            later.follows_closing = True
            tag.is_doubled = later.kind == "closing" and (later.is_regular or later.is_doubled)


def _tag_of_match(match: re.Match[str], tags: Tags) -> _Tag:
    groups = match.groupdict()
    label = tags.label(groups["name"] or groups["key"] or "").strip()
    return _Tag(
        kind=next(kind for kind in _TAG_KINDS if groups[kind] is not None),
        start=match.start(),
        end=match.end(),
        label=label,
        is_complete=bool(label) and groups["value_start"] is not None,
    )


def _any_tag(*tags: str) -> str:
    """Returns a pattern for any one of these tags, with or without padding."""
    return "|".join("".join(padded_atoms(tag)) for tag in tags if tag) or NEVER_MATCHES


@cache
def _tag_regex(tags: Tags) -> re.Pattern[str]:
    """Returns a regex with one named group for each `_TagKind`."""
    key = f"{_any_tag(tags.key_start)}(?P<key>[^<>]{{0,256}}?){_any_tag(tags.key_end)}"
    if tags.value_start:
        value_start = _any_tag(tags.value_start)
        opening = rf"{key}(?P<value_start>\s*{value_start})?|{value_start}"
        stray = _any_tag(tags.key_start, tags.key_end)
    else:
        opening = f"{key}(?P<value_start>)"
        stray = _any_tag(tags.key_start)
    call_start = rf"(?:(?:{_any_tag(*tags.call_starts)})\s*){{1,3}}"
    return re.compile(
        rf"(?P<call_start>{call_start})(?=(?P<name>[^<>\n]{{0,256}}))"
        f"|(?P<call_end>{_any_tag(*tags.call_ends)})"
        f"|(?P<opening>{opening})"
        f"|(?P<closing>{_any_tag(tags.value_end)})"
        rf"|(?P<stray>{stray}|{_any_tag(tags.value_end_stem)}[^<>\s]{{0,256}}>?)"
    )


@cache
def _untagged_key_regex(tags: Tags) -> re.Pattern[str]:
    """Returns a regex for an opening whose first tag is missing or wrong."""
    if tags.value_start:
        wrong_tag = _any_tag(tags.value_start)
        after_key = rf"{_any_tag(tags.key_end)}\s*{_any_tag(tags.value_start)}"
    else:
        wrong_tag = rf"{re.escape(tags.key_start_stem)}(?: name=|>|=)"
        after_key = _any_tag(tags.key_end)
    return re.compile(rf"\s*(?:{wrong_tag})?(?P<key>[^<>\s][^<>\n]{{0,255}}){after_key}")
