"""What a model's generation_config.json says about sampling and stopping."""

from pathlib import Path
from typing import Any

from stoker.contract.errors import RequestError, StartupError, brief
from stoker.contract.files import read_json, user_path
from stoker.contract.params import SamplingParams, token_ids

FILE = "generation_config.json"
_FIELDS = {
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")},
    "max_new_tokens": "max_tokens",
}
_OVERRIDES = _FIELDS | {name: name for name in ("presence_penalty", "frequency_penalty")}


def sampling_defaults(folder: Path, source: str, overrides: dict[str, Any]) -> dict[str, Any]:
    """Fields of `SamplingParams`. `source` is `auto`, `vllm` for none, or another folder."""
    defaults = {}
    if source != "vllm":
        path = (folder if source == "auto" else user_path(source)) / FILE
        defaults = _checked(read_json(path, optional=source == "auto"), _FIELDS, str(path))
    name = "--override-generation-config"
    if unknown := overrides.keys() - _OVERRIDES.keys():
        raise StartupError(f"{name} takes {', '.join(_OVERRIDES)}, not {brief(min(unknown))}")
    return defaults | _checked(overrides, _OVERRIDES, name)


def _checked(stated: dict[str, Any], names: dict[str, str], origin: str) -> dict[str, Any]:
    values = {ours: stated[name] for name, ours in names.items() if stated.get(name) is not None}
    try:
        SamplingParams(**values)
    except RequestError as error:
        raise StartupError(f"{origin}: {error}") from None
    return values


def end_tokens(folder: Path) -> set[int]:
    """The model's own end-of-sequence ids, wherever the sampling defaults come from."""
    for path in (folder / FILE, folder / "config.json"):
        stated = read_json(path, optional=True)
        ids, text_config = stated.get("eos_token_id"), stated.get("text_config")
        if ids is None and isinstance(text_config, dict):
            ids = text_config.get("eos_token_id")
        if ids is not None:
            try:
                return set(token_ids("eos_token_id", ids if isinstance(ids, list) else [ids]))
            except RequestError:
                raise StartupError(f"{path}: eos_token_id is {brief(ids)}, not ids") from None
    return set()
