"""Turns a stream of tokens into text with only whole characters and no part of a stop string."""

import codecs
from collections.abc import Sequence, Set

from stoker.tokenizer.tokenizer import Tokenizer


class Detokenizer:
    """Holds a character's first bytes until the rest arrive. If they never do, it is left out.

    `after` is the prompt that the tokens continue. The special tokens in `visible` are shown even
    under `skip_special_tokens`, because a parser needs them as markers.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        skip_special_tokens: bool,
        after: Sequence[int] = (),
        visible: Set[int] = frozenset(),
    ) -> None:
        self._tokenizer = tokenizer
        self._hidden = tokenizer.special_ids - visible if skip_special_tokens else set()
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        for token in after[-3:]:  # a prompt of ids may end up to three bytes into a character
            self.push(token)

    def push(self, token: int) -> str:
        """Returns the text that this token completes."""
        if token in self._hidden:
            return ""
        return self._utf8.decode(self._tokenizer.token_bytes(token))


class StopMatcher:
    """Passes text on at once, except for an ending that may be the start of a stop string.

    `keep_match` is the request's `include_stop_str_in_output`. With it nothing needs to be held
    back, and the ending is remembered only for the search.
    """

    def __init__(self, stops: Sequence[str], *, keep_match: bool) -> None:
        self._stops = stops
        self._keep_match = keep_match
        self._held = ""

    def push(self, text: str, *, may_stop: bool = True) -> tuple[str, str | None]:
        """Returns the text that is now certain, and the stop string that ended it, if any.

        The match that ends first wins, so the result does not depend on how tokens split the text.
        """
        num_held = len(self._held)
        text = self._held + text
        if may_stop and (match := self._first_match(text, num_held)):
            end, start, stop = match
            self._held = ""
            return text[num_held:end] if self._keep_match else text[:start], stop
        certain = min((_partial_match_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[certain:]
        return text[num_held:] if self._keep_match else text[:certain], None

    def flush(self) -> str:
        """Returns the text that is still held back, when the reply ends for another reason."""
        return "" if self._keep_match else self._held

    def _first_match(self, text: str, num_held: int) -> tuple[int, int, str] | None:
        """Returns the end, start and string of the first match that ends after the held text."""
        matches = []
        for stop in self._stops:
            start = text.find(stop, max(0, num_held - len(stop) + 1))
            if start >= 0:
                matches.append((start + len(stop), start, stop))
        return min(matches) if matches else None


def _partial_match_start(text: str, stop: str) -> int:
    """Returns where the longest ending of `text` that begins `stop` starts, or else `len(text)`."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
