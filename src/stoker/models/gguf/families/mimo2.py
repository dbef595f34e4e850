"""MiMo-V2-Flash, and the language model of MiMo-V2.5."""

from stoker.models.fields import Json
from stoker.models.gguf.family import APPENDED_MTP_NAMES, SIGMOID_EXPERT_NAMES, GgufFamily
from stoker.models.overrides import FULL_ATTENTION
from stoker.models.windowed import SLIDING_ATTENTION

FULL_LAYER_INTERVAL = 6


class MiMoV2(GgufFamily):
    hf_class = "MiMoV2FlashForCausalLM"
    model_type = "mimo_v2_flash"
    layer_names = (GgufFamily.layer_names | SIGMOID_EXPERT_NAMES | APPENDED_MTP_NAMES) | {
        "attn_sinks.weight": "self_attn.attention_sink_bias",
        # An MTP layer's last norm has either of these names.
        "layer_output_norm": "final_layernorm",
        "nextn.shared_head_norm": "final_layernorm",
    }

    def config(self) -> Json:
        types = self.layer_types(FULL_LAYER_INTERVAL)
        kv_heads = dict(zip(types, self.per_layer("attention.head_count_kv"), strict=False))
        with_sinks = {kind for i, kind in enumerate(types) if self._has(i, "attn_sinks")}
        fields = {
            "layer_types": types,
            "sliding_window": self.count("attention.sliding_window"),
            "num_key_value_heads": kv_heads.get(FULL_ATTENTION, self.num_kv_heads),
            "swa_num_key_value_heads": kv_heads.get(SLIDING_ATTENTION),
            "add_full_attention_sink_bias": FULL_ATTENTION in with_sinks,
            "add_swa_attention_sink_bias": SLIDING_ATTENTION in with_sinks,
            "v_head_dim": self.head_width("attention.value_length"),
            "attention_value_scale": self.number("attention.value_scale", 1.0),
            "attention_bias": self.biases()["attention_bias"],
            "partial_rotary_factor": self.rotated_share,
            "swa_rope_theta": self.number("rope.freq_base_swa", 10000.0),
            "norm_topk_prob": True,  # The file does not say, and llama.cpp always renormalises.
            "moe_layer_freq": [int(self._has(i, "ffn_gate_inp")) for i in range(self.num_layers)],
        }
        return super().config() | self.routing() | fields

    def layer_prefix(self, index: int) -> str:
        if index < self.num_layers:
            return super().layer_prefix(index)
        return f"model.mtp.layers.{index - self.num_layers}."

    def _has(self, index: int, module: str) -> bool:
        return self.holds(f"blk.{index}.{module}.weight")


FAMILIES = {"mimo2": MiMoV2}
