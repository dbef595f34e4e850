"""Ministral 3: Mistral's decoder with YaRN, whose queries grow with their position."""

import math
from typing import ClassVar

from stoker.layers.interface import Mixer
from stoker.layers.mixers.attention import Attention, QueryScaling
from stoker.layers.rope import RopeConfig, RotaryEmbedding
from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import PLAIN_TOKENIZER, Architecture
from stoker.models.families.mistral import MistralConfig
from stoker.models.fields import AllowedValues, Count, Json, read_field
from stoker.models.overrides import ROPE_OBJECTS, rope_parameters

# Equal mscales cancel, so the cosines and sines keep a magnitude of 1.
_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


class Ministral3Config(MistralConfig, kw_only=True):
    max_position_embeddings: Count = 262144
    head_dim: Count = 128
    rms_norm_eps: float = 1e-5
    query_scaling_beta: float = 0.0  # derived, from the RoPE settings

    allowed_in_rope: ClassVar[AllowedValues] = {}
    default_sliding_window: ClassVar[int | None] = None

    def complete(self, raw: Json) -> None:
        if "head_dim" in raw and raw["head_dim"] is None:
            self.head_dim = self.hidden_size // self.num_attention_heads
        super().complete(raw)

    def read_rope(self, raw: Json) -> RopeConfig:
        if all(raw.get(name) is None for name in ROPE_OBJECTS):
            raw = raw | {"rope_parameters": _DEFAULT_ROPE}
        rope = super().read_rope(raw)
        stated = rope_parameters(raw)
        self.query_scaling_beta = read_field(stated, "llama_4_scaling_beta", float, 0.0)
        return rope

    def build_mixer(
        self, builder: ManifestBuilder, layer: str, index: int, rope: RotaryEmbedding
    ) -> Mixer:
        period = math.ceil(self.rope.original_max_position_embeddings)
        scaling = QueryScaling(self.query_scaling_beta, period)
        return Attention(
            builder,
            f"{layer}.self_attn",
            self.attention_shape,
            rope,
            query_scaling=scaling if scaling.beta else None,
            window=self.window(index),
        )


ARCHITECTURES = [
    Architecture(
        "Ministral3ForCausalLM",
        "ministral3",
        Ministral3Config.read,
        tokenizer_class=PLAIN_TOKENIZER,
    )
]
