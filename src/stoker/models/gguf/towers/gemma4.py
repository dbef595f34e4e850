"""Gemma 4's tower, and the embedder of pixels that Gemma 4 Unified has in its place."""

import math
from collections.abc import Mapping
from typing import ClassVar

from stoker.models.fields import Json
from stoker.models.gguf.family import Names
from stoker.models.gguf.towers.tower import GgufTower
from stoker.weights.gguf.views import View, Views

_TOWER = "model.vision_tower"
_EMBEDDER = "model.vision_embedder"
_PATCH_WEIGHT = "v.patch_embd.weight"
_POSITIONS = "v.position_embd.weight"  # [2, positions along a side, width]
_PROJECTION: Names = {"mm.input_projection": "model.embed_vision.embedding_projection"}
_LINEARS = {
    **{f"attn_{letter}": f"self_attn.{letter}_proj" for letter in "qkv"},
    "attn_out": "self_attn.o_proj",
    **{f"ffn_{each}": f"mlp.{each}_proj" for each in ("gate", "up", "down")},
}


class AnyGemma4(GgufTower):
    def image_settings(self) -> Json:
        return super().image_settings() | {"do_normalize": True}


class Gemma4(AnyGemma4):
    models: ClassVar[Mapping[str, tuple[str, str]]] = {
        "gemma4": ("Gemma4ForConditionalGeneration", "gemma4")
    }
    names: ClassVar[Names] = _PROJECTION | {
        "v.patch_embd": f"{_TOWER}.patch_embedder.input_proj",
        _POSITIONS: f"{_TOWER}.patch_embedder.position_embedding_table",
        "v.std_bias": f"{_TOWER}.std_bias",
        "v.std_scale": f"{_TOWER}.std_scale",
    }
    block_prefix = f"{_TOWER}.encoder.layers."
    block_names: ClassVar[Names] = {
        "ln1": "input_layernorm",
        "attn_q_norm": "self_attn.q_norm",
        "attn_k_norm": "self_attn.k_norm",
        "attn_post_norm": "post_attention_layernorm",
        "ln2": "pre_feedforward_layernorm",
        "ffn_post_norm": "post_feedforward_layernorm",
        **_LINEARS,  # These name the bounds of each projection.
        **{f"{stored}.weight": f"{module}.linear.weight" for stored, module in _LINEARS.items()},
    }

    def vision_config(self) -> Json:
        head_dim = self.size("v.blk.0.attn_q_norm.weight")
        return super().vision_config() | {
            "head_dim": head_dim,
            "num_key_value_heads": self.size("v.blk.0.attn_k.weight") // head_dim,
            "pooling_kernel_size": self.count("projector.scale_factor", 3),
            "position_embedding_size": self.size(_POSITIONS, 1),
            "rms_norm_eps": self.norm_eps,
            "use_clipped_linears": self.holds("v.blk.0.attn_q.input_max"),
            "standardize": self.holds("v.std_scale"),
        }

    def restore(self, tensors: Views) -> None:
        tensors[_PATCH_WEIGHT] = _channels_last(tensors[_PATCH_WEIGHT].reshape(self.width, -1))

    def restore_block(self, tensors: Views) -> None:
        for name in tensors:
            if name.endswith(("_min", "_max")):
                tensors[name] = tensors[name].reshape()


class Gemma4Unified(AnyGemma4):
    models: ClassVar[Mapping[str, tuple[str, str]]] = {
        "gemma4": ("Gemma4UnifiedForConditionalGeneration", "gemma4_unified")
    }
    names: ClassVar[Names] = _PROJECTION | {
        "v.patch_norm.1": f"{_EMBEDDER}.patch_ln1",
        "v.patch_embd": f"{_EMBEDDER}.patch_dense",
        "v.patch_norm.2": f"{_EMBEDDER}.patch_ln2",
        _POSITIONS: f"{_EMBEDDER}.pos_embedding",
        "v.patch_norm.3": f"{_EMBEDDER}.pos_norm",
    }

    def vision_config(self) -> Json:
        return {
            "patch_size": math.isqrt(self.size(_PATCH_WEIGHT, -1) // 3),  # A token is one patch.
            "pooling_kernel_size": 1,
            "mm_embed_dim": self.width,
            "output_proj_dims": self.width,
            "mm_posemb_size": self.size(_POSITIONS, 1),
            "rms_norm_eps": self.norm_eps,
        }

    def restore(self, tensors: Views) -> None:
        for name in (_PATCH_WEIGHT, "v.patch_norm.1.weight", "v.patch_norm.1.bias"):
            tensors[name] = _channels_last(tensors[name])
        tensors[_POSITIONS] = tensors[_POSITIONS].swapaxes(0, 1)


def _channels_last(view: View) -> View:
    """Reorders the last axis from (channel, y, x), as llama.cpp has it, to (y, x, channel)."""
    return view.reshape(*view.shape[:-1], 3, -1).swapaxes(-1, -2).reshape(*view.shape)


TOWERS: dict[str, type[GgufTower]] = {"gemma4v": Gemma4, "gemma4uv": Gemma4Unified}
