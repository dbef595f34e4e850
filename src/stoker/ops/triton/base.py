"""The base class of the groups of Triton ops, and helpers for their launches."""

from typing import Any

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from stoker.contract.errors import StartupError
from stoker.contract.settings import Dtype
from stoker.ops.backend import Later
from stoker.ops.interface import BufferType
from stoker.ops.torch import TorchOps
from stoker.ops.triton.devices.base import Device, Grid
from stoker.ops.triton.kernel import Kernel

TILE = 2048  # values that a program of a pointwise kernel takes at once


def cdiv(size: int, tile: int) -> int:
    return -(-size // tile)


def next_power_of_2(size: int, minimum: int = 1) -> int:
    """Returns the smallest power of two that is at least `size` and at least `minimum`."""
    return max(minimum, 1 << (size - 1).bit_length())


class DeviceOps(TorchOps):
    """Holds buffers on a device, and launches kernels there.

    It inherits the reference ops and their cache layouts. Each group of ops is a subclass that
    overrides some of them with kernels.
    """

    def __init__(self, dtype: Dtype, threads: int, device: Device) -> None:
        super().__init__(dtype, threads)
        self.description = f"triton ({device.name})"
        self.device = device
        self._operand = getattr(tl, dtype)  # the type that tensor cores multiply

    def buffer(self, shape: tuple[int, ...], dtype: BufferType = "float32") -> Tensor:
        return self.device.empty(shape, getattr(torch, dtype))

    def write(self, buffer: Tensor, values: Any) -> None:
        values = np.asarray(values, str(buffer.dtype).removeprefix("torch."))
        self.device.upload(buffer[: len(values)], values)

    def read(self, buffer: Tensor) -> Later[list[Any]]:
        return self.device.download(buffer)

    def read_array(self, buffer: Tensor) -> Later[NDArray[Any]]:
        read = self.device.copy_to_host(buffer)
        return lambda: read().numpy()

    def _launch(
        self,
        kernel: Kernel,
        grid: Grid,
        *arguments: Any,
        warps: int = 4,
        stages: int = 1,
        **named: Any,
    ) -> None:
        """Launches a kernel, unless the grid is empty. `named` are the kernel's own arguments."""
        if all(grid):
            values = kernel.bind(arguments, named)
            self.device.run(kernel, (*grid, 1, 1)[:3], values, warps, stages)
            self.pulse()

    def _splits(self, programs: int, max_splits: int) -> int:
        """Returns how many ways to split each program's loop, so that the GPU is full."""
        return max(1, min(max_splits, 4 * self.device.hardware.processors // programs))

    def _rows_that_fit(self, width: int, max_rows: int) -> int:
        """Returns how many rows of this width fill 16 KiB, but at least the 16 of `tl.dot`."""
        return max(16, min(max_rows, (16 << 10) // (width * self._stored.itemsize)))

    def _check_width(self, what: str, width: int, max_bytes: int) -> None:
        """Raises if a dimension that one program must hold whole is too wide.

        The dry run reaches this check before any weight is loaded.
        """
        max_width = max_bytes // self._stored.itemsize
        if width > max_width:
            raise StartupError(
                f"this model's {what} are {width} wide, and the GPU kernels take at most "
                f"{max_width} in {self.dtype}; --backend native takes any width"
            )
