"""Drafts by prompt lookup: it copies what followed the sequence's last few tokens before."""

from weakref import WeakKeyDictionary

from stoker.contract.speculation import Speculation
from stoker.schedule.sequence import Sequence
from stoker.worker.speculation.pacing import Draft

TOKEN_BYTES = 4
LONGEST_TELLING_MATCH = 12  # tokens; a match that is longer says no more about the next one
# The chance that a match goes on, by its length, until the request shows otherwise.
ASSUMED_CHANCES = [length / (length + 4) for length in range(LONGEST_TELLING_MATCH + 1)]


class TokenBytes:
    """It holds a sequence's tokens as bytes, so that a search runs in C."""

    def __init__(self) -> None:
        self.data = bytearray()
        self.distance = 0  # tokens from the latest match's end to the sequence's

    def matched(self, most: int) -> int:
        """Returns how many of the last tokens, up to `most`, also stand `distance` earlier."""
        with memoryview(self.data).cast("i") as tokens:
            most = min(most, len(tokens) - self.distance) if self.distance else 0
            for count in range(most):
                if tokens[-1 - count] != tokens[-1 - count - self.distance]:
                    return count
            return most

    def find(self, length: int) -> bool:
        """Moves to the latest earlier place of the last `length` tokens, if they have one."""
        needle = self.data[-length * TOKEN_BYTES :]
        end = len(self.data) - TOKEN_BYTES
        while (at := self.data.rfind(needle, 0, end)) > 0 and at % TOKEN_BYTES:
            end = at + len(needle) - 1
        if at >= 0:
            self.distance = (len(self.data) - at) // TOKEN_BYTES - length
        return at >= 0


class NgramDrafter:
    def __init__(self, speculation: Speculation) -> None:
        self._shortest = speculation.prompt_lookup_min
        self._longest = speculation.prompt_lookup_max
        self._draft_length = speculation.num_speculative_tokens
        self._texts: WeakKeyDictionary[Sequence, TokenBytes] = WeakKeyDictionary()

    def guess(self, sequence: Sequence) -> Draft | None:
        """Stays with the passage that it is copying, unless another matches for longer."""
        text = self._texts.setdefault(sequence, TokenBytes())
        tokens = sequence.tokens
        text.data += tokens[len(text.data) // TOKEN_BYTES :]
        most = max(LONGEST_TELLING_MATCH, self._longest)
        length = text.matched(most)
        while length < self._longest and text.find(max(length + 1, self._shortest)):
            length = text.matched(most)
        if length < self._shortest:
            return None
        # A match that reaches the end is a repetition, and is taken to go on.
        source = len(tokens) - text.distance
        return Draft(
            length, [tokens[source + n % text.distance] for n in range(self._draft_length)]
        )
