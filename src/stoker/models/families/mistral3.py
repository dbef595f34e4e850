"""Mistral 3: Pixtral's tower in front of a language model of another family."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar, Self

import msgspec

from stoker.contract.errors import StartupError, short_repr
from stoker.contract.model_files import ModelFiles
from stoker.layers.norm import RmsNorm
from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import PLAIN_TOKENIZER, Architecture, ModelConfig
from stoker.models.fields import Count, Json, Positive, check_allowed, without_nulls
from stoker.models.registry import architecture_of_type
from stoker.models.vision.encoder import (
    Encoder,
    EncoderBlock,
    VisionLinear,
    embed_patches,
    work_per_row,
)
from stoker.models.vision.tiling import (
    BoundedCount,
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
    Tower,
    VisionConfig,
    stated_vision_fields,
)
from stoker.ops.interface import Activation, Array, Ops

if TYPE_CHECKING:
    from PIL.Image import Image

NORM_EPS = 1e-5  # of the tower's norms; no config states it
ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
}


def read_language_model(raw: Json) -> ModelConfig:
    model_type = str(raw.get("model_type", "mistral"))
    architecture = architecture_of_type(model_type)
    if architecture is None or architecture.vision:
        raise StartupError(f"a language model of type {short_repr(model_type)} is not supported")
    # This default is Mistral 3's own. A checkpoint with a head that differs is not tied by it.
    return architecture.read_config({"tie_word_embeddings": True} | raw)


class Edge(msgspec.Struct, frozen=True):
    longest_edge: BoundedCount


class Processor(ClipNormalisation):
    size: Edge = Edge(1024)
    resample: Resampling = 3


class PixtralConfig(VisionConfig, kw_only=True):
    hidden_size: Count = 1024
    intermediate_size: Count = 4096
    num_hidden_layers: Count = 24
    num_attention_heads: Count = 16
    patch_size: Count = 16
    hidden_act: str = "gelu"
    rope_theta: Positive = 10000.0
    # These describe the projector, and stand outside `vision_config`.
    projector_hidden_act: str = "gelu"
    multimodal_projector_bias: bool = False
    projector_norm_eps: float

    tensor_pattern: ClassVar[str] = r"(model\.)?(vision_tower|multi_modal_projector)\..*"
    tiles_differ_in_size: ClassVar[bool] = True
    tensor_renames: ClassVar[Mapping[str, str]] = {
        "language_model.model.": "model.",
        "language_model.lm_head.": "lm_head.",
    }

    @classmethod
    def read(cls, files: ModelFiles, text_hidden_size: int) -> Self:
        outer = without_nulls(files.config)
        stated = stated_vision_fields(files)
        stated |= without_nulls(msgspec.convert(stated.get("rope_parameters", {}), Json))
        check_allowed(stated, {"hidden_act": tuple(ACTIVATIONS), "model_type": ("pixtral",)})
        check_allowed(stated, {"num_channels": (3,), "rope_type": ("default", "axial")})
        check_allowed(outer, {"projector_hidden_act": tuple(ACTIVATIONS)})
        check_allowed(outer, {"vision_feature_layer": (-1, [-1])})
        processor = read_processor(files, Processor)
        derived = {
            "merge_size": outer.get("spatial_merge_size", 2),
            "projector_hidden_act": outer.get("projector_hidden_act", "gelu"),
            "multimodal_projector_bias": outer.get("multimodal_projector_bias", False),
            "projector_norm_eps": read_language_model(_text_fields(files)).rms_norm_eps,
            "max_tokens": 1,  # It follows below, from the fields that are checked here.
        }
        config = msgspec.convert(stated | derived | processor.as_fields(), cls, strict=False)
        config.max_tokens = math.ceil(processor.size.longest_edge / config.token_side) ** 2

        if config.hidden_size % (4 * config.num_attention_heads):
            raise StartupError("the vision tower's heads must be a multiple of 4 wide")
        settings = files.image_settings()
        check_allowed(settings, {"do_resize": (True,), "do_center_crop": (False,)})
        side = config.patch_size
        if settings.get("patch_size", side) not in (side, {"height": side, "width": side}):
            raise StartupError("the processor's patch_size is not the vision tower's")
        if settings.get("spatial_merge_size", config.merge_size) != config.merge_size:
            raise StartupError("the processor's spatial_merge_size is not the model's")
        return config

    @classmethod
    def build_tiling(cls, files: ModelFiles, tokenizer: TextCodec) -> Tiling:
        config = cls.read(files, read_language_model(_text_fields(files)).hidden_size)
        return RowTiling(files, tokenizer, config.token_side)

    def build(self, builder: ManifestBuilder, text_hidden_size: int) -> Tower:
        return PixtralTower(builder, self, text_hidden_size)


def _text_fields(files: ModelFiles) -> Json:
    return msgspec.convert(files.config.get("text_config") or {}, Json)


class PixtralTower:
    """An encoder with RoPE over rows and columns, and then a projector of each token's patches."""

    def __init__(self, builder: ManifestBuilder, config: PixtralConfig, outputs: int) -> None:
        self._config = config
        width = config.hidden_size
        root = "model." if builder.checkpoint.holds("model.vision_tower.patch_conv") else ""
        tower = f"{root}vision_tower"
        patch = 3, config.patch_size, config.patch_size
        self.patch_embedding = VisionLinear(builder, {f"{tower}.patch_conv": width}, patch)
        self.input_norm = RmsNorm(builder, f"{tower}.ln_pre", width, NORM_EPS)
        layers = range(config.num_hidden_layers)
        blocks = [self._block(builder, f"{tower}.transformer.layers.{index}") for index in layers]
        self.encoder = Encoder(builder, config, blocks)

        projector = f"{root}multi_modal_projector"
        square_width = width * config.merge_size**2
        bias = config.multimodal_projector_bias
        self.norm = RmsNorm(builder, f"{projector}.norm", width, config.projector_norm_eps)
        merging_layer = {f"{projector}.patch_merger.merging_layer": width}
        self.merge = VisionLinear(builder, merging_layer, square_width)
        self.up = VisionLinear(builder, {f"{projector}.linear_1": outputs}, width, bias=bias)
        self.down = VisionLinear(builder, {f"{projector}.linear_2": outputs}, outputs, bias=bias)
        self._projector_widths = square_width, width, outputs
        builder.workspace(projector, MAX_RUN_ROWS * 4 * sum(self._projector_widths))

    def encode(self, ops: Ops, patches: Patches) -> Sliced[Array]:
        config = self._config
        width = config.hidden_size
        x = ops.buffer((patches.num_patches, width))
        yield from embed_patches(ops, patches, self.patch_embedding, out=x)
        self.input_norm(ops, x, out=x)
        head_dim = width // config.num_attention_heads
        angles = patches.rope_angles(config.rope_theta, head_dim, staggered=True)
        yield from self.encoder(ops, patches, x, angles)

        squares = self.norm(ops, x, out=x).reshape(patches.num_tokens, -1, width)
        out = ops.buffer((patches.num_tokens, self.down.outputs))
        buffers = [ops.buffer((MAX_RUN_ROWS, each)) for each in self._projector_widths]
        row_work = work_per_row(self.merge, self.up, self.down)
        for part, rows, work in patches.runs(patches.num_tokens, row_work):
            square, merged, hidden = (buffer[:rows] for buffer in buffers)
            # The merging layer takes its inputs channel by channel.
            square.reshape(rows, width, -1)[:] = squares[part].swapaxes(1, 2)
            self.up(ops, self.merge(ops, square, out=merged), out=hidden)
            ops.activate(hidden, _activation(config.projector_hidden_act))
            self.down(ops, hidden, out=out[part])
            yield work
        return out

    def _block(self, builder: ManifestBuilder, name: str) -> EncoderBlock:
        width = self._config.hidden_size
        inner = self._config.intermediate_size
        qkv = {f"{name}.attention.{each}_proj": width for each in "qkv"}
        gate_up = {f"{name}.feed_forward.{each}_proj": inner for each in ("gate", "up")}
        return EncoderBlock(
            attention_norm=RmsNorm(builder, f"{name}.attention_norm", width, NORM_EPS),
            qkv_proj=VisionLinear(builder, qkv, width),
            o_proj=VisionLinear(builder, {f"{name}.attention.o_proj": width}, width),
            mlp_norm=RmsNorm(builder, f"{name}.ffn_norm", width, NORM_EPS),
            up_proj=VisionLinear(builder, gate_up, width),
            down_proj=VisionLinear(builder, {f"{name}.feed_forward.down_proj": width}, inner),
            gate_activation=_activation(self._config.hidden_act),
        )


