"""How each family of models turns an image into prompt tokens and inputs of its vision tower.

Sizes are (width, height), as in Pillow. The rounding, floating point included, is that of
transformers' processors, since a single pixel's difference resamples the whole image.
"""

import bisect
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Protocol, TypeVar

import msgspec

from stoker.contract.errors import StartupError
from stoker.contract.files import read_image_settings
from stoker.media.images import SourceImage
from stoker.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from PIL.Image import Image

Size = tuple[int, int]
Count = Annotated[int, msgspec.Meta(ge=1, le=2**24)]
Filter = Annotated[int, msgspec.Meta(ge=0, le=5)]  # a member of `PIL.Image.Resampling`
T = TypeVar("T")


class Tiling(Protocol):
    token: int  # the placeholder
    marker: str  # what stands for one image in a prompt's text; it holds one placeholder

    def expand(self, size: Size) -> list[int]:
        """What replaces the placeholder. It has a run of placeholders for each tile."""

    def tiles(self, photo: SourceImage) -> list["Image"]: ...


class _GlmSettings(msgspec.Struct):
    patch_size: Count = 14
    merge_size: Count = 2
    min_image_tokens: Count = 16
    max_image_tokens: Count = 8000
    resample: Filter = 3


class GlmTiling:
    """One tile: the image, scaled only if it is outside the token budget, on a black canvas."""

    def __init__(self, folder: Path, config: dict[str, Any], tokenizer: Tokenizer) -> None:
        self._settings = _read_settings(folder, _GlmSettings)
        self._cell = self._settings.patch_size * self._settings.merge_size  # a token's side
        self.token = _token(config, "image_token_id", "<|image|>", tokenizer)
        start = _token(config, "image_start_token_id", "<|begin_of_image|>", tokenizer)
        end = _token(config, "image_end_token_id", "<|end_of_image|>", tokenizer)
        self.marker = "".join(map(tokenizer.piece, (start, self.token, end)))

    def expand(self, size: Size) -> list[int]:
        return [self.token] * math.prod(self._grid(size))

    def tiles(self, photo: SourceImage) -> list["Image"]:
        width, height = (cells * self._cell for cells in self._grid((photo.width, photo.height)))
        scale = min(width / photo.width, height / photo.height)
        if photo.width * photo.height >= self._settings.min_image_tokens * self._cell**2:
            scale = min(1, scale)
        content = max(1, int(photo.width * scale)), max(1, int(photo.height * scale))
        return [photo.resized(content, self._settings.resample).crop((0, 0, width, height))]

    def _grid(self, size: Size) -> Size:
        """The canvas, in tokens."""
        width, height = size
        fewest, most = self._settings.min_image_tokens, self._settings.max_image_tokens

        def covering(across: int, down: int) -> Size:
            return -(-across // self._cell), -(-down // self._cell)

        def shrunk_to(rows: int) -> Size:
            return covering(max(1, width * rows // height), rows)

        grid = covering(width, height)
        if math.prod(grid) < fewest:
            scale = math.sqrt(fewest * self._cell**2 / (width * height))
            grid = covering(math.ceil(width * scale), math.ceil(height * scale))
        if math.prod(grid) <= most:
            return grid
        rows = bisect.bisect(range(1, height + 1), most, key=lambda n: math.prod(shrunk_to(n)))
        return shrunk_to(rows) if rows else (1, 1)


class _Edge(msgspec.Struct, frozen=True):
    longest_edge: Count


class _IdeficsSettings(msgspec.Struct):
    size: _Edge = _Edge(1456)
    max_image_size: _Edge = _Edge(364)
    image_seq_len: Count = 169  # tokens per tile
    do_resize: bool = True
    do_image_splitting: bool = True
    resample: Filter = 1


class IdeficsTiling:
    """The image stretched over a grid of square tiles, and then all of it in one more."""

    _LONGEST_EDGE = 4096

    def __init__(self, folder: Path, config: dict[str, Any], tokenizer: Tokenizer) -> None:
        self._settings = _read_settings(folder, _IdeficsSettings)
        self._side = self._settings.max_image_size.longest_edge
        self._tokenizer = tokenizer
        self.token = _token(config, "image_token_id", "<image>", tokenizer)
        self.marker = tokenizer.piece(self.token)

    def expand(self, size: Size) -> list[int]:
        edge, run = "<fake_token_around_image>", self.marker * self._settings.image_seq_len
        columns, rows = self._grid(self._scaled(size))
        lines = [
            "".join(f"{edge}<row_{row + 1}_col_{column + 1}>{run}" for column in range(columns))
            for row in range(rows)
        ]
        text = "\n".join(lines) + "\n\n" if columns * rows > 1 else ""
        text += f"{edge}<global-img>{run}{edge}"
        return self._tokenizer.encode(text, add_special_tokens=False)

    def tiles(self, photo: SourceImage) -> list["Image"]:
        side, resample = self._side, self._settings.resample
        image = photo.resized(self._scaled((photo.width, photo.height)), resample)
        columns, rows = self._grid(image.size)
        image = image.resize((columns * side, rows * side), resample)
        if columns * rows == 1:
            return [image]
        corners = [(x * side, y * side) for y in range(rows) for x in range(columns)]
        parts = [image.crop((left, top, left + side, top + side)) for left, top in corners]
        return [*parts, image.resize((side, side), resample)]

    def _scaled(self, size: Size) -> Size:
        if not self._settings.do_resize:
            return size
        longest = self._settings.size.longest_edge
        width, height = (
            side if side == longest else max(1, side + side % 2)
            for side in _with_longest(size, longest)
        )
        if max(width, height) > self._LONGEST_EDGE:
            width, height = _with_longest((width, height), self._LONGEST_EDGE)
        return max(1, width), max(1, height)

    def _grid(self, size: Size) -> Size:
        if not self._settings.do_image_splitting:
            return 1, 1
        width, height = _with_longest(size, -(-max(size) // self._side) * self._side)
        return max(1, -(-width // self._side)), max(1, -(-height // self._side))


FAMILIES: dict[str, type[GlmTiling | IdeficsTiling]] = {
    "glm5_next": GlmTiling,
    "idefics3": IdeficsTiling,
}


def _with_longest(size: Size, longest: int) -> Size:
    aspect = size[0] / size[1]
    return (longest, int(longest / aspect)) if aspect >= 1 else (int(longest * aspect), longest)


def _read_settings(folder: Path, schema: type[T]) -> T:
    try:
        return msgspec.convert(read_image_settings(folder), schema, strict=False)
    except msgspec.ValidationError as error:
        raise StartupError(f"the image processor's settings in {folder}: {error}") from None


def _token(config: dict[str, Any], field: str, usual_name: str, tokenizer: Tokenizer) -> int:
    stated = config.get(field)
    if type(stated) is int and 0 <= stated < 2**31:
        return stated
    tokens = tokenizer.encode(usual_name, add_special_tokens=False)
    if len(tokens) != 1:
        raise StartupError(f"config.json has no {field}, and the tokenizer has no {usual_name}")
    return tokens[0]
