"""Laguna: windows, a number of heads for each layer, a softplus gate on attention, and experts."""

from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal

import msgspec

from stoker.contract.errors import StartupError
from stoker.layers.interface import FeedForward, Mixer
from stoker.layers.mixers.attention import Attention, GateProjection, QkNorm
from stoker.layers.mlp import Mlp
from stoker.layers.moe import Moe, MoeNames, MoeShape, Routing
from stoker.layers.rope import RotaryEmbedding
from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import Architecture
from stoker.models.fields import (
    AllowedValues,
    Count,
    CountOrZero,
    Json,
    check_per_layer,
    check_top_k,
)
from stoker.models.overrides import FULL_ATTENTION, rope_parameters, split_rope_by_layer_type
from stoker.models.windowed import SLIDING_ATTENTION, RopeByLayerTypeConfig

# transformers can save the first of these names, and the published checkpoints have the second.
MOE_NAMES = MoeNames(
    score_biases=("gate.e_score_correction_bias", "experts.e_score_correction_bias")
)
DEFAULT_ROPES: Mapping[str, Json] = {
    FULL_ATTENTION: {"rope_theta": 500000.0, "partial_rotary_factor": 0.5},
    SLIDING_ATTENTION: {"rope_theta": 10000.0},
}


class LagunaConfig(RopeByLayerTypeConfig, kw_only=True):
    max_position_embeddings: Count = 131072
    num_key_value_heads: Count = 8
    head_dim: Count = 128
    num_attention_heads_per_layer: tuple[Count, ...] = ()
    attention_bias: bool = False
    gating: bool | Literal["per-head", "per-element"] = True  # True is "per-head"

    mlp_layer_types: tuple[str, ...] = ()
    mlp_only_layers: tuple[int, ...] = (0,)  # with the next, an older way to say the same
    decoder_sparse_step: Count = 1
    num_experts: Count = 256
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: CountOrZero = 512
    norm_topk_prob: bool = True
    moe_routed_scaling_factor: float = 1.0
    moe_router_logit_softcapping: Annotated[float, msgspec.Meta(ge=0)] = 0.0

    default_partial_rotary_factor: ClassVar[float | None] = 1.0
    default_sliding_window: ClassVar[int | None] = 512
    allowed_values: ClassVar[AllowedValues] = {
        "moe_apply_router_weight_on_input": (False,),
        "swa_attention_sink_enabled": (False,),
        "swa_rope_parameters": (),
    }
    # transformers renames this part as it loads a checkpoint, and can save it that way.
    tensor_renames: ClassVar[Mapping[str, str]] = {".shared_experts.": ".shared_expert."}

    def complete(self, raw: Json) -> None:
        super().complete(raw)
        num_layers = self.num_hidden_layers
        heads = self.num_attention_heads_per_layer or (self.num_attention_heads,) * num_layers
        if len(heads) < num_layers or any(each % self.num_key_value_heads for each in heads):
            raise StartupError(
                "num_attention_heads_per_layer must give every layer a multiple of "
                "num_key_value_heads"
            )
        self.num_attention_heads_per_layer = heads
        lacks_rope = _states_rope(raw, FULL_ATTENTION) and not _states_rope(raw, SLIDING_ATTENTION)
        if self.sliding_window and lacks_rope:
            raise StartupError(f"rope_parameters must have settings for {SLIDING_ATTENTION}")

        if not self.mlp_layer_types:
            self.mlp_layer_types = tuple(
                "dense"
                if index in self.mlp_only_layers or (index + 1) % self.decoder_sparse_step
                else "sparse"
                for index in range(num_layers)
            )
        check_per_layer("mlp_layer_types", self.mlp_layer_types, num_layers, ("dense", "sparse"))
        check_top_k(self.num_experts_per_tok, self.num_experts)

    def slides_by_default(self, raw: Json, index: int) -> bool:
        return False

    def default_rope(self, raw: Json, layer_type: str) -> Json:
        """Settings that a file states replace these whole, so they may rotate the whole head."""
        return {} if _states_rope(raw, layer_type) else DEFAULT_ROPES[layer_type]

    def build_mixer(
        self, builder: ManifestBuilder, layer: str, index: int, rope: RotaryEmbedding
    ) -> Mixer:
        name = f"{layer}.self_attn"
        # With `gating` off, vLLM has no gate, and transformers has one for each column.
        gate = None
        if self.gating or builder.checkpoint.holds(f"{name}.g_proj"):
            gate = GateProjection("g_proj", "softplus", per_head=self.gating in (True, "per-head"))
        return Attention(
            builder,
            name,
            self.attention_shape._replace(num_heads=self.num_attention_heads_per_layer[index]),
            rope,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            qk_norm=QkNorm(self.rms_norm_eps),
            window=self.window(index),
            gate_projection=gate,
        )

    def build_mlp(self, builder: ManifestBuilder, layer: str, index: int) -> FeedForward:
        if self.mlp_layer_types[index] == "dense":
            return super().build_mlp(builder, layer, index)
        name = f"{layer}.mlp"
        shape = MoeShape(
            hidden_size=self.hidden_size,
            intermediate_size=self.moe_intermediate_size,
            num_experts=self.num_experts,
            top_k=self.num_experts_per_tok,
        )
        routing = Routing(
            renormalise=self.norm_topk_prob,
            sigmoid=True,
            scale=self.moe_routed_scaling_factor,
            soft_cap=self.moe_router_logit_softcapping,
        )
        shared = None
        if shared_size := self.shared_expert_intermediate_size:
            shared = Mlp(builder, f"{name}.shared_expert", self.hidden_size, shared_size)
        return Moe(builder, name, shape, routing, names=MOE_NAMES, shared_expert=shared)


def _states_rope(raw: Json, layer_type: str) -> bool:
    """Returns whether the file has settings of its own for this type of layer."""
    untyped, by_type = split_rope_by_layer_type(raw)
    if layer_type in by_type:
        return True
    return layer_type == FULL_ATTENTION and "rope_theta" in rope_parameters(untyped)


ARCHITECTURES = [Architecture("LagunaForCausalLM", "laguna", LagunaConfig.read)]
