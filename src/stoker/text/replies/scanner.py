"""A cursor over a reply that is still being generated.

The parser is written as if it had the whole reply. Its methods are generators that call one another
with `yield from`, and a bare `yield` suspends them all until the next token's text is fed. They
decide only on what no later text can change, so the result never depends on how tokens split the
reply.

A method consumes what it has seen before it waits, and looks ahead by reading on and then seeking
back. So little text is unread when more arrives, and nothing copies or searches a long buffer once
for each token.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from stoker.text.markers import Markers

T = TypeVar("T")
# A generator that yields while it waits for text, and then returns a `T`.
Parsing = Generator[None, None, T]
# A function that receives text as soon as it has been read.
Sink = Callable[[str], object]

SPACE = re.compile(r"\s*")

# Looking ahead may read the reply this many times over, which keeps the total time linear.
_MAX_REREADS = 16


class Scanner:
    """Positions count characters from the start of the reply."""

    def __init__(self) -> None:
        self.ended = False
        self.truncated = False  # the reply ended at a length limit, and not by the model's choice
        self.marker_start = 0  # the position of the last marker that `read_until` returned
        self._earlier: list[str] = []  # the chunks of the reply before `_buffer`
        self._buffer = ""
        self._buffer_start = 0  # the position at which `_buffer` begins
        self._index = 0  # the index of the first unread character in `_buffer`
        self._num_reread = 0  # characters that seeking back has made unread again
        self._furthest = 0  # the furthest position from which `seek` went back

    @property
    def position(self) -> int:
        """Returns how many characters of the reply have been read."""
        return self._buffer_start + self._index

    @property
    def may_look_far_ahead(self) -> bool:
        """Returns whether the budget for rereading allows a look-ahead of unbounded length.

        Only a degenerate reply, such as one marker repeated without end, uses the budget up.
        """
        return self._num_reread <= _MAX_REREADS * max(self._furthest, self.position)

    def feed(self, text: str) -> None:
        if self._index:
            self._earlier.append(self._buffer[: self._index])
        self._buffer = self._buffer[self._index :] + text
        self._buffer_start += self._index
        self._index = 0

    def finish(self, *, truncated: bool) -> None:
        self.ended = True
        self.truncated = truncated

    def take(self, count: int) -> str:
        """Reads and returns up to `count` characters, without waiting for more."""
        text = self._buffer[self._index : self._index + count]
        self._index += len(text)
        return text

    def seek(self, position: int) -> None:
        """Goes back to an earlier position."""
        self._furthest = max(self._furthest, self.position)
        self._num_reread += self.position - position
        self._move_to(position)

    def text_since(self, position: int) -> str:
        """Returns the text from an earlier position up to the current one."""
        count = self.position - position
        self._move_to(position)
        return self.take(count)

    def whole_reply(self) -> Parsing[str]:
        """Waits for the reply's end, and returns all of its text without changing the position."""
        position = self.position
        while not self.ended:
            self._index = len(self._buffer)
            yield
        self._move_to(0)
        self._move_to(position)
        return self._buffer

    def peek(self) -> Parsing[str]:
        """Returns the next character without reading it, or "" at the reply's end."""
        while self._index == len(self._buffer) and not self.ended:
            yield
        return self._buffer[self._index : self._index + 1]

    def is_truncated_here(self) -> Parsing[bool]:
        """Returns whether a length limit ended the reply at the current position."""
        return not (yield from self.peek()) and self.truncated

    def accept(self, options: Markers) -> Parsing[str]:
        """Reads and returns the marker that comes next, or returns "" if none does."""
        yield from self.peek()
        while not (match := options.complete.match(self._buffer, self._index)):
            if self.ended or not options.complete_or_partial.match(self._buffer, self._index):
                return ""
            yield
        self._index = match.end()
        return options.text_of(match)

    def accept_after_space(self, options: Markers) -> Parsing[str]:
        """Does as `accept`, but first skips white space if a marker follows that."""
        start = self.position
        yield from self.read_while(SPACE)
        marker = yield from self.accept(options)
        if not marker:
            self.seek(start)
        return marker

    def skip_all(self, options: Markers) -> Parsing[None]:
        """Reads as many of the markers as come, with the white space before each."""
        while (yield from self.accept_after_space(options)):
            pass

    def peek_marker(self, options: Markers) -> Parsing[str]:
        """Returns the marker that comes next after any white space, or "". It reads nothing."""
        start = self.position
        marker = yield from self.accept_after_space(options)
        self.seek(start)
        return marker

    def drop_partial_marker(self, options: Markers, *, min_length: int = 1) -> bool:
        """Skips the rest of an ended reply if it is a partial marker. Returns whether it was."""
        if (
            self.ended
            and len(self._buffer) - self._index >= min_length
            and options.complete_or_partial.match(self._buffer, self._index)
            and not options.complete.match(self._buffer, self._index)
        ):
            self._index = len(self._buffer)
            return True
        return False

    def read_while(self, pattern: re.Pattern[str], sink: Sink | None = None) -> Parsing[str]:
        """Reads the characters that a pattern of the form `[...]*` matches.

        They go to `sink` as they arrive, or are returned if there is no sink.
        """
        chunks: list[str] = []
        sink = sink or chunks.append
        while True:
            match = pattern.match(self._buffer, self._index)
            sink(self.take(match.end() - self._index if match else 0))
            if self._index < len(self._buffer) or self.ended:
                return "".join(chunks)
            yield

    def read_until(
        self, options: Markers, sink: Sink, *, drop_partial: Markers | None = None
    ) -> Parsing[str]:
        """Sends the text before the first marker to `sink`, then reads and returns that marker.

        Returns "" if the reply ends first. If it was truncated inside one of the markers in
        `drop_partial`, that partial marker does not reach the sink.
        """
        while True:
            pattern = options.complete if self.ended else options.complete_or_partial
            found = pattern.search(self._buffer, self._index)
            if not found and self.ended:
                self._read_rest(sink, drop_partial)
                return ""
            end = found.start() if found else len(self._buffer)
            sink(self.take(end - self._index))
            if found and (match := options.complete.match(self._buffer, self._index)):
                self.marker_start = self.position
                self._index = match.end()
                return options.text_of(match)
            yield

    def _read_rest(self, sink: Sink, drop_partial: Markers | None) -> None:
        end = len(self._buffer)
        if drop_partial and self.truncated:
            for match in drop_partial.complete_or_partial.finditer(self._buffer, self._index):
                # A lone "<" is more likely text than the start of a marker.
                if len(match[0].rstrip()) > 1 and not drop_partial.complete.match(match[0]):
                    end = match.start()
        sink(self.take(end - self._index))
        self._index = len(self._buffer)

    def _move_to(self, position: int) -> None:
        if position < self._buffer_start:
            chunks = [self._buffer]
            while position < self._buffer_start:
                chunks.append(self._earlier.pop())
                self._buffer_start -= len(chunks[-1])
            self._buffer = "".join(reversed(chunks))
        self._index = position - self._buffer_start


class StreamingRstrip:
    """Sends text to a sink, but holds back any of `characters` until other text follows them."""

    def __init__(self, characters: str, sink: Sink) -> None:
        self._characters = characters
        self._sink = sink
        self._held: list[str] = []

    def push(self, text: str) -> None:
        if stripped := text.rstrip(self._characters):
            self._sink(self.take_held() + stripped)
        if len(stripped) < len(text):
            self._held.append(text[len(stripped) :])

    def take_held(self) -> str:
        """Removes and returns the trailing characters that are being held back."""
        held = "".join(self._held)
        self._held.clear()
        return held


def discard(text: str) -> None:
    """Serves as the sink of text that is skipped."""
