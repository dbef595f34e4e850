"""What every vision tower has: a config, an input of patches, and a way to encode them.

A large image takes as long as many steps, so a tower runs in slices between steps. Its `encode` is
a generator, which works through its rows in runs and yields each run's multiply-adds:

    for part, rows, work in patches.runs(len(x), work_per_row(self.projection)):
        self.projection(ops, x[part], out=out[part])
        yield work

The worker ends a slice at any yield. Steps and other tiles then run before the next slice, so a
tower keeps its state in buffers that `encode` allocates, and never in scratch buffers or in itself.
"""

from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple, Protocol, Self, TypeVar

import msgspec

from stoker.contract.model_files import ModelFiles
from stoker.manifest.builder import ManifestBuilder
from stoker.models.fields import Count, Json, Positive, without_nulls
from stoker.models.vision.tiling import TextCodec, Tiling
from stoker.ops.interface import Array, Ops

MAX_RUN_ROWS = 1024  # A buffer of this many rows holds any run.

T = TypeVar("T")
Rgb = tuple[float, float, float]
Sliced = Generator[int, None, T]  # It yields the multiply-adds since its last yield, and returns T.


class RowRun(NamedTuple):
    """Consecutive rows that go through some ops together, between two yields."""

    part: slice
    rows: int
    work: int  # in multiply-adds


class Patches(Protocol):
    """One tile, cut into patches. The patches that merge into one token are neighbours.

    Tokens come in reading order. For a tower with windows they come window by window instead.
    """

    num_patches: int
    num_tokens: int
    grid_shape: tuple[int, int]  # the numbers of rows and of columns of patches
    window_lengths: Sequence[int]  # in patches; a tile without windows is one window

    def runs(self, num_rows: int, work_per_row: int) -> Iterator[RowRun]:
        """Divides rows into runs, each of which is a small part of a slice."""

    def pixels(self, part: slice, num_frames: int = 1, *, channels_last: bool = False) -> Array:
        """Returns these patches' normalised values, each as (channel, frame, y, x).

        With `channels_last`, each is (frame, y, x, channel).
        """

    def coordinates(self) -> tuple[Array, Array]:
        """Returns each patch's row in the grid, and each one's column, as int32."""

    def rope_angles(self, theta: float, head_dim: int, *, staggered: bool = False) -> Array:
        """Returns each patch's cosines and then its sines, for its row and then its column.

        With `staggered`, the column's frequencies lie between the row's instead of equalling them.
        """

    def add_interpolated(self, x: Array, part: slice, table: Array, side: int) -> None:
        """Adds to `x` these patches' rows of a square table, stretched bilinearly over the tile."""

    def add_sampled(self, x: Array, part: slice, table: Array, side: int) -> None:
        """Does as `add_interpolated`, but samples the table at each patch's centre, with zeros
        around it. The patches, in reading order, count as a grid whose sides are exchanged.
        """

    def reading_order(self) -> Array:
        """Returns the int32 sources with which `gather` puts the tokens in reading order."""


class Tower(Protocol):
    def encode(self, ops: Ops, patches: Patches) -> Sliced[Array]:
        """Returns [tokens, width], which takes the place of the placeholders' embeddings."""


def in_one_go(work: Sliced[T]) -> T:
    """Runs all the slices, with nothing between them."""
    while True:
        try:
            next(work)
        except StopIteration as end:
            result: T = end.value
            return result


class Normalisation(msgspec.Struct):
    """The image processor's settings that lead from a pixel's bytes to the tower's input."""

    image_mean: Rgb = (0.5, 0.5, 0.5)
    image_std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)
    do_rescale: bool = True
    do_normalize: bool = True
    rescale_factor: float = 1 / 255

    def as_fields(self) -> Json:
        """Returns the `gains` and `offsets` of a `VisionConfig`."""
        scale = self.rescale_factor if self.do_rescale else 1
        means = self.image_mean if self.do_normalize else (0, 0, 0)
        stds = self.image_std if self.do_normalize else (1, 1, 1)
        return {
            "gains": [scale / std for std in stds],
            "offsets": [-mean / std for mean, std in zip(means, stds, strict=True)],
        }


class ClipNormalisation(Normalisation):
    """Many processors default to the statistics of CLIP's training images."""

    image_mean: Rgb = (0.48145466, 0.4578275, 0.40821073)
    image_std: tuple[Positive, Positive, Positive] = (0.26862954, 0.26130258, 0.27577711)


class VisionConfig(msgspec.Struct, kw_only=True):
    """A tower's config, which also knows how to build the tower and how to tile images for it."""

    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    patch_size: Count  # in pixels
    merge_size: Count  # a token stands for a square of patches with this side
    max_tokens: Count  # in one tile
    # The tower's input is byte * gain + offset, for each of red, green and blue.
    gains: Rgb
    offsets: Rgb

    tensor_pattern: ClassVar[str]  # matches the names of all the tower's tensors
    tiles_differ_in_size: ClassVar[bool] = False  # A tile's last run may then have any length.
    # If so, a tower that cannot be used turns images off, and does not stop the start.
    is_optional: ClassVar[bool] = False
    # These are added to the language model's `tensor_renames`.
    tensor_renames: ClassVar[Mapping[str, str]] = {}

    @staticmethod
    def is_present(files: ModelFiles) -> bool:
        """Returns false for a checkpoint of this architecture that has only its language model."""
        return True

    @classmethod
    def read(cls, files: ModelFiles, text_hidden_size: int) -> Self:
        raise NotImplementedError

    @classmethod
    def build_tiling(cls, files: ModelFiles, tokenizer: TextCodec) -> Tiling:
        raise NotImplementedError

    def build(self, builder: ManifestBuilder, text_hidden_size: int) -> Tower:
        raise NotImplementedError

    def rotary_axes(self, num_pairs: int) -> tuple[int, ...]:
        """Returns the language model's `RopeConfig.pair_axes`, which are empty without M-RoPE."""
        return ()

    @property
    def token_side(self) -> int:
        """The side of one token's square, in pixels."""
        return self.patch_size * self.merge_size

    @property
    def max_patches(self) -> int:
        return self.max_tokens * self.merge_size**2

    @property
    def embeddings_per_token(self) -> int:
        """How many vectors of the language model's width the tower gives each token."""
        return 1

    @property
    def window_tokens(self) -> int:
        """The side of the square windows of a tower's windowed blocks, or 0 if it has none."""
        return 0

    @property
    def trial_sizes(self) -> list[int]:
        """Tiles of these many tokens launch every kernel variant, and need the most memory."""
        if not self.tiles_differ_in_size:
            return [self.max_tokens]
        powers = (1 << power for power in range(MAX_RUN_ROWS.bit_length()))
        return [*(size for size in powers if size < self.max_tokens), self.max_tokens]


def stated_vision_fields(files: ModelFiles) -> Json:
    return without_nulls(msgspec.convert(files.config.get("vision_config") or {}, Json))
