"""Watches processes through /proc, and waits for conditions."""

import re
import time
from pathlib import Path


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)
    return result


def children(pid):
    """Those of its main thread come first."""
    threads = sorted(Path(f"/proc/{pid}/task").iterdir(), key=lambda path: path.name != str(pid))
    return [int(child) for each in threads for child in (each / "children").read_text().split()]


def worker_pids(pid):
    """Returns the children of a front, except the one that checks grammars."""
    return [
        n for n in children(pid) if b"stoker.worker\0" in Path(f"/proc/{n}/cmdline").read_bytes()
    ]


def is_running(pid):
    try:
        return "\nState:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


def mebibytes(pid, field="VmRSS"):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024
