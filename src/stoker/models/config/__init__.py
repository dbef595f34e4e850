"""config.json, read and checked. The front reads it too, so nothing here may import NumPy."""

from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from stoker.contract.errors import StartupError, short_repr
from stoker.contract.model_files import ModelFiles
from stoker.models.config import unsupported
from stoker.models.config.common import ModelConfig, stated
from stoker.models.config.decoder import FAMILIES, decoder_config
from stoker.models.config.glm import glm_config
from stoker.models.config.vision import vision_config
from stoker.weights.schemes import read_schemes, stated_quantisation


class Architecture(NamedTuple):
    model_type: str
    text_type: str  # the `model_type` of its language model
    may_nest: bool = False  # whether the language model's fields may be in `text_config`


ARCHITECTURES = {
    name: Architecture(family.model_type, family.model_type, name.startswith("Qwen3_5"))
    for name, family in FAMILIES.items()
} | {
    "Qwen3_5ForConditionalGeneration": Architecture("qwen3_5", "qwen3_5_text", True),
    "Qwen3_5MoeForConditionalGeneration": Architecture("qwen3_5_moe", "qwen3_5_moe_text", True),
    "Glm5NextForCausalLM": Architecture("glm5_next_text", "glm5_next_text", True),
    "Glm5NextForConditionalGeneration": Architecture("glm5_next", "glm5_next_text", True),
    "Idefics3ForConditionalGeneration": Architecture("idefics3", "llama", True),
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


def served_model_type(raw: dict[str, Any]) -> str:
    """The type that `architectures` selects. A text-only export may still state its source's."""
    architecture = _architecture(raw)
    return architecture.model_type if architecture else str(raw.get("model_type")).lower()


def _interpret(files: ModelFiles) -> ModelConfig:
    raw = files.config
    if not (architecture := _architecture(raw)):
        raise StartupError(
            f"the architecture {short_repr(raw.get('architectures') or raw.get('model_type'))} is not "
            f"supported; these are: {', '.join(ARCHITECTURES)}"
        )
    model_type, text_type, may_nest = architecture
    text = raw
    if may_nest:
        text = msgspec.convert(raw.get("text_config") or raw, dict[str, Any])
        text = text | stated({"tie_word_embeddings": raw.get("tie_word_embeddings")})
    if model_type == "idefics3":
        text_type = str(text.get("model_type", text_type))
    unsupported.check_fields(raw, unsupported.WEIGHTS)
    unsupported.check_language_model(text, text_type)

    config = glm_config(text) if text_type == "glm5_next_text" else decoder_config(text, text_type)
    config.vision = vision_config(files, model_type, config.hidden_size)
    config.schemes = read_schemes(stated_quantisation(raw))
    return config


def _architecture(raw: dict[str, Any]) -> Architecture | None:
    """`architectures` decides, and `model_type` only where there is no such list."""
    names = raw.get("architectures")
    if isinstance(names, list):
        found = (each for name, each in ARCHITECTURES.items() if name in names)
    else:
        found = (e for e in ARCHITECTURES.values() if e.model_type == raw.get("model_type"))
    return next(found, None)
