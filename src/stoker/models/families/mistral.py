"""Mistral: the plain decoder, with a sliding window unless the config turns it off."""

from typing import ClassVar

from stoker.models.config import PLAIN_TOKENIZER, Architecture
from stoker.models.fields import AllowedValues, Count, Positive
from stoker.models.model import Hyperparameters
from stoker.models.windowed import WindowedConfig


class MistralConfig(WindowedConfig, kw_only=True):
    max_position_embeddings: Count = 131072
    num_key_value_heads: Count = 8
    logit_scale: Positive = 1.0  # vLLM reads this, and transformers does not

    allowed_values: ClassVar[AllowedValues] = {"llama_4_scaling": ()}
    default_sliding_window: ClassVar[int | None] = 4096

    @property
    def hparams(self) -> Hyperparameters:
        return super().hparams._replace(logits_scale=self.logit_scale)


ARCHITECTURES = [
    Architecture(
        "MistralForCausalLM", "mistral", MistralConfig.read, tokenizer_class=PLAIN_TOKENIZER
    ),
    # transformers gives this name to a Mistral whose config has `layer_types`.
    Architecture(
        "MinistralForCausalLM", "ministral", MistralConfig.read, tokenizer_class=PLAIN_TOKENIZER
    ),
]
