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


def node_memory(root: Path, node: int) -> dict[str, int]:
    """Returns a NUMA node's figures, such as MemFree, in bytes."""
    text = read(root / f"sys/devices/system/node/node{node}/meminfo")
    return {name: 1024 * int(size) for name, size in re.findall(r"(\S+):\s+(\d+) kB", text)}
