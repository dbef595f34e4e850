"""Finds the GGUF that a model's name stands for, on this machine or on the Hub.

A name is a file, a folder or a repository. The last two may be followed by `:TAG`, and a repository
also by `/FILE.gguf`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from stoker.contract.errors import StartupError, short_repr
from stoker.contract.files import user_path
from stoker.contract.model_files import GgufHeader
from stoker.weights.gguf.choice import choose, matching, model_files
from stoker.weights.gguf.container import Gguf, read_headers, read_local_headers, split_names
from stoker.weights.gguf.header import Source
from stoker.weights.hub import Snapshot, download_error, find_cached, is_path, snapshot_at

_TIMEOUT_SECONDS = 30


class HubOptions(NamedTuple):
    revision: str | None = None
    cache: str | None = None
    token: str | None = None
    is_guess: bool = False  # Nothing has asked for a GGUF, so safetensors files come first.


class NoGgufError(StartupError):
    """The Hub could not be asked, or the repository's model is no GGUF."""


class _NoRangesError(Exception):
    """The Hub did not send a part of a file."""


def find_gguf(
    name: str,
    options: HubOptions,
    *,
    download: bool,
    check: Callable[[Gguf], object] = lambda gguf: None,
) -> Snapshot:
    """Returns a snapshot that has its `gguf`. Without `download`, the files may be absent.

    `check` may refuse a model by its header, before it downloads.
    """
    place, tag = parse_name(name)
    path = user_path(place).absolute()
    if path.is_dir():
        folder = Snapshot(name, path)
        return _with_header(folder, choose(folder.file_names(), tag, str(path)))
    if path.exists() or is_path(place) or (not tag and name.lower().endswith(".gguf")):
        if tag:
            raise StartupError(f"there is no folder {short_repr(place, 200)}")
        return _with_header(Snapshot(name, path.parent), path.name)
    return _find_on_hub(place, tag, options, download=download, check=check)


def parse_name(name: str) -> tuple[str, str | None]:
    """Returns the file, folder or repository, and the tag or the file's name within it."""
    if user_path(name).exists():
        return name, None
    place, colon, tag = name.rpartition(":")
    if colon:
        return place, None if tag.lower() in ("", "latest") else tag
    owner, *rest = name.split("/", 2)
    is_in_repository = len(rest) == 2 and not is_path(f"{owner}/") and not Path(owner).exists()
    if is_in_repository and name.lower().endswith(".gguf"):
        return f"{owner}/{rest[0]}", rest[1]
    return name, None


def _with_header(snapshot: Snapshot, name: str) -> Snapshot:
    return snapshot._replace(gguf=read_local_headers(snapshot.folder, name))


def _find_on_hub(
    repository: str,
    tag: str | None,
    options: HubOptions,
    *,
    download: bool,
    check: Callable[[Gguf], object],
) -> Snapshot:
    cached = find_cached(repository, options.revision, options.cache)
    if cached:
        cached = cached._replace(token=options.token)
        # Without a tag, only the whole list of files shows which one is preferred.
        names = cached.file_names() if tag or cached.listing else []
        found = matching(names, tag)
        if len(found) == 1 and cached.holds(split_names(found[0])):
            return _with_header(cached, found[0])
    try:
        snapshot = _list_files(repository, options)
    except NoGgufError:
        found = matching(_whole_files(cached), tag) if cached else []
        if cached and len(found) == 1:
            return _with_header(cached, found[0])
        raise
    if options.is_guess and not snapshot.has_only_gguf:
        raise NoGgufError(f"{repository} has safetensors files")
    assert snapshot.listing is not None
    name = choose(snapshot.listing, tag, repository)
    for absent in sorted(set(split_names(name)) - snapshot.listing):
        raise StartupError(f"{repository} lacks the split {short_repr(absent, 200)}")
    snapshot = _at_served_commit(snapshot, name, options.revision)
    if not snapshot.holds(split_names(name)):
        header = remote_header(snapshot, name, is_needed=not download)
        if header:
            check(Gguf(Path(repository), header))
        if not download:
            return snapshot._replace(gguf=header)
    _download(snapshot, split_names(name), options.revision)
    return _with_header(snapshot, name)


