"""A real GPU. It goes through `torch.cuda`, which drives AMD's GPUs too under ROCm."""

import contextlib
import ctypes
import gc
import os
import platform
import subprocess
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime import driver

from stoker.contract.errors import StartupError
from stoker.ops.backend import Later
from stoker.ops.triton.devices.base import Device, Grid, Run
from stoker.ops.triton.kernel import Hardware, Kernel, Variant

PINNED_BYTES = 32 << 20  # the largest pinned buffer that an upload uses
CONTEXT_BYTES = 1 << 30  # an upper bound on the driver's memory for one process
FLUSH_BYTES = 256 << 20  # at least the last-level cache of any GPU; the MI300's is this large
TIMED_RUNS = 5
WATCHDOG_SECONDS = 0.3  # NCCL's watchdog drops finished collectives every 0.1 s
VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
AMD_FAMILIES = ("gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")  # those with bfloat16 matrix cores


def check_gpus(needed: int) -> None:
    """Raises unless torch sees this many GPUs, with the likely reason."""
    found = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if found >= needed:
        return
    hidden = [f"{name}={os.environ[name]!r}" for name in VISIBILITY if name in os.environ]
    why = f" with {' and '.join(hidden)}" if hidden else ""
    if found:
        raise StartupError(f"{needed} ranks need a GPU each, but torch sees only {found}{why}")
    if not (torch.version.cuda or torch.version.hip):
        why = f", since torch {torch.__version__} is built for CPUs only"
    elif fault := driver_fault():
        why += f" that torch {torch.__version__} can use: {fault}"
    raise StartupError(f"--backend triton finds no GPU{why}; --backend native runs on the CPU")


def check_target(name: str, target: GPUTarget) -> None:
    """Raises if the GPU is too old for the kernels."""
    if target.backend == "cuda":
        architecture = f"sm_{target.arch}"
        is_supported = target.arch >= 80
    else:
        architecture = target.arch
        is_supported = target.arch.startswith(AMD_FAMILIES)
    if not is_supported:
        raise StartupError(
            f"{name} ({architecture}) is not supported: the kernels need NVIDIA "
            "Ampere, AMD CDNA 2 or RDNA 3, or later; --backend native runs on the CPU"
        )


def driver_version() -> str:
    """Returns the driver's version, or Linux's for a driver without one, as AMD's in-tree one."""
    with contextlib.suppress(OSError):
        if torch.version.hip:
            return Path("/sys/module/amdgpu/version").read_text().strip()
        # NVML also answers under WSL and in sandboxes, where /sys shows no module.
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        version = ctypes.create_string_buffer(80)
        if nvml.nvmlInit_v2() == 0:
            nvml.nvmlSystemGetDriverVersion(version, len(version))
            nvml.nvmlShutdown()
            return version.value.decode()
    return f"Linux {platform.release()}"


def driver_fault() -> str | None:
    """Returns why a GPU build of torch cannot start its runtime, if it cannot.

    The driver may be absent, too old or mismatched, or there may be no GPU.
    """
    if torch.version.cuda or torch.version.hip:
        try:
            torch.cuda.init()  # type: ignore[no-untyped-call]
        except RuntimeError as error:
            return _first_line(error)
    return None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _record_event(*, timed: bool = False) -> Any:
    """Returns an event that fires once the GPU has finished all that is queued now."""
    event = torch.cuda.Event(enable_timing=timed)  # type: ignore[no-untyped-call]
    event.record()
    return event


