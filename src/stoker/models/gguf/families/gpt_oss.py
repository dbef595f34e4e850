"""gpt-oss. The converter parts each expert's gate from its up projection, and both stay packed."""

from stoker.models.fields import Json
from stoker.models.gguf.family import EXPERT_NAMES, GgufFamily


class GptOss(GgufFamily):
    hf_class = "GptOssForCausalLM"
    model_type = "gpt_oss"
    layer_names = (GgufFamily.layer_names | EXPERT_NAMES) | {
        "post_attention_norm": "post_attention_layernorm",
        "attn_sinks.weight": "self_attn.sinks",
        "ffn_gate_inp": "mlp.router",
    }

    def config(self) -> Json:
        return super().config() | {
            "attention_bias": self.biases()["attention_bias"],
            "intermediate_size": self.expert_size,
            "num_local_experts": self.num_experts,
            "num_experts_per_tok": self.count("expert_used_count"),
            "sliding_window": self.count("attention.sliding_window"),
            "layer_types": self.layer_types(2),
        }

    def rope_parameters(self) -> Json:
        """The model was trained with YaRN's range untruncated, which older files do not say."""
        return {"truncate": False} | super().rope_parameters()


FAMILIES = {"gpt-oss": GptOss}
