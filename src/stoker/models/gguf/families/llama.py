"""Llama, under whose name SmolLM2 and Mistral are converted too."""

from stoker.contract.errors import StartupError
from stoker.models.fields import Json
from stoker.models.gguf.family import GgufFamily


class Llama(GgufFamily):
    hf_class = "LlamaForCausalLM"
    model_type = "llama"
    pairs_neighbours = True

    def config(self) -> Json:
        if self.field("expert_count", int, 0):
            raise StartupError("it is a Mixtral, which is not supported")
        if self.count("rope.dimension_count", self.head_dim) != self.head_dim:
            raise StartupError("rotating only a part of each head is not implemented for Llama")
        return super().config() | self.biases() | {"other_model_types": ["mistral", "ministral"]}


FAMILIES = {"llama": Llama}
