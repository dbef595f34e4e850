"""From a model's name to a folder on this machine."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from stoker.contract.errors import StartupError, brief
from stoker.contract.files import read_json, user_path

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
UNINDEXED_FILE = "kpool_aux.safetensors"  # where exllamav3's GLM keeps its indexers' pooling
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
    extra = [UNINDEXED_FILE] * (folder / UNINDEXED_FILE).exists()
    if not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE, *extra]
    if not (folder / SINGLE_FILE).exists():
        return sorted({*_indexed(folder), *extra})
    with contextlib.suppress(StartupError):
        # A quantiser may put the MTP layer in a file of its own, and then index the two.
        if SINGLE_FILE in (indexed := _indexed(folder)):
            return sorted(name for name in {*indexed, *extra} if (folder / name).exists())
    return [SINGLE_FILE, *extra]


def _indexed(folder: Path) -> set[str]:
    shards = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise StartupError(f"{folder / INDEX_FILE} has no weight_map from tensors to files")
    return set(shards.values())


def locate(
    model: str,
    check: Callable[[Path], object],
    revision: str | None = None,
    cache: str | None = None,
    *,
    weights: bool = True,
) -> Path:
    """The model's folder. `check` sees it first, and can refuse it before any weights download."""
    folder = local(model) or cached(model, revision, cache)
    shards = shard_names(folder) if folder and weights else []
    if folder and (folder == local(model) or _holds(folder, "config.json", *shards)):
        check(folder)
        return folder
    folder = download(model, SMALL_FILES, revision, cache)
    check(folder)
    if not weights:
        return folder
    return download(model, [*shard_names(folder), UNINDEXED_FILE], folder.name, cache)


def locate_tokenizer(name: str, revision: str | None, cache: str | None) -> Path:
    found = local(name) or cached(name, revision, cache)
    return found or download(name, SMALL_FILES, revision, cache)


def local(name: str) -> Path | None:
    """None for what can only be a Hub id."""
    folder = user_path(name)
    if folder.is_file():
        raise StartupError(f"{folder} is a file; name the folder that holds config.json")
    if folder.is_dir():
        return folder
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise StartupError(f"there is no folder {brief(name, 200)}")
    return None


def cached(model: str, revision: str | None, cache: str | None) -> Path | None:
    """A copy in the Hub's cache. Using it unasked needs no network and keeps answers fixed.

    The cache's layout is documented, and reading it here avoids importing an HTTP client.
    """
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = user_path(cache or HF_HUB_CACHE) / ("models--" + model.replace("/", "--"))
    try:
        commit = (repository / "refs" / (revision or "main")).read_text().strip()
    except OSError:
        commit = revision or "main"
    folder = repository / "snapshots" / commit
    return folder if _holds(folder, "tokenizer.json", "tokenizer_config.json") else None


def _holds(folder: Path, *names: str) -> bool:
    return all((folder / name).exists() for name in names)


def download(model: str, names: list[str], revision: str | None, cache: str | None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(model, revision=revision, cache_dir=cache, allow_patterns=names)
        )
    except Exception as error:  # the library lets its HTTP client's many errors through
        reason = " ".join(str(error).split())[:300]
        hint = "" if os.environ.get("HF_TOKEN") else " A private or gated model needs HF_TOKEN."
        raise StartupError(
            f"{brief(model, 200)} is not a folder, and downloading it failed: {reason}{hint}"
        ) from None
