"""Pixtral's tower, with the projector that Mistral 3 gives it."""

from collections.abc import Mapping
from typing import ClassVar

from stoker.contract.errors import StartupError
from stoker.models.fields import Json
from stoker.models.gguf.family import Names, unpaired
from stoker.models.gguf.towers.tower import GgufTower
from stoker.weights.gguf.views import Views

_MISTRAL3 = "Mistral3ForConditionalGeneration", "mistral3"


class Pixtral(GgufTower):
    models: ClassVar[Mapping[str, tuple[str, str]]] = {"llama": _MISTRAL3, "mistral3": _MISTRAL3}
    required_token = "[IMG_BREAK]"
    names: ClassVar[Names] = {
        "v.patch_embd": "vision_tower.patch_conv",
        "v.pre_ln": "vision_tower.ln_pre",
        "v.token_embd.img_break": None,  # a copy of one row of the language model's embedding
        "mm.input_norm": "multi_modal_projector.norm",
        "mm.patch_merger": "multi_modal_projector.patch_merger.merging_layer",
        "mm.1": "multi_modal_projector.linear_1",
        "mm.2": "multi_modal_projector.linear_2",
    }
    block_prefix = "vision_tower.transformer.layers."
    block_names: ClassVar[Names] = {
        "ln1": "attention_norm",
        **{f"attn_{letter}": f"attention.{letter}_proj" for letter in "qkv"},
        "attn_out": "attention.o_proj",
        "ln2": "ffn_norm",
        **{f"ffn_{each}": f"feed_forward.{each}_proj" for each in ("gate", "up", "down")},
    }

    def config(self, architecture: str, text: Json) -> Json:
        if not self.holds("mm.patch_merger.weight"):
            raise StartupError("Pixtral's tower is implemented only with Mistral 3's patch merger")
        return super().config(architecture, text) | {
            "spatial_merge_size": self.merge_size,
            "multimodal_projector_bias": self.holds("mm.1.bias"),
        }

    def vision_config(self) -> Json:
        return super().vision_config() | {
            "hidden_act": "silu" if self.gguf.get("clip.use_silu", bool, False) else "gelu",
            "rope_theta": self.gguf.get("clip.rope.freq_base", float, 10000.0),
        }

    def image_settings(self) -> Json:
        longest_edge = self.count("preproc_image_size", self.count("image_size"))
        return super().image_settings() | {"size": {"longest_edge": longest_edge}}

    def restore_block(self, tensors: Views) -> None:
        for name in ("attn_q.weight", "attn_k.weight"):
            tensors[name] = unpaired(tensors[name], self.head_dim)


TOWERS: dict[str, type[GgufTower]] = {"pixtral": Pixtral}
