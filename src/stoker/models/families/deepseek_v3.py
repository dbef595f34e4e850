"""DeepSeek V3 and R1: multi-head latent attention (MLA), and experts that are routed in groups.

DeepSeek V3.2, GLM-4.7-Flash, GLM-5 and Kimi K2 all start from this.
"""

import math
from collections.abc import Mapping
from typing import ClassVar, Self

from stoker.layers.interface import FeedForward, Mixer
from stoker.layers.mixers.latent_attention import LatentAttention, Sparsity
from stoker.layers.mixers.latent_projection import LatentShape
from stoker.layers.mlp import Mlp
from stoker.layers.moe import Moe, MoeShape, Routing
from stoker.layers.rope import RotaryEmbedding
from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import Architecture
from stoker.models.decoder import DecoderConfig
from stoker.models.fields import (
    AllowedValues,
    Count,
    CountOrZero,
    Json,
    check_expert_groups,
    check_per_layer,
)
from stoker.models.model import DecoderLayer, Model
from stoker.models.mtp import Mtp, build_appended_mtp, skip_appended_layers

# For these fields, a null turns something off and does not ask for the default.
_MEANINGS_OF_NULL = {"q_lora_rank": 0, "norm_topk_prob": False, "rope_interleave": False}


class DeepseekV3Config(DecoderConfig, kw_only=True):
    max_position_embeddings: Count = 4096

    q_lora_rank: CountOrZero = 1536  # 0 if the queries have no latent of their own
    kv_lora_rank: Count = 512
    qk_nope_head_dim: Count = 128
    qk_rope_head_dim: Count = 64
    v_head_dim: Count = 128
    rope_interleave: bool = True
    attention_bias: bool = False

    first_k_dense_replace: CountOrZero = 3  # the layers before the first that has experts
    mlp_layer_types: tuple[str, ...] = ()
    moe_intermediate_size: Count = 2048
    n_routed_experts: Count = 256
    n_shared_experts: CountOrZero = 1
    num_experts_per_tok: Count = 8
    n_group: Count = 8
    topk_group: Count = 4
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 2.5

    allowed_values: ClassVar[AllowedValues] = {
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
        "moe_layer_freq": (1,),
        "mlp_bias": (False,),
        "llama_4_scaling": (),
    }
    field_aliases: ClassVar[Mapping[str, str]] = {"num_local_experts": "n_routed_experts"}

    @classmethod
    def read(cls, raw: Json) -> Self:
        nulls = [name for name in _MEANINGS_OF_NULL if name in raw and raw[name] is None]
        return super().read(raw | {name: _MEANINGS_OF_NULL[name] for name in nulls})

    def complete(self, raw: Json) -> None:
        self.head_dim = self.qk_rope_head_dim  # RoPE turns only this part of a head.
        super().complete(raw)
        num_layers = self.num_hidden_layers
        if not self.mlp_layer_types:
            self.mlp_layer_types = tuple(
                "dense" if index < self.first_k_dense_replace else "sparse"
                for index in range(num_layers)
            )
        check_per_layer("mlp_layer_types", self.mlp_layer_types, num_layers, ("dense", "sparse"))
        check_expert_groups(
            self.num_experts_per_tok,
            self.n_routed_experts,
            num_groups=self.n_group,
            top_groups=self.topk_group,
        )

    @property
    def softmax_scale(self) -> float:
        """RoPE's own amplitude reaches only the rotary part, so YaRN's goes in here, squared."""
        magnitude = 1.0
        if self.rope.rope_type != "default":
            magnitude += 0.1 * self.rope.mscale_all_dim * math.log(max(1.0, self.rope.factor))
        return magnitude**2 / math.sqrt(self.qk_nope_head_dim + self.qk_rope_head_dim)

    def sparsity(self, index: int) -> Sparsity | None:
        """Returns how a layer chooses its tokens, or None if it attends to all of them."""
        return None

    def build(self, builder: ManifestBuilder) -> Model:
        model = super().build(builder)
        skip_appended_layers(builder, model)
        return model

    def build_mtp(self, builder: ManifestBuilder, model: Model) -> Mtp | None:
        """The MTP layer is one more layer with experts, and is numbered as such."""
        rope = RotaryEmbedding(builder, self.rope)

        def build_layer(name: str) -> DecoderLayer:
            return self.build_layer(builder, name, self.num_hidden_layers, rope)

        return build_appended_mtp(builder, model, build_layer, ropes=[rope])

    def build_mixer(
        self, builder: ManifestBuilder, layer: str, index: int, rope: RotaryEmbedding
    ) -> Mixer:
        shape = LatentShape(
            hidden_size=self.hidden_size,
            num_heads=self.num_attention_heads,
            q_lora_rank=self.q_lora_rank,
            kv_lora_rank=self.kv_lora_rank,
            key_dim=self.qk_nope_head_dim,
            value_dim=self.v_head_dim,
            rotary_dim=self.qk_rope_head_dim,
        )
        return LatentAttention(
            builder,
            f"{layer}.self_attn",
            shape,
            rope,
            softmax_scale=self.softmax_scale,
            interleaved_rope=self.rope_interleave,
            bias=self.attention_bias,
            sparsity=self.sparsity(index),
        )

    def build_mlp(self, builder: ManifestBuilder, layer: str, index: int) -> FeedForward:
        if index < self.num_hidden_layers and self.mlp_layer_types[index] == "dense":
            return super().build_mlp(builder, layer, index)
        name = f"{layer}.mlp"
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
        shared = None
        if shared_size := self.n_shared_experts * self.moe_intermediate_size:
            shared = Mlp(builder, f"{name}.shared_experts", self.hidden_size, shared_size)
        return Moe(builder, name, shape, routing, shared_expert=shared)


ARCHITECTURES = [Architecture("DeepseekV3ForCausalLM", "deepseek_v3", DeepseekV3Config.read)]
