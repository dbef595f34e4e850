"""GLM-5.3-Flash: Kimi Delta Attention, sparse MLA and experts, on a residual of several streams.

The language model and its MTP layer come first in this file, and then the tower and its tiling.
"""

import bisect
import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import msgspec

from stoker.contract.errors import StartupError, short_repr
from stoker.contract.model_files import ModelFiles
from stoker.contract.settings import PAGE_TOKENS
from stoker.layers.hyper_connection import HyperConnection
from stoker.layers.interface import FeedForward, ForwardBatch, Mixer
from stoker.layers.linear import Linear
from stoker.layers.mixers.delta_rule import DeltaShape, KimiDeltaAttention
from stoker.layers.mixers.sparse_attention import SparseAttention, SparseShape
from stoker.layers.mlp import Mlp, gate_up_modules
from stoker.layers.moe import Moe, MoeShape, Routing
from stoker.layers.norm import LayerNorm, RmsNorm
from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import Architecture, ModelConfig
from stoker.models.fields import (
    AllowedValues,
    Count,
    CountOrZero,
    Json,
    Positive,
    check_allowed,
    check_per_layer,
    check_top_k,
    scheduled_indexer_types,
    without_nulls,
)
from stoker.models.model import Hyperparameters, Model, PreNormLayer
from stoker.models.mtp import Mtp, build_appended_mtp, skip_appended_layers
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
from stoker.ops.interface import Array, Glu, Ops

if TYPE_CHECKING:
    from PIL.Image import Image

RECURRENT = "linear_attention"
SPARSE_NAMES = ("deepseek_sparse_attention", "indexed_attention", "full_attention")  # all the same
DEFAULT_LOWER_BOUND = -5.0  # of the recurrence's log-decays
# A config states these at the top level, or else under the other name in `linear_attn_config`.
LINEAR_ATTENTION_FIELDS = {
    "linear_num_heads": "num_heads",
    "linear_head_dim": "head_dim",
    "linear_conv_kernel_dim": "short_conv_kernel_size",
    "linear_lower_bound": "gate_lower_bound",
}
# Checkpoints state 1e-5. vLLM reports that the two norms of each vision block were trained with
# this, and that descriptions of images degrade without it.
VISION_BLOCK_NORM_EPS = 1e-6


