"""Muse Glimmer: gated attention between sandwich norms, with a window in three layers of four.

The other layers have no rotary positions. Its vision tower takes an image at its own shape.
"""

import itertools
import math
from typing import TYPE_CHECKING, ClassVar, Self

import msgspec

from stoker.contract.errors import StartupError
from stoker.contract.model_files import ModelFiles
from stoker.layers.interface import Mixer
from stoker.layers.mixers.attention import Attention, GateProjection, QkNorm
from stoker.layers.norm import LayerNorm, WeightlessRmsNorm
from stoker.layers.rope import RotaryEmbedding
from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import Architecture
from stoker.models.fields import (
    AllowedValues,
    Count,
    Json,
    Positive,
    check_allowed,
    check_per_layer,
    read_field,
    without_nulls,
)
from stoker.models.model import DecoderLayer, Hyperparameters
from stoker.models.post_norm import SandwichNormLayer
from stoker.models.vision.encoder import Encoder, EncoderBlock, VisionLinear, work_per_row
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
    Normalisation,
    Patches,
    Sliced,
    Tower,
    VisionConfig,
    stated_vision_fields,
)
from stoker.models.windowed import WindowedConfig
from stoker.ops.interface import Array, Ops

if TYPE_CHECKING:
    from PIL.Image import Image

NORM_EPS = 1e-5  # the language model's default, and that of the tower's blocks whatever it is told
WINDOWED = "window_attention"
WHOLE = "full_attention"


class MuseGlimmerConfig(WindowedConfig, kw_only=True):
    max_position_embeddings: Count = 131072
    num_key_value_heads: Count = 2
    head_dim: Count = 128
    rms_norm_eps: float = NORM_EPS
    post_norm_eps: float = 1e-8
    attention_bias: bool = False
    qk_scale_factor: Positive = 3.87
    output_multiplier: Positive = 26**-0.5
    final_logit_softcapping: Positive = 20.0
    # A layer has no RoPE where this is 0. As in transformers, other values do not set the base.
    layer_rope_theta: tuple[float, ...] = ()

    default_sliding_window: ClassVar[int | None] = 2048
    allowed_values: ClassVar[AllowedValues] = {"hidden_activation": ("silu", "swish")}

    def complete(self, raw: Json) -> None:
        super().complete(raw)
        if not self.layer_rope_theta:
            self.layer_rope_theta = tuple(
                self.rope.rope_theta if self.slides_by_default(raw, index) else 0
                for index in range(self.num_hidden_layers)
            )
        if len(self.layer_rope_theta) < self.num_hidden_layers:
            raise StartupError("layer_rope_theta must have an entry for every layer")

    def slides_by_default(self, raw: Json, index: int) -> bool:
        """Every fourth layer is a full one, counting back from the last."""
        return (self.num_hidden_layers - 1 - index) % 4 != 0

    @property
    def hparams(self) -> Hyperparameters:
        return super().hparams._replace(
            normed_embedding=True,
            logits_scale=self.output_multiplier,
            logits_soft_cap=self.final_logit_softcapping,
        )

    def build_layer(
        self, builder: ManifestBuilder, name: str, index: int, rope: RotaryEmbedding
    ) -> DecoderLayer:
        """A layer's norms multiply by one plus their weight, though the final norm does not."""
        return SandwichNormLayer(
            builder,
            name,
            self.hparams._replace(one_plus_weight=True),
            mixer=self.build_mixer(builder, name, index, rope),
            mlp=self.build_mlp(builder, name, index),
            post_norm_eps=self.post_norm_eps,
        )

    def build_mixer(
        self, builder: ManifestBuilder, layer: str, index: int, rope: RotaryEmbedding
    ) -> Mixer:
        name = f"{layer}.self_attn"
        # Only a GGUF has weights for the norms of queries and keys. They hold the factor.
        has_weights = builder.checkpoint.holds(f"{name}.q_norm")
        factor = 1.0 if has_weights else self.qk_scale_factor
        return Attention(
            builder,
            name,
            self.attention_shape,
            rope if self.layer_rope_theta[index] else None,
            softmax_scale=factor * self.head_dim**-0.5,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            qk_norm=QkNorm(self.rms_norm_eps, weightless=not has_weights),
            window=self.window(index),
            gate_projection=GateProjection("gate_proj"),
        )


class Processor(Normalisation):
    patch_size: BoundedCount = 14
    temporal_patch_size: BoundedCount = 2
    merge_size: BoundedCount = 2
    max_image_tokens: BoundedCount = 4096
    resample: Resampling = 1


