"""Where kernels run: what a card, Triton's interpreter and a rehearsal have in common."""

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

EVERY_ROW = 2**31 - 1
Grid = tuple[int, ...]
Run = Callable[[], object]


class Device(ABC):
    name: str
    driver = "none"  # its version
    pulse: Run = staticmethod(lambda: None)  # as in `Backend`, for work that is no launch
    timed_side = 256  # a square matrix of this side is enough to reach the device's limits

    def __init__(self, where: torch.device, hardware: Hardware) -> None:
        self.where, self.hardware = where, hardware
        # A graph runs on more rows than a step has. Kernels that touch a cache, a state or an
        # expert leave out the rows from live[0] on. The others compute them, to no effect.
        self.live = torch.full((1,), EVERY_ROW, dtype=torch.int32, device=where)
        self._arenas = [self.empty((0,), torch.uint8)]  # graphs may still point into older ones
        self.scratch_bytes = 0

    def enter_thread(self) -> None:  # noqa: B027
        """Readies the device for a second thread. Only one thread at a time may launch kernels."""

    def prepare(self, variants: Iterable[Variant]) -> None:  # noqa: B027
        """Starts to compile these, if the device runs compiled code."""

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.where)

    def reserve_scratch(self, size: int) -> None:
        if size > self.scratch_bytes:
            self._arenas.append(self.empty((size,), torch.uint8))
            self.scratch_bytes = size

    def scratch(self) -> Callable[..., Tensor]:
        """Hands out memory for the length of one op. The same requests get the same addresses."""
        used = 0

        def take(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            nonlocal used
            first, size = used, math.prod(shape) * dtype.itemsize
            used += padded(size, 256)
            self.reserve_scratch(used)
            return self._arenas[-1][first : first + size].view(dtype).view(shape)

        return take

    def upload(self, out: Tensor, values: NDArray[Any]) -> None:
        """Copies in order with the kernels, without waiting for them. The types are the same."""
        out.copy_(torch.from_numpy(np.array(values)))

    def download(self, x: Tensor) -> Later[list[Any]]:
        """As `Backend.read`."""
        return x.clone().tolist

    def check_kernels(self, *, wait: bool) -> None:  # noqa: B027
        """Loads the kernels that have compiled, and raises the error of any that has failed to."""

    def check_queue(self) -> None:  # noqa: B027
        """As in `Backend`."""

    def graphs(self, runs: list[Run]) -> list[Run]:
        """Returns, for each, something that repeats its launches. Making them may run them too."""
        return runs

    def graph_of_op(self, run: Run) -> Run:
        """The same for the launches of one op, which include no collective."""
        return run

    def seconds(self, run: Run, before: Run = lambda: None) -> float:
        """Returns the time that the device takes for the launches of `run`, and not `before`."""
        before()
        began = time.perf_counter()
        run()
        return time.perf_counter() - began

    @abstractmethod
    def run(self, kernel: Kernel, grid: Grid, values: list[Any], warps: int, stages: int) -> None:
        """Launches the kernel."""