class GlmConfig(ModelConfig, kw_only=True):
    max_position_embeddings: Count = 1048576
    rms_norm_eps: float = 1e-5
    attention_bias: bool = False
    swiglu_limit: Positive = 10.0
    layer_types: tuple[str, ...] = ()
    mlp_layer_types: tuple[str, ...] = ()

    n_routed_experts: Count = 288
    n_shared_experts: CountOrZero = 1
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 2048
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 2.5
    n_group: Count = 1
    topk_group: Count = 1

    linear_num_heads: Count = 64
    linear_head_dim: Count = 128
    linear_conv_kernel_dim: Count = 4
    linear_lower_bound: Annotated[float, msgspec.Meta(lt=0)] | None = None

    q_lora_rank: Count = 1536
    kv_lora_rank: Count = 512
    qk_nope_head_dim: Count = 256
    qk_rope_head_dim: int = 0
    v_head_dim: Count = 256
    index_n_heads: Count = 32
    index_head_dim: Count = 128
    index_topk: Count = 2048
    index_kpool: Count = 16
    index_kpool_always_select_tail: bool = True
    # A "full" layer has an indexer, and a "shared" one reads the last selection. A config may
    # instead give a pattern such as FSSF, or a period.
    indexer_types: tuple[str, ...] = ()
    index_topk_pattern: str | list[str] | None = None
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2

    hc_mult: Annotated[int, msgspec.Meta(ge=1, le=16)] = 4  # the number of residual streams
    hc_eps: float = 1e-6
    hc_sinkhorn_iters: Count = 20

    allowed_values: ClassVar[AllowedValues] = {
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
        "mhc": (True,),
    }
    field_aliases: ClassVar[Mapping[str, str]] = {"num_local_experts": "n_routed_experts"}
    # transformers renames these parts as it loads a checkpoint, and can save them that way.
    tensor_renames: ClassVar[Mapping[str, str]] = {
        ".self_attn.forget_gate.": ".self_attn.",
        ".attn_hc.": ".hc_attn_",
        ".ffn_hc.": ".hc_ffn_",
    }

    @classmethod
    def read(cls, raw: Json) -> Self:
        linear = msgspec.convert(raw.get("linear_attn_config") or {}, Json)
        restated = {outer: linear.get(inner) for outer, inner in LINEAR_ATTENTION_FIELDS.items()}
        fields = raw | without_nulls(restated) | {"linear_lower_bound": _lower_bound(raw, linear)}
        if "swiglu_limit" in raw and raw["swiglu_limit"] is None:  # vLLM then does not clamp.
            fields["swiglu_limit"] = math.inf
        return super().read(fields)

    def complete(self, raw: Json) -> None:
        num_layers = self.num_hidden_layers
        layers = range(num_layers)
        if not self.layer_types:
            self.layer_types = tuple(SPARSE_NAMES[0] if n % 4 == 3 else RECURRENT for n in layers)
        if not self.mlp_layer_types:
            self.mlp_layer_types = tuple("dense" if n < 3 else "sparse" for n in layers)
        self.indexer_types = self.indexer_types or scheduled_indexer_types(
            num_layers,
            pattern=self.index_topk_pattern,
            period=self.index_topk_freq,
            offset=self.index_skip_topk_offset,
        )
        check_per_layer("layer_types", self.layer_types, num_layers, (RECURRENT, *SPARSE_NAMES))
        check_per_layer("mlp_layer_types", self.mlp_layer_types, num_layers, ("dense", "sparse"))
        check_per_layer("indexer_types", self.indexer_types, num_layers, ("full", "shared"))

        if not self._can_start_at(0):
            raise StartupError("the first sparse layer has no indexer to share")
        if self.qk_rope_head_dim:
            raise StartupError("qk_rope_head_dim above 0 is not implemented")
        if self.topk_group < self.n_group:
            raise StartupError("routing within groups (n_group) is not implemented")
        check_top_k(self.num_experts_per_tok, self.n_routed_experts)
        if self.index_topk % self.index_kpool or PAGE_TOKENS % self.index_kpool:
            raise StartupError(
                f"index_kpool must divide index_topk and the page's {PAGE_TOKENS} tokens"
            )
        if not self.index_kpool_always_select_tail:
            raise StartupError("index_kpool_always_select_tail must be true")

    @property
    def hparams(self) -> Hyperparameters:
        return super().hparams._replace(num_streams=self.hc_mult)

    def build(self, builder: ManifestBuilder) -> Model:
        def build_layer(name: str, index: int) -> HyperConnectedLayer:
            mixer: Mixer
            if self.layer_types[index] == RECURRENT:
                mixer = self._build_recurrence(builder, name)
            else:
                has_indexer = self.indexer_types[index] == "full"
                mixer = self._build_attention(builder, name, has_indexer=has_indexer)
            is_dense = self.mlp_layer_types[index] == "dense"
            mlp = self._build_mlp(builder, name) if is_dense else self._build_moe(builder, name)
            return HyperConnectedLayer(builder, name, self, mixer=mixer, mlp=mlp)

        stage_starts = list(filter(self._can_start_at, range(self.num_hidden_layers)))
        model = Model(builder, self.hparams, build_layer, stage_starts=stage_starts)
        skip_appended_layers(builder, model)
        if self.vision is None:  # A text-only export may have kept the tower's tensors.
            builder.skip(GlmVisionConfig.tensor_pattern)
        return model

    def build_mtp(self, builder: ManifestBuilder, model: Model) -> Mtp | None:
        """It is a sparse-attention layer with experts, on an ordinary residual of one stream."""

        def build_layer(name: str) -> PreNormLayer:
            mixer = self._build_attention(builder, name, has_indexer=True)
            mlp = self._build_moe(builder, name)
            return PreNormLayer(builder, name, self.hparams, mixer=mixer, mlp=mlp)

        return build_appended_mtp(builder, model, build_layer)

    def _build_recurrence(self, builder: ManifestBuilder, layer: str) -> Mixer:
        shape = DeltaShape(
            hidden_size=self.hidden_size,
            num_key_heads=self.linear_num_heads,
            num_value_heads=self.linear_num_heads,
            key_dim=self.linear_head_dim,
            value_dim=self.linear_head_dim,
            conv_kernel_size=self.linear_conv_kernel_dim,
        )
        return KimiDeltaAttention(
            builder,
            f"{layer}.self_attn",
            shape,
            norm_eps=self.rms_norm_eps,
            decay_floor=self.linear_lower_bound or 0.0,
        )

    def _build_attention(self, builder: ManifestBuilder, layer: str, *, has_indexer: bool) -> Mixer:
        shape = SparseShape(
            hidden_size=self.hidden_size,
            num_heads=self.num_attention_heads,
            q_lora_rank=self.q_lora_rank,
            kv_lora_rank=self.kv_lora_rank,
            key_dim=self.qk_nope_head_dim,
            value_dim=self.v_head_dim,
            index_num_heads=self.index_n_heads,
            index_head_dim=self.index_head_dim,
            index_pool_size=self.index_kpool,
            index_top_k=self.index_topk,
        )
        return SparseAttention(
            builder,
            f"{layer}.self_attn",
            shape,
            norm_eps=self.rms_norm_eps,
            bias=self.attention_bias,
            has_indexer=has_indexer,
        )

    def _build_mlp(self, builder: ManifestBuilder, layer: str) -> FeedForward:
        glu = Glu(limit=self.swiglu_limit)
        return Mlp(builder, f"{layer}.mlp", self.hidden_size, self.intermediate_size, glu=glu)

    def _build_moe(self, builder: ManifestBuilder, layer: str) -> FeedForward:
        name = f"{layer}.mlp"
        glu = Glu(limit=self.swiglu_limit)
        shape = MoeShape(
            hidden_size=self.hidden_size,
            intermediate_size=self.moe_intermediate_size,
            num_experts=self.n_routed_experts,
            top_k=self.num_experts_per_tok,
        )
        routing = Routing(self.norm_topk_prob, sigmoid=True, scale=self.routed_scaling_factor)
        shared = None
        if shared_size := self.n_shared_experts * self.moe_intermediate_size:
            shared = Mlp(builder, f"{name}.shared_experts", self.hidden_size, shared_size, glu=glu)
        return Moe(builder, name, shape, routing, glu=glu, shared_expert=shared)

    def _can_start_at(self, first: int) -> bool:
        """Returns whether the layers from this one on need no selection that was made before it."""
        for index in range(first, self.num_hidden_layers):
            if self.layer_types[index] != RECURRENT:
                return self.indexer_types[index] == "full"
        return True


