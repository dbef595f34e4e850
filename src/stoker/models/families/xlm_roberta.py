"""XLM-RoBERTa: RoBERTa with a multilingual vocabulary."""

from stoker.models.encoder import encoder_architectures
from stoker.models.families.roberta import RobertaConfig
from stoker.models.fields import Count


class XlmRobertaConfig(RobertaConfig, kw_only=True):
    vocab_size: Count = 30522


ARCHITECTURES = encoder_architectures("XLMRoberta", "xlm-roberta", XlmRobertaConfig)
