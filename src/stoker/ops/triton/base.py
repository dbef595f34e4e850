"""What the groups of ops share. Each group is a subclass that replaces some of torch's."""

from typing import Any

import numpy as np
import torch
import triton.language as tl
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


def whole_power(size: int, least: int = 1) -> int:
    """The smallest power of two that holds `size`."""
    return max(least, 1 << (size - 1).bit_length())


class DeviceOps(TorchOps):
    def __init__(self, dtype: Dtype, threads: int, device: Device) -> None:
        super().__init__(dtype, threads)
        self.description = f"triton ({device.name})"
        self.device = device
        self._operand = getattr(tl, dtype)  # what tensor cores multiply

    def buffer(self, shape: tuple[int, ...], dtype: BufferType = "float32") -> Tensor:
        return self.device.empty(shape, getattr(torch, dtype))

    def write(self, buffer: Tensor, values: Any) -> None:
        values = np.asarray(values, str(buffer.dtype).removeprefix("torch."))
        self.device.upload(buffer[: len(values)], values)

    def read(self, buffer: Tensor) -> Later[list[Any]]:
        return self.device.download(buffer)

    def _launch(
        self,
        kernel: Kernel,
        grid: Grid,
        *arguments: Any,
        warps: int = 4,
        stages: int = 1,
        **named: Any,
    ) -> None:
        if all(grid):
            self.device.run(kernel, (*grid, 1, 1)[:3], kernel.bind(arguments, named), warps, stages)
            self.pulse()

    def _splits(self, programs: int, most: int) -> int:
        """Into how many parts to cut each program's loop, so that the card is full."""
        return max(1, min(most, 4 * self.device.hardware.processors // programs))

    def _fitting(self, width: int, most: int) -> int:
        """How many rows of this width make 16 KiB, within what a tensor core takes."""
        return max(16, min(most, (16 << 10) // (width * self._stored.itemsize)))

    def _check_width(self, what: str, width: int, most_bytes: int) -> None:
        """For what a program has to hold whole. A rehearsal meets this before any weight loads."""
        if width > (most := most_bytes // self._stored.itemsize):
            raise StartupError(
                f"this model's {what} are {width} wide, and the GPU kernels take at most {most} in "
                f"{self.dtype}; --backend native takes any width"
            )
