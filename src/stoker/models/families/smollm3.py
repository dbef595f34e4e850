"""SmolLM3: Llama's decoder, in which some layers have no rotary positions (NoPE)."""

from typing import ClassVar

from stoker.contract.errors import StartupError
from stoker.layers.interface import FeedForward, Mixer
from stoker.layers.mixers.attention import Attention
from stoker.layers.mlp import Mlp
from stoker.layers.rope import RotaryEmbedding
from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import Architecture
from stoker.models.fields import Count, Json
from stoker.models.windowed import WindowedConfig


class SmolLm3Config(WindowedConfig, kw_only=True):
    # These are the fields of config.json that the family adds, or whose defaults differ.
    max_position_embeddings: Count = 32768
    num_key_value_heads: Count = 4
    tie_word_embeddings: bool = True
    attention_bias: bool = False
    mlp_bias: bool = False
    no_rope_layers: tuple[int, ...] = ()  # Despite the name, a layer has RoPE where this is 1.
    no_rope_layer_interval: Count = 4

    default_rope_theta: ClassVar[float] = 2e6

    def complete(self, raw: Json) -> None:
        if not self.no_rope_layers:
            numbers = range(1, self.num_hidden_layers + 1)
            self.no_rope_layers = tuple(min(1, n % self.no_rope_layer_interval) for n in numbers)
        if len(self.no_rope_layers) < self.num_hidden_layers:
            raise StartupError("no_rope_layers must have an entry for every layer")
        super().complete(raw)

    def slides_by_default(self, raw: Json, index: int) -> bool:
        return bool(raw.get("use_sliding_window")) and not self.no_rope_layers[index]

    def build_mixer(
        self, builder: ManifestBuilder, layer: str, index: int, rope: RotaryEmbedding
    ) -> Mixer:
        return Attention(
            builder,
            f"{layer}.self_attn",
            self.attention_shape,
            rope if self.no_rope_layers[index] else None,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            window=self.window(index),
        )

    def build_mlp(self, builder: ManifestBuilder, layer: str, index: int) -> FeedForward:
        name = f"{layer}.mlp"
        return Mlp(builder, name, self.hidden_size, self.intermediate_size, bias=self.mlp_bias)


ARCHITECTURES = [Architecture("SmolLM3ForCausalLM", "smollm3", SmolLm3Config.read)]
