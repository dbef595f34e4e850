"""OLMo 2, and Olmo 3, which is converted under the same name but has a sliding window."""

from stoker.models.fields import Json
from stoker.models.gguf.family import QK_NORM_NAMES, GgufFamily


class Olmo2(GgufFamily):
    hf_class = "Olmo2ForCausalLM"
    model_type = "olmo2"
    layer_names = (
        GgufFamily.layer_names
        | QK_NORM_NAMES
        | {
            "post_attention_norm": "post_attention_layernorm",
            "post_ffw_norm": "post_feedforward_layernorm",
        }
    )

    def config(self) -> Json:
        config = super().config() | self.biases()
        window = self.field("attention.sliding_window", int, 0)
        if not window:
            return config
        rope = self.rope_parameters()
        sliding_rope = {"rope_theta": self.number("rope.freq_base_swa", rope["rope_theta"])}
        return config | {
            "architectures": ["Olmo3ForCausalLM"],
            "model_type": "olmo3",
            "sliding_window": window,
            "layer_types": self.layer_types(period=4),
            "rope_parameters": {"full_attention": rope, "sliding_attention": sliding_rope},
        }


FAMILIES = {"olmo2": Olmo2}
