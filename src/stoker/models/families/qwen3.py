"""Qwen3: Qwen2's decoder, with a norm on each head's query and key in place of the bias."""

from typing import ClassVar

from stoker.layers.interface import Mixer
from stoker.layers.mixers.attention import Attention, QkNorm
from stoker.layers.rope import RotaryEmbedding
from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import Architecture
from stoker.models.families.qwen2 import Qwen2Config
from stoker.models.fields import AllowedValues, Count


class Qwen3Config(Qwen2Config, kw_only=True):
    head_dim: Count = 128
    attention_bias: bool = False

    allowed_values: ClassVar[AllowedValues] = {"qk_norm": (True,)}

    def build_mixer(
        self, builder: ManifestBuilder, layer: str, index: int, rope: RotaryEmbedding
    ) -> Mixer:
        return Attention(
            builder,
            f"{layer}.self_attn",
            self.attention_shape,
            rope,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            qk_norm=QkNorm(self.rms_norm_eps),
            window=self.window(index),
        )


ARCHITECTURES = [
    Architecture(
        "Qwen3ForCausalLM", "qwen3", Qwen3Config.read, default_tokenizer_class="Qwen2Tokenizer"
    )
]
