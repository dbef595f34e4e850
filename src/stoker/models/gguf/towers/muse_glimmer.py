"""Muse Glimmer's tower."""

import math
from collections.abc import Mapping
from typing import ClassVar

from stoker.models.fields import Json
from stoker.models.gguf.family import Names, unpaired
from stoker.models.gguf.towers.tower import GgufTower
from stoker.weights.gguf.views import Views

_TOWER = "model.vision_tower"


class MuseGlimmer(GgufTower):
    """The converter has added up the weights of a patch's frames, so here a patch has one."""

    models: ClassVar[Mapping[str, tuple[str, str]]] = {
        "muse-glimmer": ("MuseGlimmerForConditionalGeneration", "muse_glimmer")
    }
    names: ClassVar[Names] = {
        "v.patch_embd": f"{_TOWER}.patch_embedder.patch_embedding",
        "v.position_embd": f"{_TOWER}.patch_embedder.position_embedding_table",
        "v.pre_ln": f"{_TOWER}.ln_pre",
        "v.post_ln": f"{_TOWER}.ln_post",
        "mm.0": "model.vision_adapter.fc1",
        "mm.1": "model.vision_adapter.fc2",
        "mm.2": "model.vision_projection",
    }
    block_prefix = f"{_TOWER}.layers."
    block_names: ClassVar[Names] = {
        "ln1": "norm1",
        **{f"attn_{letter}": f"attn.{letter}_proj" for letter in "qkv"},
        "attn_out": "attn.proj",
        "ln2": "norm2",
        "ffn_up": "mlp.fc1",
        "ffn_down": "mlp.fc2",
    }

    def config(self, architecture: str, text: Json) -> Json:
        inner = self.size("mm.0.weight")
        return super().config(architecture, text) | {"projector_hidden_size": inner}

    def vision_config(self) -> Json:
        side = math.isqrt(self.size("v.position_embd.weight"))
        return super().vision_config() | {
            "patch_temporal": 1,
            "merge_size": self.merge_size,
            "pos_emb_height": side,
            "pos_emb_width": side,
            "layer_norm_eps": self.norm_eps,
        }

    def image_settings(self) -> Json:
        return super().image_settings() | {
            "patch_size": self.patch_size,
            "temporal_patch_size": 1,
            "merge_size": self.merge_size,
        }

    def restore(self, tensors: Views) -> None:
        tensors["v.patch_embd.weight"] = tensors["v.patch_embd.weight"].reshape(self.width, -1)

    def restore_block(self, tensors: Views) -> None:
        for name in ("attn_q.weight", "attn_q.bias", "attn_k.weight", "attn_k.bias"):
            tensors[name] = unpaired(tensors[name], self.head_dim)


TOWERS: dict[str, type[GgufTower]] = {"muse-glimmer": MuseGlimmer}
