"""The interface that a GPU, Triton's interpreter and the dry run all implement."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker.ops.backend import Later
from stoker.ops.layouts import padded
from stoker.ops.triton.kernel import Hardware, Kernel, Variant

EVERY_ROW = 2**31 - 1  # the value of `Device.live` when no row is padding
Grid = tuple[int, ...]
Run = Callable[[], object]


class Device(ABC):
    name: str
    driver = "none"  # the driver's version
    pulse: Run = staticmethod(lambda: None)  # the heartbeat of `Backend`, for work between launches
    timed_side = 256  # a square matrix of this side is enough to reach the device's limits

    def __init__(self, torch_device: torch.device, hardware: Hardware) -> None:
        self.torch_device = torch_device
        self.hardware = hardware
        # A graph may run on more rows than the step has. live[0] is the number of real rows.
        # Kernels that touch a cache, a state or an expert skip the rows from there on. The other
        # kernels compute the padding too, which has no effect.
        self.live = torch.full((1,), EVERY_ROW, dtype=torch.int32, device=torch_device)
        # The last of these is the scratch memory. Graphs may still point into the older ones.
        self._arenas = [self.empty((0,), torch.uint8)]
        self.scratch_bytes = 0

    def enter_thread(self) -> None:  # noqa: B027
        """Prepares the calling thread to use the device. One thread at a time may launch."""

    def prepare(self, variants: Iterable[Variant]) -> None:  # noqa: B027
        """Starts to compile these variants, if the device runs compiled code."""

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.torch_device)

    def reserve_scratch(self, size: int) -> None:
        if size > self.scratch_bytes:
            self._arenas.append(self.empty((size,), torch.uint8))
            self.scratch_bytes = size

    def scratch(self) -> Callable[..., Tensor]:
        """Returns a function that allocates temporary tensors, which last for one op.

        The same sequence of requests gets the same addresses, as a captured graph needs.
        """
        used = 0

        def allocate(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            nonlocal used
            first = used
            size = math.prod(shape) * dtype.itemsize
            used += padded(size, 256)
            self.reserve_scratch(used)
            return self._arenas[-1][first : first + size].view(dtype).view(shape)

        return allocate

    def upload(self, out: Tensor, values: NDArray[Any]) -> None:
        """Queues a copy from the host without waiting for it. Both have the same dtype."""
        out.copy_(torch.from_numpy(np.array(values)))

    def uploaded(self, values: NDArray[Any]) -> Tensor:
        """Returns a new tensor, to which a copy of these values is queued."""
        out = self.empty(values.shape, getattr(torch, values.dtype.name))
        self.upload(out, values)
        return out

    def download(self, x: Tensor) -> Later[list[Any]]:
        """Does what `copy_to_host` does, and gives the values as a list."""
        read = self.copy_to_host(x)
        return lambda: read().tolist()

    def copy_to_host(self, x: Tensor) -> Later[Tensor]:
        """Queues a copy to the host, and returns a function that waits for it."""
        copied = x.clone()
        return lambda: copied

    def check_kernels(self, *, wait: bool) -> None:  # noqa: B027
        """Loads the kernels that have compiled, and raises the error of any that has failed to."""

    def release(self) -> None:  # noqa: B027
        """Gives unused memory back to the driver."""

    def check_queue(self) -> None:  # noqa: B027
        """Raises any error of the queued launches, without waiting for them."""

    def graphs(self, runs: list[Run]) -> list[Run]:
        """Captures each function as a graph, and returns the replays. Capturing may run them."""
        return runs

    def graph_of_op(self, run: Run) -> Run:
        """Captures the launches of one op, which must include no collective."""
        return run

    def seconds(self, run: Run, before: Run = lambda: None) -> float:
        """Returns the device's time for the launches of `run`. `before` runs first, untimed."""
        before()
        began = time.perf_counter()
        run()
        return time.perf_counter() - began

    @abstractmethod
    def run(self, kernel: Kernel, grid: Grid, values: list[Any], warps: int, stages: int) -> None:
        """Launches the kernel with these values for its parameters."""
