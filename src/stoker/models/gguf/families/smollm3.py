"""SmolLM3. Older files do not say which layers have no RoPE, and it is then every fourth."""

from stoker.models.fields import Json
from stoker.models.gguf.family import GgufFamily


class SmolLm3(GgufFamily):
    hf_class = "SmolLM3ForCausalLM"
    model_type = "smollm3"
    pairs_neighbours = True

    def config(self) -> Json:
        has_rope = self.field("attention.rope_pattern", list[bool], [])
        return super().config() | self.biases() | {"no_rope_layers": list(map(int, has_rope))}


FAMILIES = {"smollm3": SmolLm3}
