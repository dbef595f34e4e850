"""Which safetensors files make up a checkpoint, and which of them holds each tensor."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from stoker.contract.errors import StartupError
from stoker.contract.files import read_json

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
# These names are conventions of EXL3 checkpoints, whose index leaves out both files. The first
# holds a sparse attention's pooling weights, and the second holds the MTP layer.
POOLING_FILE = "kpool_aux.safetensors"
MTP_FILE = "mtp.safetensors"


def shard_names(
    folder: Path, exists: Callable[[str], bool] | None = None, *, mtp: bool = False
) -> list[str]:
    """Returns the files that hold the weights. Those that the index leaves out come last.

    `exists` answers for a repository that is not downloaded yet. `mtp` asks for the MTP layer.
    """
    exists = exists or (lambda name: (folder / name).exists())
    names = _main_shards(folder, exists)
    extras = (POOLING_FILE, MTP_FILE) if mtp else (POOLING_FILE,)
    return names + [name for name in extras if name not in names and exists(name)]


def weight_map(folder: Path) -> dict[str, str]:
    """Reads the index, which gives for each tensor the file that holds it."""
    files = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(files, dict) or {type(name) for name in files.values()} != {str}:
        raise StartupError(f"{folder / INDEX_FILE} has no weight_map from tensors to files")
    return files


def _main_shards(folder: Path, exists: Callable[[str], bool]) -> list[str]:
    """A lone file wins over an index that does not name it, as in transformers."""
    if not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    if not exists(SINGLE_FILE):
        return sorted(set(weight_map(folder).values()))
    with contextlib.suppress(StartupError):
        # A quantiser may put the MTP layer in a file of its own, and then index the two.
        indexed = set(weight_map(folder).values())
        if SINGLE_FILE in indexed:
            return sorted(filter(exists, indexed))
    return [SINGLE_FILE]
