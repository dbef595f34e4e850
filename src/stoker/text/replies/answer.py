"""What the reply parser keeps of an answer's text, to judge the markers that turn up in it."""

import re
from bisect import bisect_left
from collections.abc import Iterable

from stoker.text.replies.scanner import Sink

# The name of a call that lost its opener does not stand inside a word, a quotation or a sentence.
_NAME_START = re.compile(r"""(?<![A-Za-z0-9_`'"])(?<![^.:!?\n] )\S""")
_LINE_START = "\n\n"
_NAME_GAP = 2  # the most white space between such a name and the tag after it


class AnswerText:
    """Passes text on, but holds back an ending that may yet be one of `names` in a call."""

    def __init__(self, names: Iterable[str], sink: Sink) -> None:
        self.is_blank = True  # only white space has been written since the start or the last call
        self.last = ""  # the last two characters
        self._names = sorted(names)
        self._longest = max(map(len, self._names), default=0) + _NAME_GAP
        self._sink = sink
        self._held = ""
        self._before = _LINE_START  # the two characters before what is held
        self._in_fence = False
        self._backticks = 0  # on the last line

    @property
    def in_code(self) -> bool:
        """Whether the text ends in a fenced block, or in code that began on its last line."""
        return self._in_fence or self._backticks % 2 == 1

    def push(self, text: str) -> None:
        *ended, rest = text.split("\n")
        for line in ended:
            backticks, self._backticks = self._backticks + line.count("`"), 0
            self._in_fence ^= backticks >= 3 and backticks % 2 == 1
        self._backticks += rest.count("`")
        self.is_blank = self.is_blank and not text.strip()
        self.last = (self.last + text[-2:])[-2:]
        if not self._names:
            self._sink(text)
            return
        self._held += text
        possible = (at for at in self._starts() if self._may_become_name(self._held[at:]))
        self._release(next(possible, len(self._held)))

    def take_name(self) -> str:
        """Removes and returns a name at the text's end, with the white space after it."""
        named = (at for at in self._starts() if self._is_name(self._held[at:]))
        self._release(next(named, len(self._held)))
        name, self._held = self._held, ""
        return name

    def flush(self) -> None:
        self._release(len(self._held))

    def restart(self) -> None:
        """Begins the text after a call."""
        self._in_fence = False
        self._backticks = 0
        self.is_blank = True
        self.last = ""
        self._before = _LINE_START

    def _starts(self) -> Iterable[int]:
        """Where in the held text a name may begin."""
        first = max(0, len(self._held) - self._longest)
        matches = _NAME_START.finditer(self._before + self._held, first + 2)
        return (match.start() - 2 for match in matches)

    def _first_name_from(self, text: str) -> str:
        at = bisect_left(self._names, text)
        return self._names[at] if at < len(self._names) else ""

    def _is_name(self, text: str) -> bool:
        name = text.rstrip()
        return len(text) - len(name) <= _NAME_GAP and self._first_name_from(name) == name

    def _may_become_name(self, text: str) -> bool:
        return self._first_name_from(text).startswith(text) or self._is_name(text)

    def _release(self, count: int) -> None:
        if count:
            self._sink(self._held[:count])
            self._before = (self._before + self._held[:count])[-2:]
            self._held = self._held[count:]
