"""Phi-3 and Phi-4, whose projections stay fused."""

from stoker.models.fields import Json
from stoker.models.gguf.family import GgufFamily


class Phi3(GgufFamily):
    hf_class = "Phi3ForCausalLM"
    model_type = "phi3"
    layer_names = GgufFamily.layer_names | {
        "attn_qkv": "self_attn.qkv_proj",
        "ffn_up": "mlp.gate_up_proj",
    }

    def config(self) -> Json:
        return super().config() | {
            "original_max_position_embeddings": self.original_context,
            "sliding_window": self.field("attention.sliding_window", int, 0) or None,
        }

    def rope_parameters(self) -> Json:
        return super().rope_parameters() | {"partial_rotary_factor": self.rotated_share}


FAMILIES = {"phi3": Phi3}
