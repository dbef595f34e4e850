"""Llama, under whose name SmolLM2 and Mistral are converted too."""

from stoker.contract.errors import StartupError
from stoker.models.fields import Json
from stoker.models.gguf.family import GgufFamily, add_absent_biases
from stoker.weights.gguf.views import Views


class Llama(GgufFamily):
    hf_class = "LlamaForCausalLM"
    model_type = "llama"
    other_model_types = ("mistral", "ministral")
    pairs_neighbours = True

    def config(self) -> Json:
        if self.field("expert_count", int, 0):
            raise StartupError("it is a Mixtral, which is not supported")
        if self.count("rope.dimension_count", self.head_dim) != self.head_dim:
            raise StartupError("rotating only a part of each head is not implemented for Llama")
        return super().config() | self.biases()

    def restore_layer(self, index: int, tensors: Views) -> None:
        """A Qwen2 that was recast as a Llama has no bias on its attention's output."""
        super().restore_layer(index, tensors)
        if self.biases()["attention_bias"]:
            add_absent_biases(tensors, ("attn_k", "attn_v", "attn_output"))


FAMILIES = {"llama": Llama}
