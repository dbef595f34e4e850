"""Puts pictures' embeddings in place of their placeholder tokens, and keeps recent ones."""

import math
import zlib
from collections import OrderedDict
from collections.abc import Iterator

from msgspec.structs import replace

from stoker.contract.messages import Picture
from stoker.models.base import Model
from stoker.models.vision import Tower
from stoker.ops.interface import Array, Ops
from stoker.schedule.scheduler import Chunk
from stoker.schedule.sequence import Sequence
from stoker.worker.faults import own_work

CACHE_BYTES = 256 << 20  # the newest picture is kept whatever its size, for the next chunk


def covered(chunk: Chunk) -> Iterator[tuple[Picture, range]]:
    """The positions that each picture has in it. One in a cached prefix is never encoded."""
    for picture in chunk.sequence.request.pictures:
        end = min(chunk.end, picture.start + picture.tokens)
        if positions := range(max(chunk.start, picture.start), end):
            yield picture, positions


class Pictures:
    def __init__(self, ops: Ops, tower: Tower, model: Model) -> None:
        self._ops, self._tower, self._model = ops, tower, model
        self._cached: OrderedDict[bytes, Array] = OrderedDict()  # least recently used first

    def place(self, sequence: Sequence, picture: Picture, positions: range, first_row: int) -> None:
        first, end = positions.start - picture.start, positions.stop - picture.start
        with own_work(sequence, on_device=True):
            self._model.replace_embeddings(first_row, self._features(picture)[first:end])
        if sequence.fault:  # another request may share these pages already, and must not trust them
            self._model.hidden[first_row : first_row + end - first][:] = math.nan

    def _features(self, picture: Picture) -> Array:
        cached = self._cached
        if picture.digest not in cached:
            room = CACHE_BYTES // (4 * self._model.config.hidden_size) - picture.tokens
            while cached and sum(map(len, cached.values())) > room:
                cached.popitem(last=False)
            if picture.compressed:
                pixels = zlib.decompress(picture.pixels, bufsize=3 * picture.height * picture.width)
                picture = replace(picture, pixels=pixels, compressed=False)
            cached[picture.digest] = self._tower.encode(self._ops, picture)
        cached.move_to_end(picture.digest)
        return cached[picture.digest]
