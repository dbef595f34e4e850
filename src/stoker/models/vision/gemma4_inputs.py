"""What both kinds of Gemma 4 tower start from: one tile for each image, and its positions."""

import math
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from stoker.contract.errors import RequestError, StartupError
from stoker.contract.model_files import ModelFiles
from stoker.manifest.builder import ManifestBuilder
from stoker.manifest.records import MatrixSpec, Piece
from stoker.models.fields import Count, check_allowed
from stoker.models.vision.tiling import (
    BoundedCount,
    Resampling,
    ResizableImage,
    Size,
    TextCodec,
    read_processor,
    stated_token,
    token_id,
)
from stoker.models.vision.tower import Normalisation, Rgb
from stoker.ops.interface import Array, Ops
from stoker.ops.layouts import MatrixShape

if TYPE_CHECKING:
    from PIL.Image import Image


class Processor(Normalisation):
    image_mean: Rgb = (0.0, 0.0, 0.0)
    image_std: Rgb = (1.0, 1.0, 1.0)
    do_normalize: bool = False
    resample: Resampling = 3
    max_soft_tokens: BoundedCount = 280
    patch_size: Count | None = None  # by default the tower's, as is the next
    pooling_kernel_size: Count | None = None


class PatchSizes(msgspec.Struct):
    """The part of `vision_config` that the image processor's settings restate."""

    patch_size: Count = 16  # in pixels
    pooling_kernel_size: Count = 3  # A token stands for a square of patches with this side.

    @property
    def token_side(self) -> int:
        return self.patch_size * self.pooling_kernel_size


def read_checked_processor(files: ModelFiles, sizes: PatchSizes) -> Processor:
    check_allowed(files.image_settings(), {"do_resize": (True,)})
    processor = read_processor(files, Processor)
    if processor.do_normalize and min(processor.image_std) <= 0:
        raise StartupError("the processor's image_std must be positive")
    for name, value in msgspec.structs.asdict(sizes).items():
        if getattr(processor, name) not in (None, value):
            raise StartupError(f"the processor's {name} is not the vision tower's {value}")
    return processor


class TokenGrid(NamedTuple):
    token_side: int  # in pixels
    longest_side: int  # in tokens; the tower has no positions beyond it


class BudgetTiling:
    """It scales an image, up or down, to the largest grid of tokens that fits a budget."""

    def __init__(self, files: ModelFiles, tokenizer: TextCodec, grid: TokenGrid) -> None:
        self._processor = read_processor(files, Processor)
        self._grid = grid
        self.token = stated_token(
            files, "image_token_id", default=token_id(tokenizer, "<|image|>", 258880)
        )
        self._opener = stated_token(
            files, "boi_token_id", default=token_id(tokenizer, "<|image>", 255999)
        )
        self._closer = stated_token(
            files, "eoi_token_id", default=token_id(tokenizer, "<image|>", 258882)
        )
        self.marker = tokenizer.piece(self.token)

    def expand(self, size: Size) -> list[int]:
        return [self._opener, *[self.token] * math.prod(self._in_tokens(size)), self._closer]

    def tiles(self, image: ResizableImage) -> list["Image"]:
        columns, rows = self._in_tokens((image.width, image.height))
        side = self._grid.token_side
        return [image.resized((columns * side, rows * side), self._processor.resample)]

    def _in_tokens(self, size: Size) -> Size:
        """Returns the numbers of columns and of rows."""
        width, height = size
        side = self._grid.token_side
        budget = self._processor.max_soft_tokens
        factor = math.sqrt(budget * side**2 / (width * height))
        columns = math.floor(factor * width / side)
        rows = math.floor(factor * height / side)
        if not columns or not rows:  # The image is a strip, whose short side gets one token.
            length = min(max(size) // min(size), budget)
            columns, rows = (length, 1) if width > height else (1, length)
        if max(columns, rows) > self._grid.longest_side:
            raise RequestError(
                f"An image of {width} by {height} pixels would take {columns} by {rows} tokens, "
                f"but the model has positions for only {self._grid.longest_side} along a side.",
                "messages",
            )
        return columns, rows


class PositionTable:
    """Learned vectors, one for each column of a tile and one for each row, in one stored tensor."""

    def __init__(self, builder: ManifestBuilder, name: str, shape: tuple[int, int, int]) -> None:
        num_vectors = shape[0] * shape[1]
        self._table = builder.matrix(
            MatrixSpec(
                name=name,
                shape=MatrixShape(num_vectors, shape[2]),
                pieces=(Piece(name, shape, first=0, rows=num_vectors),),
                min_precision="dtype",
                role="vision",
            )
        )

    def add(self, ops: Ops, x: Array, indices: Array) -> None:
        """Adds one vector to each row. `indices` count through the first two stored dimensions."""
        vectors = ops.buffer(x.shape)
        ops.embed(vectors, indices, self._table.value, scale=1.0)
        ops.add(x, vectors)
