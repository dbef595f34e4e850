"""config.json, read and checked. The front reads it too, so nothing here may import NumPy."""

from pathlib import Path
from typing import Any

import msgspec

from stoker.contract.errors import StartupError, brief
from stoker.contract.model_files import ModelFiles
from stoker.models.config.common import ModelConfig, stated
from stoker.models.config.decoder import FAMILIES, decoder_config
from stoker.models.config.glm import glm_config
from stoker.models.config.vision import vision_config
from stoker.weights.schemes import read_schemes, stated_quantisation

# Architecture: its `model_type`, and its language model's if that is nested in `text_config`.
ARCHITECTURES = {name: (family.model_type, "") for name, family in FAMILIES.items()} | {
    "Qwen3_5ForConditionalGeneration": ("qwen3_5", "qwen3_5_text"),
    "Qwen3_5MoeForConditionalGeneration": ("qwen3_5_moe", "qwen3_5_moe_text"),
    "Glm5NextForConditionalGeneration": ("glm5_next", "glm5_next_text"),
    "Idefics3ForConditionalGeneration": ("idefics3", "llama"),
}


def read_config(model: ModelFiles | Path, max_model_len: int | None = None) -> ModelConfig:
    """Refuses a model that cannot be served, or not at this length."""
    files = ModelFiles.of(model)
    try:
        config = _interpret(files)
    except (StartupError, msgspec.ValidationError) as error:
        raise StartupError(f"{files.config_path}: {error}") from None
    limit, window = config.context_limit, config.sliding_window
    if window is not None and window < min(limit, max_model_len or limit):
        raise StartupError(
            f"this model uses a sliding window of {window} tokens, which is not implemented; "
            f"--max-model-len {window} stays inside the window and works"
        )
    if max_model_len is not None and max_model_len > limit:
        raise StartupError(
            f"--max-model-len {max_model_len} is more than the model's {limit} positions; "
            f"use --max-model-len {limit}"
        )
    return config


def check_draft(draft: ModelConfig, model: ModelConfig) -> None:
    """Its context may be shorter than the model's: past that, it only guesses worse."""
    if draft.vocab_size != model.vocab_size:
        raise StartupError(
            f"its vocabulary has {draft.vocab_size} tokens, but the model's has {model.vocab_size}"
        )


def _interpret(files: ModelFiles) -> ModelConfig:
    raw = files.config
    model_type, text_type = _architecture(raw)
    text = raw
    if text_type:
        text = msgspec.convert(raw.get("text_config") or raw, dict[str, Any])
        text = text | stated({"tie_word_embeddings": raw.get("tie_word_embeddings")})
    if model_type == "idefics3":
        text_type = str(text.get("model_type", text_type))
    activation = text.get("hidden_act") or "silu"
    if str(activation).strip().lower() not in ("silu", "swish"):
        raise StartupError(f"hidden_act {brief(activation)} is not implemented, only silu")

    is_glm = model_type == "glm5_next"
    config = glm_config(text) if is_glm else decoder_config(text, text_type or model_type)
    config.vision = vision_config(files, model_type, config.hidden_size)
    config.schemes = read_schemes(stated_quantisation(raw))
    return config


def _architecture(raw: dict[str, Any]) -> tuple[str, str]:
    names = raw.get("architectures")
    for name, types in ARCHITECTURES.items():
        if name in names if isinstance(names, list) else raw.get("model_type") == types[0]:
            return types
    raise StartupError(
        f"the architecture {brief(names or raw.get('model_type'))} is not supported; "
        f"these are: {', '.join(ARCHITECTURES)}"
    )
