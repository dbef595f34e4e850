"""Qwen2, Qwen3 and Qwen3-MoE."""

from stoker.models.fields import Json
from stoker.models.gguf.family import EXPERT_NAMES, QK_NORM_NAMES, GgufFamily, add_absent_biases
from stoker.weights.gguf.views import Views


class Qwen2(GgufFamily):
    hf_class = "Qwen2ForCausalLM"
    model_type = "qwen2"

    def restore_layer(self, index: int, tensors: Views) -> None:
        super().restore_layer(index, tensors)
        add_absent_biases(tensors, ("attn_q", "attn_k", "attn_v"))


class Qwen3(GgufFamily):
    hf_class = "Qwen3ForCausalLM"
    model_type = "qwen3"
    model_names = GgufFamily.model_names | {"cls.output": "score.token_rows"}
    layer_names = GgufFamily.layer_names | QK_NORM_NAMES

    def config(self) -> Json:
        return super().config() | self.biases()

    def restore_model(self, tensors: Views) -> None:
        """A reranker has the head's rows for "yes" and "no". Its classifier takes "no" first."""
        super().restore_model(tensors)
        if answers := tensors.get("cls.output.weight"):
            tensors["cls.output.weight"] = answers.take([1, 0])


class Qwen3Moe(Qwen3):
    hf_class = "Qwen3MoeForCausalLM"
    model_type = "qwen3_moe"
    layer_names = Qwen3.layer_names | EXPERT_NAMES

    def config(self) -> Json:
        return super().config() | {
            "num_experts": self.num_experts,
            "num_experts_per_tok": self.count("expert_used_count"),
            "moe_intermediate_size": self.expert_size,
            "norm_topk_prob": True,  # The file does not say, and llama.cpp always renormalises.
        }


FAMILIES = {"qwen2": Qwen2, "qwen3": Qwen3, "qwen3moe": Qwen3Moe}