def _lower_bound(raw: Json, linear: Json) -> Any:
    """Null means no bound, unless there is a `linear_attn_config` that leaves `safe_gate` on."""
    bound = linear.get("gate_lower_bound", raw.get("linear_lower_bound", DEFAULT_LOWER_BOUND))
    has_safe_gate = raw.get("linear_attn_config") is not None and linear.get("safe_gate", True)
    return DEFAULT_LOWER_BOUND if bound is None and has_safe_gate else bound


class HyperConnectedLayer:
    """Each sublayer reads a mix of the streams, and its output is spread back over them."""

    def __init__(
        self,
        builder: ManifestBuilder,
        name: str,
        config: GlmConfig,
        *,
        mixer: Mixer,
        mlp: FeedForward,
    ) -> None:
        def connection(module: str) -> HyperConnection:
            return HyperConnection(
                builder,
                f"{name}.{module}",
                hidden_size=config.hidden_size,
                num_streams=config.hc_mult,
                norm_eps=config.rms_norm_eps,
                eps=config.hc_eps,
                sinkhorn_rounds=config.hc_sinkhorn_iters,
            )

        self.mixer_connection = connection("hc_attn")
        self.mixer_norm = config.hparams.rms_norm(builder, f"{name}.input_layernorm")
        self.mixer = mixer
        self.mlp_connection = connection("hc_ffn")
        self.mlp_norm = config.hparams.rms_norm(builder, f"{name}.post_attention_layernorm")
        self.mlp = mlp

    def mix(self, ops: Ops, streams: Array, batch: ForwardBatch) -> None:
        x, y = self.mixer_connection.read(ops, streams)
        self.mixer(ops, self.mixer_norm(ops, x, out=x), batch, add_to=y)
        self.mixer_connection.write(ops, streams, y)

    def feed_forward(self, ops: Ops, streams: Array) -> None:
        x, y = self.mlp_connection.read(ops, streams)
        self.mlp(ops, self.mlp_norm(ops, x, out=x), add_to=y)
        self.mlp_connection.write(ops, streams, y)


class Processor(ClipNormalisation):
    patch_size: BoundedCount = 14
    merge_size: BoundedCount = 2
    min_image_tokens: BoundedCount = 16
    max_image_tokens: BoundedCount = 8000
    resample: Resampling = 3


