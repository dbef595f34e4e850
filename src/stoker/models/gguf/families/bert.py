"""BERT. RoBERTa and XLM-RoBERTa are converted to it, by dropping their unused first positions."""

from typing import ClassVar

from stoker.models.fields import Json
from stoker.models.gguf.encoder import GgufEncoder
from stoker.models.gguf.family import EMBEDDING, Names, constant_like
from stoker.weights.gguf.views import Views

TOKEN_TYPES = "token_types.weight"


class Bert(GgufEncoder):
    hf_class = "BertModel"
    classifier_class = "BertForSequenceClassification"
    model_type = "bert"
    other_model_types = ("roberta", "xlm-roberta")
    model_names: ClassVar[Names] = {
        "token_embd": "embeddings.word_embeddings",
        "token_types": "embeddings.token_type_embeddings",
        "position_embd": "embeddings.position_embeddings",
        "token_embd_norm": "embeddings.LayerNorm",
        "cls": "pooler.dense",
        "cls.output": "classifier",
    }
    layer_names: ClassVar[Names] = {
        "attn_q": "attention.self.query",
        "attn_k": "attention.self.key",
        "attn_v": "attention.self.value",
        "attn_output": "attention.output.dense",
        "attn_output_norm": "attention.output.LayerNorm",
        "ffn_up": "intermediate.dense",
        "ffn_down": "output.dense",
        "layer_output_norm": "output.LayerNorm",
    }

    def config(self) -> Json:
        return super().config() | {
            "layer_norm_eps": self.number("attention.layer_norm_epsilon"),
            "hidden_act": self.field("hidden_activation", str, None),
            "type_vocab_size": self.num_rows(TOKEN_TYPES),
            "classifier_has_pooler": self.has_two_layer_head,
        }

    def layer_prefix(self, index: int) -> str:
        return f"encoder.layer.{index}."

    def restore_model(self, tensors: Views) -> None:
        super().restore_model(tensors)
        zeros = constant_like(tensors[EMBEDDING], 0.0, size=self.hidden_size)
        tensors[TOKEN_TYPES] = tensors.get(TOKEN_TYPES, zeros).reshape(-1, self.hidden_size)


FAMILIES = {"bert": Bert}
