"""Remembers which sets of kernels have passed the check of a first start, and where."""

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
        # An empty or relative XDG_CACHE_HOME is to be ignored, and a user may have no home.
        cache = Path(os.environ.get("XDG_CACHE_HOME", ""))
        cache = cache if cache.is_absolute() else Path(os.path.expanduser("~/.cache"))
        self._path = cache / FOLDER / hashlib.sha256(repr(facts).encode()).hexdigest()

    def exists(self) -> bool:
        return os.path.exists(self._path)

    def write(self) -> None:
        """Where the cache folder cannot be written, every start checks its kernels."""
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch()
