"""Qwen3-Next: Gated DeltaNet layers with a gated attention layer after every few, and experts.

Its RMS norms multiply by one plus the stored weight. Its checkpoints may ship an MTP layer.
"""

from collections.abc import Mapping
from typing import ClassVar

from stoker.contract.errors import StartupError
from stoker.layers.interface import FeedForward, Mixer
from stoker.layers.mixers.attention import Attention, Indexer, QkNorm
from stoker.layers.mixers.delta_rule import DeltaShape, GatedDeltaNet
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
    check_per_layer,
    check_top_k,
)
from stoker.models.model import Hyperparameters, Model, PreNormLayer
from stoker.models.mtp import Mtp, MtpNames, MtpNetwork

RECURRENT = "linear_attention"
ATTENTION = "full_attention"

MTP_NAMES = MtpNames(
    embedding_norm="mtp.pre_fc_norm_embedding",
    hidden_norm="mtp.pre_fc_norm_hidden",
    projection="mtp.fc",
    output_norm="mtp.norm",
)


class DenseHybridConfig(DecoderConfig, kw_only=True):
    """The family's mixers, norms and MTP layer, with a plain MLP in every layer."""

    max_position_embeddings: Count = 32768
    num_key_value_heads: Count = 2
    head_dim: Count = 256
    attention_bias: bool = False
    layer_types: tuple[str, ...] = ()  # by default, from `full_attention_interval`
    full_attention_interval: Count = 4
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_conv_kernel_dim: Count = 4
    output_gate_type: str = "silu"  # on the output of the recurrence

    default_partial_rotary_factor: ClassVar[float | None] = 0.25
    allowed_values: ClassVar[AllowedValues] = {
        "attn_output_gate": (True,),
        "linear_allow_neg_eigval": (False,),
        "output_gate_type": ("silu", "swish", "sigmoid"),
    }

    def complete(self, raw: Json) -> None:
        super().complete(raw)
        self.output_gate_type = self.output_gate_type.strip().lower()
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise StartupError("linear_num_value_heads must be a multiple of linear_num_key_heads")
        if not self.layer_types:
            self.layer_types = tuple(
                RECURRENT if (index + 1) % self.full_attention_interval else ATTENTION
                for index in range(self.num_hidden_layers)
            )
        known = RECURRENT, ATTENTION
        check_per_layer("layer_types", self.layer_types, self.num_hidden_layers, known)

    def read_sliding_window(self, raw: Json) -> int | None:
        return None

    @property
    def hparams(self) -> Hyperparameters:
        return super().hparams._replace(one_plus_weight=True)

    def build(self, builder: ManifestBuilder) -> Model:
        self.skip_other_networks(builder)
        return super().build(builder)

    def skip_other_networks(self, builder: ManifestBuilder) -> None:
        builder.skip(r"mtp\..*")
        if self.vision is None:  # A text-only export may have kept the tower's tensors.
            builder.skip(r"model\.visual\..*")

    def build_mtp(self, builder: ManifestBuilder, model: Model) -> MtpNetwork | None:
        if not builder.checkpoint.holds(MTP_NAMES.projection):
            return None
        name = "mtp.layers.0"
        rope = RotaryEmbedding(builder, self.rope)
        mixer = self.build_attention(builder, name, rope)
        mlp = self.build_mlp(builder, name, 0)
        layer = PreNormLayer(builder, name, self.hparams, mixer=mixer, mlp=mlp)
        return Mtp(builder, model, MTP_NAMES, layer, ropes=[rope])

    def build_mixer(
        self, builder: ManifestBuilder, layer: str, index: int, rope: RotaryEmbedding
    ) -> Mixer:
        if self.layer_types[index] == ATTENTION:
            return self.build_attention(builder, layer, rope)
        shape = DeltaShape(
            hidden_size=self.hidden_size,
            num_key_heads=self.linear_num_key_heads,
            num_value_heads=self.linear_num_value_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            conv_kernel_size=self.linear_conv_kernel_dim,
        )
        return GatedDeltaNet(
            builder,
            f"{layer}.linear_attn",
            shape,
            norm_eps=self.rms_norm_eps,
            gate_activation="sigmoid" if self.output_gate_type == "sigmoid" else "silu",
        )

    def build_attention(
        self, builder: ManifestBuilder, layer: str, rope: RotaryEmbedding
    ) -> Attention:
        return Attention(
            builder,
            f"{layer}.self_attn",
            self.attention_shape,
            rope,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            qk_norm=QkNorm(self.rms_norm_eps, one_plus_weight=True),
            output_gate=True,
            indexer=self.build_indexer(builder, f"{layer}.self_attn.indexer", rope),
        )

    def build_indexer(
        self, builder: ManifestBuilder, name: str, rope: RotaryEmbedding
    ) -> Indexer | None:
        return None


class Qwen3NextConfig(DenseHybridConfig, kw_only=True):
    intermediate_size: Count = 5632
    num_experts: CountOrZero = 512
    num_experts_per_tok: Count = 10
    moe_intermediate_size: Count = 512
    shared_expert_intermediate_size: CountOrZero = 512
    norm_topk_prob: bool = True
    decoder_sparse_step: Count = 1
    mlp_only_layers: tuple[int, ...] = ()

    field_aliases: ClassVar[Mapping[str, str]] = {"num_local_experts": "num_experts"}

    def complete(self, raw: Json) -> None:
        super().complete(raw)
        check_top_k(self.num_experts_per_tok, self.num_experts)

    def is_dense(self, index: int) -> bool:
        return index in self.mlp_only_layers or (index + 1) % self.decoder_sparse_step != 0

    def build_mlp(self, builder: ManifestBuilder, layer: str, index: int) -> FeedForward:
        if self.is_dense(index) or not self.num_experts:
            return super().build_mlp(builder, layer, index)
        name = f"{layer}.mlp"
        shape = MoeShape(
            hidden_size=self.hidden_size,
            intermediate_size=self.moe_intermediate_size,
            num_experts=self.num_experts,
            top_k=self.num_experts_per_tok,
        )
        routing = Routing(renormalise=self.norm_topk_prob)
        shared_size = self.shared_expert_intermediate_size
        if not shared_size:
            return Moe(builder, name, shape, routing)
        return Moe(
            builder,
            name,
            shape,
            routing,
            shared_expert=Mlp(builder, f"{name}.shared_expert", self.hidden_size, shared_size),
            shared_expert_gate=f"{name}.shared_expert_gate",
        )


ARCHITECTURES = [
    Architecture(
        "Qwen3NextForCausalLM",
        "qwen3_next",
        Qwen3NextConfig.read,
        default_tokenizer_class="Qwen2Tokenizer",
    )
]