class MuseVisionConfig(VisionConfig, kw_only=True):
    hidden_size: Count = 1536
    intermediate_size: Count = 8960
    num_hidden_layers: Count = 50
    num_attention_heads: Count = 16
    patch_size: Count = 14
    patch_temporal: Count = 2
    merge_size: Count = 2
    pos_emb_height: Count = 32  # the side of the table of positions, and of a window, in patches
    pos_emb_width: Count = 32
    layer_norm_eps: float = 1e-5  # of the norms before and after the blocks
    layer_types: tuple[str, ...] = ()
    rope_theta: Positive = 10000.0
    # These two stand outside `vision_config`.
    projector_hidden_size: Count
    feature_norm_eps: float

    tensor_pattern: ClassVar[str] = r"model\.vision_(tower|adapter|projection)\..*"
    tiles_differ_in_size: ClassVar[bool] = True

    @classmethod
    def read(cls, files: ModelFiles, text_hidden_size: int) -> Self:
        processor = read_processor(files, Processor)
        outer = without_nulls(files.config)
        text = without_nulls(msgspec.convert(outer.get("text_config", {}), Json))
        stated = stated_vision_fields(files)
        stated |= without_nulls(msgspec.convert(stated.get("rope_parameters", {}), Json))
        check_allowed(files.image_settings(), {"do_resize": (True,)})
        check_allowed(outer, {"projector_hidden_act": ("gelu",)})
        check_allowed(stated, {"hidden_act": ("gelu",), "rope_type": ("default", "axial")})
        derived = {
            "max_tokens": processor.max_image_tokens,
            "projector_hidden_size": read_field(outer, "projector_hidden_size", Count, 4096),
            "feature_norm_eps": read_field(text, "rms_norm_eps", float, NORM_EPS),
        }
        config = msgspec.convert(stated | derived | processor.as_fields(), cls, strict=False)
        config.complete(processor)
        return config

    def complete(self, processor: Processor) -> None:
        num_layers = self.num_hidden_layers
        if not self.layer_types:
            self.layer_types = tuple(
                WHOLE if number % 4 == 0 or number == num_layers else WINDOWED
                for number in range(1, num_layers + 1)
            )
        check_per_layer("layer_types", self.layer_types, num_layers, (WINDOWED, WHOLE))
        if self.hidden_size % (4 * self.num_attention_heads):
            raise StartupError("the vision tower's heads must be a multiple of 4 wide")
        if self.pos_emb_height != self.pos_emb_width or self.pos_emb_height % self.merge_size:
            raise StartupError("pos_emb_height must be pos_emb_width, and a multiple of merge_size")
        sizes = processor.patch_size, processor.temporal_patch_size, processor.merge_size
        if sizes != (self.patch_size, self.patch_temporal, self.merge_size):
            raise StartupError(
                "the processor's patch_size, temporal_patch_size or merge_size is not the tower's"
            )

    @property
    def window_tokens(self) -> int:
        return self.pos_emb_height // self.merge_size

    @staticmethod
    def build_tiling(files: ModelFiles, tokenizer: TextCodec) -> Tiling:
        return NearestShapeTiling(files, tokenizer)

    def build(self, builder: ManifestBuilder, text_hidden_size: int) -> Tower:
        return MuseTower(builder, self, text_hidden_size)


