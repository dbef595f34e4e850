"""Sizes a rank on a CPU whose weights fit only if they are mapped from the weight cache.

A mapping is held once for all the replicas on a machine. And of the experts, the operating system
keeps in memory only those that there is room for, and reads the others as steps need them.
"""

import contextlib
from typing import NamedTuple

from stoker.contract.errors import StartupError, explained
from stoker.contract.model_files import ModelFiles
from stoker.contract.settings import Settings
from stoker.manifest.records import MatrixSpec
from stoker.worker.startup.declaration import Declaration
from stoker.worker.startup.machine import free_memory
from stoker.worker.startup.sizing import FreeMemory, Sizes, choose_sizes

# While experts are paged, the KV cache gets only this share of the spare memory, and they the rest.
PAGED_CACHE_SHARE = 0.125


class Mapped(NamedTuple):
    """How a rank fits by mapping its matrices."""

    replicas: int  # that share the mapping
    paged_bytes: int = 0  # of its experts; 0 if all of them stay in memory


def fit(
    settings: Settings,
    declaration: Declaration,
    memory: FreeMemory,
    files: ModelFiles,
    replicas: int,
) -> tuple[Sizes, Mapped | None]:
    """Does what `choose_sizes` does, and counts on the weight cache only if it has to.

    `replicas` is the number that start together on this machine, and so have divided `memory`.
    """
    try:
        return choose_sizes(settings, declaration, memory), None
    except StartupError as refusal:
        if memory.gpu_needs or not settings.uses_weight_cache or files.update:
            raise
        fitted = _fit_mapped(settings, declaration, memory, replicas)
        if fitted is None:
            raise
        if reason := _why_no_room(settings, declaration, files):
            raise StartupError(f"{refusal}; {reason}") from None
        return fitted


def _fit_mapped(
    settings: Settings, declaration: Declaration, memory: FreeMemory, replicas: int
) -> tuple[Sizes, Mapped] | None:
    matrices = declaration.manifest.local(MatrixSpec)
    shared_bytes = sum(matrix.nbytes for matrix in matrices) * (replicas - 1) // replicas
    memory = memory._replace(free=memory.free + shared_bytes)
    with contextlib.suppress(StartupError):
        return choose_sizes(settings, declaration, memory), Mapped(replicas)

    # The memory must still hold as many experts as one token uses.
    experts = [matrix for matrix in matrices if matrix.role == "expert"]
    idle_bytes = int(sum(matrix.nbytes * (1 - matrix.active_share) for matrix in experts))
    memory = FreeMemory(memory.free + idle_bytes // replicas, cache_share=PAGED_CACHE_SHARE)
    with contextlib.suppress(StartupError):
        sizes = choose_sizes(settings, declaration, memory)
        return sizes, Mapped(replicas, paged_bytes=sum(matrix.nbytes for matrix in experts))
    return None


def _why_no_room(settings: Settings, declaration: Declaration, files: ModelFiles) -> str | None:
    from stoker.ops.packing import estimate_packed_bytes
    from stoker.weights.cache.folder import CacheFolder

    folder = CacheFolder(settings.weight_cache_dir)
    if folder.holds(files.name):
        return None
    storages = [matrix.storage for matrix in declaration.manifest.local(MatrixSpec)]
    own_bytes = sum(estimate_packed_bytes(each.nbytes, each.bfloat16_bytes) for each in storages)
    try:
        folder.check_room(own_bytes * settings.ranks, free_memory())
    except OSError as error:
        return (
            f"it would run from the weight cache, but not from {folder.path}: "
            f"{explained(error)} (--weight-cache-dir names another folder)"
        )
    return None
