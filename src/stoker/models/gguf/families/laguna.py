"""Laguna."""

from stoker.models.fields import Json
from stoker.models.gguf.family import QK_NORM_NAMES, SIGMOID_EXPERT_NAMES, GgufFamily
from stoker.models.overrides import FULL_ATTENTION
from stoker.models.windowed import SLIDING_ATTENTION

FULL_LAYER_INTERVAL = 4  # counted from the first layer


class Laguna(GgufFamily):
    hf_class = "LagunaForCausalLM"
    model_type = "laguna"
    layer_names = (
        GgufFamily.layer_names
        | QK_NORM_NAMES
        | SIGMOID_EXPERT_NAMES
        | {"attn_gate": "self_attn.g_proj"}
    )

    def config(self) -> Json:
        heads = self.per_layer("attention.head_count")
        window = self.field("attention.sliding_window", int, 0)
        types = self.layer_types(FULL_LAYER_INTERVAL, full_first=True)
        num_dense = self.field("leading_dense_block_count", int)
        has_gate_per_head = self.shape("blk.0.attn_gate.weight")[:1] == (heads[0],)
        experts = self.routing()
        return super().config() | {
            "num_attention_heads_per_layer": heads,
            "attention_bias": self.biases()["attention_bias"],
            "gating": "per-head" if has_gate_per_head else "per-element",
            "sliding_window": window,
            "layer_types": types if window else None,
            "mlp_only_layers": [index for index in range(self.num_layers) if index < num_dense],
            "num_experts": experts["n_routed_experts"],
            "num_experts_per_tok": experts["num_experts_per_tok"],
            "moe_intermediate_size": experts["moe_intermediate_size"],
            "norm_topk_prob": experts["norm_topk_prob"],
            "moe_routed_scaling_factor": experts["routed_scaling_factor"],
            "shared_expert_intermediate_size": self.field("expert_shared_feed_forward_length", int),
        }

    def rope_parameters(self) -> Json:
        full = super().rope_parameters() | {"partial_rotary_factor": self.rotated_share}
        sliding = {
            "rope_type": "default",
            "rope_theta": self.number("rope.freq_base_swa", full["rope_theta"]),
            "partial_rotary_factor": self.rotated_share,
        }
        if self.has("rope.dimension_count_swa"):
            sliding["partial_rotary_factor"] = self.share_of_head("rope.dimension_count_swa")
        return {FULL_ATTENTION: full, SLIDING_ATTENTION: sliding}


FAMILIES = {"laguna": Laguna}
