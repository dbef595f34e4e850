"""Granite 3 MoE: a decoder with experts in every layer, and a multiplier at each of four places."""

from collections.abc import Mapping
from typing import ClassVar

from stoker.layers.interface import FeedForward, Mixer
from stoker.layers.mixers.attention import Attention
from stoker.layers.moe import USUAL_NAMES, Moe, MoeNames, MoeShape, Routing
from stoker.layers.rope import RotaryEmbedding
from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import PLAIN_TOKENIZER, Architecture
from stoker.models.decoder import DecoderConfig
from stoker.models.fields import AllowedValues, CountOrZero, Json, Positive, check_top_k
from stoker.models.model import Hyperparameters

# The published checkpoints have older names than those that transformers now saves.
MOE_NAMES = MoeNames(
    routers=("router.layer", "router", "gate"),
    stacks=(("input_linear.weight", "output_linear.weight"), *USUAL_NAMES.stacks),
)


class GraniteBaseConfig(DecoderConfig, kw_only=True):
    """The multipliers and the attention that all Granite models share."""

    attention_bias: bool = False
    embedding_multiplier: float = 1.0
    attention_multiplier: float = 1.0  # in place of head_dim ** -0.5
    residual_multiplier: float = 1.0
    logits_scaling: Positive = 1.0  # the logits are divided by this

    allowed_values: ClassVar[AllowedValues] = {"layer_rope_theta": ()}

    @property
    def hparams(self) -> Hyperparameters:
        return super().hparams._replace(
            embedding_scale=self.embedding_multiplier,
            residual_scale=self.residual_multiplier,
            logits_scale=1 / self.logits_scaling,
        )

    def build_mixer(
        self, builder: ManifestBuilder, layer: str, index: int, rope: RotaryEmbedding
    ) -> Mixer:
        return Attention(
            builder,
            f"{layer}.self_attn",
            self.attention_shape,
            rope,
            softmax_scale=self.attention_multiplier,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
        )


class GraniteMoeConfig(GraniteBaseConfig, kw_only=True):
    num_experts: CountOrZero = 8
    num_experts_per_tok: CountOrZero = 2  # Granite 4's dense models state 0 for both.

    field_aliases: ClassVar[Mapping[str, str]] = {"num_local_experts": "num_experts"}

    def complete(self, raw: Json) -> None:
        super().complete(raw)
        check_top_k(self.num_experts_per_tok, self.num_experts)

    def build_mlp(self, builder: ManifestBuilder, layer: str, index: int) -> FeedForward:
        if not self.num_experts:
            return super().build_mlp(builder, layer, index)
        name = f"{layer}.block_sparse_moe"
        shape = MoeShape(
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            num_experts=self.num_experts,
            top_k=self.num_experts_per_tok,
        )
        return Moe(builder, name, shape, Routing(renormalise=True), names=MOE_NAMES)


ARCHITECTURES = [
    Architecture(
        "GraniteMoeForCausalLM",
        "granitemoe",
        GraniteMoeConfig.read,
        tokenizer_class=PLAIN_TOKENIZER,
    )
]
