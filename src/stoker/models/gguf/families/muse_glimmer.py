"""Muse Glimmer."""

from stoker.models.fields import Json
from stoker.models.gguf.family import QK_NORM_NAMES, SANDWICH_NORM_NAMES, GgufFamily
from stoker.models.windowed import SLIDING_ATTENTION
from stoker.weights.gguf.views import Views

FULL_LAYER_INTERVAL = 4
NORMS_WITH_ONE_ADDED = ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")


class MuseGlimmer(GgufFamily):
    hf_class = "MuseGlimmerForCausalLM"
    model_type = "muse_glimmer_text"
    pairs_neighbours = True
    layer_names = (
        GgufFamily.layer_names
        | QK_NORM_NAMES
        | SANDWICH_NORM_NAMES
        | {"attn_gate": "self_attn.gate_proj"}
    )

    def config(self) -> Json:
        types = self.layer_types(FULL_LAYER_INTERVAL)
        theta = self.rope_parameters()["rope_theta"]
        return super().config() | {
            "attention_bias": self.biases()["attention_bias"],
            "sliding_window": self.count("attention.sliding_window"),
            "layer_types": types,
            "layer_rope_theta": [theta if kind == SLIDING_ATTENTION else 0 for kind in types],
            "output_multiplier": self.number("logit_scale"),
            "final_logit_softcapping": self.number("final_logit_softcapping", None),
        }

    def restore_layer(self, index: int, tensors: Views) -> None:
        super().restore_layer(index, tensors)
        for module in NORMS_WITH_ONE_ADDED:
            tensors[f"{module}.weight"] -= 1
        # The converter has made up these weights, which hold `qk_scale_factor`.
        for name in ("attn_q_norm.weight", "attn_k_norm.weight"):
            tensors[name] = tensors[name].regroup(self.head_dim // 2, 2)


FAMILIES = {"muse-glimmer": MuseGlimmer}
