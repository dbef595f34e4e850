"""SigLIP, as the tower of Idefics3 and SmolVLM, and of Gemma 3."""

from collections.abc import Mapping
from typing import ClassVar

from stoker.models.fields import Json
from stoker.models.gguf.family import Names
from stoker.models.gguf.towers.tower import GgufTower
from stoker.weights.gguf.views import Views

# Gemma 3's placeholder follows the other tokens, and older files leave it out.
_GEMMA3_BASE_VOCABULARY = 262144


def _outer_names(root: str) -> Names:
    return {
        "v.patch_embd": f"{root}.embeddings.patch_embedding",
        "v.position_embd": f"{root}.embeddings.position_embedding",
        "v.post_ln": f"{root}.post_layernorm",
    }


class Siglip(GgufTower):
    block_names: ClassVar[Names] = {
        "ln1": "layer_norm1",
        "attn_q": "self_attn.q_proj",
        "attn_k": "self_attn.k_proj",
        "attn_v": "self_attn.v_proj",
        "attn_out": "self_attn.out_proj",
        "ln2": "layer_norm2",
        "ffn_up": "mlp.fc1",
        "ffn_down": "mlp.fc2",
    }
    usual_scale_factor: ClassVar[int]

    @property
    def merge_size(self) -> int:
        return self.count("projector.scale_factor", self.usual_scale_factor)

    @property
    def num_tokens(self) -> int:
        """The tokens of one tile."""
        return (self.count("image_size") // self.patch_size // self.merge_size) ** 2

    def vision_config(self) -> Json:
        own = {"image_size": self.count("image_size"), "layer_norm_eps": self.norm_eps}
        return super().vision_config() | own


class Idefics3(Siglip):
    models: ClassVar[Mapping[str, tuple[str, str]]] = {
        "llama": ("Idefics3ForConditionalGeneration", "idefics3")
    }
    required_token = "<fake_token_around_image>"
    names: ClassVar[Names] = _outer_names("model.vision_model") | {
        "mm.model.fc": "model.connector.modality_projection.proj"
    }
    block_prefix = "model.vision_model.encoder.layers."
    usual_scale_factor = 2

    def config(self, architecture: str, text: Json) -> Json:
        return super().config(architecture, text) | {"scale_factor": self.merge_size}

    def image_settings(self) -> Json:
        tile_side = self.count("image_size")
        return super().image_settings() | {
            "size": {"longest_edge": self.count("preproc_image_size", 4 * tile_side)},
            "max_image_size": {"longest_edge": tile_side},
            "image_seq_len": self.num_tokens,
        }


class Gemma3(Siglip):
    models: ClassVar[Mapping[str, tuple[str, str]]] = {
        "gemma3": ("Gemma3ForConditionalGeneration", "gemma3")
    }
    names: ClassVar[Names] = _outer_names("vision_tower") | {
        "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
        "mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight",
    }
    block_prefix = "vision_tower.encoder.layers."
    usual_scale_factor = 4

    def config(self, architecture: str, text: Json) -> Json:
        config = super().config(architecture, text) | {"mm_tokens_per_image": self.num_tokens}
        if text["vocab_size"] == _GEMMA3_BASE_VOCABULARY:
            # The tower's features replace the token's embedding, so an unused one serves as well.
            config["image_token_id"] = _GEMMA3_BASE_VOCABULARY - 1
        return config

    def restore(self, tensors: Views) -> None:
        tensors["mm.soft_emb_norm.weight"] -= 1


TOWERS: dict[str, type[GgufTower]] = {"idefics3": Idefics3, "gemma3": Gemma3}
