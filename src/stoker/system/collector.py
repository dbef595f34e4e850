"""Keeps Python's garbage collector out of a process's start."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def making_lasting_objects() -> Iterator[None]:
    """No collection runs in the block, and no later one examines what exists by its end.

    Modules and a tokenizer live as long as the process, so walking them again and again frees
    nothing, and takes over a tenth of the start.
    """
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        gc.enable()
