"""Decides whether a model has dropped one of the two tags around a raw string.

Such a string has no escapes, so its text may look like the markup after it. But the tags come in
pairs. The parser takes one for dropped only if the rest of the reply has a tag too few, so
well-formed output is always read as it stands.
"""

from bisect import bisect_left

from stoker.text.markers import markers
from stoker.text.replies.scanner import Parsing, Scanner

_BEFORE_OPENING = (":", ",", "[", "{")
_LOOK_BEHIND = 8  # characters before a tag, of which all but one may be white space


class RawQuotes:
    """Each question waits for the reply's end, so streaming pauses from the first one on."""

    def __init__(self, scanner: Scanner, tag: str) -> None:
        self.tag = tag  # this is empty if the notation has no raw strings
        self._scanner = scanner
        self._reply: str | None = None
        self._starts: list[int] = []

    def closing_is_dropped(self) -> Parsing[bool]:
        """Returns whether the string that is being read should have been closed by now."""
        num_left, next_closes = yield from self._look_ahead()
        return num_left % 2 == 0 and not next_closes and not self._scanner.truncated

    def opening_is_dropped(self) -> Parsing[bool]:
        """Returns whether the value that comes next is a string that has only its closing tag."""
        num_left, next_closes = yield from self._look_ahead()
        return num_left % 2 == 1 and next_closes

    def _look_ahead(self) -> Parsing[tuple[int, bool]]:
        """Returns how many tags are unread, and whether the first of them looks like a closing."""
        if self._reply is None:
            self._reply = yield from self._scanner.whole_reply()
            matches = markers(padded=(self.tag,)).complete.finditer(self._reply)
            self._starts = [match.start() for match in matches]
        first = bisect_left(self._starts, self._scanner.position)
        if first == len(self._starts):
            return 0, False
        start = self._starts[first]
        before = self._reply[max(0, start - _LOOK_BEHIND) : start].rstrip()
        return len(self._starts) - first, not before.endswith(_BEFORE_OPENING)
