"""Olmo 3: OLMo 2 with a sliding window in three layers of four, which have a RoPE of their own."""

from typing import ClassVar

from stoker.layers.rope import RotaryEmbedding
from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import PLAIN_TOKENIZER, Architecture
from stoker.models.families.olmo2 import build_olmo_layer
from stoker.models.fields import Json
from stoker.models.model import DecoderLayer
from stoker.models.windowed import RopeByLayerTypeConfig


class Olmo3Config(RopeByLayerTypeConfig, kw_only=True):
    rms_norm_eps: float = 1e-5
    attention_bias: bool = False

    # As in transformers, an older file's `rope_theta` leaves the sliding layers at this base.
    default_rope_theta: ClassVar[float] = 5e5
    default_sliding_window: ClassVar[int | None] = 4096

    def slides_by_default(self, raw: Json, index: int) -> bool:
        return (index + 1) % 4 != 0

    def build_layer(
        self, builder: ManifestBuilder, name: str, index: int, rope: RotaryEmbedding
    ) -> DecoderLayer:
        return build_olmo_layer(self, builder, name, index, rope, bias=self.attention_bias)


ARCHITECTURES = [
    Architecture("Olmo3ForCausalLM", "olmo3", Olmo3Config.read, tokenizer_class=PLAIN_TOKENIZER)
]
