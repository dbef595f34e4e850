"""Drafts by copying: what followed the sequence's last few tokens when they came before."""

from weakref import WeakKeyDictionary

from stoker.contract.speculation import Speculation
from stoker.schedule.sequence import Sequence
from stoker.worker.speculation.pacing import Draft

TOKEN_BYTES = 4
TELLING = 12  # tokens; a match that is longer says no more about the next one
# The chance that a match goes on, by its length, until the request shows otherwise.
CHANCES = [length / (length + 4) for length in range(TELLING + 1)]


class Text:
    """A sequence's tokens as bytes, so that a search runs in C."""

    def __init__(self) -> None:
        self.data = bytearray()
        self.distance = 0  # tokens from the latest match's end to the sequence's

    def matched(self, most: int) -> int:
        """How many of the last tokens, up to `most`, also stand `distance` earlier."""
        with memoryview(self.data).cast("i") as tokens:
            most = min(most, len(tokens) - self.distance) if self.distance else 0
            return next((n for n in range(most) if tokens[~n] != tokens[~n - self.distance]), most)

    def find(self, length: int) -> bool:
        """Moves to the latest earlier place of the last `length` tokens, if they have one."""
        needle, end = self.data[-length * TOKEN_BYTES :], len(self.data) - TOKEN_BYTES
        while (at := self.data.rfind(needle, 0, end)) > 0 and at % TOKEN_BYTES:
            end = at + len(needle) - 1
        if at >= 0:
            self.distance = (len(self.data) - at) // TOKEN_BYTES - length
        return at >= 0


class Lookup:
    def __init__(self, speculation: Speculation) -> None:
        self._shortest, self._longest = speculation.prompt_lookup_min, speculation.prompt_lookup_max
        self._tokens = speculation.num_speculative_tokens
        self._texts: WeakKeyDictionary[Sequence, Text] = WeakKeyDictionary()

    def lead(self, sequence: Sequence) -> Draft | None:
        """Stays with the passage that it is copying, unless another matches for longer."""
        text, tokens = self._texts.setdefault(sequence, Text()), sequence.tokens
        text.data += tokens[len(text.data) // TOKEN_BYTES :]
        most = max(TELLING, self._longest)
        length = text.matched(most)
        while length < self._longest and text.find(max(length + 1, self._shortest)):
            length = text.matched(most)
        if length < self._shortest:
            return None
        # A match that reaches the end is a repetition, and is taken to go on.
        source = len(tokens) - text.distance
        return Draft(length, [tokens[source + n % text.distance] for n in range(self._tokens)])
