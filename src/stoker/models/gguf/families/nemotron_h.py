"""Nemotron-H, with or without experts."""

from typing import ClassVar

from stoker.contract.errors import StartupError
from stoker.models.fields import Json
from stoker.models.gguf.family import Names
from stoker.models.gguf.hybrid import HybridFamily
from stoker.models.gguf.mamba import mamba_names, restore_mamba
from stoker.models.mamba import ATTENTION, MAMBA
from stoker.weights.gguf.views import Views

# Only a layer of its type has each of these tensors.
_LAYER_TYPES = {
    "ssm_in.weight": MAMBA,
    "attn_output.weight": ATTENTION,
    "ffn_down.weight": "mlp",
    "ffn_down_exps.weight": "moe",
}
_ATTENTION_NAMES: Names = {
    "attn_norm": "norm",
    "attn_q": "mixer.q_proj",
    "attn_k": "mixer.k_proj",
    "attn_v": "mixer.v_proj",
    "attn_output": "mixer.o_proj",
}
_MOE_NAMES: Names = {
    "ffn_gate_inp": "mixer.gate",
    "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
    "ffn_up_exps": "mixer.experts.{expert}.up_proj",
    "ffn_down_exps": "mixer.experts.{expert}.down_proj",
    "ffn_up_shexp": "mixer.shared_experts.up_proj",
    "ffn_down_shexp": "mixer.shared_experts.down_proj",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
}
# The converter makes one block of the MTP layer's attention and its experts.
_MTP_NAMES: Names = {
    **{stored: f"0.{name}" for stored, name in _ATTENTION_NAMES.items()},
    **{stored: f"1.{name}" for stored, name in _MOE_NAMES.items()},
    "nextn.eh_proj": "0.eh_proj",
    "nextn.enorm": "0.enorm",
    "nextn.hnorm": "0.hnorm",
    "post_attention_norm": "1.norm",
    "nextn.shared_head_norm": "1.final_layernorm",
}


class NemotronH(HybridFamily):
    hf_class = "NemotronHForCausalLM"
    model_type = "nemotron_h"
    pairs_neighbours = True  # Although there is no RoPE, the converter does this.

    layer_names: ClassVar[Names] = {
        **_ATTENTION_NAMES,
        **_MOE_NAMES,
        **mamba_names("mixer"),
        "ffn_up": "mixer.up_proj",
        "ffn_down": "mixer.down_proj",
    }

    @property
    def intermediate_size(self) -> int:
        """In a model that also has experts, the metadata gives only their width."""
        shapes = (self.shape(f"blk.{index}.ffn_down.weight") for index in range(self.num_layers))
        return next((shape[-1] for shape in shapes if shape), self.hidden_size)

    def config(self) -> Json:
        num_heads = self.count("ssm.time_step_rank")
        layer_types = [self._layer_type(index) for index in range(self.num_layers)]
        config = super().config()
        del config["rope_parameters"]
        eps = config.pop("rms_norm_eps") or self.number("attention.layer_norm_epsilon")
        config |= {
            "layer_norm_epsilon": eps,
            "layers_block_type": layer_types,
            "mamba_num_heads": num_heads,
            "mamba_head_dim": self.count("ssm.inner_size") // num_heads,
            "n_groups": self.count("ssm.group_count"),
            "ssm_state_size": self.count("ssm.state_size"),
            "conv_kernel": self.count("ssm.conv_kernel"),
            "use_conv_bias": self.has_in_any_layer("ssm_conv1d.bias"),
            "use_bias": self.has_in_any_layer("ssm_in.bias"),
            "mlp_bias": self.has_in_any_layer("ffn_down.bias", "ffn_down_shexp.bias"),
        }
        if "moe" not in layer_types:
            return config
        if isinstance(self.field("expert_used_count", int | list[int]), list):
            raise StartupError("experts that differ by layer, as in Puzzle, are not implemented")
        return config | {
            **self.routing(),
            "moe_shared_expert_intermediate_size": self.count("expert_shared_feed_forward_length"),
            "moe_latent_size": self.field("moe_latent_size", int, 0) or None,
        }

    def _layer_type(self, index: int) -> str:
        for name, layer_type in _LAYER_TYPES.items():
            if self.holds(f"blk.{index}.{name}"):
                return layer_type
        raise StartupError(f"it lacks the tensors of layer {index}")

    def layer_prefix(self, index: int) -> str:
        return super().layer_prefix(index) if index < self.num_layers else "mtp.layers."

    def names_of_layer(self, index: int) -> Names:
        return self.layer_names if index < self.num_layers else _MTP_NAMES

    def restore_layer(self, index: int, tensors: Views) -> None:
        super().restore_layer(index, tensors)
        if "ssm_in.weight" in tensors:
            restore_mamba(tensors)


FAMILIES = {"nemotron_h": NemotronH, "nemotron_h_moe": NemotronH}
