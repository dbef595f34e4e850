"""Kimi K2 and K2.5: DeepSeek V3's decoder. K2.5's vision tower is left unread."""

from collections.abc import Mapping
from typing import ClassVar

from stoker.manifest.builder import ManifestBuilder
from stoker.models.config import Architecture
from stoker.models.families.deepseek_v3 import DeepseekV3Config
from stoker.models.fields import AllowedValues
from stoker.models.model import Model


class KimiK25Config(DeepseekV3Config, kw_only=True):
    allowed_values: ClassVar[AllowedValues] = {
        **DeepseekV3Config.allowed_values,
        "model_type": ("kimi_k2", "kimi_k25", "deepseek_v3"),  # of `text_config`
    }
    tensor_renames: ClassVar[Mapping[str, str]] = {
        "language_model.model.blocks.": "model.layers.",  # as transformers saves the layers
        "language_model.model.": "model.",
        "language_model.lm_head.": "lm_head.",
    }

    def build(self, builder: ManifestBuilder) -> Model:
        builder.skip(r"(model\.)?(vision_tower|mm_projector)\..*")
        return super().build(builder)


ARCHITECTURES = [
    Architecture("DeepseekV3ForCausalLM", "kimi_k2", DeepseekV3Config.read),
    # The first is the published name, and the second is the one that transformers saves.
    Architecture("KimiK25ForConditionalGeneration", "kimi_k25", KimiK25Config.read, may_nest=True),
    Architecture("Kimi_K25ForConditionalGeneration", "kimi_k25", KimiK25Config.read, may_nest=True),
]
