"""RoBERTa: BERT with positions that begin after the padding token's id, and another classifier."""

from collections.abc import Mapping
from typing import ClassVar

from stoker.contract.errors import StartupError
from stoker.models.config import Architecture
from stoker.models.families.bert import OLD_NORM_NAMES, BertConfig
from stoker.models.fields import Count, CountOrZero, Json


class RobertaConfig(BertConfig, kw_only=True):
    vocab_size: Count = 50265
    pad_token_id: CountOrZero = 1

    tensor_renames: ClassVar[Mapping[str, str]] = {"roberta.": "", **OLD_NORM_NAMES}
    head_tensors: ClassVar[str] = r"(pooler|lm_head|classifier)\..*"
    classifier_modules: ClassVar[tuple[str, str]] = ("classifier.dense", "classifier.out_proj")

    def complete(self, raw: Json) -> None:
        super().complete(raw)
        if self.context_limit < 1:
            raise StartupError("max_position_embeddings must be more than pad_token_id + 1")

    @property
    def first_position(self) -> int:
        return self.pad_token_id + 1


_NAMES = (
    "RobertaModel",
    "RobertaForMaskedLM",
    "RobertaForSequenceClassification",
    "RobertaForTokenClassification",
)
ARCHITECTURES = [
    Architecture(name, "roberta", RobertaConfig.read, default_tokenizer_class="RobertaTokenizer")
    for name in _NAMES
]
