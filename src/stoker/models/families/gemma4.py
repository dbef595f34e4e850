"""Gemma 4: sandwich norms, and windowed layers between full ones that have wider heads.

The MoE model runs experts beside each dense MLP. The E models have per-layer embeddings, and their
later layers read the keys and values of earlier ones.
"""

from collections.abc import Callable, Sequence
from typing import ClassVar

import msgspec

from stoker.contract.errors import StartupError, short_repr
from stoker.layers.interface import FeedForward, ForwardBatch
from stoker.layers.linear import split_columns
from stoker.layers.mixers.attention import Attention, AttentionShape, QkNorm, Values
from stoker.layers.mlp import Mlp
from stoker.layers.moe import Moe, MoeNames, MoeShape, Routing
from stoker.layers.per_layer_embedding import PerLayerEmbedding, PerLayerInput, PerLayerShape
from stoker.layers.rope import RotaryEmbedding
from stoker.manifest.builder import ManifestBuilder
from stoker.manifest.handles import Handle
from stoker.manifest.records import CacheSpec
from stoker.models.config import Architecture
from stoker.models.fields import (
    GELU_TANH_NAMES,
    AllowedValues,
    Count,
    CountOrZero,
    Json,
    Positive,
    check_per_layer,
)
from stoker.models.model import DecoderLayer, Hyperparameters, Model
from stoker.models.overrides import FULL_ATTENTION, split_rope_by_layer_type
from stoker.models.post_norm import SandwichNormLayer
from stoker.models.vision.gemma4_tower import Gemma4VisionConfig
from stoker.models.windowed import LAYER_TYPES, SLIDING_ATTENTION, RopeByLayerTypeConfig
from stoker.ops.interface import Array, Glu, Ops

GEGLU = Glu("gelu_tanh")
FULL_LAYER_INTERVAL = 6  # for a file without `layer_types`
FULL_LAYER_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}


