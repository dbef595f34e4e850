"""Qwen2, Qwen3 and Qwen3-MoE."""

from stoker.models.fields import Json
from stoker.models.gguf.family import EXPERT_NAMES, QK_NORM_NAMES, GgufFamily


class Qwen2(GgufFamily):
    hf_class = "Qwen2ForCausalLM"
    model_type = "qwen2"


class Qwen3(GgufFamily):
    hf_class = "Qwen3ForCausalLM"
    model_type = "qwen3"
    layer_names = GgufFamily.layer_names | QK_NORM_NAMES

    def config(self) -> Json:
        return super().config() | self.biases()


class Qwen3Moe(Qwen3):
    hf_class = "Qwen3MoeForCausalLM"
    model_type = "qwen3_moe"
    layer_names = Qwen3.layer_names | EXPERT_NAMES

    def config(self) -> Json:
        layers = range(self.num_layers)
        return super().config() | {
            "num_experts": self.num_experts,
            "num_experts_per_tok": self.count("expert_used_count"),
            "moe_intermediate_size": self.count("expert_feed_forward_length"),
            "norm_topk_prob": True,  # The file does not say, and llama.cpp always renormalises.
            "mlp_only_layers": [i for i in layers if self.holds(f"blk.{i}.ffn_down.weight")],
        }


FAMILIES = {"qwen2": Qwen2, "qwen3": Qwen3, "qwen3moe": Qwen3Moe}