def _whole_files(snapshot: Snapshot) -> list[str]:
    return [name for name in snapshot.file_names() if snapshot.holds(split_names(name))]


def _list_files(repository: str, options: HubOptions) -> Snapshot:
    import huggingface_hub as hub

    try:
        info = hub.model_info(
            repository, revision=options.revision, token=options.token, timeout=_TIMEOUT_SECONDS
        )
        commit = str(info.sha)
        names = hub.list_repo_files(repository, revision=commit, token=options.token)
    except Exception as error:  # The library lets its HTTP client's many errors through.
        raise NoGgufError(str(download_error(repository, options.token, error))) from None
    if not model_files(names):
        raise NoGgufError(f"{repository} has no GGUF file")
    snapshot = snapshot_at(repository, commit, options.cache)
    return snapshot._replace(listing=frozenset(names), token=options.token)


def _at_served_commit(snapshot: Snapshot, name: str, revision: str | None) -> Snapshot:
    """A mirror may hold an older commit than its API names, so the file says which one counts."""
    import huggingface_hub as hub

    url = hub.hf_hub_url(snapshot.name, name, revision=revision)
    try:
        served = hub.get_hf_file_metadata(url, token=snapshot.token, timeout=_TIMEOUT_SECONDS)
    except Exception as error:  # The library lets its HTTP client's many errors through.
        raise download_error(snapshot.name, snapshot.token, error) from None
    moved = snapshot_at(snapshot.name, str(served.commit_hash or snapshot.commit), snapshot.cache)
    return snapshot._replace(folder=moved.folder, commit=moved.commit)


def _download(snapshot: Snapshot, names: list[str], revision: str | None) -> None:
    from huggingface_hub import hf_hub_download

    snapshot.fetch(names)
    try:  # Asking by the revision's name has the cache note which commit that name stands for.
        hf_hub_download(
            snapshot.name,
            names[0],
            revision=revision,
            cache_dir=snapshot.cache,
            token=snapshot.token,
        )
    except Exception as error:
        raise download_error(snapshot.name, snapshot.token, error) from None


def remote_header(snapshot: Snapshot, name: str, *, is_needed: bool) -> GgufHeader | None:
    """Range requests fetch only the start of each file. Some mirrors do not answer those."""
    try:
        return read_headers(name, functools.partial(_open_remote, snapshot))
    except _NoRangesError as error:
        if is_needed:
            reason = short_repr(str(error), 200)
            raise StartupError(f"the Hub gave no header of {name}: {reason}") from None
        return None


@contextlib.contextmanager
def _open_remote(snapshot: Snapshot, name: str) -> Iterator[Source]:
    import huggingface_hub as hub
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    url = hub.hf_hub_url(snapshot.name, name, revision=snapshot.commit)

    def read(offset: int, size: int) -> bytes:
        headers = build_hf_headers(token=snapshot.token)
        headers["Range"] = f"bytes={offset}-{offset + size - 1}"
        with hub.get_session().stream(
            "GET", url, headers=headers, timeout=_TIMEOUT_SECONDS, follow_redirects=True
        ) as response:
            if response.status_code != 206:
                raise _NoRangesError(f"a range request had the status {response.status_code}")
            return bytes(response.read())

    try:
        size = hub.get_hf_file_metadata(url, token=snapshot.token, timeout=_TIMEOUT_SECONDS).size
        yield Source(name, f"{snapshot.name}/{name}", size or 0, read)
    except StartupError:
        raise
    except Exception as error:  # The library lets its HTTP client's many errors through.
        raise _NoRangesError(str(error)) from None
