"""Reads a model's default sampling parameters and its EOS ids.

They are in generation_config.json, or in a GGUF's metadata.
"""

from pathlib import Path
from typing import Any

from stoker.contract.errors import RequestError, StartupError, short_repr
from stoker.contract.files import read_json, user_path
from stoker.contract.model_files import GENERATION_FILE, ModelFiles
from stoker.contract.params import SamplingParams, token_ids
from stoker.contract.settings import Settings
from stoker.models.resolve import download_folder
from stoker.tokenizer.tokenizer import Tokenizer
from stoker.weights.hub import find_snapshot, is_path

# vLLM takes these keys as defaults. Each maps to its name in `SamplingParams`.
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
# A GGUF has these of them, under `general.sampling`.
_GGUF_KEYS = {
    "temperature": "temp",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def sampling_defaults(files: ModelFiles, settings: Settings) -> dict[str, Any]:
    """Returns fields of `SamplingParams`, from `--generation-config` and its overrides."""
    source = settings.generation_config
    if source == "vllm":
        defaults = {}
    elif source == "auto" or (files.gguf and source == files.name):
        defaults = _read_defaults(_gguf_sampling(files), str(files.gguf_path))
        defaults |= _read_defaults(files.generation_config(), str(files.folder / GENERATION_FILE))
    else:
        path = _find_folder(source, files, settings) / GENERATION_FILE
        defaults = _read_defaults(read_json(path), str(path))
    flag_name = "--override-generation-config"
    overrides = settings.override_generation_config
    if unknown := overrides.keys() - _FIELDS.keys():
        raise StartupError(
            f"{flag_name} takes {', '.join(_FIELDS)}, not {short_repr(min(unknown))}"
        )
    return defaults | _read_defaults(overrides, flag_name)


def end_tokens(files: ModelFiles, tokenizer: Tokenizer) -> set[int]:
    """Returns the model's own EOS ids, whatever `--generation-config` says."""
    if not files.gguf:
        return _configured_end_tokens(files)
    from stoker.tokenizer.gguf.ends import gguf_end_tokens

    return _configured_end_tokens(files) | gguf_end_tokens(files, tokenizer)


def _gguf_sampling(files: ModelFiles) -> dict[str, Any]:
    """The file has 32-bit floats, so its 0.6 is rounded back from 0.6000000238."""
    metadata = files.gguf.metadata if files.gguf else {}
    stated = {name: metadata.get(f"general.sampling.{key}") for name, key in _GGUF_KEYS.items()}
    return {
        name: float(f"{value:.7g}") if isinstance(value, float) else value
        for name, value in stated.items()
    }


def _configured_end_tokens(files: ModelFiles) -> set[int]:
    candidates = [
        (files.folder / GENERATION_FILE, files.generation_config()),
        (files.config_path, files.config),
        (files.config_path, files.config.get("text_config")),
    ]
    for path, config in candidates:
        if isinstance(config, dict) and (ids := config.get("eos_token_id")) is not None:
            try:
                return set(token_ids("eos_token_id", ids if isinstance(ids, list) else [ids]))
            except RequestError:
                raise StartupError(f"{path}: eos_token_id is {short_repr(ids)}, not ids") from None
    return set()


def _find_folder(source: str, files: ModelFiles, settings: Settings) -> Path:
    """Resolves a folder or a Hub id. The model's own id means the commit that is served."""
    if source == files.name:
        return files.folder
    if is_path(source):
        return user_path(source)
    try:
        cache = download_folder(settings)
        wanted = GENERATION_FILE
        snapshot = find_snapshot(
            source, None, cache, required=wanted, patterns=[wanted], token=settings.hf_token
        )
        return snapshot.folder
    except StartupError as error:
        raise StartupError(f"--generation-config: {error}") from None


def _read_defaults(config: dict[str, Any], origin: str) -> dict[str, Any]:
    """Returns the defaults in a config. `origin` names the file or flag, for an error."""
    values = {field: config[key] for key, field in _FIELDS.items() if config.get(key) is not None}
    try:
        SamplingParams(**values)
    except RequestError as error:
        raise StartupError(f"{origin}: {error}") from None
    return values
