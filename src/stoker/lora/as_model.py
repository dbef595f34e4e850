"""Lets an adapter's folder or Hub id stand for a model: its base, with the adapter always on."""

from pathlib import Path

from msgspec.structs import replace

from stoker.contract.errors import RequestError, StartupError, short_repr
from stoker.contract.files import user_path
from stoker.contract.lora import ADAPTER_CONFIG_FILE, DEFAULT_MAX_RANK, HIGHEST_RANK
from stoker.contract.model_files import CONFIG_FILE, find_tokenizer_file
from stoker.contract.settings import Settings
from stoker.lora.adapter import Adapter, read_adapter
from stoker.weights.hub import SMALL_FILES, find_snapshot
from stoker.weights.index import INDEX_FILE

_MODEL_WEIGHTS = ("model.safetensors", INDEX_FILE)


def adapter_as_model(settings: Settings, cache: str | None) -> tuple[Settings, Adapter] | None:
    """Returns the settings that serve the adapter's base, or None if the model is no adapter.

    Call it only once the model has failed to resolve, so that an ordinary start pays nothing.
    """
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
    return base_settings, adapter


def _find_base(base: str, folder: Path) -> str:
    """A relative path is tried from the working folder, as PEFT does, and then from the adapter."""
    if not user_path(base).is_dir() and (folder / base / CONFIG_FILE).is_file():
        return str(folder / base)
    return base