def _activation(name: str) -> Activation:
    return ACTIVATIONS[name.strip().lower()]


class RowTiling:
    """The one tile is the image, shrunk to the longest edge and stretched to whole tokens.

    A token of text ends each row of its placeholders.
    """

    def __init__(self, files: ModelFiles, tokenizer: TextCodec, token_side: int) -> None:
        self._processor = read_processor(files, Processor)
        self._token_side = token_side  # in pixels
        field = "image_token_id" if "image_token_id" in files.config else "image_token_index"
        self.token = special_token(files, field, "[IMG]", tokenizer)
        self._row_end = special_token(files, "image_break_token_id", "[IMG_BREAK]", tokenizer)
        self._image_end = special_token(files, "image_end_token_id", "[IMG_END]", tokenizer)
        self.marker = tokenizer.piece(self.token)

    def expand(self, size: Size) -> list[int]:
        columns, rows = self._grid(size)
        tokens = ([self.token] * columns + [self._row_end]) * rows
        return [*tokens[:-1], self._image_end]

    def tiles(self, image: ResizableImage) -> list["Image"]:
        columns, rows = self._grid((image.width, image.height))
        size = columns * self._token_side, rows * self._token_side
        return [image.resized(size, self._processor.resample)]

    def _grid(self, size: Size) -> Size:
        """Returns the tile's size in tokens."""
        shrinkage = max(1.0, max(size) / self._processor.size.longest_edge)
        shrunk = (max(1, math.floor(length / shrinkage)) for length in size)
        columns, rows = (math.ceil(length / self._token_side) for length in shrunk)
        return columns, rows


ARCHITECTURES = [
    Architecture(
        "Mistral3ForConditionalGeneration",
        "mistral3",
        read_language_model,
        may_nest=True,
        vision=PixtralConfig,
        tokenizer_class=PLAIN_TOKENIZER,
    )
]
