"""A real GPU, through torch.cuda, which on ROCm stands for AMD's cards."""

import gc
import os
import subprocess
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime import driver

from stoker.contract.errors import StartupError
from stoker.ops.interface import Later
from stoker.ops.triton.device import Device, Grid
from stoker.ops.triton.kernel import Hardware, Kernel, Variant

PINNED_BYTES = 32 << 20  # the most that one copy stages
CONTEXT_BYTES = 1 << 30  # the most that the driver takes for a process
VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
AMD_FAMILIES = ("gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")  # those with bfloat16 matrix cores


def check_cards(needed: int) -> None:
    if (found := torch.cuda.device_count() if torch.cuda.is_available() else 0) >= needed:
        return
    hidden = [f"{name}={os.environ[name]!r}" for name in VISIBILITY if name in os.environ]
    why = f" with {' and '.join(hidden)}" if hidden else ""
    if found:
        raise StartupError(f"{needed} ranks need a GPU each, but torch sees only {found}{why}")
    if not (torch.version.cuda or torch.version.hip):
        why = f", since torch {torch.__version__} is built for CPUs only"
    raise StartupError(f"--backend triton finds no GPU{why}; --backend native runs on the CPU")


def check_target(name: str, target: GPUTarget) -> None:
    nvidia = target.backend == "cuda"
    if not (target.arch >= 80 if nvidia else target.arch.startswith(AMD_FAMILIES)):
        raise StartupError(
            f"{name} ({'sm_' * nvidia}{target.arch}) is not supported: the kernels need NVIDIA "
            "Ampere, AMD CDNA 2 or RDNA 3, or later; --backend native runs on the CPU"
        )


def _mark() -> torch.cuda.Event:
    """The end of the card's queue, as it is now."""
    event = torch.cuda.Event()  # type: ignore[no-untyped-call]
    event.record()
    return event


class Card(Device):
    def __init__(self, index: int, threads: int) -> None:
        """`index` counts among the visible devices."""
        try:
            torch.cuda.set_device(index)
            target = driver.active.get_current_target()
            limits = driver.active.utils.get_device_properties(index)
        except (AssertionError, RuntimeError, OSError, subprocess.CalledProcessError) as error:
            raise StartupError(f"Triton cannot open GPU {index}: {error}") from None
        self.name = torch.cuda.get_device_name(index)
        check_target(self.name, target)
        hardware = Hardware(target, limits["multiprocessor_count"], limits["max_shared_mem"])
        super().__init__(torch.device("cuda", index), hardware)
        self._compilers = ThreadPoolExecutor(threads, "stoker-compiler")
        self._kernels: dict[Variant, Future[CompiledKernel]] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._first_graph: torch.cuda.CUDAGraph | None = None
        self._free_at_first, self._total = torch.cuda.mem_get_info()

    def free_memory(self, share: float) -> int:
        """What was left of this process's share of the card when it was opened."""
        free, total = self._free_at_first, self._total
        return max(0, min(free, int(total * share) - min(total - free, CONTEXT_BYTES)))

    def measure(self, work: Callable[[], object]) -> int:
        """The most of the card that was taken while `work` ran, counting all since it was opened.

        The driver sees code, graphs and libraries, and torch knows the peak of its own part.
        """
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        work()
        torch.cuda.synchronize()
        given_back = torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
        return self._free_at_first - torch.cuda.mem_get_info()[0] + given_back

    def release(self) -> None:
        """Returns to the driver what nothing uses any more."""
        gc.collect()
        torch.cuda.empty_cache()

    def prepare(self, variants: Iterable[Variant]) -> None:
        """Starts to compile these. It waits only for those that may prove too wide."""
        ordered = sorted(variants, key=lambda variant: not variant.follows_the_model)
        for variant in ordered:
            if variant not in self._kernels:
                self._kernels[variant] = self._compilers.submit(variant.compile, self.hardware)
        try:
            for variant in ordered:
                if variant.follows_the_model:
                    self._kernels[variant].result()
        except StartupError:
            self._compilers.shutdown(wait=False, cancel_futures=True)
            raise

    def check_kernels(self, *, wait: bool) -> None:
        for future in self._kernels.values():
            if wait or future.done():
                future.result()[1, 1, 1]  # asking for a launcher loads the kernel

    def upload(self, out: Tensor, values: NDArray[Any]) -> None:
        """torch reuses a pinned buffer once the copy from it is done."""
        rows = max(1, PINNED_BYTES // max(1, values[:1].nbytes))
        for top in range(0, len(values), rows):
            part = values[top : top + rows]
            pinned = torch.empty(part.shape, dtype=out.dtype, pin_memory=True)
            np.copyto(pinned.numpy(), part)
            out[top : top + rows].copy_(pinned, non_blocking=True)

    def download(self, x: Tensor) -> Later[list[Any]]:
        pinned = torch.empty(x.shape, dtype=x.dtype, pin_memory=True)
        pinned.copy_(x, non_blocking=True)
        copied = _mark()

        def values() -> list[Any]:
            copied.synchronize()
            return pinned.tolist()

        return values

    def graph(self, run: Callable[[], object]) -> Callable[[], object]:
        run()  # loading a kernel and connecting a collective cannot be captured
        graph = torch.cuda.CUDAGraph()
        collecting = gc.isenabled()
        gc.disable()  # nor can unloading a kernel, which collecting an old one would do
        try:
            with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
                run()
        finally:
            if collecting:
                gc.enable()
        if self._first_graph is None:  # the pool lives only for as long as one of its graphs does
            self._first_graph = graph
        return graph.replay

    def check_queue(self) -> None:
        _mark().query()  # type: ignore[no-untyped-call]

    def run(self, kernel: Kernel, grid: Grid, values: list[Any], warps: int, stages: int) -> None:
        variant = kernel.variant(values, warps, stages)
        if (future := self._kernels.get(variant)) is None:
            self.prepare([variant])
            future = self._kernels[variant]
        future.result()[grid](*values)