class GlmVisionConfig(VisionConfig, kw_only=True):
    hidden_size: Count = 1024
    intermediate_size: Count = 4096
    patch_size: Count = 14
    temporal_patch_size: Count = 2
    out_hidden_size: Count = 1536
    projection_intermediate_size: Count = 10240
    attention_bias: bool = True
    rms_norm_eps: float = 1e-5
    swiglu_limit: Positive = 10.0
    rope_theta: Positive = 10000.0
    hidden_act: str = "silu"

    tensor_pattern: ClassVar[str] = r"model\.visual\..*"
    tiles_differ_in_size: ClassVar[bool] = True

    @classmethod
    def read(cls, files: ModelFiles, text_hidden_size: int) -> Self:
        processor = read_processor(files, Processor)
        check_allowed(files.image_settings(), {"do_resize": (True,), "patch_expand_factor": (1,)})
        stated = stated_vision_fields(files)
        stated |= without_nulls(msgspec.convert(stated.get("rope_parameters", {}), Json))
        derived = {
            "num_hidden_layers": stated.get("num_hidden_layers") or stated.get("depth", 24),
            "num_attention_heads": stated.get("num_attention_heads") or stated.get("num_heads", 16),
            "merge_size": stated.get("spatial_merge_size", 2),
            "max_tokens": processor.max_image_tokens,
        }
        config = msgspec.convert(stated | derived | processor.as_fields(), cls, strict=False)
        if config.hidden_act.lower() not in ("silu", "swish"):
            activation = short_repr(config.hidden_act)
            raise StartupError(f"the vision tower's {activation} is not implemented")
        if config.hidden_size % (4 * config.num_attention_heads):
            raise StartupError("the vision tower's heads must be a multiple of 4 wide")
        if config.out_hidden_size != text_hidden_size:
            raise StartupError("the vision tower's out_hidden_size differs from hidden_size")
        if (processor.patch_size, processor.merge_size) != (config.patch_size, config.merge_size):
            raise StartupError("the processor's patch_size or merge_size is not the vision tower's")
        return config

    @staticmethod
    def build_tiling(files: ModelFiles, tokenizer: TextCodec) -> Tiling:
        return CanvasTiling(files, tokenizer)

    def build(self, builder: ManifestBuilder, text_hidden_size: int) -> Tower:
        return GlmTower(builder, "model.visual", self)


