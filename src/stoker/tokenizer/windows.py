"""Tokenising and decoding long inputs a window at a time, with the result of doing it at once.

The tokenizer library needs some 200 bytes for each byte of a text, and cannot be interrupted. So a
long text is tokenised in windows that overlap, and their tokens are joined inside the overlap, at a
place where both windows agree with the overlap's own tokens.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate

from stoker.contract.budget import Budget, borrowed, stop_if_client_left
from stoker.tokenizer.tokenizer import Tokenizer

WINDOW = 1 << 15  # characters of a text, or tokens of a list
OVERLAP = 1 << 11  # characters
TOKENISING_BYTES = 32 << 20  # of working memory, for all the windows that are being tokenised

_WORK_PER_BYTE = 200
# The places that are tried for a window's edge. In a run of one character an overlap must begin
# where a token does, and such tokens can be this many characters long.
_SHIFTS = 256
# How white space is split depends on how its run ends, so a window takes in the rest of a run.
_SPACES = re.compile(r"\s{0,%d}" % (8 * WINDOW))


class WindowedTokenizer:
    """Safe to use from any thread."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._budget = Budget(TOKENISING_BYTES)

    def encode(self, text: str, *, add_special_tokens: bool) -> Iterator[list[int]]:
        """Yields the text's tokens in consecutive parts. A caller may stop at any one."""
        if len(text) <= WINDOW:
            yield self._encode(text, add_special_tokens=add_special_tokens)
            return
        before, after = self.special_tokens if add_special_tokens else ([], [])
        yield before
        start, end = 0, _window_end(text, WINDOW)
        tokens, given = self._encode(text[:end]), 0  # the first `given` have been yielded
        while end < len(text):
            further = _window_end(text, end + WINDOW)
            if seam := self.seam(text[start:end], tokens):
                length, overlap = seam
                following = self._encode(text[end - length : further])
                if (cut := self.cut(tokens, overlap, following)) and cut[0] >= given:
                    yield tokens[given : cut[0]]
                    start, end, tokens, given = end - length, further, following, cut[1]
                    continue
            # No place is known to be safe, so the window doubles.
            end = _window_end(text, 2 * end - start)
            tokens = self._encode(text[start:end])
        yield tokens[given:] + after

    def seam(self, text: str, tokens: list[int]) -> tuple[int, list[int]] | None:
        """The length and the tokens of an ending of `text` that ends in the same tokens as it."""
        for length in range(OVERLAP, min(OVERLAP + _SHIFTS, len(text))):
            overlap = self._encode(text[-length:])
            if len(overlap) < 4:
                break
            first, _, _ = self._quarters(overlap)
            if tokens[first - len(overlap) :] == overlap[first:]:
                return length, overlap
        return None

    def cut(self, left: list[int], overlap: list[int], right: list[int]) -> tuple[int, int] | None:
        """Where to end `left` and begin `right`, whose texts share the text of `overlap`.

        The overlap's first tokens lack what comes before them, and its last what follows. Its
        middle half must be the same in all three, or else there is no answer.
        """
        first, middle, last = self._quarters(overlap)
        if (
            first < middle < last
            and left[first - len(overlap) :] == overlap[first:]
            and right[:last] == overlap[:last]
        ):
            return len(left) - len(overlap) + middle, middle
        return None

    def decode(self, tokens: Sequence[int]) -> str:
        """Each window is decoded behind the end of the last, since decoders treat a start apart."""
        decode, parts, start = self._tokenizer.decode, [], 0
        while start < len(tokens):
            stop_if_client_left()
            for end in range(start + WINDOW, start + WINDOW + _SHIFTS):
                if end >= len(tokens) or self._ends_a_character(tokens, end):
                    break
            lead = start
            while lead > 0 and start - lead < 8:  # likewise, the context starts at a character
                lead -= 1
                if (first := decode(list(tokens[lead:start]))) and "\ufffd" not in first:
                    break
            context = decode(list(tokens[lead:start]))
            parts.append(decode(list(tokens[lead:end]))[len(context) :])
            start = end
        return "".join(parts)

    @cached_property
    def special_tokens(self) -> tuple[list[int], list[int]]:
        """What `add_special_tokens` puts before any text, and after it."""
        bare, dressed = (
            self._tokenizer.encode("a", add_special_tokens=add) for add in (False, True)
        )
        start = next(n for n in range(len(dressed) + 1) if dressed[n : n + len(bare)] == bare)
        return dressed[:start], dressed[start + len(bare) :]

    def _ends_a_character(self, tokens: Sequence[int], end: int) -> bool:
        """A character has up to four tokens, and any of the last four may be its first.

        Each is tried, since SentencePiece gives U+FFFD for all of a run of bytes that starts badly.
        """
        endings = (self._tokenizer.decode(list(tokens[end - n : end])) for n in range(1, 5))
        return any(text and text[-1] != "\ufffd" for text in endings)

    def _quarters(self, tokens: list[int]) -> list[int]:
        """The tokens at a quarter, a half and three quarters of their text, roughly.

        Counting tokens would not do: a run of one character has long tokens, and short ones last.
        """
        ends = list(accumulate(len(self._tokenizer.piece(token)) for token in tokens)) or [0]
        return [bisect_left(ends, ends[-1] * quarter / 4) for quarter in (1, 2, 3)]

    def _encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        most_bytes = len(text) if text.isascii() else 3 * len(text)
        with borrowed(self._budget, _WORK_PER_BYTE * most_bytes):
            return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)


def _window_end(text: str, end: int) -> int:
    spaces = _SPACES.match(text, end)
    assert spaces
    return spaces.end()
