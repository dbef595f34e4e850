"""Times an op against the machine's roofline. The GPU's timer is in `checks/triton.py`."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

import numpy as np

from stoker.checks.cases.calls import Call
from stoker.checks.cases.values import normal, to_stored
from stoker.checks.work import Work
from stoker.contract.settings import Dtype
from stoker.ops.layouts import SPAN, Layout, MatrixShape
from stoker.ops.native import NativeOps
from stoker.ops.rows import Floats, Part

CPU_REPEATS = 2
# Reading this much pushes an op's data out of a CPU's caches. It grows with the threads, as the
# part of the last cache that they can use does.
FLUSH_BYTES_PER_THREAD = 16 << 20
MIN_FLUSH_BYTES = 128 << 20
SIDE = 1024  # the width of the matrices that find a CPU's limits


class Timer(ABC):
    bandwidth: float  # bytes a second
    arithmetic: float  # operations a second

    @abstractmethod
    def seconds(self, call: Call, run: Callable[[], object], reset: Callable[[], object]) -> float:
        """Returns the shortest of a few runs, each after `reset` and with the caches flushed."""

    def library_seconds(self, call: Call) -> float | None:
        """Returns the vendor library's time for the same product, if it has one."""
        return None

    def share_of_limit(self, work: Work, seconds: float) -> float:
        """Returns the roofline's time for this work, as a fraction of the measured time."""
        roofline_seconds = max(work.moved_bytes / self.bandwidth, work.operations / self.arithmetic)
        return roofline_seconds / seconds


class CpuTimer(Timer):
    """Takes as its roofline the best that the native kernels reach on products that suit them."""

    def __init__(self, ops: NativeOps) -> None:
        """`ops` is a backend in bfloat16, of the timer's own."""
        threads = ops.threads
        flush_bytes = max(MIN_FLUSH_BYTES, threads * FLUSH_BYTES_PER_THREAD)
        self._flush = _product(ops, Layout.plain("float32"), flush_bytes // (4 * SIDE), rows=1)
        self.bandwidth = flush_bytes / min(_stopwatch(self._flush) for _ in range(8))
        outputs = SIDE * max(4, threads // 2)
        rows = 512
        layouts = [
            Layout.plain("float32"),
            Layout.plain("bfloat16"),
            Layout("int8", bits=8, group=SPAN, scale_dtype="bfloat16"),
            Layout("int4", bits=4, group=SPAN, scale_dtype="bfloat16"),
        ]
        products = [_product(ops, layout, outputs, rows) for layout in layouts]
        fastest = min(_stopwatch(product) for product in products for _ in range(5))
        self.arithmetic = 2 * rows * outputs * SIDE / fastest

    def seconds(self, call: Call, run: Callable[[], object], reset: Callable[[], object]) -> float:
        times = []
        for _ in range(CPU_REPEATS):
            reset()
            self._flush()
            times.append(_stopwatch(run))
        return min(times)


def _product(ops: NativeOps, layout: Layout, outputs: int, rows: int) -> Callable[[], object]:
    """Returns a function that multiplies `rows` rows by a matrix of this layout."""
    random = np.random.default_rng(0)
    stored: Dtype = "bfloat16"
    square = Floats(to_stored(normal(random, (SIDE, SIDE)), stored).view(np.uint8), stored)
    part = Part(layout, outputs, [square] * (outputs // SIDE))
    matrix = ops.matrix(MatrixShape(outputs, SIDE), [[part]])
    return partial(ops.linear, ops.buffer((rows, outputs)), normal(random, (rows, SIDE)), matrix)


def _stopwatch(run: Callable[[], object]) -> float:
    began = time.perf_counter()
    run()
    return time.perf_counter() - began
