"""LFM2: most layers mix tokens by a gated short convolution, and the others by attention."""

from collections.abc import Mapping
from typing import ClassVar

from stoker.layers.interface import FeedForward, Mixer
from stoker.layers.mixers.attention import Attention, QkNorm
from stoker.layers.mixers.short_convolution import ShortConvolution
from stoker.layers.mlp import NUMBERED_PROJECTIONS, Mlp
from stoker.layers.rope import RotaryEmbedding
from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import Architecture
from stoker.models.decoder import DecoderConfig
from stoker.models.fields import Count, Json, Positive, check_per_layer
from stoker.ops.layouts import padded

CONVOLUTION = "conv"
ATTENTION = "full_attention"


class Lfm2BaseConfig(DecoderConfig, kw_only=True):
    """The mixers, norms and MLP that the dense models share with those that have experts."""

    max_position_embeddings: Count = 128_000
    num_key_value_heads: Count = 8
    tie_word_embeddings: bool = True
    norm_eps: float = 1e-5
    layer_types: tuple[str, ...] = ()  # by default, from `full_attn_idxs`
    full_attn_idxs: tuple[int, ...] | None = None  # by default, every layer
    conv_L_cache: Count = 3  # the convolution's kernel size
    conv_bias: bool = False

    default_rope_theta: ClassVar[float] = 1e6
    field_aliases: ClassVar[Mapping[str, str]] = {"tie_embedding": "tie_word_embeddings"}
    tensor_renames: ClassVar[Mapping[str, str]] = {
        ".operator_norm.": ".input_layernorm.",
        ".ffn_norm.": ".post_attention_layernorm.",
        ".embedding_norm.": ".norm.",
        ".self_attn.out_proj.": ".self_attn.o_proj.",
    }

    def complete(self, raw: Json) -> None:
        super().complete(raw)
        self.rms_norm_eps = self.norm_eps
        if not self.layer_types:
            every_layer = range(self.num_hidden_layers)
            attending = every_layer if self.full_attn_idxs is None else self.full_attn_idxs
            self.layer_types = tuple(
                ATTENTION if index in attending else CONVOLUTION for index in every_layer
            )
        known = CONVOLUTION, ATTENTION
        check_per_layer("layer_types", self.layer_types, self.num_hidden_layers, known)

    def read_sliding_window(self, raw: Json) -> int | None:
        return None

    def build_mixer(
        self, builder: ManifestBuilder, layer: str, index: int, rope: RotaryEmbedding
    ) -> Mixer:
        if self.layer_types[index] == CONVOLUTION:
            return ShortConvolution(
                builder,
                f"{layer}.conv",
                self.hidden_size,
                kernel_size=self.conv_L_cache,
                bias=self.conv_bias,
            )
        qk_norm = QkNorm(self.norm_eps, modules=("q_layernorm", "k_layernorm"))
        return Attention(builder, f"{layer}.self_attn", self.attention_shape, rope, qk_norm=qk_norm)

    def build_mlp(self, builder: ManifestBuilder, layer: str, index: int) -> FeedForward:
        name = f"{layer}.feed_forward"
        return Mlp(
            builder, name, self.hidden_size, self.intermediate_size, names=NUMBERED_PROJECTIONS
        )


class Lfm2Config(Lfm2BaseConfig, kw_only=True):
    intermediate_size: Count = 12288
    # With this, the MLP is two thirds of the stated size, times the multiplier and rounded up.
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive = 1.0
    block_multiple_of: Count = 256

    field_aliases: ClassVar[Mapping[str, str]] = {
        **Lfm2BaseConfig.field_aliases,
        "block_ff_dim": "intermediate_size",
    }

    def complete(self, raw: Json) -> None:
        super().complete(raw)
        if not self.block_auto_adjust_ff_dim:
            return
        size = 2 * self.intermediate_size // 3
        if raw.get("block_ffn_dim_multiplier", 1) is not None:  # Null turns the rounding off too.
            size = padded(int(self.block_ffn_dim_multiplier * size), self.block_multiple_of)
        self.intermediate_size = size


ARCHITECTURES = [Architecture("Lfm2ForCausalLM", "lfm2", Lfm2Config.read)]
