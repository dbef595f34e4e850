"""GLM-4.5 to 4.7: attention with partial RoPE, DeepSeek's experts, and its MTP layer."""

from collections.abc import Mapping
from typing import ClassVar

from stoker.layers.interface import FeedForward, Mixer
from stoker.layers.mixers.attention import Attention, QkNorm
from stoker.layers.mlp import Mlp
from stoker.layers.moe import Moe, MoeShape, Routing
from stoker.layers.rope import RotaryEmbedding
from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import PLAIN_TOKENIZER, Architecture
from stoker.models.decoder import DecoderConfig
from stoker.models.fields import AllowedValues, Count, CountOrZero, Json, check_expert_groups
from stoker.models.model import DecoderLayer, Model, PreNormLayer
from stoker.models.mtp import Mtp, build_appended_mtp, skip_appended_layers


class Glm4MoeConfig(DecoderConfig, kw_only=True):
    max_position_embeddings: Count = 131072
    rms_norm_eps: float = 1e-5
    num_key_value_heads: Count = 8
    attention_bias: bool = False  # on the queries, keys and values, but not on the output
    use_qk_norm: bool = False
    num_nextn_predict_layers: CountOrZero = 1

    first_k_dense_replace: CountOrZero = 1  # the number of layers before the first with experts
    n_routed_experts: Count = 128
    n_shared_experts: CountOrZero = 1
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 1408
    norm_topk_prob: bool = True
    routed_scaling_factor: float = 1.0
    n_group: Count = 1
    topk_group: Count = 1

    default_partial_rotary_factor: ClassVar[float | None] = 0.5
    allowed_values: ClassVar[AllowedValues] = {
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
    }
    field_aliases: ClassVar[Mapping[str, str]] = {
        "num_local_experts": "n_routed_experts",
        "num_mtp_layers": "num_nextn_predict_layers",
    }

    def complete(self, raw: Json) -> None:
        super().complete(raw)
        check_expert_groups(
            self.num_experts_per_tok,
            self.n_routed_experts,
            num_groups=self.n_group,
            top_groups=self.topk_group,
        )

    def build(self, builder: ManifestBuilder) -> Model:
        model = super().build(builder)
        skip_appended_layers(builder, model)
        return model

    def build_mtp(self, builder: ManifestBuilder, model: Model) -> Mtp | None:
        if not self.num_nextn_predict_layers:
            return None
        rope = RotaryEmbedding(builder, self.rope)

        def build_layer(name: str) -> DecoderLayer:
            mixer = self.build_mixer(builder, name, self.num_hidden_layers, rope)
            mlp = self._build_moe(builder, name)
            return PreNormLayer(builder, name, self.hparams, mixer=mixer, mlp=mlp)

        return build_appended_mtp(builder, model, build_layer, ropes=[rope])

    def build_mixer(
        self, builder: ManifestBuilder, layer: str, index: int, rope: RotaryEmbedding
    ) -> Mixer:
        return Attention(
            builder,
            f"{layer}.self_attn",
            self.attention_shape,
            rope,
            qkv_bias=self.attention_bias,
            qk_norm=QkNorm(self.rms_norm_eps) if self.use_qk_norm else None,
        )

    def build_mlp(self, builder: ManifestBuilder, layer: str, index: int) -> FeedForward:
        if index < self.first_k_dense_replace:
            return super().build_mlp(builder, layer, index)
        return self._build_moe(builder, layer)

    def _build_moe(self, builder: ManifestBuilder, layer: str) -> Moe:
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


ARCHITECTURES = [
    Architecture(
        "Glm4MoeForCausalLM",
        "glm4_moe",
        Glm4MoeConfig.read,
        default_tokenizer_class=PLAIN_TOKENIZER,
    )
]
