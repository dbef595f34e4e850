"""Watches processes through /proc, and waits for conditions."""

import contextlib
import re
import time
from pathlib import Path


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)
    return result


def read_threads(pid, name):
    """Returns a file of each thread, the main thread's first. Any thread may end meanwhile."""
    while True:
        threads = sorted(Path(f"/proc/{pid}/task").iterdir(), key=lambda t: t.name != str(pid))
        # An ended thread's children have passed to another, so all are read again.
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            return [(thread / name).read_text() for thread in threads]


def children(pid):
    """Those of its main thread come first."""
    return [int(child) for listing in read_threads(pid, "children") for child in listing.split()]


def command_line(pid):
    """A process that has ended has an empty one."""
    try:
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        return b""


def worker_pids(pid):
    """Returns the children of a front, except the one that checks grammars."""
    return [child for child in children(pid) if b"stoker.worker\0" in command_line(child)]


def is_running(pid):
    try:
        return "\nState:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


def is_asleep(pid):
    return all(stat.rpartition(") ")[2][0] == "S" for stat in read_threads(pid, "stat"))


def mebibytes(pid, field="VmRSS"):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024
