"""Granite 3, dense and MoE. A Granite 4 that has no Mamba layers is converted as one of these."""

from typing import ClassVar

from stoker.contract.errors import StartupError
from stoker.models.fields import Json
from stoker.models.gguf.family import GgufFamily, Names

GRANITE_EXPERT_NAMES: Names = {
    "ffn_gate_inp": "block_sparse_moe.router.layer",
    "ffn_gate_exps": "block_sparse_moe.experts.{expert}.gate_proj",
    "ffn_up_exps": "block_sparse_moe.experts.{expert}.up_proj",
    "ffn_down_exps": "block_sparse_moe.experts.{expert}.down_proj",
}


class Granite(GgufFamily):
    hf_class = "GraniteForCausalLM"
    model_type = "granite"
    other_model_types = ("granitemoehybrid",)
    pairs_neighbours = True

    def config(self) -> Json:
        if not self.field("rope.scaling.finetuned", bool, True):
            raise StartupError("a Granite without RoPE is served only as a hybrid")
        return super().config() | self.biases() | multipliers(self)


class GraniteMoe(Granite):
    hf_class = "GraniteMoeForCausalLM"
    model_type = "granitemoe"
    layer_names: ClassVar[Names] = {
        **Granite.layer_names,
        **GRANITE_EXPERT_NAMES,
        "ffn_gate_shexp": "shared_mlp.gate_proj",
        "ffn_up_shexp": "shared_mlp.up_proj",
        "ffn_down_shexp": "shared_mlp.output_linear",
    }

    def config(self) -> Json:
        config = super().config() | {
            "num_local_experts": self.num_experts,
            "num_experts_per_tok": self.count("expert_used_count"),
        }
        if not self.holds("blk.0.ffn_down_shexp.weight"):
            return config
        return config | {  # Only Granite 4 has an MLP beside its experts.
            "architectures": ["GraniteMoeHybridForCausalLM"],
            "model_type": "granitemoehybrid",
            "layer_types": ["attention"] * self.num_layers,
            "position_embedding_type": "rope",
            "shared_intermediate_size": self.count("expert_shared_feed_forward_length"),
        }


def multipliers(family: GgufFamily) -> Json:
    """As in llama.cpp, one that is zero or absent changes nothing."""
    return {
        "attention_multiplier": family.number("attention.scale", 0.0) or family.head_dim**-0.5,
        "embedding_multiplier": family.number("embedding_scale", 0.0) or 1.0,
        "residual_multiplier": family.number("residual_scale", 0.0) or 1.0,
        "logits_scaling": family.number("logit_scale", 0.0) or 1.0,
    }


FAMILIES = {"granite": Granite, "granitemoe": GraniteMoe}
