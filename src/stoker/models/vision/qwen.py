"""What Qwen's vision towers share: the config, the resizing, the merger and M-RoPE's sections."""

import math
from typing import TYPE_CHECKING, Annotated, ClassVar, Self

import msgspec

from stoker.contract.errors import RequestError, StartupError
from stoker.contract.model_files import ModelFiles
from stoker.layers.linear import Linear
from stoker.layers.norm import LayerNorm, RmsNorm
from stoker.manifest.builder import ManifestBuilder
from stoker.models.fields import (
    AllowedValues,
    Count,
    CountOrZero,
    Json,
    Positive,
    check_allowed,
    without_nulls,
)
from stoker.models.overrides import rope_parameters
from stoker.models.vision.encoder import VisionLinear, work_per_row
from stoker.models.vision.tiling import (
    Resampling,
    ResizableImage,
    Size,
    TextCodec,
    Tiling,
    read_processor,
    special_token,
)
from stoker.models.vision.tower import (
    MAX_RUN_ROWS,
    ClipNormalisation,
    Patches,
    Sliced,
    VisionConfig,
    stated_vision_fields,
)
from stoker.ops.interface import Array, Ops

if TYPE_CHECKING:
    from PIL.Image import Image

NORM_EPS = 1e-6  # No config states it.
MAX_ASPECT_RATIO = 200  # transformers refuses a longer image too.

PixelCount = Annotated[int, msgspec.Meta(ge=1, le=2**31)]


class PixelLimits(msgspec.Struct, frozen=True):
    """Despite their names, both are areas."""

    shortest_edge: PixelCount = 56 * 56
    longest_edge: PixelCount = 28 * 28 * 1280


class Processor(ClipNormalisation):
    size: PixelLimits = PixelLimits()
    min_pixels: PixelCount | None = None  # These two are the older names, and they win.
    max_pixels: PixelCount | None = None
    resample: Resampling = 3

    @property
    def fewest_pixels(self) -> int:
        return self.min_pixels or self.size.shortest_edge

    @property
    def most_pixels(self) -> int:
        return self.max_pixels or self.size.longest_edge


