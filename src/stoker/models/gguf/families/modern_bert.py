"""ModernBERT."""

from typing import ClassVar

from stoker.contract.errors import StartupError
from stoker.models.fields import Json
from stoker.models.gguf.encoder import GgufEncoder
from stoker.models.gguf.family import Names
from stoker.models.overrides import FULL_ATTENTION
from stoker.models.windowed import SLIDING_ATTENTION

FULL_LAYER_INTERVAL = 3  # counted from the first layer


class ModernBert(GgufEncoder):
    hf_class = "ModernBertModel"
    classifier_class = "ModernBertForSequenceClassification"
    model_type = "modernbert"
    model_names: ClassVar[Names] = {
        "token_embd": "embeddings.tok_embeddings",
        "token_embd_norm": "embeddings.norm",
        "output_norm": "final_norm",
        "cls": "head.dense",
        "cls.norm": "head.norm",
        "cls.output": "classifier",
    }
    layer_names: ClassVar[Names] = {
        "attn_norm": "attn_norm",
        "attn_qkv": "attn.Wqkv",
        "attn_output": "attn.Wo",
        "ffn_norm": "mlp_norm",
        "ffn_up": "mlp.Wi",  # This has the gate too.
        "ffn_down": "mlp.Wo",
    }

    def config(self) -> Json:
        if self.field("decision.block_count", int, 0):
            raise StartupError("ModernBERT with decision blocks is not implemented")
        window = self.field("attention.sliding_window", int, 0)
        types = self.layer_types(FULL_LAYER_INTERVAL, full_first=True)
        # As in llama.cpp, a classifier pools the mean unless its file says otherwise.
        pooling = self.pooling_type("classifier.pooling_type") or "MEAN"
        # The converter takes the config's `norm_eps` for that of an RMS norm.
        eps = self.number("attention.layer_norm_rms_epsilon", None)
        fields = {
            "norm_eps": eps or self.number("attention.layer_norm_epsilon"),
            "norm_bias": self.holds("token_embd_norm.bias"),
            "hidden_activation": self.field("hidden_activation", str, None),
            "local_attention": window or None,
            "layer_types": types if window else [FULL_ATTENTION] * self.num_layers,
            "classifier_pooling": pooling.lower(),
            "classifier_activation": self.field("classifier.activation", str, None),
            "classifier_bias": self.holds("cls.bias"),
        }
        return super().config() | self.biases() | fields

    def rope_parameters(self) -> Json:
        sliding = {"rope_type": "default", "rope_theta": self.number("rope.freq_base_swa", 10000.0)}
        return {FULL_ATTENTION: super().rope_parameters(), SLIDING_ATTENTION: sliding}

    def layer_prefix(self, index: int) -> str:
        return f"layers.{index}."


FAMILIES = {"modern-bert": ModernBert}
