"""Reads the small files in which Linux describes the machine. Other systems have none of them."""

import re
from pathlib import Path


def read(path: Path) -> str:
    """Returns a file's text, or nothing if it cannot be read."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def numbers(ranges: str) -> set[int]:
    """Reads a list in the kernel's notation, such as 0-2,5."""
    bounds = (each.split("-") for each in ranges.split(",") if each)
    return {number for ends in bounds for number in range(int(ends[0]), int(ends[-1]) + 1)}


def memory_nodes(root: Path) -> set[int]:
    """Returns the numbers of the machine's NUMA nodes."""
    paths = root.glob("sys/devices/system/node/node[0-9]*/meminfo")
    return {int(path.parent.name.removeprefix("node")) for path in paths}


def nodes_with_cpus_and_memory(root: Path) -> set[int]:
    """A CXL card or a GPU may be a node without CPUs, and some dies are nodes without memory."""
    return {
        node
        for node in memory_nodes(root)
        if read(root / f"sys/devices/system/node/node{node}/cpulist")
        and node_memory(root, node).get("MemTotal")
    }


def allowed_nodes(root: Path) -> set[int]:
    """Returns the NUMA nodes in which the process's cpuset lets it allocate."""
    cpuset = re.search(r"^Mems_allowed_list:\s*(\S+)", read(root / "proc/self/status"), re.M)
    return memory_nodes(root) & numbers(cpuset[1]) if cpuset else memory_nodes(root)


def memory_policy(root: Path) -> str:
    """Returns the process's NUMA policy, such as `default` or `bind:0-1`."""
    # Each line is a mapping and its policy. The first is the program, which has the process's own.
    words = read(root / "proc/self/numa_maps").split(maxsplit=2)
    return words[1] if words else "default"


def node_memory(root: Path, node: int) -> dict[str, int]:
    """Returns a NUMA node's figures, such as MemFree, in bytes."""
    text = read(root / f"sys/devices/system/node/node{node}/meminfo")
    return {name: 1024 * int(size) for name, size in re.findall(r"(\S+):\s+(\d+) kB", text)}
