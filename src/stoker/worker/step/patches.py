"""Cuts an image tile into normalised patches on the host, and uploads them for a vision tower."""

import zlib
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from stoker.contract.messages import ImageTile
from stoker.models.vision.tower import MAX_RUN_ROWS, RowRun, VisionConfig
from stoker.ops.backend import upload
from stoker.ops.interface import Array, Ops

MIN_RUN_ROWS = 16  # Fewer would take nearly as long, since the weights have to be read anyway.
NORMALISED_AT_ONCE = 1 << 14  # values, so that their float64 temporaries stay in the CPU's cache

# Along one axis, the two entries of a table that lie round each patch, with their weights.
Neighbours = list[tuple[NDArray[np.int64], NDArray[np.float32]]]


class TilePatches:
    """It is the `Patches` that a tower takes, and that protocol documents the methods."""

    def __init__(self, ops: Ops, config: VisionConfig, tile: ImageTile, run_work: int) -> None:
        """`run_work` is the number of multiply-adds that one run of rows should stay within."""
        self._ops = ops
        self._config = config
        self._tile = tile
        self._run_work = run_work
        self.grid_shape = tile.height // config.patch_size, tile.width // config.patch_size
        self.num_tokens = tile.tokens
        self.num_patches = self.grid_shape[0] * self.grid_shape[1]

        side = config.merge_size
        token_grid = self.grid_shape[0] // side, self.grid_shape[1] // side
        token_rows, token_columns = np.indices(token_grid).reshape(2, -1)
        window = config.window_tokens or max(token_grid)
        windows = token_rows // window * -(-token_grid[1] // window) + token_columns // window
        self._token_order = np.argsort(windows, kind="stable")
        self.window_lengths: Sequence[int] = (np.bincount(windows) * side**2).tolist()

        # These are each patch's row and column in the grid.
        inner_rows, inner_columns = np.indices((side, side)).reshape(2, -1)
        self._rows = (side * token_rows[self._token_order, None] + inner_rows).ravel()
        self._columns = (side * token_columns[self._token_order, None] + inner_columns).ravel()

    def runs(self, num_rows: int, work_per_row: int) -> Iterator[RowRun]:
        length = MAX_RUN_ROWS
        while length > MIN_RUN_ROWS and length * work_per_row > self._run_work:
            length //= 2
        for first in range(0, num_rows, length):
            rows = min(length, num_rows - first)
            yield RowRun(slice(first, first + rows), rows, rows * work_per_row)

    def pixels(self, part: slice, num_frames: int = 1, *, channels_last: bool = False) -> Array:
        area = self._config.patch_size**2
        patches = self._grid[self._rows[part], :, self._columns[part]]  # [patch, y, x, channel]
        gains, offsets = np.array([self._config.gains, self._config.offsets])[..., None]
        values = np.empty((len(patches), 3, num_frames, area), np.float32)
        patches_at_once = max(1, NORMALISED_AT_ONCE // (3 * area))
        for first in range(0, len(patches), patches_at_once):
            some = patches[first : first + patches_at_once].reshape(-1, area, 3)
            normalised = np.ascontiguousarray(some.swapaxes(1, 2)) * gains + offsets
            values[first : first + len(some)] = normalised[:, :, None]
        if channels_last:
            values = values.transpose(0, 2, 3, 1)
        return upload(self._ops, values.reshape(len(patches), -1))

    def coordinates(self) -> tuple[Array, Array]:
        return upload(self._ops, self._rows, "int32"), upload(self._ops, self._columns, "int32")

    def rope_angles(self, theta: float, head_dim: int, *, staggered: bool = False) -> Array:
        num_pairs = head_dim // 4  # for the row, and as many for the column

        def angles_along(length: int, offset: float) -> NDArray[np.float32]:
            frequencies = theta ** -((np.arange(num_pairs) + offset) / num_pairs)
            return np.arange(length, dtype=np.float32)[:, None] * frequencies.astype(np.float32)

        of_rows = angles_along(self.grid_shape[0], 0.0)
        of_columns = angles_along(self.grid_shape[1], 0.5 if staggered else 0.0)
        cosines = np.cos(of_rows)[self._rows], np.cos(of_columns)[self._columns]
        sines = np.sin(of_rows)[self._rows], np.sin(of_columns)[self._columns]
        return upload(self._ops, np.hstack([*cosines, *sines]))

    def add_interpolated(self, x: Array, part: slice, table: Array, side: int) -> None:
        rows = _neighbours(self._rows[part], self.grid_shape[0], side)
        columns = _neighbours(self._columns[part], self.grid_shape[1], side)
        self._add_corners(x, table, side, rows, columns)

    def add_sampled(self, x: Array, part: slice, table: Array, side: int) -> None:
        height, width = self.grid_shape
        across, down = np.divmod(self._rows[part] * width + self._columns[part], height)
        rows = _neighbours_of_centres(across, width, side)
        columns = _neighbours_of_centres(down, height, side)
        self._add_corners(x, table, side, rows, columns)

    def _add_corners(
        self, x: Array, table: Array, side: int, in_rows: Neighbours, in_columns: Neighbours
    ) -> None:
        ops = self._ops
        corner = ops.buffer(x.shape)
        for rows, row_weights in in_rows:
            for columns, weights in in_columns:
                ops.gather(corner, table, upload(ops, rows * side + columns, "int32"))
                corner *= upload(ops, (row_weights * weights)[:, None])
                ops.add(x, corner)

    def reading_order(self) -> Array:
        return upload(self._ops, np.argsort(self._token_order), "int32")

    @cached_property
    def _grid(self) -> NDArray[np.uint8]:
        """The tile's bytes as [row of patches, y, column of patches, x, channel]."""
        tile = self._tile
        data = tile.pixels
        if tile.compressed:
            data = zlib.decompress(data, bufsize=3 * tile.height * tile.width)
        side = self._config.patch_size
        num_rows, num_columns = self.grid_shape
        return np.frombuffer(data, np.uint8).reshape(num_rows, side, num_columns, side, 3)


def _neighbours(indices: NDArray[np.int64], length: int, side: int) -> Neighbours:
    """Stretches an axis of `length` patches over `side` entries, with both ends aligned.

    Returns the entries before the patches with their weights, and then those after them.
    """
    places = indices.astype(np.float32) * np.float32(side - 1) / np.float32(max(1, length - 1))
    fractions = places - np.floor(places)
    before = places.astype(np.int64)
    return [(before, 1 - fractions), (np.minimum(before + 1, side - 1), fractions)]


def _neighbours_of_centres(indices: NDArray[np.int64], length: int, side: int) -> Neighbours:
    """Does as `_neighbours` with the axes' outer edges aligned. An entry outside counts as zero."""
    places = (indices + 0.5) * side / length - 0.5
    before = np.floor(places).astype(np.int64)
    neighbours = []
    for entries in (before, before + 1):
        weights = np.where((entries >= 0) & (entries < side), 1 - np.abs(places - entries), 0)
        neighbours.append((entries.clip(0, side - 1), weights.astype(np.float32)))
    return neighbours