class GlmTower:
    """An encoder with RoPE over rows and columns, and then a merger of each token's patches."""

    def __init__(self, builder: ManifestBuilder, name: str, config: GlmVisionConfig) -> None:
        self._config = config
        width = config.hidden_size
        outputs = config.out_hidden_size
        blocks = [f"{name}.blocks.{index}" for index in range(config.num_hidden_layers)]
        self.encoder = Encoder(builder, config, [self._block(builder, each) for each in blocks])
        patch = 3, config.temporal_patch_size, config.patch_size, config.patch_size
        self.patch_embedding = VisionLinear(
            builder, {f"{name}.patch_embed.proj": width}, patch, bias=True
        )
        self.norm = RmsNorm(builder, f"{name}.post_layernorm", width, config.rms_norm_eps)

        square = width, config.merge_size, config.merge_size
        merger = f"{name}.merger"
        inner = config.projection_intermediate_size
        self.downsample = VisionLinear(builder, {f"{name}.downsample": outputs}, square, bias=True)
        self.proj = VisionLinear(builder, {f"{merger}.proj": outputs}, outputs)
        self.proj_norm = LayerNorm(builder, f"{merger}.post_projection_norm", outputs, 1e-5)
        self.gate_up = self._gate_up(builder, merger, outputs, inner, bias=False)
        self.down = VisionLinear(builder, {f"{merger}.down_proj": outputs}, inner)
        self._merger_widths = math.prod(square), outputs, inner
        builder.workspace(merger, MAX_RUN_ROWS * 4 * sum(self._merger_widths))

    def encode(self, ops: Ops, patches: Patches) -> Sliced[Array]:
        config = self._config
        width = config.hidden_size
        x = ops.buffer((patches.num_patches, width))
        num_frames = config.temporal_patch_size
        yield from embed_patches(ops, patches, self.patch_embedding, out=x, num_frames=num_frames)
        angles = patches.rope_angles(config.rope_theta, width // config.num_attention_heads)
        yield from self.encoder(ops, patches, x, angles)

        squares = self.norm(ops, x, out=x).reshape(patches.num_tokens, -1, width)
        out = ops.buffer((patches.num_tokens, self.down.outputs))
        buffers = [ops.buffer((MAX_RUN_ROWS, each)) for each in self._merger_widths]
        row_work = work_per_row(self.downsample, self.proj, self.gate_up, self.down)
        for part, rows, work in patches.runs(patches.num_tokens, row_work):
            square, merged, hidden = (buffer[:rows] for buffer in buffers)
            # The downsampling convolution takes its inputs channel by channel.
            square.reshape(rows, width, -1)[:] = squares[part].swapaxes(1, 2)
            self.proj(ops, self.downsample(ops, square, out=out[part]), out=merged)
            ops.activate(self.proj_norm(ops, merged, out=merged), "gelu")
            self.down(ops, self.gate_up(ops, merged, out=hidden), out=out[part])
            yield work
        return out

    def _block(self, builder: ManifestBuilder, name: str) -> EncoderBlock:
        config = self._config
        width = config.hidden_size
        inner = config.intermediate_size
        head_dim = width // config.num_attention_heads
        bias = config.attention_bias
        qkv = {f"{name}.attn.qkv": 3 * width}
        if builder.checkpoint.holds(f"{name}.attn.q_proj"):
            # A quantiser splits the fused module, and may leave it beside the parts.
            qkv = {f"{name}.attn.{each}_proj": width for each in "qkv"}
            builder.skip(re.escape(name) + r"\.attn\.qkv\.(weight|bias)")
        return EncoderBlock(
            attention_norm=RmsNorm(builder, f"{name}.norm1", width, VISION_BLOCK_NORM_EPS),
            qkv_proj=VisionLinear(builder, qkv, width, bias=bias),
            qk_norms=[
                RmsNorm(builder, f"{name}.attn.{each}_norm", head_dim, config.rms_norm_eps)
                for each in "qk"
            ],
            o_proj=VisionLinear(builder, {f"{name}.attn.proj": width}, width, bias=bias),
            mlp_norm=RmsNorm(builder, f"{name}.norm2", width, VISION_BLOCK_NORM_EPS),
            up_proj=self._gate_up(builder, f"{name}.mlp", width, inner, bias=bias),
            down_proj=VisionLinear(builder, {f"{name}.mlp.down_proj": width}, inner, bias=bias),
        )

    def _gate_up(
        self, builder: ManifestBuilder, name: str, width: int, inner: int, *, bias: bool
    ) -> Linear:
        modules, spans = gate_up_modules(builder, name, inner, channels=range(inner))
        glu = Glu(limit=self._config.swiglu_limit)
        return VisionLinear(builder, modules, width, spans=spans, bias=bias, glu=glu)


class CanvasTiling:
    """The one tile is a black canvas with the image on it, scaled only to fit the token budget."""

    def __init__(self, files: ModelFiles, tokenizer: TextCodec) -> None:
        self._processor = read_processor(files, Processor)
        self._token_side = self._processor.patch_size * self._processor.merge_size  # in pixels
        self.token = special_token(files, "image_token_id", "<|image|>", tokenizer)
        start = special_token(files, "image_start_token_id", "<|begin_of_image|>", tokenizer)
        end = special_token(files, "image_end_token_id", "<|end_of_image|>", tokenizer)
        self.marker = "".join(map(tokenizer.piece, (start, self.token, end)))

    def expand(self, size: Size) -> list[int]:
        return [self.token] * math.prod(self._grid(size))

    def tiles(self, image: ResizableImage) -> list["Image"]:
        columns, rows = self._grid((image.width, image.height))
        width, height = columns * self._token_side, rows * self._token_side
        scale = min(width / image.width, height / image.height)
        if image.width * image.height >= self._processor.min_image_tokens * self._token_side**2:
            scale = min(1, scale)
        content = max(1, int(image.width * scale)), max(1, int(image.height * scale))
        return [image.resized(content, self._processor.resample).crop((0, 0, width, height))]

    def _grid(self, size: Size) -> Size:
        """Returns the canvas's size in tokens."""
        width, height = size
        fewest = self._processor.min_image_tokens
        most = self._processor.max_image_tokens

        def covering(across: int, down: int) -> Size:
            return -(-across // self._token_side), -(-down // self._token_side)

        def shrunk_to(new_height: int) -> Size:
            return covering(max(1, width * new_height // height), new_height)

        grid = covering(width, height)
        if math.prod(grid) < fewest:
            scale = math.sqrt(fewest * self._token_side**2 / (width * height))
            grid = covering(math.ceil(width * scale), math.ceil(height * scale))
        if math.prod(grid) <= most:
            return grid
        tallest = bisect.bisect(range(1, height + 1), most, key=lambda n: math.prod(shrunk_to(n)))
        return shrunk_to(tallest) if tallest else (1, 1)


ARCHITECTURES = [
    Architecture(
        "Glm5NextForCausalLM",
        "glm5_next_text",
        GlmConfig.read,
        may_nest=True,
        restated_fields={"linear_attn_config": LINEAR_ATTENTION_FIELDS},
    ),
    Architecture(
        "Glm5NextForConditionalGeneration",
        "glm5_next",
        GlmConfig.read,
        may_nest=True,
        vision=GlmVisionConfig,
        restated_fields={"linear_attn_config": LINEAR_ATTENTION_FIELDS},
    ),
]
