"""Puts pictures' embeddings in place of their placeholder tokens, and keeps recent ones."""

import math
import zlib
from collections import OrderedDict
from collections.abc import Iterator

from msgspec.structs import replace

from stoker.contract.messages import ImageTile
from stoker.models.base import Model
from stoker.models.vision import Tower
from stoker.ops.backend import Backend
from stoker.ops.interface import Array
from stoker.schedule.scheduler import Chunk
from stoker.schedule.sequence import Sequence
from stoker.worker.faults import fail_only

CACHE_BYTES = 256 << 20  # the newest picture is kept whatever its size, for the next chunk


def covered(chunk: Chunk) -> Iterator[tuple[ImageTile, range]]:
    """The positions that each picture has in it. One in a cached prefix is never encoded."""
    for tile in chunk.sequence.request.image_tiles:
        end = min(chunk.end, tile.start + tile.tokens)
        if positions := range(max(chunk.start, tile.start), end):
            yield tile, positions


class Pictures:
    def __init__(self, ops: Backend, tower: Tower, model: Model) -> None:
        self._ops, self._tower, self._model = ops, tower, model
        self._cached: OrderedDict[bytes, Array] = OrderedDict()  # least recently used first

    def place(self, sequence: Sequence, tile: ImageTile, positions: range, first_row: int) -> None:
        first, end = positions.start - tile.start, positions.stop - tile.start
        with fail_only(sequence, on_device=True):
            self._model.replace_embeddings(first_row, self._features(tile)[first:end])
        if sequence.fault:  # another request may share these pages already, and must not trust them
            self._model.hidden[first_row : first_row + end - first][:] = math.nan

    def _features(self, tile: ImageTile) -> Array:
        cached = self._cached
        if tile.digest not in cached:
            room = CACHE_BYTES // (4 * self._model.config.hidden_size) - tile.tokens
            while cached and sum(map(len, cached.values())) > room:
                cached.popitem(last=False)
            if tile.compressed:
                pixels = zlib.decompress(tile.pixels, bufsize=3 * tile.height * tile.width)
                tile = replace(tile, pixels=pixels, compressed=False)
            cached[tile.digest] = self._tower.encode(self._ops, tile)
        cached.move_to_end(tile.digest)
        return cached[tile.digest]
