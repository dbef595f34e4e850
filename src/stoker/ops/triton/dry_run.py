"""A device that runs nothing, but records the kernel variants and memory that a GPU would need.

Its tensors are on torch's meta device, so code that reads one on the host fails here.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker.ops.backend import Capture
from stoker.ops.layouts import padded
from stoker.ops.triton.backend import TritonOps
from stoker.ops.triton.devices.base import Device, Grid
from stoker.ops.triton.kernel import Hardware, Kernel, Variant


class DryRunDevice(Device):
    name = "dry run"

    def __init__(self, hardware: Hardware) -> None:
        self.variants: dict[Variant, None] = {}  # in the order of their first use
        self.peak_bytes = 0  # without the scratch memory
        self._bytes = 0
        super().__init__(torch.device("meta"), hardware)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = super().empty(shape, dtype)
        unit = 2 << 20 if tensor.nbytes >= 10 << 20 else 512  # as torch's allocator rounds
        size = padded(tensor.nbytes, unit)
        self._count(size)
        weakref.finalize(tensor.untyped_storage(), self._count, -size)
        return tensor

    def reserve_scratch(self, size: int) -> None:
        if size > self.scratch_bytes:
            self._arenas = [super().empty((size,), torch.uint8)]
            self.scratch_bytes = size

    def upload(self, out: Tensor, values: NDArray[Any]) -> None:
        pass

    def _count(self, size: int) -> None:
        self._bytes += size
        self.peak_bytes = max(self.peak_bytes, self._bytes)

    def run(self, kernel: Kernel, grid: Grid, values: list[Any], warps: int, stages: int) -> None:
        self.variants[kernel.variant(values, warps, stages)] = None


class DryRunOps(TritonOps):
    is_dry_run = True

    def capture(self, forward: Callable[[int], object], most_rows: int) -> Capture:
        """Runs each power of two of rows, since launches choose their variants by that."""
        for power in range(most_rows.bit_length()):
            forward(1 << power)
        forward(most_rows)
        capture = Capture(forward, most_rows)
        capture.replay = forward
        return capture
