"""Remembers which kernels have passed the start-up check on which GPU, so that it runs once."""

import contextlib
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

import torch
import triton

from stoker.ops.triton import kernel
from stoker.ops.triton.devices.base import Device
from stoker.ops.triton.kernel import Variant

FOLDER = "stoker/kernel-checks-v1"  # within the user's cache folder


class PassRecord:
    """An empty file, named by a hash of all that could make a kernel give other results."""

    def __init__(self, device: Device, variants: Iterable[Variant]) -> None:
        sources = sorted(Path(kernel.__file__).parent.rglob("*.py"))
        facts = [device.name, device.hardware, device.driver, triton.__version__, torch.__version__]
        facts += [path.read_bytes() for path in sources]
        facts += sorted(repr((each.kernel.name, *each[1:])) for each in variants)
        # An empty or relative XDG_CACHE_HOME is to be ignored.
        cache = Path(os.environ.get("XDG_CACHE_HOME", ""))
        if not cache.is_absolute():
            # `Path.expanduser` would raise for a user who has no home.
            cache = Path(os.path.expanduser("~/.cache"))  # noqa: PTH111
        self._path = cache / FOLDER / hashlib.sha256(repr(facts).encode()).hexdigest()

    def exists(self) -> bool:
        # `Path.exists` would raise for a folder that cannot be read.
        return os.path.exists(self._path)  # noqa: PTH110

    def write(self) -> None:
        """Records the pass. If the cache folder cannot be written, every start checks again."""
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch()
