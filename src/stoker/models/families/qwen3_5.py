"""Qwen3.5 and its successors: Qwen3-Next's layers, with M-RoPE and Qwen's tower."""

from typing import ClassVar, Self

from stoker.models.config import Architecture
from stoker.models.families.qwen3_next import DenseHybridConfig, Qwen3NextConfig
from stoker.models.fields import Count, CountOrZero, Json
from stoker.models.vision.qwen3 import Qwen3VisionConfig

TOKENIZER = "Qwen3_5Tokenizer"


class Qwen35Config(DenseHybridConfig, kw_only=True):
    num_key_value_heads: Count = 4


class Qwen35MoeConfig(Qwen3NextConfig, kw_only=True):
    num_experts: CountOrZero = 256
    num_experts_per_tok: Count = 8

    @classmethod
    def read(cls, raw: Json) -> Self:
        """Unlike Qwen3-Next, this family has experts in every layer, whatever the file says."""
        return super().read(raw | {"decoder_sparse_step": 1, "mlp_only_layers": []})


class Qwen35VisionConfig(Qwen3VisionConfig, kw_only=True):
    """Many text-only fine-tunes keep the multimodal config, but not the tower or the processor."""

    is_optional: ClassVar[bool] = True


ARCHITECTURES = [
    Architecture(
        "Qwen3_5ForCausalLM",
        "qwen3_5_text",
        Qwen35Config.read,
        may_nest=True,
        default_tokenizer_class=TOKENIZER,
    ),
    Architecture(
        "Qwen3_5MoeForCausalLM",
        "qwen3_5_moe_text",
        Qwen35MoeConfig.read,
        may_nest=True,
        tokenizer_class=TOKENIZER,
    ),
    Architecture(
        "Qwen3_5ForConditionalGeneration",
        "qwen3_5",
        Qwen35Config.read,
        may_nest=True,
        vision=Qwen35VisionConfig,
        tokenizer_class=TOKENIZER,
    ),
    Architecture(
        "Qwen3_5MoeForConditionalGeneration",
        "qwen3_5_moe",
        Qwen35MoeConfig.read,
        may_nest=True,
        vision=Qwen35VisionConfig,
        tokenizer_class=TOKENIZER,
    ),
]
