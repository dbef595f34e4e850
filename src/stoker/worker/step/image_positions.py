"""M-RoPE's rotary positions, which differ from a token's position in the cache after an image.

A token has three: one for time, one for the row and one for the column. All three count text
alike. An image's tokens share the next time, and add their row and their column to the other two.
The text after it goes on from the largest of those, so an image takes up only its longer side.
"""

from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from stoker.layers.rope import ROTARY_AXES, ROTARY_ROWS
from stoker.manifest.records import RowInputSpec
from stoker.schedule.plan import Chunk
from stoker.schedule.sequence import Sequence
from stoker.worker.model.rank_model import RankModel


class _Image(NamedTuple):
    start: int  # the positions of its tokens in the cache
    end: int
    num_columns: int  # of tokens
    first_rotary: int  # the rotary position of its first token
    next_rotary: int  # and that of the token after it


class ImagePositions:
    """They follow from a request alone, so a cache hit, a preemption or a restart changes none."""

    def __init__(self, model: RankModel, network: RankModel | None = None) -> None:
        """The positions are for `model`, or else for the network that drafts for it."""
        has_mrope = RowInputSpec(name=ROTARY_ROWS) in (network or model).manifest.records
        self._vision = model.config.vision if has_mrope else None
        self._images: WeakKeyDictionary[Sequence, list[_Image]] = WeakKeyDictionary()

    def row_inputs(self, chunks: list[Chunk]) -> dict[str, list[int]]:
        """Returns these chunks' rotary positions by axis, or nothing if they are the cache's."""
        if not self._vision or not any(chunk.sequence.request.image_tiles for chunk in chunks):
            return {}
        rows: list[tuple[int, int, int]] = []
        for sequence, start, end in chunks:
            if sequence not in self._images:
                self._images[sequence] = _place_images(sequence, self._vision.token_side)
            rows += _rotary_positions(self._images[sequence], range(start, end))
        return {name: [row[axis] for row in rows] for axis, name in enumerate(ROTARY_AXES)}


def _place_images(sequence: Sequence, token_side: int) -> list[_Image]:
    images = []
    lag = 0  # of a text token's rotary position behind its position in the cache
    for tile in sequence.request.image_tiles:
        first = tile.start - lag
        after = first + max(tile.width, tile.height) // token_side
        images.append(_Image(tile.start, tile.end, tile.width // token_side, first, after))
        lag = tile.end - after
    return images


def _rotary_positions(images: list[_Image], positions: range) -> Iterable[tuple[int, int, int]]:
    starts = [image.start for image in images]
    for position in positions:
        num_begun = bisect_right(starts, position)
        image = images[num_begun - 1] if num_begun else None
        if image and position < image.end:
            row, column = divmod(position - image.start, image.num_columns)
            yield image.first_rotary, image.first_rotary + row, image.first_rotary + column
        else:
            rotary = image.next_rotary + position - image.end if image else position
            yield rotary, rotary, rotary
