"""Qwen2 and Qwen2.5: the plain decoder, with a bias on queries, keys and values."""

from typing import ClassVar

from stoker.layers.interface import Mixer
from stoker.layers.mixers.attention import Attention
from stoker.layers.rope import RotaryEmbedding
from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import Architecture
from stoker.models.decoder import DecoderConfig, may_have_sliding_layers, stated_window
from stoker.models.fields import Count, Json, read_field

DEFAULT_WINDOW = 4096


class Qwen2Config(DecoderConfig, kw_only=True):
    max_position_embeddings: Count = 32768

    window_ends_context: ClassVar[bool] = False

    def read_sliding_window(self, raw: Json) -> int | None:
        """Most files state a window that is switched off, or that starts after the last layer."""
        if not raw.get("use_sliding_window") or not may_have_sliding_layers(raw):
            return None
        if not raw.get("layer_types"):
            first_sliding_layer = read_field(raw, "max_window_layers", int, default=28)
            if first_sliding_layer >= self.num_hidden_layers:
                return None
        return stated_window(raw, DEFAULT_WINDOW)

    def build_mixer(
        self, builder: ManifestBuilder, layer: str, index: int, rope: RotaryEmbedding
    ) -> Mixer:
        return Attention(builder, f"{layer}.self_attn", self.attention_shape, rope, qkv_bias=True)


ARCHITECTURES = [
    Architecture("Qwen2ForCausalLM", "qwen2", Qwen2Config.read, tokenizer_class="Qwen2Tokenizer")
]
