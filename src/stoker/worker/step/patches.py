"""Cuts an image tile into normalised patches on the host, and uploads them for a vision tower."""

import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.contract.messages import ImageTile
from stoker.models.vision.encoder import SLICE_ROWS, row_slices
from stoker.models.vision.tower import VisionConfig
from stoker.ops.backend import upload
from stoker.ops.interface import Array, Ops

NORMALISED_AT_ONCE = 1 << 14  # values, so that their float64 temporaries stay in the CPU's cache


class TilePatches:
    """It is the `Patches` that a tower takes, and that protocol documents the methods."""

    def __init__(self, ops: Ops, config: VisionConfig, tile: ImageTile) -> None:
        self._ops = ops
        self._config = config
        self._tile = tile
        self._grid_shape = tile.height // config.patch_size, tile.width // config.patch_size
        self.num_tokens = tile.tokens
        self.num_patches = self._grid_shape[0] * self._grid_shape[1]

    def slices(self, num_frames: int = 1) -> Iterator[tuple[slice, Array]]:
        side = self._config.patch_size
        grid_rows, grid_columns = self._grid_shape
        pixels = np.frombuffer(self._pixels(), np.uint8)
        grid = pixels.reshape(grid_rows, side, grid_columns, side, 3).transpose(0, 2, 4, 1, 3)
        patches = self._in_token_order(grid).reshape(-1, 3, side * side)

        gains, offsets = np.array([self._config.gains, self._config.offsets])[..., None]
        values = np.empty((min(SLICE_ROWS, len(patches)), 3, num_frames, side * side), np.float32)
        patches_at_once = max(1, NORMALISED_AT_ONCE // (3 * side * side))
        for part, num_rows in row_slices(len(patches)):
            for first in range(0, num_rows, patches_at_once):
                normalised = patches[part][first : first + patches_at_once] * gains + offsets
                values[first : first + len(normalised)] = normalised[:, :, None]
            yield part, upload(self._ops, values[:num_rows].reshape(num_rows, -1))

    def rope_angles(self, theta: float, head_dim: int) -> Array:
        num_pairs = head_dim // 4  # for the row, and as many for the column
        frequencies = (theta ** -(np.arange(num_pairs) / num_pairs)).astype(np.float32)
        grid = np.indices(self._grid_shape, np.float32).transpose(1, 2, 0)
        angles = (self._in_token_order(grid)[..., None] * frequencies).reshape(self.num_patches, -1)
        return upload(self._ops, np.hstack([np.cos(angles), np.sin(angles)]))

    def _pixels(self) -> bytes:
        tile = self._tile
        if not tile.compressed:
            return tile.pixels
        return zlib.decompress(tile.pixels, bufsize=3 * tile.height * tile.width)

    def _in_token_order(self, grid: NDArray[Any]) -> NDArray[Any]:
        """Turns [row, column, ...] into [patch, ...], with each token's patches together."""
        side = self._config.merge_size
        squares = grid.reshape(len(grid) // side, side, -1, side, *grid.shape[2:])
        return squares.swapaxes(1, 2).reshape(-1, *grid.shape[2:])
