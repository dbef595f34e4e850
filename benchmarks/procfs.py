"""Reads the memory, CPU time and children of processes from /proc."""

import contextlib
import os
import re
from pathlib import Path


def memory_mib(pid: int, field: str = "VmRSS") -> float:
    """Returns a size from the process's status, or 0 if it has ended. "VmHWM" is the peak."""
    with contextlib.suppress(OSError):
        if found := re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text()):
            return int(found[1]) / 1024
    return 0


def reset_peak_memory(pid: int) -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def cpu_seconds(pid: int) -> float:
    """Returns the process's CPU time in steps of a clock tick, which is usually 10 ms."""
    fields_after_name = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    user_ticks, system_ticks = fields_after_name[11:13]
    return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")


def precise_cpu_seconds(pid: int) -> float:
    """Returns CPU time to the nanosecond, but only that of the threads that are still alive."""
    files = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def main_thread_children(pid: int) -> set[int]:
    return {int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()}


def process_tree(pid: int) -> list[int]:
    """Returns the process and all of its descendants. Any of them may end meanwhile."""
    pids = [pid]
    with contextlib.suppress(OSError):
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            with contextlib.suppress(OSError):
                for child in listing.read_text().split():
                    pids += process_tree(int(child))
    return pids
