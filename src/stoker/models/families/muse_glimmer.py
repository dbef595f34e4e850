"""Muse Glimmer: gated attention between sandwich norms, with a window in three layers of four.

The other layers have no rotary positions. Its vision tower is not served.
"""

from typing import ClassVar

from stoker.contract.errors import StartupError
from stoker.layers.interface import Mixer
from stoker.layers.mixers.attention import Attention, GateProjection, QkNorm
from stoker.layers.rope import RotaryEmbedding
from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import Architecture
from stoker.models.fields import AllowedValues, Count, Json, Positive
from stoker.models.model import DecoderLayer, Hyperparameters, Model
from stoker.models.post_norm import SandwichNormLayer
from stoker.models.windowed import WindowedConfig


class MuseGlimmerConfig(WindowedConfig, kw_only=True):
    max_position_embeddings: Count = 131072
    num_key_value_heads: Count = 2
    head_dim: Count = 128
    rms_norm_eps: float = 1e-5
    post_norm_eps: float = 1e-8
    attention_bias: bool = False
    qk_scale_factor: Positive = 3.87
    output_multiplier: Positive = 26**-0.5
    final_logit_softcapping: Positive = 20.0
    # A layer has no RoPE where this is 0. As in transformers, other values do not set the base.
    layer_rope_theta: tuple[float, ...] = ()

    default_sliding_window: ClassVar[int | None] = 2048
    allowed_values: ClassVar[AllowedValues] = {"hidden_activation": ("silu", "swish")}

    def complete(self, raw: Json) -> None:
        super().complete(raw)
        if not self.layer_rope_theta:
            self.layer_rope_theta = tuple(
                self.rope.rope_theta if self.slides_by_default(raw, index) else 0
                for index in range(self.num_hidden_layers)
            )
        if len(self.layer_rope_theta) < self.num_hidden_layers:
            raise StartupError("layer_rope_theta must have an entry for every layer")

    def slides_by_default(self, raw: Json, index: int) -> bool:
        """Every fourth layer is a full one, counting back from the last."""
        return (self.num_hidden_layers - 1 - index) % 4 != 0

    @property
    def hparams(self) -> Hyperparameters:
        return super().hparams._replace(
            normed_embedding=True,
            logits_scale=self.output_multiplier,
            logits_soft_cap=self.final_logit_softcapping,
        )

    def build(self, builder: ManifestBuilder) -> Model:
        builder.skip(r"model\.vision_(tower|adapter|projection)\..*")
        return super().build(builder)

    def build_layer(
        self, builder: ManifestBuilder, name: str, index: int, rope: RotaryEmbedding
    ) -> DecoderLayer:
        """A layer's norms multiply by one plus their weight, though the final norm does not."""
        return SandwichNormLayer(
            builder,
            name,
            self.hparams._replace(one_plus_weight=True),
            mixer=self.build_mixer(builder, name, index, rope),
            mlp=self.build_mlp(builder, name, index),
            post_norm_eps=self.post_norm_eps,
        )

    def build_mixer(
        self, builder: ManifestBuilder, layer: str, index: int, rope: RotaryEmbedding
    ) -> Mixer:
        return Attention(
            builder,
            f"{layer}.self_attn",
            self.attention_shape,
            rope if self.layer_rope_theta[index] else None,
            softmax_scale=self.qk_scale_factor * self.head_dim**-0.5,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            qk_norm=QkNorm(self.rms_norm_eps, weightless=True),
            window=self.window(index),
            gate_projection=GateProjection("gate_proj"),
        )


ARCHITECTURES = [
    Architecture(
        "MuseGlimmerForConditionalGeneration", "muse_glimmer", MuseGlimmerConfig.read, may_nest=True
    ),
    Architecture(
        "MuseGlimmerForCausalLM", "muse_glimmer_text", MuseGlimmerConfig.read, may_nest=True
    ),
]
