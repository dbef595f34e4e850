"""Turns a prompt's photos into inputs of the vision tower, within the server's budgets."""

import zlib
from hashlib import blake2b
from typing import TYPE_CHECKING

from msgspec.structs import replace

from stoker.contract.budget import Budget, borrowed, keep
from stoker.contract.messages import ImageTile
from stoker.media.images import SourceImage
from stoker.media.tiling import Tiling

if TYPE_CHECKING:
    from PIL.Image import Image

# A small file can stand for a large, plain image. So past this many bytes of pixels, a prompt's
# further pictures are kept compressed, and the worker expands one at a time.
PLAIN_BYTES = 16 << 20

_WORK_PER_PIXEL = 12  # bytes: the decoded image, its RGB form and the resized one
_LEAST_WORK_BYTES = 32 << 20  # since some models enlarge a small photo
_SAMPLE_BYTES = 1 << 18


class PictureMaker:
    """Serves one prompt. A file that the prompt shows again is decoded and held only once."""

    def __init__(self, tiling: Tiling, room: Budget) -> None:
        self._tiling, self._room = tiling, room
        self._made: dict[bytes | int, list[ImageTile]] = {}
        self._kept_bytes = 0

    def image_tiles(self, photo: SourceImage, runs: list[tuple[int, int]]) -> list[ImageTile]:
        """`runs` has the first position and the length of each tile's placeholders."""
        key = photo.source if isinstance(photo.source, bytes) else id(photo.source)
        if key not in self._made:
            work = max(_LEAST_WORK_BYTES, _WORK_PER_PIXEL * photo.width * photo.height)
            with borrowed(self._room, work):
                self._made[key] = [self._unplaced(tile) for tile in self._tiling.tiles(photo)]
            size = sum(len(each.pixels) for each in self._made[key])
            self._kept_bytes += size
            keep(size, "images", "messages")
        return [
            replace(tile, start=start, tokens=length)
            for (start, length), tile in zip(runs, self._made[key], strict=True)
        ]

    def _unplaced(self, image: "Image") -> ImageTile:
        pixels = image.tobytes()
        digest = blake2b(b"%d %d " % image.size, digest_size=16)
        digest.update(pixels)
        tile = ImageTile(0, 0, image.height, image.width, pixels, digest.digest())
        return _compressed(tile) if self._kept_bytes + len(pixels) > PLAIN_BYTES else tile


def _compressed(tile: ImageTile) -> ImageTile:
    """A photograph gains too little for the time, which a sample of its middle shows."""
    middle = len(tile.pixels) // 2
    sample = tile.pixels[middle : middle + _SAMPLE_BYTES]
    if len(zlib.compress(sample, 1)) > len(sample) // 2:
        return tile
    return replace(tile, pixels=zlib.compress(tile.pixels, 1), compressed=True)
