"""Phi-3 and Phi-4: the plain decoder, stored with fused projections and often with LongRoPE."""

from typing import ClassVar

from stoker.layers.rope import RopeConfig
from stoker.models.config import PLAIN_TOKENIZER, Architecture
from stoker.models.fields import Count, Json
from stoker.models.overrides import ROPE_OBJECTS
from stoker.models.windowed import WindowedConfig

_OLDER_NAMES_OF_LONGROPE = ("su", "yarn")


class Phi3Config(WindowedConfig, kw_only=True):
    max_position_embeddings: Count = 4096
    original_max_position_embeddings: Count = 4096
    rms_norm_eps: float = 1e-5

    default_partial_rotary_factor: ClassVar[float | None] = 1.0

    def read_rope(self, raw: Json) -> RopeConfig:
        fields = {"original_max_position_embeddings": self.original_max_position_embeddings} | raw
        for name in ROPE_OBJECTS:
            stated = raw.get(name)
            if not isinstance(stated, dict):
                continue
            if (stated.get("rope_type") or stated.get("type")) in _OLDER_NAMES_OF_LONGROPE:
                fields[name] = stated | {"rope_type": "longrope"}
        return super().read_rope(fields)


ARCHITECTURES = [
    Architecture("Phi3ForCausalLM", "phi3", Phi3Config.read, tokenizer_class=PLAIN_TOKENIZER)
]
