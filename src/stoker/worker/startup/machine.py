"""Finds how many cores and how much memory this process may really use."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from stoker.contract.errors import StartupError, short_repr
from stoker.system.sysfs import (
    allowed_nodes,
    memory_nodes,
    memory_policy,
    node_memory,
    numbers,
    read,
)
from stoker.worker.startup.topology import cpu_folder, describe_cores, node_of

FEW_CORES = 2  # Up to this many are all used, and the OS is left to place their threads.
# Threads that spin use all of a quota, so whatever the front adds has the kernel pause the whole
# container for the rest of a period. This much of a quota is therefore left to the front. Under a
# small one that would cost far more than the pauses do.
FRONT_CPUS = 0.5
MIN_QUOTA_WITH_ROOM = 8

# Past `memory.high` the kernel throttles a cgroup nearly to a halt. The last is version 1's name.
_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
# A NUMA node states no MemAvailable. These are its free memory and the caches that give way.
_NODE_AVAILABLE = ("MemFree", "Active(file)", "Inactive(file)", "SReclaimable")


def claim_cores(local_rank: int, num_local_ranks: int, root: Path = Path("/")) -> int:
    """Keeps this rank to its own part of the machine's cores. Returns how many threads it gets."""
    if num_local_ranks == 1:
        return thread_count(root)
    cores = physical_cores(root)
    first = local_rank * len(cores) // num_local_ranks
    own = cores[first : max(first + 1, (local_rank + 1) * len(cores) // num_local_ranks)]
    with contextlib.suppress(AttributeError, OSError):  # macOS lacks it, and a sandbox may refuse.
        os.sched_setaffinity(0, [cpu for core in own for cpu in core])
    return _threads_for(own, root, num_local_ranks)


def physical_cores(root: Path = Path("/")) -> list[list[int]]:
    """Returns the CPUs that this process may use, core by core, and NUMA node by NUMA node."""
    linux = hasattr(os, "sched_getaffinity")
    cores: dict[tuple[int, str], list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)) if linux else range(os.cpu_count() or 1):
        core = read(cpu_folder(root, cpu) / "topology/thread_siblings_list") or str(cpu)
        cores.setdefault((node_of(root, cpu), core), []).append(cpu)
    return [cores[key] for key in sorted(cores, key=lambda key: key[0])]


def thread_count(root: Path = Path("/"), num_local_ranks: int = 1) -> int:
    """Allows one thread for each physical core, within this rank's share of the cgroup's quota.

    Cores that are too slow to help get none.
    """
    return _threads_for(physical_cores(root), root, num_local_ranks)


def _threads_for(cores: list[list[int]], root: Path, num_local_ranks: int) -> int:
    if stated := os.environ.get("STOKER_THREADS", "").strip():
        if not stated.isdecimal() or not 1 <= int(stated) <= 1024:
            raise StartupError(f"STOKER_THREADS must be from 1 to 1024, not {short_repr(stated)}")
        return int(stated)
    threads = len(cores)
    if threads > FEW_CORES:
        threads = sum(core.is_useful for core in describe_cores(cores, root))
    share = min(_quotas(root), default=math.inf) / num_local_ranks
    if share >= sum(map(len, cores)):  # All the CPUs together cannot pass such a quota.
        return threads
    if share >= MIN_QUOTA_WITH_ROOM:
        share -= FRONT_CPUS / num_local_ranks
    return max(1, min(threads, math.floor(share)))


def _quotas(root: Path) -> Iterator[float]:
    """Yields the limit, in CPUs, of each of the process's cgroups that has one."""
    for group in _cgroups(root, "cpu"):
        quota, _, period = read(group / "cpu.max").partition(" ")
        quota = quota or read(group / "cpu.cfs_quota_us")
        if quota.isdecimal():
            yield int(quota) / int(period or read(group / "cpu.cfs_period_us"))


def free_memory(root: Path = Path("/"), ceiling: float = 1) -> int:
    """Returns the bytes that can be committed, at most the share `ceiling` of all there is.

    More would swap, pass a cgroup's limit or fill the NUMA nodes that the process is bound to.
    """
    kibibytes = _table(root / "proc/meminfo").get("MemAvailable:")
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [physical if kibibytes is None else 1024 * kibibytes, int(ceiling * physical)]
    for group in _cgroups(root, "memory"):
        stated = (read(group / name) for name in _MEMORY_LIMITS)
        if limit := min((int(each) for each in stated if each.isdecimal()), default=0):
            used = int(read(group / "memory.current") or read(group / "memory.usage_in_bytes") or 0)
            stats = _table(group / "memory.stat")
            files = sum(  # the page cache, which gives way when memory is needed
                stats.get(f"total_{kind}", stats.get(kind, 0))
                for kind in ("active_file", "inactive_file")
            )
            limits += limit - used + files, int(ceiling * limit)
    if nodes := _bound_nodes(root):
        available = sum(node.get(name, 0) for node in nodes for name in _NODE_AVAILABLE)
        limits += available, int(ceiling * sum(node["MemTotal"] for node in nodes))
    return max(0, min(limits))


def _bound_nodes(root: Path) -> list[dict[str, int]]:
    """Returns the memory figures, in bytes, of each NUMA node that the process may allocate on.

    A cpuset can keep a process to some nodes, and so can `numactl --membind`. If neither does, the
    list is empty.
    """
    nodes = memory_nodes(root)
    if len(nodes) < 2:
        return []
    allowed = allowed_nodes(root)
    if bound := re.fullmatch(r"bind[^:]*:(.+)", memory_policy(root)):
        allowed &= numbers(bound[1])
    if allowed == nodes:
        return []
    return [table for node in allowed if (table := node_memory(root, node))]


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yields the process's own group and all above it, in either version of cgroups."""
    top = root / "sys/fs/cgroup"
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:
            mounts = [top]
        elif controller in controllers.split(","):
            # The folder may list the controllers in another order than the kernel does.
            mounts = [each for each in top.glob("*") if controller in each.name.split(",")]
        else:
            continue
        group = Path(name.lstrip("/"))
        yield from (mount / each for mount in mounts for each in (group, *group.parents))


def _table(path: Path) -> dict[str, int]:
    return {fields[0]: int(fields[1]) for fields in map(str.split, read(path).splitlines())}
