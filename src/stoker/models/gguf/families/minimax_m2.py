"""MiniMax-M2."""

from stoker.models.fields import Json
from stoker.models.gguf.family import QK_NORM_NAMES, GgufFamily


class MiniMaxM2(GgufFamily):
    hf_class = "MiniMaxM2ForCausalLM"
    model_type = "minimax_m2"
    layer_names = (GgufFamily.layer_names | QK_NORM_NAMES) | {
        "ffn_gate_inp": "block_sparse_moe.gate",
        "exp_probs_b.bias": "block_sparse_moe.e_score_correction_bias",
        "ffn_gate_exps": "block_sparse_moe.experts.{expert}.w1",
        "ffn_down_exps": "block_sparse_moe.experts.{expert}.w2",
        "ffn_up_exps": "block_sparse_moe.experts.{expert}.w3",
    }

    def config(self) -> Json:
        return super().config() | {
            "intermediate_size": self.expert_size,
            "partial_rotary_factor": self.rotated_share,
            "num_local_experts": self.num_experts,
            "num_experts_per_tok": self.count("expert_used_count"),
        }


FAMILIES = {"minimax-m2": MiniMaxM2}
