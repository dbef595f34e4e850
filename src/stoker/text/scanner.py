"""Reading text that is still arriving.

Each step is a generator that yields while it needs more text, and decides only on what no later
text can change. A parser made of such steps cannot depend on where its input was cut.
"""

import json
import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from stoker.text.stream import possible_start

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

SPACE = re.compile(r"\s*")
_SCALAR = re.compile(r"[^\s,}\]<]*")
_IN_STRING = re.compile(r'[^"\\\x00-\x1f]*')
_OUTSIDE_STRINGS = re.compile(r'[^"{}\[\]<]*')
_CLOSERS = {"{": "}", "[": "]", '"': '"'}


class Scanner:
    def __init__(self) -> None:
        self.text = ""  # has arrived, and is unread
        self.ended = False
        self.cut = False  # it ended because of a limit, not because the model was done
        self.taken: list[str] = []  # what has been read since the parser last cleared this

    def take(self, count: int) -> str:
        piece, self.text = self.text[:count], self.text[count:]
        self.taken.append(piece)
        return piece

    def put_back(self) -> None:
        self.text = "".join(self.taken) + self.text
        self.taken.clear()

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while not self.text and not self.ended:
            yield
        return self.text[:1]

    def was_cut(self) -> Reading[bool]:
        """Whether a limit ended the text just here."""
        return not (yield from self.peek()) and self.cut

    def sees(self, *options: str) -> Reading[str]:
        """The option that comes next, if any. No option may begin with another."""
        while not (found := next((each for each in options if self.text.startswith(each)), "")):
            if self.ended or not self.may_become(*options):
                break
            yield
        return found

    def may_become(self, *options: str) -> bool:
        return any(option.startswith(self.text) for option in options)

    def accept(self, *options: str) -> Reading[str]:
        return self.take(len((yield from self.sees(*options))))

    def accept_words(self, words: Sequence[str]) -> Reading[bool]:
        """Reads the words in order, with any white space before each, for as long as they come."""
        for word in words:
            yield from self.run(SPACE)
            if not (yield from self.accept(word)):
                self.drop_stub(word)
                return False
        return True

    def drop_stub(self, *markers: str) -> None:
        """Discards the beginning of a marker in which the text ended."""
        if self.ended and self.may_become(*markers):
            self.text = ""

    def run(self, pattern: re.Pattern[str], sink: Sink | None = None) -> Reading[str]:
        """Reads characters of one class. They go to `sink` as they come, or are returned."""
        pieces: list[str] = []
        while True:
            match = pattern.match(self.text)
            (sink or pieces.append)(self.take(match.end() if match else 0))
            if self.text or self.ended:
                return "".join(pieces)
            yield

    def until(self, markers: Sequence[str], sink: Sink) -> Reading[str]:
        """Passes on what precedes the first marker, then reads and returns that, if one comes."""
        while True:
            found = [(at, marker) for marker in markers if (at := self.text.find(marker)) >= 0]
            start, marker = min(found, default=(len(self.text), ""))
            stub = min((possible_start(self.text, each) for each in markers), default=start)
            if marker and (start <= stub or self.ended):
                sink(self.take(start))
                return self.take(len(marker))
            if self.ended:  # a lone "<" is more likely text than what is left of a marker
                keep = not self.cut or len(self.text) - stub < 2
                sink(self.take(len(self.text) if keep else stub))
                self.take(len(self.text))
                return ""
            sink(self.take(stub))
            yield

    def json_value(self, sink: Sink) -> Reading[bool]:
        """Passes on one JSON value as it comes, and says whether it was whole.

        It mends two slips that models make: raw line breaks in strings, and unclosed brackets.
        """
        if (yield from self.peek()) not in _CLOSERS:
            yield from self.run(_SCALAR, sink)
            return bool(self.text)
        sink(opener := self.take(1))
        awaited = [_CLOSERS[opener]]
        while awaited:
            in_string = awaited[-1] == '"'
            yield from self.run(_IN_STRING if in_string else _OUTSIDE_STRINGS, sink)
            char = self.text[:1]
            if not char and (in_string or self.cut):
                return False
            if char in ("", "<"):
                sink("".join(reversed(awaited)))
                return True
            self.take(1)
            if char == "\\":
                yield from self.peek()
                char += self.take(1)
            elif char < " ":
                char = json.dumps(char)[1:-1]
            elif in_string or char not in _CLOSERS:
                char = awaited.pop()
            else:
                awaited.append(_CLOSERS[char])
            sink(char)
        return True
