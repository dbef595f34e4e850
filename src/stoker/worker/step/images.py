"""Puts image features in place of their placeholder tokens, and caches the recent ones."""

import math
from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

from stoker.contract.messages import ImageTile
from stoker.models.model import Model
from stoker.ops.backend import Backend
from stoker.ops.interface import Array
from stoker.schedule.plan import Chunk
from stoker.schedule.sequence import Sequence
from stoker.worker.faults import fail_only
from stoker.worker.model.rank_model import RankModel
from stoker.worker.step.patches import TilePatches

CACHE_BYTES = 256 << 20  # The newest tile is kept whatever its size, for its prompt's next chunk.


class TileRows(NamedTuple):
    """The part of an image tile that falls within one step."""

    sequence: Sequence
    tile: ImageTile
    first_token: int  # counted within the tile
    rows: range  # of the step


def tile_rows(chunk: Chunk, first_row: int) -> Iterator[TileRows]:
    """Yields the tiles that the chunk touches. So one in a cached prefix is never encoded."""
    for tile in chunk.sequence.request.image_tiles:
        start = max(chunk.start, tile.start)
        end = min(chunk.end, tile.start + tile.tokens)
        if start < end:
            rows = range(first_row + start - chunk.start, first_row + end - chunk.start)
            yield TileRows(chunk.sequence, tile, start - tile.start, rows)


class ImageEncoder:
    def __init__(self, ops: Backend, model: RankModel) -> None:
        assert model.tower and model.config.vision and isinstance(model.network, Model)
        self._ops = ops
        self._tower = model.tower
        self._vision = model.config.vision
        self._model = model.network
        self._cached: OrderedDict[bytes, Array] = OrderedDict()  # least recently used first

    def embed(self, part: TileRows) -> None:
        """Writes the tile's features over its rows of the hidden states."""
        sequence, tile, first_token, rows = part
        with fail_only(sequence, on_device=True):
            features = self._features(tile)[first_token : first_token + len(rows)]
            self._model.replace_embeddings(rows.start, features)
        if sequence.fault:
            # Another request may share these pages already, and must not trust them.
            self._model.hidden.value[rows.start : rows.stop] = math.nan

    def _features(self, tile: ImageTile) -> Array:
        cached = self._cached
        if tile.digest not in cached:
            most_other_tokens = CACHE_BYTES // (4 * self._model.hparams.hidden_size) - tile.tokens
            while cached and sum(map(len, cached.values())) > most_other_tokens:
                cached.popitem(last=False)
            patches = TilePatches(self._ops, self._vision, tile)
            cached[tile.digest] = self._tower.encode(self._ops, patches)
        cached.move_to_end(tile.digest)
        return cached[tile.digest]
