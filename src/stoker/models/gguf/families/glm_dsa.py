"""GLM-5 to 5.3."""

from stoker.models.fields import Json
from stoker.models.gguf.families.deepseek import DeepseekV32

_FIRST_SHARING_CONTEXT = 1 << 20  # GLM-5.2 brought this context, and layers that share indexers.


class GlmDsa(DeepseekV32):
    hf_class = "GlmMoeDsaForCausalLM"
    model_type = "glm_moe_dsa"

    def config(self) -> Json:
        indexer_types = ["full" if each else "shared" for each in self.indexing_layers()]
        return super().config() | {"indexer_types": indexer_types}

    def indexing_layers(self) -> list[bool]:
        """Returns whether each layer makes a selection of its own.

        GLM-5.2's first files do not say, and may have an indexer's tensors in every layer. As in
        llama.cpp, they are known by their context, and get that model's pattern.
        """
        if self.has("attention.indexer.types"):
            stated: list[bool] = self.field("attention.indexer.types", list[bool])
            return stated[: self.num_layers]
        has_indexer = self.has_in_layers("indexer.attn_k.weight")
        if all(has_indexer) and self.count("context_length") >= _FIRST_SHARING_CONTEXT:
            return [index < 2 or index % 4 == 2 for index in range(self.num_layers)]
        return has_indexer


FAMILIES = {"glm-dsa": GlmDsa}
