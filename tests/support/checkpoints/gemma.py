"""Gives tiny Gemma checkpoints the layouts in which Google publishes them."""

import json

from safetensors.torch import load_file

from support.checkpoints.editing import edit_json, edit_tensors
from support.files import CONFIGS

TEXT_ONLY_GEMMA3 = {
    "head_dim": 10,
    "sliding_window": 37,
    "sliding_window_pattern": 2,
    "query_pre_attn_scalar": 23,
    "attention_bias": True,
    "final_logit_softcapping": 4.0,
    "attn_logit_softcapping": 0.5,
}


def rename_tensors(folder, rename):
    stored = load_file(folder / "model.safetensors")
    renamed = {rename(name): tensor for name, tensor in stored.items()}
    edit_tensors(folder, dict.fromkeys(stored) | renamed)


def restore_text_config(folder, name):
    """transformers saves RoPE, layer types and heads in newer forms than the published files'."""
    saved = json.loads((folder / "config.json").read_text())["text_config"]
    original = json.loads((CONFIGS / f"{name}.json").read_text())["text_config"]
    tokens = {key: saved[key] for key in ("vocab_size", "bos_token_id", "eos_token_id")}
    edit_json(folder / "config.json", text_config=original | tokens)


def rename_as_gemma3(folder):
    """The published tensors have the names of transformers 4.50."""

    def rename(name):
        name = name.removeprefix("model.").replace("language_model.model.", "language_model.")
        name = name.replace("language_model.", "language_model.model.")
        name = name.replace("vision_tower.vision_model.", "vision_tower.")
        return name.replace("vision_tower.", "vision_tower.vision_model.")

    rename_tensors(folder, rename)


def publish_gemma3(folder):
    rename_as_gemma3(folder)
    restore_text_config(folder, "tiny-gemma3")


def publish_gemma4_moe(folder):
    restore_text_config(folder, "tiny-gemma4-moe")


def publish_gemma4_e(folder):
    """The published files keep keys and values for the layers that use those of earlier ones."""
    stored = load_file(folder / "model.safetensors")
    unused = {
        name.replace(".layers.3.", ".layers.4."): tensor
        for name, tensor in stored.items()
        if ".layers.3.self_attn.k_" in name or ".layers.3.self_attn.v_" in name
    }
    edit_tensors(folder, unused)
