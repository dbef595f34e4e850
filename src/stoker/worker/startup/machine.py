"""Finds how many cores and how much memory this process may really use."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from stoker.contract.errors import StartupError, short_repr

# Past `memory.high` the kernel throttles a cgroup nearly to a halt. The last is version 1's name.
_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")
# A NUMA node states no MemAvailable. These are its free memory and the caches that give way.
_NODE_AVAILABLE = ("MemFree", "Active(file)", "Inactive(file)", "SReclaimable")


def claim_cores(local_rank: int, num_local_ranks: int) -> int:
    """Keeps this rank to its own part of the machine's cores. Returns how many threads it gets."""
    if num_local_ranks > 1:
        cores = physical_cores()
        first = local_rank * len(cores) // num_local_ranks
        own = cores[first : max(first + 1, (local_rank + 1) * len(cores) // num_local_ranks)]
        os.sched_setaffinity(0, [cpu for core in own for cpu in core])
    return thread_count(num_local_ranks=num_local_ranks)


def physical_cores(root: Path = Path("/")) -> list[list[int]]:
    """Returns the CPUs that this process may use, core by core, and NUMA node by NUMA node."""
    linux = hasattr(os, "sched_getaffinity")
    cores: dict[tuple[str, str], list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)) if linux else range(os.cpu_count() or 1):
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        node = next((each.name for each in folder.glob("node*")), "")
        core = _read(folder / "topology/thread_siblings_list") or str(cpu)
        cores.setdefault((node, core), []).append(cpu)
    return [cores[key] for key in sorted(cores, key=lambda key: key[0])]


def thread_count(root: Path = Path("/"), num_local_ranks: int = 1) -> int:
    """Allows one thread for each physical core, within this rank's share of the cgroup's quota."""
    if stated := os.environ.get("STOKER_THREADS", "").strip():
        if not stated.isdecimal() or not 1 <= int(stated) <= 1024:
            raise StartupError(f"STOKER_THREADS must be from 1 to 1024, not {short_repr(stated)}")
        return int(stated)
    limits = [len(physical_cores(root))]
    for group in _cgroups(root, "cpu"):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        quota = quota or _read(group / "cpu.cfs_quota_us")
        if quota.isdecimal():
            period = period or _read(group / "cpu.cfs_period_us")
            limits.append(math.floor(int(quota) / int(period) / num_local_ranks))
    return max(1, min(limits))


def free_memory(root: Path = Path("/"), ceiling: float = 1) -> int:
    """Returns the bytes that can be committed, at most the share `ceiling` of all there is.

    More would swap, pass a cgroup's limit or fill the NUMA nodes that the process is bound to.
    """
    kibibytes = _table(root / "proc/meminfo").get("MemAvailable:")
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [physical if kibibytes is None else 1024 * kibibytes, int(ceiling * physical)]
    for group in _cgroups(root, "memory"):
        stated = (_read(group / name) for name in _MEMORY_LIMITS)
        if limit := min((int(each) for each in stated if each.isdecimal()), default=0):
            used = int(
                _read(group / "memory.current") or _read(group / "memory.usage_in_bytes") or 0
            )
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
    paths = root.glob("sys/devices/system/node/node[0-9]*/meminfo")
    nodes = {int(path.parent.name.removeprefix("node")): path for path in paths}
    if len(nodes) < 2:
        return []
    cpuset = re.search(r"^Mems_allowed_list:\s*(\S+)", _read(root / "proc/self/status"), re.M)
    # Each line is a mapping and its policy. The first is the program, which has the process's own.
    policy = re.match(r"\w+ bind[^:\s]*:(\S+)", _read(root / "proc/self/numa_maps"))
    allowed = set(nodes).intersection(*(_numbers(each[1]) for each in (cpuset, policy) if each))
    if allowed == nodes.keys():
        return []
    tables = (re.findall(r"(\S+):\s+(\d+) kB", _read(nodes[node])) for node in allowed)
    return [{name: 1024 * int(size) for name, size in table} for table in tables if table]


def _numbers(ranges: str) -> set[int]:
    """Reads a list in the kernel's notation, such as 0-2,5."""
    bounds = (each.split("-") for each in ranges.split(","))
    return {number for ends in bounds for number in range(int(ends[0]), int(ends[-1]) + 1)}


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yields the process's own group and all above it, in either version of cgroups."""
    top = root / "sys/fs/cgroup"
    for line in _read(root / "proc/self/cgroup").splitlines():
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


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _table(path: Path) -> dict[str, int]:
    return {fields[0]: int(fields[1]) for fields in map(str.split, _read(path).splitlines())}
