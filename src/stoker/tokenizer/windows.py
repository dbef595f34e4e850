"""Tokenises and decodes long inputs a window at a time, with the result of doing it all at once.

The tokenizer library needs some 200 bytes for each byte of a text, and cannot be interrupted. So a
long text is tokenised in windows that overlap. The overlap is also tokenised by itself, and the
windows' tokens are joined inside it, at a place where both agree with the overlap's own tokens.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, chain
from typing import NamedTuple

from stoker.contract.budget import Budget, borrowed, stop_if_client_left
from stoker.tokenizer.tokenizer import Tokenizer

WINDOW = 1 << 15  # characters of a text, or tokens of a list
OVERLAP = 1 << 11  # characters
TOKENISING_BYTES = 32 << 20  # working memory for all the windows that are being tokenised at once

_WORK_BYTES_PER_BYTE = 200
# This many places are tried for a window's edge. In a run of one character an overlap must begin
# where a token does, and such tokens can be this many characters long.
_MAX_EDGE_SHIFT = 256
_MAX_CONTEXT_TOKENS = 8  # of the previous window, that are decoded again before a window
# How white space is split depends on how its run ends, so a window takes in the rest of a run.
_REST_OF_SPACE = re.compile(rf"\s{{0,{8 * WINDOW}}}")


class Overlap(NamedTuple):
    """The ending of a text, which the next window will begin with."""

    num_characters: int
    tokens: list[int]  # of that ending alone


class Join(NamedTuple):
    """The tokens of two overlapping texts join to `left[:left_end] + right[right_start:]`."""

    left_end: int
    right_start: int


class WindowedTokenizer:
    """Wraps a tokenizer so that its memory is bounded. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._budget = Budget(TOKENISING_BYTES)

    def encode(self, text: str, *, add_special_tokens: bool) -> Iterator[list[int]]:
        """Yields the text's tokens in consecutive parts. A caller may stop after any part."""
        if len(text) <= WINDOW:
            yield self._encode(text, add_special_tokens=add_special_tokens)
            return
        prefix, suffix = self.special_tokens if add_special_tokens else ([], [])
        yield prefix
        start = 0
        end = _extend_over_space(text, WINDOW)
        tokens = self._encode(text[:end])  # of the window `text[start:end]`
        num_yielded = 0  # of `tokens`
        while end < len(text):
            if overlap := self.find_overlap(text[start:end], tokens):
                next_start = end - overlap.num_characters
                next_end = _extend_over_space(text, end + WINDOW)
                next_tokens = self._encode(text[next_start:next_end])
                join = self.find_join(tokens, overlap.tokens, next_tokens)
                if join and join.left_end >= num_yielded:
                    yield tokens[num_yielded : join.left_end]
                    start, end = next_start, next_end
                    tokens = next_tokens
                    num_yielded = join.right_start
                    continue
            # No place is known to be safe for a join, so the window doubles.
            end = _extend_over_space(text, 2 * end - start)
            tokens = self._encode(text[start:end])
        yield tokens[num_yielded:] + suffix

    def encode_each(self, texts: Iterable[str]) -> Iterator[list[int]]:
        """Yields each text's tokens, without special ones. Short texts share a call."""
        batch: list[str] = []
        num_characters = 0
        for text in texts:
            if batch and num_characters + len(text) > WINDOW:
                yield from self._encode_batch(batch)
                batch = []
                num_characters = 0
            if len(text) > WINDOW:
                yield list(chain.from_iterable(self.encode(text, add_special_tokens=False)))
            else:
                batch.append(text)
                num_characters += len(text)
        if batch:
            yield from self._encode_batch(batch)

    def find_overlap(self, text: str, tokens: list[int]) -> Overlap | None:
        """Returns an ending of the text whose own tokens end as the whole text's `tokens` do."""
        for length in range(OVERLAP, min(OVERLAP + _MAX_EDGE_SHIFT, len(text))):
            overlap = self._encode(text[-length:])
            if len(overlap) < 4:  # too few to divide into quarters
                break
            first, _, _ = self._quartiles(overlap)
            if tokens[first - len(overlap) :] == overlap[first:]:
                return Overlap(length, overlap)
        return None

    def find_join(self, left: list[int], overlap: list[int], right: list[int]) -> Join | None:
        """Returns where to join the tokens of two texts that share the text of `overlap`.

        The overlap's first tokens lack the context before them, and its last the context after.
        Its middle half must be the same in all three lists, or else the result is None.
        """
        first, middle, last = self._quartiles(overlap)
        if (
            first < middle < last
            and left[first - len(overlap) :] == overlap[first:]
            and right[:last] == overlap[:last]
        ):
            return Join(left_end=len(left) - len(overlap) + middle, right_start=middle)
        return None

    def decode(self, tokens: Sequence[int]) -> str:
        """Returns the tokens' text.

        Decoders treat the start of a text specially. So each window is decoded after a few tokens
        of context, whose own text is then removed.
        """
        parts = []
        start = 0
        while start < len(tokens):
            stop_if_client_left()
            for end in range(start + WINDOW, start + WINDOW + _MAX_EDGE_SHIFT):
                if end >= len(tokens) or self._ends_a_character(tokens, end):
                    break
            context_start = self._context_start(tokens, start)
            context = self._decode(tokens[context_start:start])
            parts.append(self._decode(tokens[context_start:end])[len(context) :])
            start = end
        return "".join(parts)

    @cached_property
    def special_tokens(self) -> tuple[list[int], list[int]]:
        """Returns the tokens that `add_special_tokens` puts before any text, and after it."""
        bare = self._tokenizer.encode("a", add_special_tokens=False)
        full = self._tokenizer.encode("a", add_special_tokens=True)
        start = next(at for at in range(len(full) + 1) if full[at : at + len(bare)] == bare)
        return full[:start], full[start + len(bare) :]

    def _context_start(self, tokens: Sequence[int], start: int) -> int:
        """Returns the nearest index before `start` from which tokens decode to whole characters."""
        earliest = max(0, start - _MAX_CONTEXT_TOKENS)
        for index in reversed(range(earliest, start)):
            context = self._decode(tokens[index:start])
            if context and "\ufffd" not in context:
                return index
        return earliest

    def _ends_a_character(self, tokens: Sequence[int], end: int) -> bool:
        """Returns whether `tokens[:end]` ends with a whole character.

        A character has up to four tokens, so any of the last four may be its first. Each is tried,
        since SentencePiece gives U+FFFD for all of a run of bytes that starts inside a character.
        """
        endings = (self._decode(tokens[end - count : end]) for count in range(1, 5))
        return any(text and text[-1] != "\ufffd" for text in endings)

    def _quartiles(self, tokens: list[int]) -> list[int]:
        """Returns the indexes of the tokens at about 1/4, 1/2 and 3/4 of their text.

        Counting tokens would not do: a run of one character has long tokens, and short ones last.
        """
        ends = list(accumulate(len(self._tokenizer.piece(token)) for token in tokens)) or [0]
        return [bisect_left(ends, ends[-1] * quarter / 4) for quarter in (1, 2, 3)]

    def _encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        with borrowed(self._budget, _work_bytes(text)):
            return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def _encode_batch(self, texts: list[str]) -> list[list[int]]:
        with borrowed(self._budget, sum(map(_work_bytes, texts))):
            return self._tokenizer.encode_batch(texts, add_special_tokens=False)

    def _decode(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens))


def _work_bytes(text: str) -> int:
    estimated_bytes = len(text) if text.isascii() else 3 * len(text)
    return _WORK_BYTES_PER_BYTE * estimated_bytes


def _extend_over_space(text: str, end: int) -> int:
    """Moves a window's end past the white space there, and back to the text's end if beyond it."""
    space = _REST_OF_SPACE.match(text, end)
    assert space
    return space.end()