class QwenVisionConfig(VisionConfig, kw_only=True):
    """An image is one tile. The language model rotates its tokens by their rows and columns."""

    num_attention_heads: Count = 16
    temporal_patch_size: Count = 2
    out_hidden_size: Count = 3584
    rope_theta: Positive = 10000.0
    # Of the language model's rotated pairs, this many turn with time, with rows and with columns.
    mrope_section: tuple[CountOrZero, ...]

    tensor_pattern: ClassVar[str] = r"(model\.)?visual\..*"
    tiles_differ_in_size: ClassVar[bool] = True
    allowed_values: ClassVar[AllowedValues] = {}
    mrope_interleaved: ClassVar[bool]  # The three axes take turns, and have no sections.
    published_max_pixels: ClassVar[int]  # `stoker plan` assumes this for a lone config.

    @staticmethod
    def is_present(files: ModelFiles) -> bool:
        config = files.config
        return config.get("vision_config") is not None and not config.get("language_model_only")

    @classmethod
    def read(cls, files: ModelFiles, text_hidden_size: int) -> Self:
        stated = stated_vision_fields(files)
        stated |= without_nulls(msgspec.convert(stated.get("rope_parameters", {}), Json))
        allowed: AllowedValues = {"in_channels": (3,), "rope_type": ("default", "axial")}
        check_allowed(stated, {**allowed, **cls.allowed_values})
        text_rope = rope_parameters(files.config.get("text_config") or files.config)
        check_allowed(text_rope, {"mrope_interleaved": (cls.mrope_interleaved,)})
        processor = read_processor(files, Processor)
        derived = {
            "num_hidden_layers": stated.get("num_hidden_layers", stated.get("depth")),
            "num_attention_heads": stated.get("num_attention_heads", stated.get("num_heads")),
            "merge_size": stated.get("spatial_merge_size", 2),
            "mrope_section": text_rope.get("mrope_section"),
            "max_tokens": 1,  # It follows below, from the fields that are checked here.
        }
        fields = stated | without_nulls(derived) | processor.as_fields()
        config = msgspec.convert(fields, cls, strict=False)
        has_processor = files.mmproj or not files.is_lone_config
        most_pixels = processor.most_pixels if has_processor else cls.published_max_pixels
        config.max_tokens = max(1, most_pixels // config.token_side**2)

        if config.hidden_size % (4 * config.num_attention_heads):
            raise StartupError("the vision tower's heads must be a multiple of 4 wide")
        if config.out_hidden_size != text_hidden_size:
            raise StartupError("the vision tower's out_hidden_size differs from hidden_size")
        if processor.fewest_pixels > processor.most_pixels:
            raise StartupError("the processor's min_pixels is more than its max_pixels")
        settings = files.image_settings()
        check_allowed(settings, {"do_resize": (True,)})
        for name in ("patch_size", "merge_size", "temporal_patch_size"):
            if settings.get(name, getattr(config, name)) != getattr(config, name):
                raise StartupError(f"the processor's {name} is not the vision tower's")
        return config

    @classmethod
    def build_tiling(cls, files: ModelFiles, tokenizer: TextCodec) -> Tiling:
        text = files.config.get("text_config") or files.config
        config = cls.read(files, int(text["hidden_size"]))
        return AreaTiling(files, tokenizer, config.token_side)

    def rotary_axes(self, num_pairs: int) -> tuple[int, ...]:
        sections = self.mrope_section
        if len(sections) != 3:
            raise StartupError("mrope_section must have three entries")
        if self.mrope_interleaved:
            pairs = range(num_pairs)
            return tuple(pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in pairs)
        if sum(sections) != num_pairs:
            raise StartupError(f"mrope_section must add up to a head's {num_pairs} rotated pairs")
        return tuple(axis for axis, length in enumerate(sections) for _ in range(length))

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads

    def build_patch_embedding(self, builder: ManifestBuilder, root: str, *, bias: bool) -> Linear:
        patch = 3, self.temporal_patch_size, self.patch_size, self.patch_size
        modules = {f"{root}.patch_embed.proj": self.hidden_size}
        return VisionLinear(builder, modules, patch, bias=bias)


def find_root(builder: ManifestBuilder) -> str:
    """Returns the name below which the checkpoint keeps its tower."""
    checkpoint = builder.checkpoint
    for root in ("model.visual", "visual"):
        if checkpoint.holds(f"{root}.patch_embed.proj"):
            return root
    if checkpoint.holds("model.language_model.norm") or checkpoint.holds("model.norm"):
        raise StartupError(
            "config.json describes a vision tower, but the checkpoint has none; "
            "--language-model-only serves it without one"
        )
    return "model.visual"  # There are no tensors yet, and random ones will be made.


class Merger:
    """A norm and a two-layer MLP, from each token's patches side by side to one embedding."""

    def __init__(
        self,
        builder: ManifestBuilder,
        config: QwenVisionConfig,
        *,
        norm: LayerNorm | RmsNorm,  # of each patch, or of all the patches of a token
        up_module: str,
        down_module: str,
    ) -> None:
        width = config.hidden_size * config.merge_size**2
        self.norm = norm
        self.up = VisionLinear(builder, {up_module: width}, width, bias=True)
        self.down = VisionLinear(builder, {down_module: config.out_hidden_size}, width, bias=True)
        builder.workspace("vision merger", MAX_RUN_ROWS * 4 * 2 * width)

    def __call__(self, ops: Ops, patches: Patches, x: Array, *, out: Array) -> Sliced[None]:
        """Reads [patches, hidden_size], and writes the tokens in reading order."""
        squares = x.reshape(patches.num_tokens, -1)
        order = patches.reading_order()
        shape = min(MAX_RUN_ROWS, len(squares)), squares.shape[1]
        gathered = ops.buffer(shape)
        hidden = ops.buffer(shape)
        for part, rows, work in patches.runs(len(squares), work_per_row(self.up, self.down)):
            ops.gather(gathered[:rows], squares, order[part])
            normed = gathered[:rows].reshape(-1, len(self.norm.weight.value))
            self.norm(ops, normed, out=normed)
            ops.activate(self.up(ops, gathered[:rows], out=hidden[:rows]), "gelu")
            self.down(ops, hidden[:rows], out=out[part])
            yield work


class AreaTiling:
    """The one tile is the image, stretched to whole tokens and scaled to an area within limits."""

    def __init__(self, files: ModelFiles, tokenizer: TextCodec, token_side: int) -> None:
        self._processor = read_processor(files, Processor)
        self._token_side = token_side  # in pixels
        self.token = special_token(files, "image_token_id", "<|image_pad|>", tokenizer)
        start = special_token(files, "vision_start_token_id", "<|vision_start|>", tokenizer)
        end = special_token(files, "vision_end_token_id", "<|vision_end|>", tokenizer)
        self.marker = "".join(map(tokenizer.piece, (start, self.token, end)))

    def expand(self, size: Size) -> list[int]:
        return [self.token] * math.prod(self._grid(size))

    def tiles(self, image: ResizableImage) -> list["Image"]:
        columns, rows = self._grid((image.width, image.height))
        size = columns * self._token_side, rows * self._token_side
        return [image.resized(size, self._processor.resample)]

    def _grid(self, size: Size) -> Size:
        """Returns the tile's size in tokens."""
        if max(size) / min(size) > MAX_ASPECT_RATIO:
            raise RequestError(
                f"An image is {size[0]} by {size[1]} pixels; one side may be at most "
                f"{MAX_ASPECT_RATIO} times as long as the other.",
                "messages",
            )
        side = self._token_side
        fewest = self._processor.fewest_pixels
        most = self._processor.most_pixels
        columns, rows = (round(length / side) for length in size)
        if columns * rows * side**2 > most:
            shrinkage = math.sqrt(math.prod(size) / most)
            columns, rows = (max(1, math.floor(length / shrinkage / side)) for length in size)
        elif columns * rows * side**2 < fewest:
            growth = math.sqrt(fewest / math.prod(size))
            columns, rows = (math.ceil(length * growth / side) for length in size)
        return columns, rows