class MuseTower:
    """An encoder whose blocks mostly see a window, and then an MLP on each token's patches."""

    def __init__(self, builder: ManifestBuilder, config: MuseVisionConfig, outputs: int) -> None:
        self._config = config
        name = "model.vision_tower"
        width = config.hidden_size
        patch_width = config.patch_temporal * 3 * config.patch_size**2
        self.patch_embedding = VisionLinear(
            builder, {f"{name}.patch_embedder.patch_embedding": width}, patch_width
        )
        table = f"{name}.patch_embedder.position_embedding_table.weight"
        self.positions = builder.tensor({table: (config.pos_emb_height**2, width)})
        self.pre_norm = LayerNorm(builder, f"{name}.ln_pre", width, config.layer_norm_eps)
        blocks = [
            self._block(builder, f"{name}.layers.{index}", config.layer_types[index])
            for index in range(config.num_hidden_layers)
        ]
        self.encoder = Encoder(builder, config, blocks)
        self.post_norm = LayerNorm(builder, f"{name}.ln_post", width, config.layer_norm_eps)

        square = width * config.merge_size**2
        inner = config.projector_hidden_size
        self.fc1 = VisionLinear(builder, {"model.vision_adapter.fc1": inner}, square)
        self.fc2 = VisionLinear(builder, {"model.vision_adapter.fc2": inner}, inner)
        self.projection = VisionLinear(builder, {"model.vision_projection": outputs}, inner)
        self.feature_norm = WeightlessRmsNorm(builder, outputs, config.feature_norm_eps)
        self._adapter_widths = square, square, inner, inner
        builder.workspace("vision adapter", MAX_RUN_ROWS * 4 * sum(self._adapter_widths))

    def encode(self, ops: Ops, patches: Patches) -> Sliced[Array]:
        x = ops.buffer((patches.num_patches, self._config.hidden_size))
        yield from self._embed(ops, patches, x)
        yield from self.encoder(ops, patches, x, self._angles(ops, patches))

        tokens = self.post_norm(ops, x, out=x).reshape(patches.num_tokens, -1)
        sources = patches.reading_order()
        out = ops.buffer((patches.num_tokens, self.projection.outputs))
        buffers = [ops.buffer((MAX_RUN_ROWS, each)) for each in self._adapter_widths]
        width = self._config.hidden_size
        row_work = work_per_row(self.fc1, self.fc2, self.projection)
        for part, rows, work in patches.runs(patches.num_tokens, row_work):
            by_patch, by_channel, first, second = (buffer[:rows] for buffer in buffers)
            ops.gather(by_patch, tokens, sources[part])
            by_channel.reshape(rows, width, -1)[:] = by_patch.reshape(rows, -1, width).swapaxes(
                1, 2
            )
            ops.activate(self.fc1(ops, by_channel, out=first), "gelu")
            ops.activate(self.fc2(ops, first, out=second), "gelu")
            self.feature_norm(ops, self.projection(ops, second, out=out[part]), out=out[part])
            yield work
        return out

    def _embed(self, ops: Ops, patches: Patches, x: Array) -> Sliced[None]:
        """A still image is equal frames, which a patch holds one after the other."""
        config = self._config
        for part, rows, work in patches.runs(len(x), work_per_row(self.patch_embedding)):
            pixels = patches.pixels(part)
            frames = ops.buffer((rows, config.patch_temporal * pixels.shape[1]))
            frames.reshape(rows, config.patch_temporal, -1)[:] = pixels[:, None]
            self.patch_embedding(ops, frames, out=x[part])
            patches.add_sampled(x[part], part, self.positions.value, config.pos_emb_height)
            self.pre_norm(ops, x[part], out=x[part])
            yield work

    def _angles(self, ops: Ops, patches: Patches) -> Array:
        """Returns the angles of each patch's column and then those of its row."""
        head_dim = self._config.hidden_size // self._config.num_attention_heads
        row_first = patches.rope_angles(self._config.rope_theta, head_dim)
        angles = ops.buffer(row_first.shape)
        for axis in (0, 1):
            of_other_axis = row_first.reshape(-1, 2, head_dim // 4)[:, 1 - axis]
            angles.reshape(-1, 2, head_dim // 4)[:, axis] = of_other_axis
        return angles

    def _block(self, builder: ManifestBuilder, name: str, layer_type: str) -> EncoderBlock:
        width = self._config.hidden_size
        inner = self._config.intermediate_size
        qkv = {f"{name}.attn.{each}_proj": width for each in "qkv"}
        return EncoderBlock(
            attention_norm=LayerNorm(builder, f"{name}.norm1", width, NORM_EPS),
            qkv_proj=VisionLinear(builder, qkv, width, bias=True),
            o_proj=VisionLinear(builder, {f"{name}.attn.proj": width}, width, bias=True),
            mlp_norm=LayerNorm(builder, f"{name}.norm2", width, NORM_EPS),
            up_proj=VisionLinear(builder, {f"{name}.mlp.fc1": inner}, width, bias=True),
            down_proj=VisionLinear(builder, {f"{name}.mlp.fc2": width}, inner, bias=True),
            activation="gelu",
            windowed=layer_type == WINDOWED,
        )


class NearestShapeTiling:
    """The one tile is the image, stretched to the grid of tokens that best keeps its shape."""

    def __init__(self, files: ModelFiles, tokenizer: TextCodec) -> None:
        self._processor = read_processor(files, Processor)
        self._token_side = self._processor.patch_size * self._processor.merge_size  # in pixels
        self.token = special_token(files, "image_token_id", "<|patch|>", tokenizer)
        self.marker = tokenizer.piece(self.token)
        self._start = special_token(files, "image_start_token_id", "<|image_start|>", tokenizer)
        self._end = special_token(files, "image_end_token_id", "<|image_end|>", tokenizer)

    def expand(self, size: Size) -> list[int]:
        return [self._start, *[self.token] * math.prod(self.grid(size)), self._end]

    def tiles(self, image: ResizableImage) -> list["Image"]:
        columns, rows = self.grid((image.width, image.height))
        size = columns * self._token_side, rows * self._token_side
        return [image.resized(size, self._processor.resample)]

    def grid(self, size: Size) -> Size:
        """Returns the tile's size in tokens."""
        width, height = size
        most = self._processor.max_image_tokens
        across, down = width / self._token_side, height / self._token_side
        if across * down > most:
            aspect = across / down
            down = (most / aspect) ** 0.5
            across = down * aspect
        # Grids often tie, as all do for a square. In transformers the order of this set decides.
        nearby = set(itertools.product(_floor_and_ceiling(down), _floor_and_ceiling(across)))
        allowed = [(columns, rows) for rows, columns in nearby if 0 < rows * columns <= most]
        if not allowed:  # The image is a thin strip, for which transformers exceeds the budget.
            return (most, 1) if width > height else (1, most)
        return min(allowed, key=lambda grid: abs(grid[1] / grid[0] - height / width))


def _floor_and_ceiling(value: float) -> tuple[int, int]:
    return math.floor(value), math.ceil(value)


ARCHITECTURES = [
    Architecture(
        "MuseGlimmerForConditionalGeneration",
        "muse_glimmer",
        MuseGlimmerConfig.read,
        may_nest=True,
        vision=MuseVisionConfig,
    ),
    Architecture(
        "MuseGlimmerForCausalLM", "muse_glimmer_text", MuseGlimmerConfig.read, may_nest=True
    ),
]
