"""Mistral: the plain decoder, with a sliding window unless the config turns it off."""

from typing import ClassVar

from stoker.models.config import PLAIN_TOKENIZER, Architecture
from stoker.models.decoder import DecoderConfig, may_have_sliding_layers, stated_window
from stoker.models.fields import AllowedValues, Count, Json, Positive
from stoker.models.model import Hyperparameters


class MistralConfig(DecoderConfig, kw_only=True):
    max_position_embeddings: Count = 131072
    num_key_value_heads: Count = 8
    logit_scale: Positive = 1.0  # vLLM reads this, and transformers does not

    allowed_values: ClassVar[AllowedValues] = {"llama_4_scaling": ()}
    window_ends_context: ClassVar[bool] = False

    def read_sliding_window(self, raw: Json) -> int | None:
        # transformers gives a Mistral with `layer_types` to another class, which reads that list.
        return stated_window(raw, default=4096) if may_have_sliding_layers(raw) else None

    @property
    def hparams(self) -> Hyperparameters:
        return super().hparams._replace(logits_scale=self.logit_scale)


ARCHITECTURES = [
    Architecture(
        "MistralForCausalLM", "mistral", MistralConfig.read, tokenizer_class=PLAIN_TOKENIZER
    )
]