class LayerOverrides(msgspec.Struct, forbid_unknown_fields=True):
    """An entry of `per_layer_config`, in which transformers now saves the full layers' heads."""

    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class Gemma4Config(RopeByLayerTypeConfig, kw_only=True):
    vocab_size: Count = 262144
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: Count = 30
    num_attention_heads: Count = 8
    max_position_embeddings: Count = 131072
    tie_word_embeddings: bool = True
    pad_token_id: int = 0
    final_logit_softcapping: Positive | None = None
    use_bidirectional_attention: str | None = None

    attention_bias: bool = False
    num_key_value_heads: Count = 4  # This and `head_dim` are those of the sliding layers.
    head_dim: Count = 256
    num_global_key_value_heads: Count | None = None  # It counts only with `attention_k_eq_v`.
    global_head_dim: Count = 512
    per_layer_config: dict[str, LayerOverrides] = msgspec.field(default_factory=dict)
    attention_k_eq_v: bool = False  # The full layers take their values from their keys.

    num_kv_shared_layers: CountOrZero = 0  # These are the last layers.
    use_double_wide_mlp: bool = False  # in those layers
    hidden_size_per_layer_input: CountOrZero = 256
    vocab_size_per_layer_input: CountOrZero = 262144

    enable_moe_block: bool = False
    num_experts: CountOrZero = 0
    top_k_experts: CountOrZero = 0
    moe_intermediate_size: CountOrZero = 0

    default_sliding_window: ClassVar[int | None] = 512
    hidden_acts: ClassVar[tuple[str, ...]] = GELU_TANH_NAMES
    allowed_values: ClassVar[AllowedValues] = {
        "hidden_activation": GELU_TANH_NAMES,
        "use_bidirectional_attention": ("vision",),
    }

    def complete(self, raw: Json) -> None:
        self._complete_layer_types()
        if "per_layer_config" in raw:
            self._read_heads_by_layer()
        elif not self.attention_k_eq_v:
            self.num_global_key_value_heads = None
        super().complete(raw)
        if self.num_attention_heads % self.shape_of(FULL_ATTENTION).num_kv_heads:
            raise StartupError(
                "num_attention_heads must be a multiple of num_global_key_value_heads"
            )
        self._check_sharing()
        if self.enable_moe_block:
            self._check_experts()
        if self.hidden_size_per_layer_input:
            self._check_per_layer_table()

    def default_rope(self, raw: Json, layer_type: str) -> Json:
        """As in transformers, settings that are stated for the full layers replace all of these."""
        _, stated = split_rope_by_layer_type(raw)
        return FULL_LAYER_ROPE if layer_type == FULL_ATTENTION and layer_type not in stated else {}

    def rope_head_dim(self, layer_type: str) -> int:
        return self.shape_of(layer_type).head_dim

    def shape_of(self, layer_type: str) -> AttentionShape:
        if layer_type == SLIDING_ATTENTION:
            return self.attention_shape
        return self.attention_shape._replace(
            num_kv_heads=self.num_global_key_value_heads or self.num_key_value_heads,
            head_dim=self.global_head_dim,
        )

    @property
    def images_see_ahead(self) -> bool:
        """They do so only in the sliding layers."""
        return bool(self.vision and self.use_bidirectional_attention)

    @property
    def first_sharing_layer(self) -> int:
        return self.num_hidden_layers - self.num_kv_shared_layers

    @property
    def stage_starts(self) -> Sequence[int]:
        """A sharing layer reads the cache of the last layer of its type that has one."""
        first = self.first_sharing_layer
        owners = {kind: index for index, kind in enumerate(self.layer_types[:first])}
        shared = [owners[kind] for kind in self.layer_types[first : self.num_hidden_layers]]
        return range(min(shared) + 1 if shared else self.num_hidden_layers)

    @property
    def per_layer_shape(self) -> PerLayerShape:
        return PerLayerShape(
            hidden_size=self.hidden_size,
            num_layers=self.num_hidden_layers,
            width=self.hidden_size_per_layer_input,
            vocab_size=self.vocab_size_per_layer_input,
            norm_eps=self.rms_norm_eps,
        )

    @property
    def hparams(self) -> Hyperparameters:
        return super().hparams._replace(
            embedding_scale=self.hidden_size**0.5,
            logits_soft_cap=self.final_logit_softcapping,
        )

    def build(self, builder: ManifestBuilder) -> Model:
        builder.skip(r"model\.(audio_tower|embed_audio)\..*")
        ropes = self.build_ropes(builder)
        latest_caches: dict[str, Handle[CacheSpec]] = {}  # by layer type

        def build_layer(name: str, index: int) -> DecoderLayer:
            layer_type = self.layer_types[index]
            shared = latest_caches[layer_type] if index >= self.first_sharing_layer else None
            attention = self.build_attention(builder, name, index, ropes[index], shared)
            latest_caches[layer_type] = attention.cache
            return Gemma4Layer(builder, name, index, self, attention)

        return Gemma4Model(builder, self, build_layer, ropes=list(dict.fromkeys(ropes)))

    def build_attention(
        self,
        builder: ManifestBuilder,
        layer: str,
        index: int,
        rope: RotaryEmbedding,
        shared_cache: Handle[CacheSpec] | None,
    ) -> Attention:
        is_sliding = self.is_sliding(index)
        from_keys = self.attention_k_eq_v and not is_sliding
        return Attention(
            builder,
            f"{layer}.self_attn",
            self.shape_of(self.layer_types[index]),
            rope,
            softmax_scale=1.0,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            qk_norm=QkNorm(self.rms_norm_eps),
            values=Values(from_keys=from_keys, norm_eps=self.rms_norm_eps),
            window=self.window(index),
            look_ahead=self.images_see_ahead and is_sliding,
            shared_cache=shared_cache,
        )

    def build_mlp(self, builder: ManifestBuilder, layer: str, index: int) -> FeedForward:
        is_double = self.use_double_wide_mlp and index >= self.first_sharing_layer
        width = 2 * self.intermediate_size if is_double else self.intermediate_size
        return Mlp(builder, f"{layer}.mlp", self.hidden_size, width, glu=GEGLU)

    def _complete_layer_types(self) -> None:
        """As in transformers, the last layer is a full one whatever the file says."""
        types = self.layer_types or tuple(
            SLIDING_ATTENTION if number % FULL_LAYER_INTERVAL else FULL_ATTENTION
            for number in range(1, self.num_hidden_layers + 1)
        )
        check_per_layer("layer_types", types, self.num_hidden_layers, LAYER_TYPES)
        self.layer_types = (*types[:-1], FULL_ATTENTION)

    def _read_heads_by_layer(self) -> None:
        """Turns `per_layer_config` into the fields that it replaces."""
        by_index = {}
        for key, overrides in self.per_layer_config.items():
            if not key.isdecimal():
                raise StartupError(f"per_layer_config has {short_repr(key)}, which is no layer")
            by_index[int(key)] = overrides
        usual = self.head_dim, self.num_key_value_heads
        heads_by_type: dict[str, tuple[int, int]] = {}
        for index, layer_type in enumerate(self.layer_types[: self.num_hidden_layers]):
            stated = by_index.get(index, LayerOverrides())
            heads = stated.head_dim or usual[0], stated.num_key_value_heads or usual[1]
            if heads_by_type.setdefault(layer_type, heads) != heads:
                raise StartupError(
                    "per_layer_config with different heads in layers of one type is not implemented"
                )
        self.head_dim, self.num_key_value_heads = heads_by_type.get(SLIDING_ATTENTION, usual)
        full_heads = heads_by_type.get(FULL_ATTENTION, usual)
        self.global_head_dim, self.num_global_key_value_heads = full_heads

    def _check_sharing(self) -> None:
        types = self.layer_types[: self.num_hidden_layers]
        if set(types[: max(0, self.first_sharing_layer)]) != set(types):
            raise StartupError(
                f"num_kv_shared_layers {self.num_kv_shared_layers} leaves a type of layer without "
                "keys and values of its own"
            )

    def _check_experts(self) -> None:
        if not self.moe_intermediate_size or not 0 < self.top_k_experts <= self.num_experts:
            raise StartupError(
                "enable_moe_block needs moe_intermediate_size, and top_k_experts from 1 to "
                "num_experts"
            )

    def _check_per_layer_table(self) -> None:
        if self.vocab_size_per_layer_input < self.vocab_size:
            raise StartupError("a vocab_size_per_layer_input below vocab_size is not implemented")
        if not 0 <= self.pad_token_id < self.vocab_size:
            raise StartupError(f"pad_token_id {self.pad_token_id} is outside the vocabulary")


