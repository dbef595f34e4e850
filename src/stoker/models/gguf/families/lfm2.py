"""LFM2, dense and MoE."""

from typing import ClassVar

from stoker.contract.errors import StartupError
from stoker.models.fields import Json
from stoker.models.gguf.family import Names
from stoker.models.gguf.hybrid import HybridFamily, convolution_weight
from stoker.weights.gguf.views import Views


class Lfm2(HybridFamily):
    hf_class = "Lfm2ForCausalLM"
    model_type = "lfm2"

    # Despite its name, this is the final norm.
    model_names = HybridFamily.model_names | {"token_embd_norm": "model.norm"}
    layer_names: ClassVar[Names] = {
        **HybridFamily.layer_names,
        "attn_q_norm": "self_attn.q_layernorm",
        "attn_k_norm": "self_attn.k_layernorm",
        "shortconv.in_proj": "conv.in_proj",
        "shortconv.conv": "conv.conv",
        "shortconv.out_proj": "conv.out_proj",
        "ffn_gate": "feed_forward.w1",
        "ffn_up": "feed_forward.w3",
        "ffn_down": "feed_forward.w2",
    }

    def config(self) -> Json:
        if self.field("attention.sliding_window", int, 0):
            raise StartupError("an LFM2 with a sliding window is not implemented")
        config = super().config()
        return config | {
            "norm_eps": config["rms_norm_eps"],
            "layer_types": self.attention_or("conv"),
            "conv_L_cache": self.count("shortconv.l_cache"),
            "conv_bias": self.has_in_any_layer("shortconv.conv.bias"),
            "block_auto_adjust_ff_dim": False,  # The converter has done so.
        }

    def restore_layer(self, index: int, tensors: Views) -> None:
        super().restore_layer(index, tensors)
        if taps := tensors.get("shortconv.conv.weight"):
            tensors["shortconv.conv.weight"] = convolution_weight(taps)


class Lfm2Moe(Lfm2):
    hf_class = "Lfm2MoeForCausalLM"
    model_type = "lfm2_moe"

    layer_names: ClassVar[Names] = {
        **Lfm2.layer_names,
        "ffn_gate_inp": "feed_forward.gate",
        "exp_probs_b.bias": "feed_forward.expert_bias",
        "ffn_gate_exps": "feed_forward.experts.{expert}.w1",
        "ffn_up_exps": "feed_forward.experts.{expert}.w3",
        "ffn_down_exps": "feed_forward.experts.{expert}.w2",
    }

    def config(self) -> Json:
        return super().config() | {
            "num_dense_layers": self.field("leading_dense_block_count", int, 0),
            "num_experts": self.num_experts,
            "num_experts_per_tok": self.count("expert_used_count"),
            "moe_intermediate_size": self.expert_size,
            "use_expert_bias": self.has_in_any_layer("exp_probs_b.bias"),
            "routed_scaling_factor": self.number("expert_weights_scale", 0.0) or 1.0,
        }


FAMILIES = {"lfm2": Lfm2, "lfm2moe": Lfm2Moe}
