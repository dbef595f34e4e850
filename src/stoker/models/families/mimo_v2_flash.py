"""MiMo-V2-Flash: mostly short windows with sinks, values narrower than keys, and experts."""

from collections.abc import Mapping
from typing import ClassVar, Literal, Self

from stoker.contract.errors import StartupError
from stoker.layers.interface import FeedForward, Mixer
from stoker.layers.mixers.attention import Attention, Values
from stoker.layers.mlp import Mlp
from stoker.layers.moe import Moe, MoeShape, Routing
from stoker.layers.rope import RotaryEmbedding
from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import PLAIN_TOKENIZER, Architecture
from stoker.models.decoder import DERIVED
from stoker.models.fields import (
    AllowedValues,
    Count,
    Json,
    check_expert_groups,
    check_per_layer,
    read_field,
)
from stoker.models.model import Model, PreNormLayer
from stoker.models.mtp import Mtp, MtpNames
from stoker.models.windowed import SLIDING_ATTENTION, RopeByLayerTypeConfig

MTP_LAYER = "model.mtp.layers.0"  # Checkpoints have three. As in vLLM, only the first drafts.
MLP_TYPES = "dense", "sparse"


class MiMoV2FlashConfig(RopeByLayerTypeConfig, kw_only=True):
    """The published config spells several fields in its own way. transformers' spellings win."""

    max_position_embeddings: Count = 131072
    rms_norm_eps: float = 1e-5
    num_key_value_heads: Count = 4
    head_dim: Count = 192
    v_head_dim: Count = 128
    attention_bias: bool = False  # on the queries, keys and values, but not on the output
    attention_value_scale: float = 0.707

    hybrid_layer_pattern: tuple[Literal[0, 1], ...] = ()  # 1 for a layer with a window
    swa_num_attention_heads: Count = DERIVED  # as in the full layers, like the next two
    swa_head_dim: Count = DERIVED
    swa_v_head_dim: Count = DERIVED
    swa_num_key_value_heads: Count = DERIVED  # twice as many as in the full layers
    swa_rope_theta: float = 10000.0
    add_swa_attention_sink_bias: bool = True
    add_full_attention_sink_bias: bool = False

    mlp_layer_types: tuple[str, ...] = ()
    moe_layer_freq: tuple[Literal[0, 1], ...] = ()  # 1 for a layer with experts
    n_routed_experts: Count = 256
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 2048
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0
    n_group: Count = 1
    topk_group: Count = 1

    default_rope_theta: ClassVar[float] = 5e6
    default_partial_rotary_factor: ClassVar[float | None] = 0.334
    default_sliding_window: ClassVar[int | None] = 129
    allowed_values: ClassVar[AllowedValues] = {
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
        "n_shared_experts": (0,),
    }
    field_aliases: ClassVar[Mapping[str, str]] = {"num_local_experts": "n_routed_experts"}
    tensor_renames: ClassVar[Mapping[str, str]] = {
        ".self_attn.sinks": ".self_attn.attention_sink_bias",  # transformers can save the former
        ".pre_mlp_layernorm.": ".post_attention_layernorm.",  # in the MTP layers
    }

    @classmethod
    def read(cls, raw: Json) -> Self:
        fields = {"rms_norm_eps": raw.get("layernorm_epsilon")} | raw
        if "attention_value_scale" in raw and raw["attention_value_scale"] is None:
            fields["attention_value_scale"] = 1.0
        return super().read(fields)

    def complete(self, raw: Json) -> None:
        num_layers = self.num_hidden_layers
        self.swa_num_attention_heads = self.swa_num_attention_heads or self.num_attention_heads
        self.swa_num_key_value_heads = self.swa_num_key_value_heads or 2 * self.num_key_value_heads
        self.swa_head_dim = self.swa_head_dim or self.head_dim
        self.swa_v_head_dim = self.swa_v_head_dim or self.v_head_dim
        if self.hybrid_layer_pattern and not self.layer_types:
            check_per_layer("hybrid_layer_pattern", self.hybrid_layer_pattern, num_layers, (0, 1))
        super().complete(raw)
        if self.sliding_window and self.swa_num_attention_heads % self.swa_num_key_value_heads:
            raise StartupError("the attention heads must be a multiple of swa_num_key_value_heads")

        if not self.mlp_layer_types:
            has_experts = self.moe_layer_freq or [0] + [1] * (num_layers - 1)
            self.mlp_layer_types = tuple(MLP_TYPES[each] for each in has_experts)
        check_per_layer("mlp_layer_types", self.mlp_layer_types, num_layers, MLP_TYPES)
        check_expert_groups(
            self.num_experts_per_tok,
            self.n_routed_experts,
            num_groups=self.n_group,
            top_groups=self.topk_group,
        )

    def read_sliding_window(self, raw: Json) -> int | None:
        """`sliding_window_size` leaves out a row's own token, as in transformers and SGLang."""
        if size := read_field(raw, "sliding_window_size", Count | None):
            return int(size) + 1
        return super().read_sliding_window(raw)

    def slides_by_default(self, raw: Json, index: int) -> bool:
        if self.hybrid_layer_pattern:
            return self.hybrid_layer_pattern[index] == 1
        return index > 0 and index % 6 != 5

    def default_rope(self, raw: Json, layer_type: str) -> Json:
        return {"rope_theta": self.swa_rope_theta} if layer_type == SLIDING_ATTENTION else {}

    def rope_head_dim(self, layer_type: str) -> int:
        return self.swa_head_dim if layer_type == SLIDING_ATTENTION else self.head_dim

    def build(self, builder: ManifestBuilder) -> Model:
        builder.skip(r"model\.mtp\..*")
        return super().build(builder)

    def build_mtp(self, builder: ManifestBuilder, model: Model) -> Mtp | None:
        """It is a layer with the window and a dense MLP."""
        if not builder.checkpoint.holds(f"{MTP_LAYER}.eh_proj"):
            return None
        names = MtpNames(
            embedding_norm=f"{MTP_LAYER}.enorm",
            hidden_norm=f"{MTP_LAYER}.hnorm",
            projection=f"{MTP_LAYER}.eh_proj",
            output_norm=f"{MTP_LAYER}.final_layernorm",
        )
        rope = RotaryEmbedding(builder, self.ropes[SLIDING_ATTENTION])
        windows = map(self.window, range(self.num_hidden_layers))
        window = next(filter(None, windows), None)
        mixer = self._build_attention(builder, MTP_LAYER, rope, is_sliding=True, window=window)
        mlp = Mlp(builder, f"{MTP_LAYER}.mlp", self.hidden_size, self.intermediate_size)
        layer = PreNormLayer(builder, MTP_LAYER, self.hparams, mixer=mixer, mlp=mlp)
        return Mtp(builder, model, names, layer, ropes=[rope])

    def build_mixer(
        self, builder: ManifestBuilder, layer: str, index: int, rope: RotaryEmbedding
    ) -> Mixer:
        return self._build_attention(
            builder, layer, rope, is_sliding=self.is_sliding(index), window=self.window(index)
        )

    def build_mlp(self, builder: ManifestBuilder, layer: str, index: int) -> FeedForward:
        if self.mlp_layer_types[index] == "dense":
            return super().build_mlp(builder, layer, index)
        shape = MoeShape(
            hidden_size=self.hidden_size,
            intermediate_size=self.moe_intermediate_size,
            num_experts=self.n_routed_experts,
            top_k=self.num_experts_per_tok,
        )
        routing = Routing(
            renormalise=self.norm_topk_prob,
            sigmoid=True,
            scale=self.routed_scaling_factor,
            num_groups=self.n_group,
            top_groups=self.topk_group,
        )
        return Moe(builder, f"{layer}.mlp", shape, routing)

    def _build_attention(
        self,
        builder: ManifestBuilder,
        layer: str,
        rope: RotaryEmbedding,
        *,
        is_sliding: bool,
        window: int | None,
    ) -> Attention:
        shape = self.attention_shape._replace(value_dim=self.v_head_dim)
        has_sinks = self.add_full_attention_sink_bias
        if is_sliding:
            shape = shape._replace(
                num_heads=self.swa_num_attention_heads,
                num_kv_heads=self.swa_num_key_value_heads,
                head_dim=self.swa_head_dim,
                value_dim=self.swa_v_head_dim,
            )
            has_sinks = self.add_swa_attention_sink_bias
        return Attention(
            builder,
            f"{layer}.self_attn",
            shape,
            rope,
            qkv_bias=self.attention_bias,
            values=Values(scale=self.attention_value_scale),
            window=window,
            sinks="attention_sink_bias" if has_sinks else "",
        )


ARCHITECTURES = [
    Architecture(
        "MiMoV2FlashForCausalLM",
        "mimo_v2_flash",
        MiMoV2FlashConfig.read,
        default_tokenizer_class=PLAIN_TOKENIZER,
    )
]
