"""OLMo 2: norms follow the sublayers, and queries and keys are normed over all heads at once."""

from stoker.layers.mixers.attention import Attention, QkNorm
from stoker.layers.rope import RotaryEmbedding
from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import PLAIN_TOKENIZER, Architecture
from stoker.models.decoder import DecoderConfig
from stoker.models.model import DecoderLayer
from stoker.models.post_norm import PostNormLayer


class Olmo2Config(DecoderConfig, kw_only=True):
    rms_norm_eps: float = 1e-5
    attention_bias: bool = False

    def build_layer(
        self, builder: ManifestBuilder, name: str, index: int, rope: RotaryEmbedding
    ) -> DecoderLayer:
        return build_olmo_layer(self, builder, name, index, rope, bias=self.attention_bias)


def build_olmo_layer(
    config: DecoderConfig,
    builder: ManifestBuilder,
    name: str,
    index: int,
    rope: RotaryEmbedding,
    *,
    bias: bool,  # on attention's projections
) -> DecoderLayer:
    attention = Attention(
        builder,
        f"{name}.self_attn",
        config.attention_shape,
        rope,
        qkv_bias=bias,
        output_bias=bias,
        qk_norm=QkNorm(config.rms_norm_eps, over="all_heads"),
        window=config.window(index),
    )
    mlp = config.build_mlp(builder, name, index)
    return PostNormLayer(builder, name, config.hparams, mixer=attention, mlp=mlp)


ARCHITECTURES = [
    Architecture("Olmo2ForCausalLM", "olmo2", Olmo2Config.read, tokenizer_class=PLAIN_TOKENIZER)
]
