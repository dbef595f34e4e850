"""Ministral 3, and the language model of Mistral 3, which may be a plain Mistral."""

from stoker.models.fields import Json
from stoker.models.gguf.family import GgufFamily


class Mistral3(GgufFamily):
    hf_class = "Ministral3ForCausalLM"
    model_type = "ministral3"
    other_model_types = ("mistral",)
    pairs_neighbours = True

    def rope_parameters(self) -> Json:
        rope = super().rope_parameters()
        if mscale_all_dim := self.number("rope.scaling.yarn_log_multiplier", 0.0):
            rope |= {"mscale": 1.0, "mscale_all_dim": mscale_all_dim}
        if beta := self.number("attention.temperature_scale", 0.0):
            rope |= {
                "llama_4_scaling_beta": beta,
                "original_max_position_embeddings": self.original_context,
            }
        return rope


FAMILIES = {"mistral3": Mistral3}
