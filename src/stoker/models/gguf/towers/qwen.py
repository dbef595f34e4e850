"""The towers of Qwen2.5-VL, of Qwen3-VL and its successors, and of GLM, which has their layout."""

from collections.abc import Mapping
from typing import ClassVar

from stoker.contract.errors import StartupError
from stoker.models.fields import Json, without_nulls
from stoker.models.gguf.family import Names
from stoker.models.gguf.towers.tower import GgufTower
from stoker.weights.gguf.container import Gguf
from stoker.weights.gguf.views import Views, concatenate

ROOT = "model.visual"
_PATCH_WEIGHT = "v.patch_embd.weight"
_ATTENTION_NAMES: Names = {
    "ln1": "norm1",
    "attn_qkv": "attn.qkv",
    "attn_out": "attn.proj",
    "ln2": "norm2",
}
_GATED_MLP_NAMES: Names = {f"ffn_{each}": f"mlp.{each}_proj" for each in ("gate", "up", "down")}


class TwoFrameTower(GgufTower):
    """A patch has two frames, for each of which the converter stores a convolution."""

    block_prefix = f"{ROOT}.blocks."

    def vision_config(self) -> Json:
        return super().vision_config() | {
            "spatial_merge_size": self.merge_size,
            "out_hidden_size": self.count("projection_dim"),
        }

    def restore(self, tensors: Views) -> None:
        frames = tensors[_PATCH_WEIGHT], tensors.pop(f"{_PATCH_WEIGHT}.1")
        shape = self.width, 3, 1, self.patch_size, self.patch_size
        tensors[_PATCH_WEIGHT] = concatenate([each.reshape(*shape) for each in frames], axis=2)

    def restore_block(self, tensors: Views) -> None:
        for suffix in ("weight", "bias"):
            if f"attn_q.{suffix}" in tensors:
                parts = [tensors.pop(f"attn_{letter}.{suffix}") for letter in "qkv"]
                tensors[f"attn_qkv.{suffix}"] = concatenate(parts)


class QwenTower(TwoFrameTower):
    published_tokens: ClassVar[tuple[int, int]]  # the fewest and the most of an image

    def image_settings(self) -> Json:
        token_area = (self.patch_size * self.merge_size) ** 2
        fewest, most = self.published_tokens
        return super().image_settings() | {
            "min_pixels": self.count("image_min_pixels", fewest * token_area),
            "max_pixels": self.count("image_max_pixels", most * token_area),
        }


class Qwen25(QwenTower):
    models: ClassVar[Mapping[str, tuple[str, str]]] = {
        "qwen2vl": ("Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl")
    }
    names: ClassVar[Names] = {
        "v.patch_embd": f"{ROOT}.patch_embed.proj",
        "v.post_ln": f"{ROOT}.merger.ln_q",
        "mm.0": f"{ROOT}.merger.mlp.0",
        "mm.2": f"{ROOT}.merger.mlp.2",
    }
    block_names: ClassVar[Names] = _ATTENTION_NAMES | _GATED_MLP_NAMES
    published_tokens = 4, 16384

    def vision_config(self) -> Json:
        period = self.count("n_wa_pattern")
        return super().vision_config() | {
            "fullatt_block_indexes": list(range(period - 1, self.num_blocks, period)),
            "window_size": self.count("window_size", 112),
        }


class Qwen3(QwenTower):
    models: ClassVar[Mapping[str, tuple[str, str]]] = {
        "qwen3vl": ("Qwen3VLForConditionalGeneration", "qwen3_vl"),
        "qwen3vlmoe": ("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe"),
        "qwen35": ("Qwen3_5ForConditionalGeneration", "qwen3_5"),
        "qwen35moe": ("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe"),
        "qwen4exp": ("Qwen4ExpForConditionalGeneration", "qwen4_exp"),
    }
    names: ClassVar[Names] = {
        "v.patch_embd": f"{ROOT}.patch_embed.proj",
        "v.position_embd": f"{ROOT}.pos_embed",
        "v.post_ln": f"{ROOT}.merger.norm",
        "mm.0": f"{ROOT}.merger.linear_fc1",
        "mm.2": f"{ROOT}.merger.linear_fc2",
    }
    block_names: ClassVar[Names] = _ATTENTION_NAMES | {
        "ffn_up": "mlp.linear_fc1",
        "ffn_down": "mlp.linear_fc2",
    }
    published_tokens = 64, 16384

    @property
    def deepstack_blocks(self) -> list[int]:
        blocks = range(self.num_blocks)
        return [index for index in blocks if self.holds(f"v.deepstack.{index}.fc1.weight")]

    def check_model(self, model: Gguf) -> None:
        super().check_model(model)
        expected = model.get(f"{model.get('general.architecture')}.n_deepstack_layers", int, 0)
        if len(self.deepstack_blocks) != expected:
            found = len(self.deepstack_blocks)
            raise StartupError(f"it has {found} deepstack layers, but the model takes {expected}")

    def vision_config(self) -> Json:
        return super().vision_config() | {
            "num_position_embeddings": self.size("v.position_embd.weight"),
            "deepstack_visual_indexes": self.deepstack_blocks,
        }

    def restore(self, tensors: Views) -> None:
        """The converter numbers each deepstack merger by its block."""
        super().restore(tensors)
        modules = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}
        for number, block in enumerate(self.deepstack_blocks):
            for stored, module in modules.items():
                for suffix in ("weight", "bias"):
                    name = f"{ROOT}.deepstack_merger_list.{number}.{module}.{suffix}"
                    tensors[name] = tensors.pop(f"v.deepstack.{block}.{stored}.{suffix}")


class Glm5(TwoFrameTower):
    models: ClassVar[Mapping[str, tuple[str, str]]] = {
        "glm5-next": ("Glm5NextForConditionalGeneration", "glm5_next")
    }
    names: ClassVar[Names] = {
        "v.patch_embd": f"{ROOT}.patch_embed.proj",
        "v.post_ln": f"{ROOT}.post_layernorm",
        "mm.patch_merger": f"{ROOT}.downsample",
        "mm.model.fc": f"{ROOT}.merger.proj",
        "mm.post_norm": f"{ROOT}.merger.post_projection_norm",
        **{f"mm.{each}": f"{ROOT}.merger.{each}_proj" for each in ("gate", "up", "down")},
    }
    block_names: ClassVar[Names] = {
        **_ATTENTION_NAMES,
        **_GATED_MLP_NAMES,
        "attn_q_norm": "attn.q_norm",
        "attn_k_norm": "attn.k_norm",
    }

    def vision_config(self) -> Json:
        return super().vision_config() | {
            "projection_intermediate_size": self.size("mm.up.weight"),
            "attention_bias": self.holds("v.blk.0.attn_out.bias"),
            "rms_norm_eps": self.norm_eps,
            "swiglu_limit": self.field("swiglu_clamp", float, None),
        }

    def image_settings(self) -> Json:
        token_area = (self.patch_size * self.merge_size) ** 2
        limits = {
            f"{end}_image_tokens": self.count(f"image_{end}_pixels", 0) // token_area or None
            for end in ("min", "max")
        }
        sizes = {"patch_size": self.patch_size, "merge_size": self.merge_size}
        return super().image_settings() | sizes | without_nulls(limits)


TOWERS: dict[str, type[GgufTower]] = {
    "qwen2.5vl_merger": Qwen25,
    "qwen3vl_merger": Qwen3,
    "glm5v": Glm5,
}
