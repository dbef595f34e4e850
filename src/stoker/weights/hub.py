"""Finds the folder on this machine that a model's name stands for, and downloads into it.

A cached snapshot is used without the network only if it is known to be whole, by the list of the
commit's files that `huggingface_hub` keeps in its cache.
"""

import contextlib
import fnmatch
import glob
import logging
import os
from pathlib import Path
from typing import NamedTuple

from stoker.contract.errors import StartupError, short_repr
from stoker.contract.files import read_json, user_path
from stoker.contract.model_files import (
    CONFIG_FILE,
    GENERATION_FILE,
    MODULES_FILE,
    SENTENCE_CONFIG_FILE,
    SENTENCE_LENGTH_FILE,
    TEMPLATE_FOLDER,
    TIKTOKEN_FILE,
    TOKENIZER_FILE,
    GgufHeader,
)
from stoker.weights.index import INDEX_FILE, SINGLE_FILE, shard_names
from stoker.weights.modelopt_config import MODELOPT_FILE

SMALL_FILES = [
    CONFIG_FILE,
    MODELOPT_FILE,
    GENERATION_FILE,
    TOKENIZER_FILE,
    TIKTOKEN_FILE,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    f"{TEMPLATE_FOLDER}/*.jinja",
    "processor_config.json",
    "preprocessor_config.json",
    MODULES_FILE,
    SENTENCE_CONFIG_FILE,
    SENTENCE_LENGTH_FILE,
    INDEX_FILE,
]
# These nearly always repeat tokenizer.json and config.json, or else the tensors show that they are
# missing. Earlier releases did not fetch them, so their absence does not stop an offline start.
_DISPENSABLE = ["added_tokens.json", MODELOPT_FILE]

log = logging.getLogger("stoker")


class AbsentFileError(StartupError):
    """The Hub answered that the repository has no such file."""


class Snapshot(NamedTuple):
    """A folder of the user's own, or one commit of a Hub repository in the cache."""

    name: str
    folder: Path
    commit: str | None = None
    cache: str | None = None  # the Hub cache's folder, unless it is the default one
    listing: frozenset[str] | None = None  # the commit's files, if the cache has their list
    token: str | None = None  # replaces the Hub's own, such as HF_TOKEN
    gguf: GgufHeader | None = None  # set if the model is a GGUF among these files

    def file_names(self) -> list[str]:
        """Returns the commit's files if they are listed, and otherwise those that are here.

        Large GGUFs are published in a subfolder for each type, so one level of those counts.
        """
        if self.listing is not None:
            return list(self.listing)
        paths = (*self.folder.glob("*"), *self.folder.glob("*/*"))
        return [str(path.relative_to(self.folder)) for path in paths if not path.is_dir()]

    @property
    def has_only_gguf(self) -> bool:
        """Whether GGUF files are its only weights. A config.json often lies beside them."""
        if self.holds([SINGLE_FILE]) or self.holds([INDEX_FILE]):
            return False
        suffixes = {Path(name).suffix.lower() for name in self.file_names()}
        return ".gguf" in suffixes and ".safetensors" not in suffixes

    def shards(self, *, mtp: bool = False) -> list[str]:
        """Returns the names of the weights' files, whether or not they are downloaded."""
        if self.gguf:
            return self.gguf.files
        exists = None if self.listing is None else self.listing.__contains__
        return shard_names(self.folder, exists, mtp=mtp)

    def holds(self, names: list[str]) -> bool:
        return all((self.folder / name).exists() for name in names)

    def lacks(self, patterns: list[str]) -> bool:
        """Returns whether a file that matches a pattern is listed in the commit but absent here."""
        listed = self.listing or ()
        return not all(self.holds(fnmatch.filter(listed, pattern)) for pattern in patterns)

    def fetch(self, names: list[str]) -> None:
        """Downloads, at this commit, those of the files that are absent."""
        if self.commit is None or self.holds(names):
            return
        from huggingface_hub import snapshot_download

        patterns = [glob.escape(name) for name in names]
        try:
            snapshot_download(
                self.name,
                revision=self.commit,
                cache_dir=self.cache,
                allow_patterns=patterns,
                token=self.token,
            )
        except Exception as error:  # The library lets its HTTP client's many errors through.
            raise download_error(self.name, self.token, error) from None


def find_snapshot(
    name: str,
    revision: str | None = None,
    cache: str | None = None,
    *,
    required: str = CONFIG_FILE,
    patterns: list[str] = SMALL_FILES,
    for_weights: bool = False,
    token: str | None = None,
) -> Snapshot:
    """Resolves the revision, and downloads the files that match `patterns`.

    As in transformers, the commit is the one that the `required` file comes from. A mirror may
    hold an older commit than its API names.

    `for_weights` says that the caller will go on to fetch the weights. A cached commit that lacks
    them is then not preferred to the Hub's current one. One that lacks only small files is
    completed, so that answers stay the same and no weights download again.
    """
    if folder := local_folder(name):
        return Snapshot(name, folder.absolute())
    cached = find_cached(name, revision, cache)
    if cached and cached.holds([required]) and (not for_weights or cached.holds(cached.shards())):
        if cached.listing is not None and not cached.lacks(patterns):
            return cached._replace(token=token)
        revision = cached.commit
    try:
        snapshot = _download(name, revision, cache, required, patterns, token)
    except Exception as error:  # The library lets its HTTP client's many errors through.
        needed = [pattern for pattern in patterns if pattern not in _DISPENSABLE]
        cached = find_cached(name, revision, cache)  # The attempt may have added the listing.
        if not cached or cached.lacks(needed):
            raise download_error(name, token, error) from None
        snapshot = cached
    if snapshot.listing is None:
        log.warning(
            "The Hub gave no list of the files of %s, so the cached copy is used as it is: %s",
            short_repr(name, 200),
            snapshot.folder,
        )
    return snapshot._replace(token=token)


