"""Qwen3.5 and its successors, dense and MoE."""

from stoker.models.fields import Json
from stoker.models.gguf.families.qwen3next import Qwen3Next
from stoker.weights.gguf.views import View, Views, concatenate


class Qwen35Moe(Qwen3Next):
    hf_class = "Qwen3_5MoeForCausalLM"
    model_type = "qwen3_5_moe_text"

    def rope_parameters(self) -> Json:
        """llama.cpp's M-RoPE has a fourth axis, which these models leave empty."""
        rope = super().rope_parameters()
        if sections := self.field("rope.dimension_sections", list[int], None):
            rope |= {"mrope_interleaved": True, "mrope_section": sections[:3]}
        return rope

    def restore_recurrence(self, tensors: Views) -> None:
        """Newer files fuse the four projections in pairs, and all files tile the value heads."""
        key_rows = 2 * self.num_key_heads * self.count("ssm.state_size")  # with the queries
        value_rows = self.count("ssm.inner_size")
        if fused := tensors.pop("attn_qkv_gate.weight", None):
            parts = fused.split([key_rows + value_rows, value_rows])
            tensors["attn_qkv.weight"], tensors["attn_gate.weight"] = parts
        if fused := tensors.pop("ssm_beta_alpha.weight", None):
            self.split_betas_and_decays(tensors, fused)
        if self.num_value_heads == self.num_key_heads:
            return

        for name in ("attn_qkv.weight", "ssm_conv1d.weight"):
            keys, values = tensors[name].split([key_rows, value_rows])
            tensors[name] = concatenate([keys, self._grouped(values)])
        for module in ("attn_gate", "ssm_beta", "ssm_alpha"):
            tensors[f"{module}.weight"] = self._grouped(tensors[f"{module}.weight"])
        for name in ("ssm_a", "ssm_dt.bias"):
            tensors[name] = self._grouped(tensors[name])
        tensors["ssm_out.weight"] = self._grouped(tensors["ssm_out.weight"], axis=1)

    def _grouped(self, tiled: View, axis: int = 0) -> View:
        """Makes the value heads of each key head neighbours again.

        The file has the first value head of every key head, then the second of each, and so on.
        """
        return tiled.regroup(self.num_value_heads // self.num_key_heads, self.num_key_heads, axis)


class Qwen35(Qwen35Moe):
    hf_class = "Qwen3_5ForCausalLM"
    model_type = "qwen3_5_text"
    has_experts = False


FAMILIES = {"qwen35": Qwen35, "qwen35moe": Qwen35Moe}
