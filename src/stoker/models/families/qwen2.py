"""Qwen2 and Qwen2.5: the plain decoder, with a bias on queries, keys and values."""

from typing import ClassVar

from stoker.layers.interface import Mixer
from stoker.layers.mixers.attention import Attention
from stoker.layers.rope import RotaryEmbedding
from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import Architecture
from stoker.models.fields import Count, Json
from stoker.models.windowed import WindowedConfig


class Qwen2Config(WindowedConfig, kw_only=True):
    max_position_embeddings: Count = 32768
    max_window_layers: int = 28  # the number of layers before the first that has the window

    default_sliding_window: ClassVar[int | None] = 4096

    def read_sliding_window(self, raw: Json) -> int | None:
        """Most files state a window that is switched off."""
        return super().read_sliding_window(raw) if raw.get("use_sliding_window") else None

    def slides_by_default(self, raw: Json, index: int) -> bool:
        return index >= self.max_window_layers

    def build_mixer(
        self, builder: ManifestBuilder, layer: str, index: int, rope: RotaryEmbedding
    ) -> Mixer:
        return Attention(
            builder,
            f"{layer}.self_attn",
            self.attention_shape,
            rope,
            qkv_bias=True,
            window=self.window(index),
        )


ARCHITECTURES = [
    Architecture("Qwen2ForCausalLM", "qwen2", Qwen2Config.read, tokenizer_class="Qwen2Tokenizer")
]
