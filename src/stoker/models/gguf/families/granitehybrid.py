"""Granite 4 with Mamba-2 layers."""

from typing import ClassVar

from stoker.models.fields import Json
from stoker.models.gguf.families.granite import GRANITE_EXPERT_NAMES, multipliers
from stoker.models.gguf.family import Names
from stoker.models.gguf.hybrid import LINEAR_ATTENTION, HybridFamily
from stoker.models.gguf.mamba import mamba_names, restore_mamba
from stoker.weights.gguf.views import Views, concatenate


class GraniteHybrid(HybridFamily):
    hf_class = "GraniteMoeHybridForCausalLM"
    model_type = "granitemoehybrid"
    pairs_neighbours = True

    layer_names: ClassVar[Names] = {
        **HybridFamily.layer_names,
        **GRANITE_EXPERT_NAMES,
        **mamba_names("mamba"),
        "ffn_gate_up": "shared_mlp.input_linear",
        "ffn_gate": "shared_mlp.gate_proj",
        "ffn_up": "shared_mlp.up_proj",
        "ffn_down": "shared_mlp.output_linear",
    }

    def config(self) -> Json:
        has_experts = self.has_in_any_layer("ffn_down_exps.weight")
        has_rope = self.field("rope.scaling.finetuned", bool, True)  # llama.cpp's switch for it
        shared_size = self.count("expert_shared_feed_forward_length", self.intermediate_size)
        config = super().config() | multipliers(self)
        config |= {
            "layer_types": self.attention_or(LINEAR_ATTENTION),
            "position_embedding_type": "rope" if has_rope else "nope",
            "attention_bias": self.has_in_any_layer("attn_output.bias"),
            "shared_intermediate_size": shared_size,
            "num_local_experts": self.num_experts if has_experts else 0,
            "num_experts_per_tok": self.count("expert_used_count") if has_experts else 0,
        }
        if has_rope:
            config["rope_parameters"]["partial_rotary_factor"] = self.rotated_share
        if all(self.attending_layers):
            return config
        num_heads = self.count("ssm.time_step_rank")
        return config | {
            "mamba_expand": self.count("ssm.inner_size") // self.hidden_size,
            "mamba_n_heads": num_heads,
            "mamba_d_head": self.count("ssm.inner_size") // num_heads,
            "mamba_n_groups": self.count("ssm.group_count"),
            "mamba_d_state": self.count("ssm.state_size"),
            "mamba_d_conv": self.count("ssm.conv_kernel"),
            "mamba_conv_bias": self.has_in_any_layer("ssm_conv1d.bias"),
            "mamba_proj_bias": self.has_in_any_layer("ssm_in.bias"),
        }

    def restore_layer(self, index: int, tensors: Views) -> None:
        super().restore_layer(index, tensors)
        if "ssm_in.weight" in tensors:
            restore_mamba(tensors)
        for module in ("ffn_gate", "ffn_up", "ffn_down"):  # Beside experts, the MLP is "shared".
            if weight := tensors.pop(f"{module}_shexp.weight", None):
                tensors[f"{module}.weight"] = weight
        # LoRA adapters know these two as one module, but only one type can stay packed in it.
        halves = [tensors["ffn_gate.weight"], tensors["ffn_up.weight"]]
        if halves[0].packed_type == halves[1].packed_type:
            del tensors["ffn_gate.weight"], tensors["ffn_up.weight"]
            tensors["ffn_gate_up.weight"] = concatenate(halves)


FAMILIES = {"granitehybrid": GraniteHybrid}
