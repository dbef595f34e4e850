"""Reading text that is still arriving.

Each step is a generator that yields while it needs more text, and decides only on what no later
text can change. A parser made of such steps cannot depend on where its input was cut.

A step consumes what it has seen before it waits, and looks ahead by reading on and then seeking
back. So little text is unread when more arrives, and no step copies or searches a long buffer
once for each token.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from stoker.text.markers import Markers

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]

SPACE = re.compile(r"\s*")
# Looking ahead may read the text this many times over, which keeps the total time linear.
_REREADINGS = 16


class Scanner:
    def __init__(self) -> None:
        self.ended = False
        self.cut = False  # the text ended because of a limit, not because the model was done
        self.marker_start = 0  # the position of the last marker that `until` returned
        self._earlier: list[str] = []  # the text before `_text`, in pieces
        self._text = ""
        self._offset = 0  # where `_text` begins in the reply
        self._at = 0  # where the unread part begins in `_text`
        self._reread = 0  # characters that seeking back has made unread again
        self._furthest = 0  # the furthest position that was sought back from

    @property
    def position(self) -> int:
        """How many characters of the reply have been read."""
        return self._offset + self._at

    @property
    def may_look_far(self) -> bool:
        """Whether a step may look ahead by an unbounded length. Only degenerate text forbids it."""
        return self._reread <= _REREADINGS * max(self._furthest, self.position)

    def feed(self, text: str) -> None:
        if self._at:
            self._earlier.append(self._text[: self._at])
        self._text = self._text[self._at :] + text
        self._offset += self._at
        self._at = 0

    def finish(self, *, cut: bool) -> None:
        self.ended = True
        self.cut = cut

    def take(self, count: int) -> str:
        piece = self._text[self._at : self._at + count]
        self._at += len(piece)
        return piece

    def seek(self, position: int) -> None:
        """Goes back to an earlier position."""
        self._furthest = max(self._furthest, self.position)
        self._reread += self.position - position
        self._move_to(position)

    def since(self, position: int) -> str:
        """The text that has been read since an earlier position."""
        count = self.position - position
        self._move_to(position)
        return self.take(count)

    def whole_reply(self) -> Reading[str]:
        """Waits for the end, and returns all the text without changing the position."""
        position = self.position
        while not self.ended:
            self._at = len(self._text)
            yield
        self._move_to(0)
        self._move_to(position)
        return self._text

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def was_cut(self) -> Reading[bool]:
        """Whether a limit ended the text just here."""
        return not (yield from self.peek()) and self.cut

    def accept(self, options: Markers) -> Reading[str]:
        """Reads and returns the marker that comes next, if one does."""
        yield from self.peek()
        while not (match := options.whole.match(self._text, self._at)):
            if self.ended or not options.whole_or_begun.match(self._text, self._at):
                return ""
            yield
        self._at = match.end()
        return options.text_of(match)

    def accept_after_space(self, options: Markers) -> Reading[str]:
        """Like `accept`, but skips white space if a marker follows it."""
        start = self.position
        yield from self.run(SPACE)
        marker = yield from self.accept(options)
        if not marker:
            self.seek(start)
        return marker

    def skip_all(self, options: Markers) -> Reading[None]:
        """Reads as many of the markers as come, with the white space before each."""
        while (yield from self.accept_after_space(options)):
            pass

    def sees(self, options: Markers) -> Reading[str]:
        """The marker that comes next after any white space, if one does. Nothing is read."""
        start = self.position
        marker = yield from self.accept_after_space(options)
        self.seek(start)
        return marker

    def drop_stub(self, options: Markers, shortest: int = 1) -> None:
        """Discards the beginning of a marker in which the text ended."""
        if (
            self.ended
            and len(self._text) - self._at >= shortest
            and options.whole_or_begun.match(self._text, self._at)
            and not options.whole.match(self._text, self._at)
        ):
            self._at = len(self._text)

    def run(self, pattern: re.Pattern[str], sink: Sink | None = None) -> Reading[str]:
        """Reads characters of one class. They go to `sink` as they come, or are returned."""
        pieces: list[str] = []
        while True:
            match = pattern.match(self._text, self._at)
            (sink or pieces.append)(self.take(match.end() - self._at if match else 0))
            if self._at < len(self._text) or self.ended:
                return "".join(pieces)
            yield

    def until(self, options: Markers, sink: Sink, stubs: Markers | None = None) -> Reading[str]:
        """Passes on what precedes the first marker, then reads and returns that, if one comes.

        If a limit ends the text inside one of `stubs`, that beginning of a marker is discarded.
        """
        while True:
            pattern = options.whole if self.ended else options.whole_or_begun
            found = pattern.search(self._text, self._at)
            if not found and self.ended:
                self._pass_on_rest(sink, stubs)
                return ""
            sink(self.take((found.start() if found else len(self._text)) - self._at))
            if found and (match := options.whole.match(self._text, self._at)):
                self.marker_start = self.position
                self._at = match.end()
                return options.text_of(match)
            yield

    def _pass_on_rest(self, sink: Sink, stubs: Markers | None) -> None:
        end = len(self._text)
        if stubs and self.cut:
            for stub in stubs.whole_or_begun.finditer(self._text, self._at):
                # A lone "<" is more likely text than what is left of a marker.
                if len(stub[0].rstrip()) > 1 and not stubs.whole.match(stub[0]):
                    end = stub.start()
        sink(self.take(end - self._at))
        self._at = len(self._text)

    def _move_to(self, position: int) -> None:
        if position < self._offset:
            pieces = [self._text]
            while position < self._offset:
                pieces.append(self._earlier.pop())
                self._offset -= len(pieces[-1])
            self._text = "".join(reversed(pieces))
        self._at = position - self._offset


class Trailing:
    """Passes text on, but holds back certain characters for as long as they are its ending."""

    def __init__(self, characters: str, sink: Sink) -> None:
        self._characters = characters
        self._sink = sink
        self._held: list[str] = []

    def push(self, text: str) -> None:
        if shown := text.rstrip(self._characters):
            self._sink(self.take() + shown)
        if len(shown) < len(text):
            self._held.append(text[len(shown) :])

    def take(self) -> str:
        """Removes and returns what is held."""
        held = "".join(self._held)
        self._held.clear()
        return held


def discard(text: str) -> None:
    """The sink for text that is skipped."""
