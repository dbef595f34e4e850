"""Llama: the plain decoder, which many other models keep unchanged."""

from stoker.layers.interface import FeedForward, Mixer
from stoker.layers.mixers.attention import Attention
from stoker.layers.mlp import Mlp
from stoker.layers.rope import RotaryEmbedding
from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import Architecture
from stoker.models.decoder import DecoderConfig
from stoker.models.fields import Positive
from stoker.models.model import Hyperparameters


class LlamaConfig(DecoderConfig, kw_only=True):
    attention_bias: bool = False
    mlp_bias: bool = False
    logit_scale: Positive = 1.0  # vLLM reads this, and transformers does not

    @property
    def hparams(self) -> Hyperparameters:
        return super().hparams._replace(logits_scale=self.logit_scale)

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
        )

    def build_mlp(self, builder: ManifestBuilder, layer: str, index: int) -> FeedForward:
        name = f"{layer}.mlp"
        return Mlp(builder, name, self.hidden_size, self.intermediate_size, bias=self.mlp_bias)


ARCHITECTURES = [Architecture("LlamaForCausalLM", "llama", LlamaConfig.read)]
