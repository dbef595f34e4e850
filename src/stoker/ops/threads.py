"""Starts a thread pool whose threads are pinned to their cores."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

FULL_SPEED = 1024  # `kFullSpeed` in csrc/pool/shares.h


class Cluster(NamedTuple):
    """Threads that share a group of like cores, such as those round one L3 cache."""

    threads: int
    cpus: frozenset[int]
    node: int
    speed: float = 1  # as a share of the fastest core's


class PinningError(Exception):
    """The system does not let a thread be pinned, as some sandboxes do not."""


def pinned_pool(kernels: Any, clusters: Sequence[Cluster]) -> Any:
    """The caller counts as the first cluster's first thread, but is not pinned.

    Every thread that it starts later would inherit its few cores. And when the pool fills the
    machine, the one core that the OS finds free for it is in that cluster.
    """
    pool = kernels.Pool(
        [(each.threads, each.node, round(each.speed * FULL_SPEED)) for each in clusters]
    )
    masks = [cluster.cpus for cluster in clusters for _ in range(cluster.threads)]
    try:
        for thread_id, cpus in zip(pool.thread_ids()[1:], masks[1:], strict=True):
            os.sched_setaffinity(thread_id, cpus)
    except OSError as error:
        raise PinningError(error.strerror) from None
    return pool
