"""Text from a stream of tokens: whole characters only, and never part of a stop string."""

import codecs
from collections.abc import Sequence, Set

from stoker.tokenizer.tokenizer import Tokenizer


class Detokenizer:
    """Holds a character's first bytes until the rest arrive. If they never do, it is left out."""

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
        return (
            "" if token in self._hidden else self._utf8.decode(self._tokenizer.token_bytes(token))
        )


class StopMatcher:
    """Passes text on at once, except for an ending that a stop string could still grow from."""

    def __init__(self, stops: Sequence[str], *, keep_match: bool) -> None:
        self._stops = stops
        self._keep_match = keep_match
        self._held = ""

    def push(self, text: str, *, may_stop: bool = True) -> tuple[str, str | None]:
        """The text that is now certain, and the stop string that ended it, if any.

        The match that ends first wins, so the result does not depend on how tokens cut the text.
        """
        old, text = len(self._held), self._held + text
        matches = [
            (start + len(stop), start, stop)
            for stop in self._stops
            if may_stop and (start := text.find(stop, max(0, old - len(stop) + 1))) >= 0
        ]
        if matches:
            end, start, stop = min(matches)
            self._held = ""
            return text[old:end] if self._keep_match else text[:start], stop
        cut = min((possible_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[cut:]
        # A match that is kept needs no holding back; the held text then only serves the search.
        return text[old:] if self._keep_match else text[:cut], None

    def flush(self) -> str:
        """What is left when the reply ends for another reason."""
        return "" if self._keep_match else self._held


def possible_start(text: str, stop: str) -> int:
    """Where the longest ending of `text` that is an unfinished `stop` begins, or its length."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