class Gpu(Device):
    timed_side = 8192

    def __init__(self, index: int, threads: int, waiting: memoryview | None = None) -> None:
        """Opens the GPU with this index among the visible ones. `threads` compile kernels.

        `waiting[0]` is set to 1 while the host waits for the GPU, as it does if a collective hangs.
        """
        self.driver = driver_version()
        try:
            torch.cuda.set_device(index)
            target = driver.active.get_current_target()
            limits = driver.active.utils.get_device_properties(index)
            self.name = torch.cuda.get_device_name(index)
            check_target(self.name, target)
            hardware = Hardware(target, limits["multiprocessor_count"], limits["max_shared_mem"])
            super().__init__(torch.device("cuda", index), hardware)  # torch's first kernel runs
        except (AssertionError, RuntimeError, OSError, subprocess.CalledProcessError) as error:
            raise StartupError(
                f"torch and Triton cannot open GPU {index} with driver {self.driver}: "
                f"{_first_line(error)}"
            ) from None
        self._index = index
        self._waiting = waiting or memoryview(bytearray(1))
        self._last_event: Any = None  # the end of the queue at the latest `check_queue`
        self._compilers = ThreadPoolExecutor(threads, "stoker-compiler")
        self._kernels: dict[Variant, Future[CompiledKernel]] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._first_graph: torch.cuda.CUDAGraph | None = None
        self._free_at_first, self._total = torch.cuda.mem_get_info()

    def enter_thread(self) -> None:
        """Gives the thread a stream of its own, because torch caches freed memory by stream.

        Otherwise weights would be placed in the blocks that this thread has freed. The rest of
        those blocks could then never return to the driver, and would be lost to the KV cache.
        """
        torch.cuda.set_device(self._index)
        torch.cuda.synchronize()
        torch.cuda.set_stream(torch.cuda.Stream())  # type: ignore[no-untyped-call]

    def free_memory(self, share: float) -> int:
        """Returns the bytes that were free, within this share of the GPU, when it was opened."""
        free = self._free_at_first
        total = self._total
        return max(0, min(free, int(total * share) - min(total - free, CONTEXT_BYTES)))

    def measure(self, work: Callable[[], object]) -> int:
        """Returns the peak bytes in use while `work` ran, counted from when the GPU was opened.

        The driver accounts for code, graphs and libraries, and torch knows the peak of its own
        part. The result of `work` is kept meanwhile, because dropping a graph frees its memory.
        """
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        held = work()
        torch.cuda.synchronize()
        given_back = torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
        taken = self._free_at_first - torch.cuda.mem_get_info()[0] + given_back
        del held
        return taken

    def release(self) -> None:
        """Gives unused memory back to the driver."""
        gc.collect()
        torch.cuda.empty_cache()

    def prepare(self, variants: Iterable[Variant]) -> None:
        for variant in variants:
            if variant not in self._kernels:
                self._kernels[variant] = self._compilers.submit(self._compile, variant)

    def prepare_to_serve(self, variants: Iterable[Variant]) -> None:
        """Starts to compile the variants, and waits for those that may not fit this GPU."""
        ordered = sorted(variants, key=lambda variant: not variant.depends_on_model_width)
        self.prepare(ordered)
        try:
            for variant in ordered:
                if variant.depends_on_model_width:
                    self._kernels[variant].result()
        except StartupError:
            self._compilers.shutdown(wait=False, cancel_futures=True)
            raise

    def check_kernels(self, *, wait: bool) -> None:
        for future in list(self._kernels.values()):
            if wait or future.done():
                self._load(future.result())

    def upload(self, out: Tensor, values: NDArray[Any]) -> None:
        """Copies through pinned buffers, which torch reuses once their copies are done."""
        rows = max(1, PINNED_BYTES // max(1, values[:1].nbytes))
        for start in range(0, len(values), rows):
            part = values[start : start + rows]
            pinned = torch.empty(part.shape, dtype=out.dtype, pin_memory=True)
            np.copyto(pinned.numpy(), part)
            out[start : start + rows].copy_(pinned, non_blocking=True)

    def copy_to_host(self, x: Tensor) -> Later[Tensor]:
        pinned = torch.empty(x.shape, dtype=x.dtype, pin_memory=True)
        pinned.copy_(x, non_blocking=True)
        copied = _record_event()

        def values() -> Tensor:
            self._waiting[0] = 1
            copied.synchronize()
            self._waiting[0] = 0
            return pinned

        return values

    def graphs(self, runs: list[Run]) -> list[Run]:
        for run in runs:
            run()  # loading a kernel and connecting a collective cannot be captured
        if torch.version.hip and torch.distributed.is_initialized():
            # Before ROCm 7.2.1, a capture aborts if NCCL's watchdog queries an earlier collective
            # meanwhile. Captured collectives never reach the watchdog.
            torch.cuda.synchronize()
            time.sleep(WATCHDOG_SECONDS)
        return [self._capture(run) for run in runs]

    def graph_of_op(self, run: Run) -> Run:
        run()
        return self._capture(run)

    def seconds(self, run: Run, before: Run = lambda: None) -> float:
        """Returns the shortest of a few runs, with the GPU's caches flushed before each."""
        flush = self.empty((FLUSH_BYTES // 4,), torch.float32)
        times = []
        for _ in range(TIMED_RUNS):
            before()
            flush.sum()  # a write would leave lines for the timed kernel to evict
            began = _record_event(timed=True)
            run()
            ended = _record_event(timed=True)
            ended.synchronize()
            times.append(float(began.elapsed_time(ended)) / 1e3)
        return min(times)

    def check_queue(self) -> None:
        """Raises any error so far. If the queue has stalled, it reports that this rank waits.

        A queue that has not advanced since the last call is waiting for another rank.
        """
        earlier = self._last_event
        self._last_event = _record_event()
        self._last_event.query()
        self._waiting[0] = earlier is not None and not earlier.query()

    def run(self, kernel: Kernel, grid: Grid, values: list[Any], warps: int, stages: int) -> None:
        variant = kernel.variant(values, warps, stages)
        if (future := self._kernels.get(variant)) is None:
            self.prepare([variant])
            future = self._kernels[variant]
        future.result()[grid](*values)

    def _compile(self, variant: Variant) -> CompiledKernel:
        compiled = variant.compile(self.hardware)
        # Triton 3.6 runs the C compiler for each signature's launcher, and keeps it on disk.
        # Left to the kernel's loading, that would happen for one kernel at a time.
        driver.active.launcher_cls(compiled.src, compiled.metadata)
        self.pulse()
        return compiled

    def _capture(self, run: Run) -> Run:
        graph = torch.cuda.CUDAGraph()
        was_collecting = gc.isenabled()
        gc.disable()  # collecting an old kernel or graph would free it, which spoils a capture
        try:
            with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
                run()
        finally:
            if was_collecting:
                gc.enable()
        if self._first_graph is None:  # the pool lives only for as long as one of its graphs does
            self._first_graph = graph
        return graph.replay

    def _load(self, compiled: CompiledKernel) -> None:
        try:
            compiled[1, 1, 1]  # asking for a launcher loads the kernel
        except RuntimeError as error:
            raise StartupError(
                f"driver {self.driver} cannot load a kernel from Triton {triton.__version__}: "
                f"{_first_line(error)}; a newer driver may"
            ) from None
