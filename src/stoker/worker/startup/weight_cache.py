"""Connects a rank's checkpoints to the weight cache, unless that is switched off."""

from functools import partial

from stoker.contract.messages import RankInfo
from stoker.contract.model_files import ModelFiles
from stoker.contract.progress import Progress
from stoker.contract.settings import Settings
from stoker.worker.model.checkpoint import Checkpoint
from stoker.worker.startup.machine import free_memory, thread_count


def with_weight_cache(
    checkpoint: Checkpoint,
    files: ModelFiles,
    settings: Settings,
    rank_info: RankInfo,
    progress: Progress,
) -> Checkpoint:
    """Updated weights and random ones are never cached."""
    if not settings.uses_weight_cache or files.update or not files.stamps:
        return checkpoint
    from stoker.weights.cache.folder import CacheFolder
    from stoker.weights.cache.store import CacheContext, CachedStore

    context = CacheContext(
        CacheFolder(settings.weight_cache_dir),
        rank_text=f"rank {rank_info.rank} of {settings.ranks}" if settings.ranks > 1 else "",
        threads=thread_count(num_local_ranks=rank_info.num_local_ranks),
        free_memory=lambda: free_memory() // rank_info.num_local_ranks,
        pulse=progress.pulse,
        tell=progress.tell,
    )
    return checkpoint._replace(make_store=partial(CachedStore, context, files))
