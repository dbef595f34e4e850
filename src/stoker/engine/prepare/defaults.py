"""What a model's generation_config.json says about sampling and stopping."""

from pathlib import Path
from typing import Any

from stoker.contract.errors import RequestError, StartupError, short_repr
from stoker.contract.files import read_json, user_path
from stoker.contract.model_files import GENERATION_FILE, ModelFiles
from stoker.contract.params import SamplingParams, token_ids
from stoker.contract.settings import Settings
from stoker.models.resolve import download_folder
from stoker.weights.hub import find_snapshot, is_path

# The fields that vLLM takes as defaults, with their names in `SamplingParams`.
_FIELDS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "skip_special_tokens": "skip_special_tokens",
    "max_new_tokens": "max_tokens",
}


def sampling_defaults(files: ModelFiles, settings: Settings) -> dict[str, Any]:
    """Fields of `SamplingParams`, from `--generation-config` and then from its overrides."""
    source = settings.generation_config
    if source == "vllm":
        defaults = {}
    elif source == "auto":
        defaults = _checked(files.generation_config(), str(files.folder / GENERATION_FILE))
    else:
        path = _find_folder(source, files, settings) / GENERATION_FILE
        defaults = _checked(read_json(path), str(path))
    name, overrides = "--override-generation-config", settings.override_generation_config
    if unknown := overrides.keys() - _FIELDS.keys():
        raise StartupError(f"{name} takes {', '.join(_FIELDS)}, not {short_repr(min(unknown))}")
    return defaults | _checked(overrides, name)


def end_tokens(files: ModelFiles) -> set[int]:
    """The model's own end-of-sequence ids, wherever the sampling defaults come from."""
    places = [
        (files.folder / GENERATION_FILE, files.generation_config()),
        (files.config_path, files.config),
        (files.config_path, files.config.get("text_config")),
    ]
    for path, stated in places:
        if isinstance(stated, dict) and (ids := stated.get("eos_token_id")) is not None:
            try:
                return set(token_ids("eos_token_id", ids if isinstance(ids, list) else [ids]))
            except RequestError:
                raise StartupError(f"{path}: eos_token_id is {short_repr(ids)}, not ids") from None
    return set()


def _find_folder(source: str, files: ModelFiles, settings: Settings) -> Path:
    """`source` is a folder or a Hub id. The model's own id stands for the commit that is served."""
    if source == files.name:
        return files.folder
    if is_path(source):
        return user_path(source)
    try:
        cache, wanted = download_folder(settings), GENERATION_FILE
        return find_snapshot(source, None, cache, required=wanted, patterns=[wanted]).folder
    except StartupError as error:
        raise StartupError(f"--generation-config: {error}") from None


def _checked(stated: dict[str, Any], origin: str) -> dict[str, Any]:
    values = {ours: stated[name] for name, ours in _FIELDS.items() if stated.get(name) is not None}
    try:
        SamplingParams(**values)
    except RequestError as error:
        raise StartupError(f"{origin}: {error}") from None
    return values
