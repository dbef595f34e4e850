"""Encodes image tiles a slice at a time, and puts their features in place of their placeholders.

`schedule/tiles.py` decides which tile gets a slice, and which features are kept.
"""

import math
import time
from collections.abc import Iterator
from typing import NamedTuple

from stoker.contract.messages import ImageTile
from stoker.layers.embedding import LmHead
from stoker.manifest.records import MatrixSpec
from stoker.models.config import ModelConfig
from stoker.models.model import Model
from stoker.models.vision.tower import Sliced
from stoker.ops.backend import Backend
from stoker.ops.interface import Array
from stoker.schedule.plan import Chunk
from stoker.schedule.tiles import NO_TOWER, TileLimits
from stoker.worker.model.rank_model import RankModel
from stoker.worker.step.patches import TilePatches

CACHE_BYTES = 256 << 20  # of features, unless the tower's largest tile needs more

# A slice has this share of a full step's multiply-adds. It is below 1 because a tower's attention
# and its 16-bit products may be some times slower, for each of those, than a quantised model.
SLICE_SHARE = 0.5
MIN_SLICE_WORK = 1 << 24  # multiply-adds; a CPU does these in about the time of the smallest step
RUNS_PER_SLICE = 2  # at least, so that a slice's last run takes it only a little over its share
# A GPU can do a tower's work faster than Python queues it, so there a slice also ends by the clock.
MAX_QUEUEING_SECONDS = 0.02


class TileRows(NamedTuple):
    """Consecutive tokens of an image tile that fall within one step."""

    tile: ImageTile
    first_token: int  # counted within the tile
    rows: range  # of the step


def tile_rows(chunk: Chunk, first_row: int) -> Iterator[TileRows]:
    shift = first_row - chunk.start  # from a position to its row
    for tile in chunk.sequence.request.image_tiles:
        if tile.end <= chunk.start or chunk.end <= tile.start:
            continue
        for index, run in enumerate(tile.placeholder_runs()):
            start = max(chunk.start, run.start)
            end = min(chunk.end, run.stop)
            if start < end:
                first_token = index * len(run) + start - run.start
                yield TileRows(tile, first_token, range(start + shift, end + shift))


def look_ahead(tiles: list[TileRows], num_rows: int) -> list[int]:
    """Returns the row input `LOOK_AHEAD`, by which each token of an image sees all of it."""
    last_seen = [0] * num_rows
    for tile, _, rows in tiles:
        last_seen[rows.start : rows.stop] = [tile.end - 1] * len(rows)
    return last_seen


def feature_bytes(config: ModelConfig) -> int:
    """Returns the size of one image token's features."""
    assert config.vision
    return 4 * config.hidden_size * config.vision.embeddings_per_token


def tile_limits(config: ModelConfig) -> TileLimits:
    if config.vision is None:
        return NO_TOWER
    largest = config.vision.max_tokens
    return TileLimits(held=max(CACHE_BYTES // feature_bytes(config), largest), encoding=largest)


def slice_work(model: RankModel, token_budget: int) -> int:
    """Returns the multiply-adds after which a slice ends. The head counts for nothing in a step."""
    matrices = model.manifest.local(MatrixSpec)
    per_token = sum(each.multiply_adds for each in matrices if each.role in ("dense", "expert"))
    assert isinstance(model.head, LmHead)
    per_token -= model.head.linear.matrix.spec.multiply_adds
    return max(MIN_SLICE_WORK, int(SLICE_SHARE * token_budget * per_token))


class ImageEncoder:
    def __init__(self, ops: Backend, model: RankModel, token_budget: int) -> None:
        assert model.tower and model.config.vision and isinstance(model.network, Model)
        self._ops = ops
        self._tower = model.tower
        self._vision = model.config.vision
        self._network = model.network
        self._slice_work = slice_work(model, token_budget)
        self._marker = ops.buffer((1,), "int32")  # Reading it waits for the device.
        # Both are by the tiles' digests.
        self._begun: dict[bytes, Sliced[Array]] = {}
        self._features: dict[bytes, Array] = {}

    def run_slice(self, tile: ImageTile) -> bool:
        """Begins or continues the tile, and returns whether it is now encoded.

        It waits for the device, so that no step queues behind more than one slice, and so that a
        fault shows while its request is noted. After an exception, the tile begins anew.
        """
        ops = self._ops
        encoding = self._begun.pop(tile.digest, None)
        if encoding is None:
            patches = TilePatches(ops, self._vision, tile, self._slice_work // RUNS_PER_SLICE)
            encoding = self._tower.encode(ops, patches)
        deadline = time.perf_counter() + MAX_QUEUEING_SECONDS if ops.asynchronous else math.inf
        work = 0
        try:
            while work < self._slice_work and not (work and time.perf_counter() > deadline):
                work += next(encoding)
            self._begun[tile.digest] = encoding
        except StopIteration as end:
            self._features[tile.digest] = end.value
        ops.read(self._marker)()
        return tile.digest in self._features

    def drop(self, digest: bytes) -> None:
        """Frees a tile's features, or the workspace of its unfinished encoding."""
        self._begun.pop(digest, None)
        self._features.pop(digest, None)

    def embed(self, part: TileRows) -> None:
        """Writes an encoded tile's features over its rows of the hidden states."""
        tile, first_token, rows = part
        features = self._features[tile.digest][first_token : first_token + len(rows)]
        self._network.replace_embeddings(rows.start, features)
