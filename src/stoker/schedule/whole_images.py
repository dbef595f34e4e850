"""Keeps a chunk from ending inside an image, for models whose image tokens see one another.

Such a token attends to later ones, whose keys must therefore be computed in its own step. A chunk
may still begin inside an image: the cached part was computed with the whole image in view.
"""

from stoker.schedule.sequence import Sequence
from stoker.schedule.tiles import tiles_between


class WholeImages:
    def __init__(self, *, is_needed: bool) -> None:
        self._is_needed = is_needed

    def chunk_end(self, sequence: Sequence, end: int) -> int:
        """Returns where the next chunk has to end, if it could reach `end`. It may be empty."""
        if self._is_needed:
            for tile in tiles_between(sequence, end, end):
                return max(tile.start, sequence.num_computed_tokens)
        return end

    def rows_needed(self, sequence: Sequence) -> int:
        """Returns the tokens left of an image that the sequence has reached, or else 0."""
        start = sequence.num_computed_tokens
        if self._is_needed:
            for tile in tiles_between(sequence, start, start + 1):
                return tile.end - start
        return 0