class Gemma4Model(Model):
    """In an E model, each row of the hidden states goes on with the inputs of all layers."""

    def __init__(
        self,
        builder: ManifestBuilder,
        config: Gemma4Config,
        build_layer: Callable[[str, int], DecoderLayer],
        *,
        ropes: Sequence[RotaryEmbedding],
    ) -> None:
        super().__init__(
            builder,
            config.hparams,
            build_layer,
            ropes=ropes,
            stage_starts=config.stage_starts,
            carried_width=config.per_layer_shape.total_width,
        )
        self.per_layer: PerLayerEmbedding | None = None  # Only the first stage has it.
        if config.hidden_size_per_layer_input:
            is_first_stage = builder.sharding.stage == 0
            image_token = config.pad_token_id if config.vision else None
            with builder.held_here(is_first_stage):
                declared = PerLayerEmbedding(
                    builder, self.root, config.per_layer_shape, image_token
                )
            self.per_layer = declared if is_first_stage else None

    def embed(self, ops: Ops, tokens: Array) -> None:
        super().embed(ops, tokens)
        if self.per_layer:
            _, inputs = split_columns(self.hidden.rows(len(tokens)), self.hparams.hidden_size)
            self.per_layer.look_up(ops, tokens, out=inputs)

    def replace_embeddings(self, first_row: int, features: Array) -> None:
        """An image's rows keep the per-layer inputs that `embed` gave them."""
        num_rows, width = features.shape
        self.hidden.rows(first_row + num_rows)[first_row:, :width] = features

    def forward(self, ops: Ops, x: Array, batch: ForwardBatch) -> None:
        if self.per_layer:
            embeddings, inputs = split_columns(x, self.hparams.hidden_size)
            self.per_layer.add_projection(ops, embeddings, add_to=inputs)
        super().forward(ops, x, batch)


