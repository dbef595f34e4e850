"""MiniMax-M2: queries and keys are normed over all heads at once, and every layer has experts."""

from collections.abc import Mapping
from typing import ClassVar

from stoker.layers.interface import FeedForward, Mixer
from stoker.layers.mixers.attention import Attention, QkNorm
from stoker.layers.mlp import NUMBERED_PROJECTIONS
from stoker.layers.moe import Moe, MoeNames, MoeShape, Routing
from stoker.layers.rope import RopeConfig, RotaryEmbedding
from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import PLAIN_TOKENIZER, Architecture
from stoker.models.decoder import DecoderConfig
from stoker.models.fields import (
    AllowedValues,
    Count,
    CountOrZero,
    Json,
    check_per_layer,
    check_top_k,
)
from stoker.models.model import Model
from stoker.models.overrides import rope_parameters

MOE_NAMES = MoeNames(projections=NUMBERED_PROJECTIONS, score_biases=("e_score_correction_bias",))
SOFTMAX_ATTENTION = 1  # in `attn_type_list`, where 0 is the linear attention of MiniMax-M1


class MiniMaxM2Config(DecoderConfig, kw_only=True):
    max_position_embeddings: Count = 196608
    num_key_value_heads: Count = 8
    head_dim: Count = 128
    rotary_dim: Count | None = None  # the published configs' way to say `partial_rotary_factor`
    attn_type_list: tuple[int, ...] = ()
    num_local_experts: Count = 256
    num_experts_per_tok: Count = 8
    num_mtp_modules: CountOrZero = 0

    default_rope_theta: ClassVar[float] = 5e6
    default_partial_rotary_factor: ClassVar[float | None] = 1.0
    allowed_values: ClassVar[AllowedValues] = {
        "scoring_func": ("sigmoid",),
        "use_routing_bias": (True,),
        "use_qk_norm": (True,),
        "qk_norm_type": ("per_layer",),
    }
    field_aliases: ClassVar[Mapping[str, str]] = {"num_experts": "num_local_experts"}
    # transformers renames this part as it loads a checkpoint, and can save it that way.
    tensor_renames: ClassVar[Mapping[str, str]] = {".mlp.": ".block_sparse_moe."}

    def complete(self, raw: Json) -> None:
        super().complete(raw)
        check_top_k(self.num_experts_per_tok, self.num_local_experts)
        if kinds := self.attn_type_list:
            check_per_layer("attn_type_list", kinds, self.num_hidden_layers, [SOFTMAX_ATTENTION])

    def read_rope(self, raw: Json) -> RopeConfig:
        rope = super().read_rope(raw)
        if self.rotary_dim is None or "partial_rotary_factor" in rope_parameters(raw):
            return rope
        return super().read_rope(raw | {"partial_rotary_factor": self.rotary_dim / self.head_dim})

    def build(self, builder: ManifestBuilder) -> Model:
        # The configs count MTP layers after the last, which neither transformers nor vLLM runs.
        for extra in range(self.num_mtp_modules):
            builder.skip(rf"model\.layers\.{self.num_hidden_layers + extra}\..*")
        return super().build(builder)

    def build_mixer(
        self, builder: ManifestBuilder, layer: str, index: int, rope: RotaryEmbedding
    ) -> Mixer:
        qk_norm = QkNorm(self.rms_norm_eps, over="all_heads")
        return Attention(builder, f"{layer}.self_attn", self.attention_shape, rope, qk_norm=qk_norm)

    def build_mlp(self, builder: ManifestBuilder, layer: str, index: int) -> FeedForward:
        shape = MoeShape(
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            num_experts=self.num_local_experts,
            top_k=self.num_experts_per_tok,
        )
        routing = Routing(renormalise=True, sigmoid=True)
        return Moe(builder, f"{layer}.block_sparse_moe", shape, routing, names=MOE_NAMES)


ARCHITECTURES = [
    Architecture(
        "MiniMaxM2ForCausalLM",
        "minimax_m2",
        MiniMaxM2Config.read,
        tokenizer_class=PLAIN_TOKENIZER,
    )
]
