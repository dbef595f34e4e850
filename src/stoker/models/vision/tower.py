"""What every vision tower has: a config, an input of patches, and a way to encode them."""

from collections.abc import Iterator
from typing import ClassVar, Protocol, Self

import msgspec

from stoker.contract.model_files import ModelFiles
from stoker.manifest.builder import ManifestBuilder
from stoker.models.fields import Count, Json, Positive, without_nulls
from stoker.models.vision.tiling import TextCodec, Tiling
from stoker.ops.interface import Array, Ops

Rgb = tuple[float, float, float]


class Patches(Protocol):
    """One tile, cut into patches. The patches that merge into one token are neighbours."""

    num_patches: int
    num_tokens: int

    def slices(self, num_frames: int = 1) -> Iterator[tuple[slice, Array]]:
        """Yields runs of patches, each with its normalised values as (channel, frame, y, x)."""

    def rope_angles(self, theta: float, head_dim: int) -> Array:
        """Returns each patch's cosines and then its sines, for its row and then its column."""


class Tower(Protocol):
    def encode(self, ops: Ops, patches: Patches) -> Array:
        """Returns [tokens, the language model's hidden_size]."""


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

    @classmethod
    def read(cls, files: ModelFiles, text_hidden_size: int) -> Self:
        raise NotImplementedError

    @staticmethod
    def build_tiling(files: ModelFiles, tokenizer: TextCodec) -> Tiling:
        raise NotImplementedError

    def build(self, builder: ManifestBuilder, text_hidden_size: int) -> Tower:
        raise NotImplementedError

    @property
    def max_patches(self) -> int:
        return self.max_tokens * self.merge_size**2

    @property
    def trial_sizes(self) -> list[int]:
        """Tiles of these many tokens launch every kernel variant, and need the most memory."""
        return [self.max_tokens]


def stated_vision_fields(files: ModelFiles) -> Json:
    return without_nulls(msgspec.convert(files.config.get("vision_config") or {}, Json))
