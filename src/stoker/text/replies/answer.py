"""Tracks the plain text of an answer, so that the parser can judge the markers that occur in it."""

import re
from bisect import bisect_left
from collections.abc import Iterable

from stoker.text.replies.scanner import Sink

# The name of a call that lost its opener does not stand inside a word, a quotation or a sentence.
_NAME_START = re.compile(r"""(?<![A-Za-z0-9_`'"])(?<![^.:!?\n] )\S""")
_CONTEXT = 2  # characters that this regex, and the parser, look behind
_LINE_START = "\n\n"  # the context at the start of a text
_MAX_NAME_GAP = 2  # characters of white space between such a name and the tag after it


class AnswerText:
    """Sends text to a sink, but holds back an ending that may be one of `tool_names`.

    If a tag follows such a name, the name is the start of a call whose opener was dropped.
    """

    def __init__(self, tool_names: Iterable[str], sink: Sink) -> None:
        self.is_blank = True  # only white space has been written since the start or the last call
        self.ending = ""  # the last `_CONTEXT` characters
        self._names = sorted(tool_names)
        self._max_held = max(map(len, self._names), default=0) + _MAX_NAME_GAP
        self._sink = sink
        self._held = ""
        self._before_held = _LINE_START
        self._in_fence = False
        self._num_backticks = 0  # on the last line

    @property
    def in_code(self) -> bool:
        """Returns whether the text ends in a fenced block or in inline code."""
        return self._in_fence or self._num_backticks % 2 == 1

    def push(self, text: str) -> None:
        *ended_lines, last_line = text.split("\n")
        for line in ended_lines:
            self._num_backticks += line.count("`")
            if self._num_backticks >= 3 and self._num_backticks % 2 == 1:
                self._in_fence = not self._in_fence
            self._num_backticks = 0
        self._num_backticks += last_line.count("`")
        self.is_blank = self.is_blank and not text.strip()
        self.ending = (self.ending + text[-_CONTEXT:])[-_CONTEXT:]
        if not self._names:
            self._sink(text)
            return
        self._held += text
        starts = (at for at in self._name_starts() if self._may_become_name(self._held[at:]))
        self._release(next(starts, len(self._held)))

    def take_name(self) -> str:
        """Removes and returns a tool's name at the text's end, with the white space after it."""
        starts = (at for at in self._name_starts() if self._is_name(self._held[at:]))
        self._release(next(starts, len(self._held)))
        name = self._held
        self._held = ""
        return name

    def flush(self) -> None:
        self._release(len(self._held))

    def restart(self) -> None:
        """Forgets the text so far. The parser calls this after a tool call."""
        self._in_fence = False
        self._num_backticks = 0
        self.is_blank = True
        self.ending = ""
        self._before_held = _LINE_START

    def _name_starts(self) -> Iterable[int]:
        """Returns the indexes in the held text at which a name may begin."""
        first = max(0, len(self._held) - self._max_held)
        matches = _NAME_START.finditer(self._before_held + self._held, first + _CONTEXT)
        return (match.start() - _CONTEXT for match in matches)

    def _next_name(self, text: str) -> str:
        """Returns the first name that does not sort before the text, or ""."""
        index = bisect_left(self._names, text)
        return self._names[index] if index < len(self._names) else ""

    def _is_name(self, text: str) -> bool:
        name = text.rstrip()
        return len(text) - len(name) <= _MAX_NAME_GAP and self._next_name(name) == name

    def _may_become_name(self, text: str) -> bool:
        return self._next_name(text).startswith(text) or self._is_name(text)

    def _release(self, count: int) -> None:
        """Sends the first `count` held characters to the sink."""
        if count:
            released = self._held[:count]
            self._sink(released)
            self._before_held = (self._before_held + released)[-_CONTEXT:]
            self._held = self._held[count:]
