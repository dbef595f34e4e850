"""Sets the interpreter and malloc up for a process that serves many streams at once."""

import contextlib
import ctypes
import gc
import os
import sys

from stoker.system.limits import allow_many_files

# The event loop gives up the GIL at every read and write, and waits this long to get it back from a
# thread that is rendering a long prompt. The default is 5 ms.
SWITCH_SECONDS = 0.0005
# A step of a thousand streams makes some thousands of short-lived objects. Under the default of 700
# they outlive collections, and bring on full ones, whose cost grows with the number of streams.
GC_THRESHOLDS = (20_000, 1, 2)
# malloc gives threads up to eight arenas for each core, and each keeps the most that it ever held.
MAX_MALLOC_ARENAS = max(1, (os.cpu_count() or 1) // 4)
# Blocks of this size go back to the system as soon as they are freed. Left alone, malloc raises the
# size to 32 MiB, and the holes that bodies and images leave in its heap add up to hundreds of MiB.
MMAP_THRESHOLD_BYTES = 4 << 20

# These are the parameters of glibc's `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def tune_process() -> None:
    sys.setswitchinterval(SWITCH_SECONDS)
    gc.freeze()
    gc.set_threshold(*GC_THRESHOLDS)
    allow_many_files()
    with contextlib.suppress(AttributeError):  # Only glibc has `mallopt`.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, MAX_MALLOC_ARENAS)
        mallopt(_M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 2 * MMAP_THRESHOLD_BYTES)  # malloc's own ratio
