"""Decodes a prompt's images into tiles for the vision tower, within the server's memory budgets."""

import zlib
from hashlib import blake2b
from typing import TYPE_CHECKING

from msgspec.structs import replace

from stoker.contract.budget import Budget, borrowed, keep
from stoker.contract.messages import ImageTile
from stoker.media.images import SourceImage
from stoker.models.vision.tiling import Tiling

if TYPE_CHECKING:
    from PIL.Image import Image

# A small file can decode to a large image of one colour. So once a prompt has this many bytes of
# pixels, its further tiles are kept compressed, and the worker expands one at a time.
MAX_UNCOMPRESSED_BYTES = 16 << 20

_WORK_BYTES_PER_PIXEL = 12  # for the decoded image, its RGB form and the resized one
_MIN_WORK_BYTES = 32 << 20  # since some models enlarge a small image
_SAMPLE_BYTES = 1 << 18


class TileMaker:
    """Makes the tiles of one prompt. An image that it shows twice is decoded and held only once.

    The working memory for decoding is borrowed from `budget`.
    """

    def __init__(self, tiling: Tiling, budget: Budget) -> None:
        self._tiling = tiling
        self._budget = budget
        self._tiles_by_source: dict[bytes | int, list[ImageTile]] = {}
        self._kept_bytes = 0

    def image_tiles(self, image: SourceImage, runs: list[tuple[int, int]]) -> list[ImageTile]:
        """Returns the image's tiles. `runs` has the start and length of each run of placeholders.

        All tiles have equally many runs, which is one unless the tiling marks the ends of rows.
        """
        key = image.source if isinstance(image.source, bytes) else id(image.source)
        if key not in self._tiles_by_source:
            self._tiles_by_source[key] = self._decode(image)
        tiles = self._tiles_by_source[key]
        num_runs = len(runs) // len(tiles)
        return [
            replace(tile, start=start, tokens=num_runs * length, num_runs=num_runs)
            for (start, length), tile in zip(runs[::num_runs], tiles, strict=True)
        ]

    def _decode(self, image: SourceImage) -> list[ImageTile]:
        work_bytes = max(_MIN_WORK_BYTES, _WORK_BYTES_PER_PIXEL * image.width * image.height)
        with borrowed(self._budget, work_bytes):
            tiles = [self._to_tile(part) for part in self._tiling.tiles(image)]
        num_bytes = sum(len(tile.pixels) for tile in tiles)
        self._kept_bytes += num_bytes
        keep(num_bytes, "images", "messages")
        return tiles

    def _to_tile(self, part: "Image") -> ImageTile:
        """Returns a tile that has no place in the prompt yet."""
        pixels = part.tobytes()
        digest = blake2b(b"%d %d " % part.size, digest_size=16)
        digest.update(pixels)
        tile = ImageTile(
            start=0,
            tokens=0,
            height=part.height,
            width=part.width,
            pixels=pixels,
            digest=digest.digest(),
        )
        if self._kept_bytes + len(pixels) > MAX_UNCOMPRESSED_BYTES:
            return _compress_if_worthwhile(tile)
        return tile


def _compress_if_worthwhile(tile: ImageTile) -> ImageTile:
    """Compresses the tile if that halves a sample of it. A camera's image would gain too little."""
    middle = len(tile.pixels) // 2
    sample = tile.pixels[middle : middle + _SAMPLE_BYTES]
    if len(zlib.compress(sample, level=1)) > len(sample) // 2:
        return tile
    return replace(tile, pixels=zlib.compress(tile.pixels, level=1), compressed=True)
