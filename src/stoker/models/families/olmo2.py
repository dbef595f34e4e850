"""OLMo 2: norms follow the sublayers, and queries and keys are normed over all heads at once."""

from stoker.layers.interface import FeedForward, ForwardBatch, Mixer
from stoker.layers.mixers.attention import Attention, QkNorm
from stoker.layers.rope import RotaryEmbedding
from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import PLAIN_TOKENIZER, Architecture
from stoker.models.decoder import DecoderConfig
from stoker.models.model import DecoderLayer, Hyperparameters
from stoker.ops.interface import Array, Ops


class PostNormLayer:
    """Computes x += norm(attention(x)), and then x += norm(mlp(x))."""

    def __init__(
        self,
        builder: ManifestBuilder,
        name: str,
        hparams: Hyperparameters,
        *,
        attention: Mixer,
        mlp: FeedForward,
    ) -> None:
        self.attention = attention
        self.attention_norm = hparams.rms_norm(builder, f"{name}.post_attention_layernorm")
        self.mlp = mlp
        self.mlp_norm = hparams.rms_norm(builder, f"{name}.post_feedforward_layernorm")
        self._output = builder.scratch("sublayer output", hparams.hidden_size)

    def mix(self, ops: Ops, x: Array, batch: ForwardBatch) -> None:
        y = self._zeros(ops, len(x))
        self.attention(ops, x, batch, add_to=y)
        ops.add(x, self.attention_norm(ops, y, out=y))

    def feed_forward(self, ops: Ops, x: Array) -> None:
        y = self._zeros(ops, len(x))
        self.mlp(ops, x, add_to=y)
        ops.add(x, self.mlp_norm(ops, y, out=y))

    def _zeros(self, ops: Ops, num_rows: int) -> Array:
        """A sublayer adds its result to a buffer, so it gets one that starts from zero."""
        y = self._output.rows(num_rows)
        ops.clear(y)
        return y


class Olmo2Config(DecoderConfig, kw_only=True):
    rms_norm_eps: float = 1e-5
    attention_bias: bool = False

    def build_layer(
        self, builder: ManifestBuilder, name: str, index: int, rope: RotaryEmbedding
    ) -> DecoderLayer:
        attention = Attention(
            builder,
            f"{name}.self_attn",
            self.attention_shape,
            rope,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            qk_norm=QkNorm(self.rms_norm_eps, over="all_heads"),
        )
        mlp = self.build_mlp(builder, name, index)
        return PostNormLayer(builder, name, self.hparams, attention=attention, mlp=mlp)


ARCHITECTURES = [
    Architecture("Olmo2ForCausalLM", "olmo2", Olmo2Config.read, tokenizer_class=PLAIN_TOKENIZER)
]