def local_folder(name: str) -> Path | None:
    """Returns the folder of that name, or None if the name can only be a Hub id."""
    folder = user_path(name)
    if folder.is_file():
        raise StartupError(
            f"{folder} is a file, and no GGUF; name the folder that holds config.json"
        )
    if folder.is_dir():
        return folder
    if is_path(name):
        raise StartupError(f"there is no folder {short_repr(name, 200)}")
    return None


def names_gguf(name: str) -> bool:
    """Returns whether the name can only be a GGUF: it is one's file, or has a tag after a colon."""
    path = user_path(name)
    if path.is_dir():
        return False
    if path.suffix.lower() == ".gguf":
        return True
    if not path.is_file():
        return ":" in name and "://" not in name
    with contextlib.suppress(OSError), path.open("rb") as file:  # Ollama's files have no suffix.
        return file.read(4) == b"GGUF"
    return False


def is_path(name: str) -> bool:
    """Returns whether the name's form rules out a Hub id."""
    return name.startswith(("/", ".", "~")) or name.count("/") > 1


def _download(
    name: str,
    revision: str | None,
    cache: str | None,
    required: str,
    patterns: list[str],
    token: str | None,
) -> Snapshot:
    import huggingface_hub as hub

    # This request fails at once if there is no network, where a download would retry for 23 s.
    url = hub.hf_hub_url(name, required, revision=revision)
    timeout = hub.constants.HF_HUB_ETAG_TIMEOUT
    commit = hub.get_hf_file_metadata(url, token=token, timeout=timeout).commit_hash
    path = hub.snapshot_download(
        name, revision=commit, cache_dir=cache, allow_patterns=patterns, token=token
    )
    # Asking by the revision's name has the cache note which commit that name stands for.
    hub.hf_hub_download(name, required, revision=revision, cache_dir=cache, token=token)
    return _snapshot_in_cache(name, Path(path), cache)


def cache_folder(cache: str | None) -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return user_path(cache or HF_HUB_CACHE)


def find_cached(name: str, revision: str | None, cache: str | None) -> Snapshot | None:
    """Returns the cached snapshot of the revision, even if it is incomplete."""
    repository = _repository_folder(name, cache)
    try:  # A ref that was written by hand may end in a line break.
        commit = (repository / "refs" / (revision or "main")).read_text().strip()
    except (OSError, ValueError):
        commit = revision or "main"
    folder = repository / "snapshots" / commit
    try:
        return _snapshot_in_cache(name, folder, cache) if folder.is_dir() else None
    except (OSError, ValueError):  # No repository can have this name.
        return None


def snapshot_at(name: str, commit: str, cache: str | None) -> Snapshot:
    """Returns the commit's place in the cache, which may not exist yet."""
    return Snapshot(name, _repository_folder(name, cache) / "snapshots" / commit, commit, cache)


def _repository_folder(name: str, cache: str | None) -> Path:
    return cache_folder(cache).absolute() / f"models--{name.replace('/', '--')}"


def _snapshot_in_cache(name: str, folder: Path, cache: str | None) -> Snapshot:
    listing = _read_listing(name, folder, cache)
    return Snapshot(name, folder, commit=folder.name, cache=cache, listing=listing)


def _read_listing(name: str, folder: Path, cache: str | None) -> frozenset[str] | None:
    """Reads the commit's files from the list that `huggingface_hub` keeps beside the snapshots.

    The library's own reader imports its HTTP client, which would add 0.4 s and 24 MiB to every
    start. So it is asked only if the list is not in the one format that is known here.
    """
    with contextlib.suppress(StartupError):
        match read_json(folder.parent.parent / "trees" / f"{folder.name}.json"):
            case {"format_version": 1, "files": dict(files)}:
                return frozenset(files)
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        tree = get_cached_repo_tree(name, revision=folder.name, cache_dir=cache)
    except CachedRepoTreeNotFoundError:
        return None
    return frozenset(file.path for file in tree)


def download_error(name: str, token: str | None, error: Exception) -> StartupError:
    from huggingface_hub.errors import RemoteEntryNotFoundError

    kind = AbsentFileError if isinstance(error, RemoteEntryNotFoundError) else StartupError
    reason = " ".join(str(error).split())[:400]
    has_token = token or os.environ.get("HF_TOKEN")
    hint = "" if has_token else " A private or gated model needs HF_TOKEN."
    return kind(
        f"{short_repr(name, 200)} is not a folder, and downloading it failed: {reason}{hint}"
    )
