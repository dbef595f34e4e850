"""From a model's name to a folder on this machine."""

import os
from collections.abc import Callable
from pathlib import Path

from stoker.contract.errors import StartupError, brief
from stoker.contract.files import read_json

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "processor_config.json",
    "preprocessor_config.json",
    INDEX_FILE,
]


def shard_names(folder: Path) -> list[str]:
    """The files that hold the weights. A lone file wins over an index, as in transformers."""
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    shards = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise StartupError(f"{folder / INDEX_FILE} has no weight_map from tensors to files")
    return sorted(set(shards.values()))


def locate(model: str, check: Callable[[Path], object]) -> Path:
    """The model's folder. `check` sees it first, and can refuse it before any weights download."""
    folder = Path(model).expanduser()
    if folder.is_file():
        raise StartupError(f"{folder} is a file; name the folder that holds config.json")
    if not folder.is_dir():
        if model.startswith(("/", ".", "~")) or model.count("/") > 1:
            raise StartupError(f"there is no folder {brief(model, 200)}")
        cached = _cached(model)
        if cached is None:
            folder = _download(model, SMALL_FILES)
            check(folder)
            return _download(model, shard_names(folder), revision=folder.name)
        folder = cached
    check(folder)
    return folder


def _cached(model: str) -> Path | None:
    """A whole copy in the Hub's cache. Using it unasked needs no network and keeps answers fixed.

    The cache's layout is documented, and reading it here avoids importing an HTTP client.
    """
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = Path(HF_HUB_CACHE, "models--" + model.replace("/", "--"))
    try:
        folder = repository / "snapshots" / (repository / "refs/main").read_text().strip()
    except OSError:
        return None
    needed = ["config.json", "tokenizer.json", "tokenizer_config.json", *shard_names(folder)]
    return folder if all((folder / name).exists() for name in needed) else None


def _download(model: str, names: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=names))
    except Exception as error:  # the library lets its HTTP client's many errors through
        reason = " ".join(str(error).split())[:300]
        hint = "" if os.environ.get("HF_TOKEN") else " A private or gated model needs HF_TOKEN."
        raise StartupError(
            f"{brief(model, 200)} is not a folder, and downloading it failed: {reason}{hint}"
        ) from None