class Gemma4Layer(SandwichNormLayer):
    """It ends by adding any per-layer input, and by multiplying its whole output by a scalar."""

    def __init__(
        self,
        builder: ManifestBuilder,
        name: str,
        index: int,
        config: Gemma4Config,
        attention: Attention,
    ) -> None:
        mlp = config.build_mlp(builder, name, index)
        super().__init__(builder, name, config.hparams, mixer=attention, mlp=mlp)
        self._hidden_size = config.hidden_size
        self.experts = ParallelExperts(builder, name, config) if config.enable_moe_block else None
        self.per_layer_input = None
        if config.hidden_size_per_layer_input:
            self.per_layer_input = PerLayerInput(builder, name, index, config.per_layer_shape)
        self.scalar = builder.tensor({f"{name}.layer_scalar": (1,)})

    def mix(self, ops: Ops, x: Array, batch: ForwardBatch) -> None:
        super().mix(ops, x[:, : self._hidden_size], batch)

    def feed_forward(self, ops: Ops, x: Array) -> None:
        x, per_layer_inputs = split_columns(x, self._hidden_size)
        y = self.zeros(ops, len(x))
        self.mlp(ops, self.mlp_norm(ops, x), add_to=y)
        if self.experts:
            self.experts(ops, x, dense_output=y)
        ops.add(x, self.post_mlp_norm(ops, y, out=y))
        if self.per_layer_input:
            self.per_layer_input(ops, x, per_layer_inputs)
        ops.rescale(x, self.scalar.value)


class ParallelExperts:
    """Turns the dense MLP's output y into norm(y) + norm(experts(norm(x)))."""

    def __init__(self, builder: ManifestBuilder, layer: str, config: Gemma4Config) -> None:
        hparams = config.hparams
        hidden_size = config.hidden_size
        self.dense_norm = hparams.rms_norm(builder, f"{layer}.post_feedforward_layernorm_1")
        self.input_norm = hparams.rms_norm(
            builder, f"{layer}.pre_feedforward_layernorm_2", "normed"
        )
        self.output_norm = hparams.rms_norm(builder, f"{layer}.post_feedforward_layernorm_2")
        shape = MoeShape(
            hidden_size=hidden_size,
            intermediate_size=config.moe_intermediate_size,
            num_experts=config.num_experts,
            top_k=config.top_k_experts,
        )
        names = MoeNames(routers=("router.proj",), expert_scales="router.per_expert_scale")
        self.moe = Moe(builder, layer, shape, Routing(renormalise=True), names=names, glu=GEGLU)
        self._output = builder.scratch("experts' output", hidden_size)

        # The router reads the hidden states through a norm of its own.
        self._eps = config.rms_norm_eps
        self._router_weight = builder.tensor({f"{layer}.router.scale": (hidden_size,)})
        self._router_scale = builder.constant("router scale", [hidden_size**-0.5])
        self._router_input = builder.scratch("router input", hidden_size)

    def __call__(self, ops: Ops, x: Array, *, dense_output: Array) -> None:
        router_input = self._router_input.rows(len(x))
        ops.rms_norm(router_input, x, self._router_weight.value, self._eps)
        ops.rescale(router_input, self._router_scale.value)
        y = self._output.rows(len(x))
        ops.clear(y)
        self.moe(ops, self.input_norm(ops, x), add_to=y, router_input=router_input)
        self.dense_norm(ops, dense_output, out=dense_output)
        ops.add(dense_output, self.output_norm(ops, y, out=y))


ARCHITECTURES = [
    Architecture("Gemma4ForCausalLM", "gemma4_text", Gemma4Config.read, may_nest=True),
    Architecture(
        "Gemma4ForConditionalGeneration",
        "gemma4",
        Gemma4Config.read,
        may_nest=True,
        vision=Gemma4VisionConfig,
    ),
]
