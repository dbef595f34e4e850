"""Qwen3-Next, from which Qwen3.5 and Qwen4-Exp start too."""

from typing import ClassVar

from stoker.models.fields import Json
from stoker.models.gguf.family import EXPERT_NAMES, QK_NORM_NAMES, Names
from stoker.models.gguf.hybrid import (
    LINEAR_ATTENTION,
    HybridFamily,
    convolution_weight,
    restore_decay_rates,
)
from stoker.weights.gguf.views import View, Views

# In a layer with attention, `attn_qkv` is that attention's three projections instead.
_RECURRENT_NAMES: Names = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_in": "linear_attn.in_proj_qkvz",
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_a": "linear_attn.A_log",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}


class Qwen3Next(HybridFamily):
    hf_class = "Qwen3NextForCausalLM"
    model_type = "qwen3_next"
    has_experts: ClassVar[bool] = True

    layer_names: ClassVar[Names] = {
        **HybridFamily.layer_names,
        **QK_NORM_NAMES,
        **EXPERT_NAMES,
        "post_attention_norm": "post_attention_layernorm",
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
        "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
        "ffn_up_shexp": "mlp.shared_expert.up_proj",
        "ffn_down_shexp": "mlp.shared_expert.down_proj",
    }
    # These stand below `mtp`, beside its layers.
    mtp_names: ClassVar[Names] = {
        "nextn.eh_proj": "fc",
        "nextn.enorm": "pre_fc_norm_embedding",
        "nextn.hnorm": "pre_fc_norm_hidden",
        "nextn.shared_head_norm": "norm",
    }

    @property
    def num_key_heads(self) -> int:
        return self.count("ssm.group_count")

    @property
    def num_value_heads(self) -> int:
        return self.count("ssm.time_step_rank")

    def is_recurrent(self, index: int) -> bool:
        """Older files state only a period, and that even where the layers do not follow it."""
        return self.holds(f"blk.{index}.ssm_a")

    @property
    def attending_layers(self) -> list[bool]:
        return [not self.is_recurrent(index) for index in range(self.num_layers)]

    def config(self) -> Json:
        config = super().config() | {
            "layer_types": self.attention_or(LINEAR_ATTENTION),
            "attention_bias": self.has_in_any_layer("attn_output.bias"),
            "linear_num_key_heads": self.num_key_heads,
            "linear_num_value_heads": self.num_value_heads,
            "linear_key_head_dim": self.count("ssm.state_size"),
            "linear_value_head_dim": self.count("ssm.inner_size") // self.num_value_heads,
            "linear_conv_kernel_dim": self.count("ssm.conv_kernel"),
        }
        if not self.has_experts:
            return config
        is_dense = self.has_in_layers("ffn_down.weight")
        return config | {
            "num_experts": self.num_experts,
            "num_experts_per_tok": self.count("expert_used_count"),
            "moe_intermediate_size": self.expert_size,
            "shared_expert_intermediate_size": self.field("expert_shared_feed_forward_length", int),
            "mlp_only_layers": [index for index, dense in enumerate(is_dense) if dense],
        }

    def rope_parameters(self) -> Json:
        return super().rope_parameters() | {"partial_rotary_factor": self.rotated_share}

    def layer_prefix(self, index: int) -> str:
        return super().layer_prefix(index) if index < self.num_layers else "mtp."

    def names_of_layer(self, index: int) -> Names:
        if index < self.num_layers:
            return self.layer_names | (_RECURRENT_NAMES if self.is_recurrent(index) else {})
        layer = f"layers.{index - self.num_layers}"
        names = {stored: f"{layer}.{name}" for stored, name in self.layer_names.items()}
        return names | self.mtp_names

    def qkv_rows(self, index: int) -> list[int]:
        """Each head's query is followed by its output's gate."""
        queries, keys, values = super().qkv_rows(index)
        return [2 * queries, keys, values]

    def restore_model(self, tensors: Views) -> None:
        _restore_norms(tensors)

    def restore_layer(self, index: int, tensors: Views) -> None:
        super().restore_layer(index, tensors)
        _restore_norms(tensors)
        if gate := tensors.get("ffn_gate_inp_shexp.weight"):
            tensors["ffn_gate_inp_shexp.weight"] = gate.reshape(1, -1)
        if self.is_recurrent(index):
            self.restore_recurrence(tensors)
            restore_decay_rates(tensors)
            tensors["ssm_conv1d.weight"] = convolution_weight(tensors["ssm_conv1d.weight"])

    def restore_recurrence(self, tensors: Views) -> None:
        """The first files keep transformers' two projections, which go key head by key head.

        Later ones sort the larger into `attn_qkv` and `attn_gate`, whose types may differ. So those
        stay apart, as Qwen3.5 has them, and the smaller is sorted to match.
        """
        if "ssm_in.weight" not in tensors:
            by_field = tensors.pop("ssm_ba.weight").regroup(self.num_key_heads, 2)
            self.split_betas_and_decays(tensors, by_field)

    def split_betas_and_decays(self, tensors: Views, fused: View) -> None:
        halves = fused.split([self.num_value_heads] * 2)
        tensors["ssm_beta.weight"], tensors["ssm_alpha.weight"] = halves


def _restore_norms(tensors: Views) -> None:
    """The converter has added 1 to the weight of every norm but the recurrence's own."""
    for name, weight in tensors.items():
        if "norm" in name and name != "ssm_norm.weight":
            tensors[name] = weight - 1


FAMILIES = {"qwen3next": Qwen3Next}
