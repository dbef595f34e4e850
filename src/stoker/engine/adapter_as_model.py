"""Lets an adapter's folder or Hub id stand for a model: its base, with the adapter always on."""

import logging
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from stoker.contract.errors import RequestError, StartupError, short_repr
from stoker.contract.files import user_path
from stoker.contract.lora import ADAPTER_CONFIG_FILE, DEFAULT_MAX_RANK, HIGHEST_RANK
from stoker.contract.model_files import CONFIG_FILE, MODULES_FILE, find_tokenizer_file
from stoker.contract.pooling import read_pooler_config
from stoker.contract.settings import Settings
from stoker.lora.adapter import Adapter, read_adapter
from stoker.models.pooling import sentence_transformers as files
from stoker.weights.hub import SMALL_FILES, Snapshot, find_snapshot, names_gguf
from stoker.weights.index import INDEX_FILE

_MODEL_WEIGHTS = ("model.safetensors", INDEX_FILE)

log = logging.getLogger("stoker")


def adapter_as_model(settings: Settings, cache: str | None) -> tuple[Settings, Adapter] | None:
    """Returns the settings that serve the adapter's base, or None if the model is no adapter.

    Call it only once the model has failed to resolve, so that an ordinary start pays nothing.
    """
    if names_gguf(settings.model):  # A file's name is not to be looked for on the Hub.
        return None
    try:
        config = ADAPTER_CONFIG_FILE
        snapshot = find_snapshot(
            settings.model,
            settings.revision,
            cache,
            required=config,
            patterns=[config],
            token=settings.hf_token,
        )
    except StartupError:
        return None
    folder = snapshot.folder
    has_own_weights = any(
        name in (snapshot.listing or ()) or (folder / name).exists() for name in _MODEL_WEIGHTS
    )
    if has_own_weights or not (folder / ADAPTER_CONFIG_FILE).is_file():
        return None
    try:
        small_files = tuple(name for name in SMALL_FILES if name != CONFIG_FILE)
        adapter = read_adapter(
            settings.model,
            settings.model,
            cache,
            revision=snapshot.commit,
            also=small_files,
            token=settings.hf_token,
        )
    except RequestError as error:
        raise StartupError(str(error)) from None
    if not adapter.base:
        raise StartupError(
            f"{short_repr(settings.model, 200)} is a LoRA adapter whose {ADAPTER_CONFIG_FILE} has "
            "no base_model_name_or_path. Serve its base, and give it in --lora-modules"
        )
    rank = min(HIGHEST_RANK, max(DEFAULT_MAX_RANK, adapter.config.highest_rank))
    # A trainer saves the tokenizer beside the adapter, with the chat template that it trained on.
    own_tokenizer = str(folder) if find_tokenizer_file(folder) else None
    base_settings = replace(
        settings,
        model=_find_base(adapter.base, folder),
        revision=adapter.base_revision,
        tokenizer=settings.tokenizer or own_tokenizer,
        enable_lora=True,
        max_lora_rank=settings.max_lora_rank or rank,
    )
    if (folder / MODULES_FILE).exists():
        base_settings = _with_own_pooling(base_settings, snapshot)
    return base_settings, adapter


def _with_own_pooling(settings: Settings, snapshot: Snapshot) -> Settings:
    """sentence-transformers saves an adapter with the pooling that it was trained for."""
    name = short_repr(snapshot.name, 200)
    pipeline = files.read_pipeline(snapshot, files.read_modules(snapshot.folder))
    if pipeline.dense_modules:
        raise StartupError(f"{name} is a LoRA adapter with Dense layers of its own. Merge it")
    text = files.read_text_settings(snapshot.folder)
    if any(text.prompts.values()) or text.do_lower_case or text.activation_fn:
        log.warning("The base's prompts, do_lower_case and activation_fn apply, not %s's.", name)
    if pipeline.pooling is None or settings.runner == "generate":
        return settings
    given = read_pooler_config(settings.pooler_config)
    own: dict[str, Any] = {}
    if given.seq_pooling_type is None:
        own["seq_pooling_type"] = pipeline.pooling
    if given.use_activation is None:
        own["use_activation"] = pipeline.normalises
    return replace(
        settings,
        runner="pooling",
        pooler_config=settings.pooler_config | own,
        max_model_len=settings.max_model_len or text.max_seq_length,
    )


def _find_base(base: str, folder: Path) -> str:
    """A relative path is tried from the working folder, as PEFT does, and then from the adapter."""
    if not user_path(base).is_dir() and (folder / base / CONFIG_FILE).is_file():
        return str(folder / base)
    return base
