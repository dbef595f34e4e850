"""Decides which folders a control route may read weights and adapters from."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from stoker.api.web.options import ServerOptions
from stoker.contract.errors import RequestError, StartupError, short_repr
from stoker.contract.files import user_path
from stoker.weights.index import INDEX_FILE, weight_map

_READ_SUFFIXES = (".json", ".safetensors")  # No loader opens any other file of a folder.


def allowed_folder(options: ServerOptions, given: str, param: str) -> Path:
    """Returns the real path of the folder that a request names in its field `param`.

    It raises a 403 if the folder, or a file that a loader would open in it, is outside
    `--allowed-control-folders`. That error is the same whether or not the path exists. Only a path
    that is allowed can get the 404 for a missing folder. It reads the disk, so call it on a thread.
    """
    roots = [Path(root) for root in options.allowed_control_folders]
    folder = _real_path(given, param)
    if not _is_under(folder, roots):
        raise _refusal(short_repr(given, 200), roots, param)
    try:
        if not folder.is_dir():
            raise RequestError(f"There is no folder {short_repr(given, 200)}.", param, status=404)
        for name in _files_read(folder):
            if not _is_under(_real_path(folder / name, param), roots + _hub_blobs(folder)):
                raise _refusal(f"{short_repr(name, 200)} in {short_repr(given, 200)}", roots, param)
    except OSError as error:
        raise RequestError(
            f"Cannot read {short_repr(given, 200)}: {error.strerror}.", param
        ) from None
    return folder


def _real_path(path: str | Path, param: str) -> Path:
    try:
        return Path(os.path.realpath(user_path(path)))
    except (ValueError, OSError):  # It holds a NUL or half a character, or it is too long.
        raise RequestError(f"{short_repr(str(path), 200)} is not a valid path.", param) from None


def _is_under(path: Path, roots: list[Path]) -> bool:
    return any(path.is_relative_to(root) for root in roots)


def _files_read(folder: Path) -> Iterator[str]:
    """Yields the names that a loader may open. The index is yielded before it is read here."""
    yield from (path.name for path in folder.iterdir() if path.suffix.lower() in _READ_SUFFIXES)
    if (folder / INDEX_FILE).is_file():
        with contextlib.suppress(StartupError):  # The loader says what is wrong with it.
            yield from set(weight_map(folder).values())


def _hub_blobs(folder: Path) -> list[Path]:
    """Returns the folder that a snapshot in the Hub's cache links its files to, if this is one.

    The path is not resolved, so a link that is only named `blobs` lets nothing through.
    """
    return [
        parent.with_name("blobs")
        for parent in folder.parents
        if parent.name == "snapshots" and parent.parent.name.startswith("models--")
    ]


def _refusal(what: str, roots: list[Path], param: str) -> RequestError:
    reason = "is outside this server's" if roots else "cannot be read, since this server has no"
    return RequestError(f"{what} {reason} --allowed-control-folders.", param, status=403)
