"""Finds a model's family among the files in `families/`, and reads its config."""

import importlib
import pkgutil
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from stoker.contract.errors import StartupError, short_repr
from stoker.contract.model_files import ModelFiles
from stoker.models import families
from stoker.models.config import Architecture, ModelConfig
from stoker.models.fields import AllowedValues, Json, check_allowed
from stoker.weights.quant_config import calibrates_another_cache, read_schemes, stated_quantisation

# This stands at the top level, even where the language model's config is nested.
_ALLOWED_WEIGHT_FILES: AllowedValues = {
    "transformers_weights": ("model.safetensors", "model.safetensors.index.json")
}
# A decoder's other classes have its name with one of these endings. They pool, and do not generate.
_POOLING_NAME = re.compile(r"(\w+?)(?:Text)?(Model|For(?:Sequence|Token)Classification)")


def architectures(likely_type: str = "") -> Iterator[Architecture]:
    """Yields every family's architectures.

    Files are imported only as they are reached, and those named like `likely_type` come first. So a
    start does not get slower as families are added.
    """
    names = [module.name for module in pkgutil.iter_modules(families.__path__)]
    likely = sorted(filter(likely_type.replace("-", "_").startswith, names), key=len, reverse=True)
    for name in dict.fromkeys(likely + names):
        yield from importlib.import_module(f"{families.__name__}.{name}").ARCHITECTURES


def architecture_of_type(model_type: str) -> Architecture | None:
    return next((each for each in architectures(model_type) if each.model_type == model_type), None)


def find_architecture(raw: Json) -> Architecture | None:
    """The list `architectures` decides. `model_type` counts only where there is no such list."""
    names = raw.get("architectures")
    model_type = str(raw.get("model_type"))
    if not isinstance(names, list):
        return architecture_of_type(model_type)
    if match := _pooling_name(raw):
        typed = architecture_of_type(model_type)
        if typed and typed.name.startswith(f"{match[1]}For"):
            return typed
    return next((each for each in architectures(model_type) if each.name in names), None)


def pooling_suffix(raw: Json) -> str:
    """Returns the ending of the config's class, such as "Model", or "" if it has no pooling one."""
    match = _pooling_name(raw)
    return match[2] if match else ""


def _pooling_name(raw: Json) -> re.Match[str] | None:
    """A list that also names a class that generates does not count."""
    names = raw.get("architectures")
    if not isinstance(names, list) or not names:
        return None
    matches = [_POOLING_NAME.fullmatch(str(name)) for name in names]
    return matches[0] if all(matches) else None


def read_config(model: ModelFiles | Path, max_model_len: int | None = None) -> ModelConfig:
    """Returns the config of a model that can be served at this length, or by default at its own."""
    config = read_config_for_any_length(model)
    check_context_length(config, max_model_len)
    if max_model_len is not None:
        config.set_max_model_len(max_model_len)
    return config


def check_context_length(config: ModelConfig, max_model_len: int | None) -> None:
    limit = config.context_limit
    if max_model_len is not None and max_model_len > limit:
        raise StartupError(
            f"--max-model-len {max_model_len} is more than the model's {limit} positions; "
            f"use --max-model-len {limit}"
        )


def read_config_for_any_length(model: ModelFiles | Path) -> ModelConfig:
    """Leaves the context's length unchecked. Past its own, a draft model only guesses worse."""
    files = ModelFiles.of(model)
    try:
        return _read_config(files)
    except (StartupError, msgspec.ValidationError) as error:
        raise StartupError(f"{files.config_path}: {error}") from None


def check_draft_config(draft: ModelConfig, model: ModelConfig) -> None:
    if draft.vocab_size != model.vocab_size:
        raise StartupError(
            f"its vocabulary has {draft.vocab_size} tokens, but the model's has {model.vocab_size}"
        )


def _read_config(files: ModelFiles) -> ModelConfig:
    raw = files.config
    architecture = find_architecture(raw)
    if architecture is None:
        stated = short_repr(raw.get("architectures") or raw.get("model_type"))
        known = ", ".join(each.name for each in architectures())
        raise StartupError(
            f"the architecture {stated} is not supported, but --model-impl transformers serves "
            f"most other decoders, more slowly; these are supported: {known}"
        )
    check_allowed(raw, _ALLOWED_WEIGHT_FILES)

    text = raw
    if architecture.may_nest:
        text = dict(msgspec.convert(raw.get("text_config") or raw, Json))
        if raw.get("tie_word_embeddings") is not None:
            text["tie_word_embeddings"] = raw["tie_word_embeddings"]
    config = architecture.read_config(text)
    if architecture.vision and architecture.vision.is_present(files):
        config.vision_class = architecture.vision
        if not files.language_model_only:
            config.set_vision(architecture.vision.read(files, config.hidden_size))
    config.is_from_gguf = files.gguf is not None
    config.pooling = files.pooling
    quantisation = stated_quantisation(raw)
    config.schemes = read_schemes(quantisation)
    config.calibrates_another_cache = calibrates_another_cache(quantisation)
    return config
