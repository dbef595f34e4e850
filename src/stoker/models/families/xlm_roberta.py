"""XLM-RoBERTa: RoBERTa with a multilingual vocabulary."""

from stoker.models.config import Architecture
from stoker.models.families.roberta import RobertaConfig
from stoker.models.fields import Count


class XlmRobertaConfig(RobertaConfig, kw_only=True):
    vocab_size: Count = 30522


_NAMES = (
    "XLMRobertaModel",
    "XLMRobertaForMaskedLM",
    "XLMRobertaForSequenceClassification",
    "XLMRobertaForTokenClassification",
)
ARCHITECTURES = [
    Architecture(
        name, "xlm-roberta", XlmRobertaConfig.read, default_tokenizer_class="XLMRobertaTokenizer"
    )
    for name in _NAMES
]
