"""The CPU backend: NumPy buffers and the C++ kernels in `csrc`."""

import contextlib
import math
import mmap
import os
from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.contract.errors import StartupError, brief
from stoker.contract.settings import Dtype
from stoker.ops.interface import (
    Array,
    Batch,
    BufferType,
    Draw,
    KvCache,
    Matrix,
    MatrixShape,
    Ops,
    StoredRows,
)

HUGE_PAGE = 2 << 20
ARENA_BYTES = 1 << 30


def instruction_sets() -> list[str]:
    """The kernel builds that this processor can run, best first."""
    return list(import_module("stoker.ops._kernels_portable").instruction_sets())


def load_kernels(name: str | None = None) -> Any:
    supported = instruction_sets()
    name = (name or os.environ.get("STOKER_ISA") or supported[0]).lower()
    if name not in supported:
        raise StartupError(
            f"STOKER_ISA is {brief(name)}, but this processor runs only: {', '.join(supported)}"
        )
    return import_module(f"stoker.ops._kernels_{name}")


def _zero_pages(size: int, *, huge: bool) -> NDArray[np.uint8]:
    """Untouched memory. Huge pages spare the TLB and fault less often, but commit 2 MiB at once."""
    length = -(-size // HUGE_PAGE) * HUGE_PAGE if huge else max(size, 1)
    memory = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if huge:
        with contextlib.suppress(AttributeError, OSError):  # not every system has them
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8, size)


class NativeOps(Ops):
    def __init__(self, dtype: Dtype, threads: int, kernels: Any = None) -> None:
        self.dtype = dtype
        self._kernels = kernels or load_kernels()
        self._pool = self._kernels.Pool(threads)
        self._arena = _zero_pages(0, huge=False)
        self._recording: list[Any] | None = None  # launches and host calls, while capturing
        instruction_set = self._kernels.__name__.rpartition("_kernels_")[2]
        self.description = f"native ({instruction_set}, {threads} thread{'s' * (threads > 1)})"

    def buffer(self, shape: tuple[int, ...], dtype: BufferType = "float32") -> Array:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        return _zero_pages(size, huge=size >= 4 * HUGE_PAGE).view(dtype).reshape(shape)

    def write(self, buffer: Array, values: Any) -> None:
        buffer[: len(values)] = values

    def matrix(self, shape: MatrixShape, parts: Iterable[StoredRows]) -> Matrix:
        # Matrices share arenas, so that none wastes the rest of a huge page.
        size = shape.size(self.dtype)
        if size > len(self._arena):
            self._arena = _zero_pages(max(size, ARENA_BYTES), huge=True)
        # bfloat16 is packed in passing memory and then squeezed to 12 bits, if its values allow.
        squeezing = self.dtype == "bfloat16"
        memory = _zero_pages(size, huge=size >= HUGE_PAGE // 4) if squeezing else self._take(size)
        matrix = self._kernels.Matrix(memory, self._kernels.Dtype[self.dtype], *shape)
        for expert, first_row, data, dtype in parts:
            matrix.fill(self._pool, expert, first_row, data, self._kernels.Dtype[dtype])
        if not squeezing:
            return matrix
        if squeezed := matrix.squeezed(self._pool, self._arena):
            self._take(size // 4 * 3)
            return squeezed
        kept = self._take(size)
        kept[:] = memory
        return self._kernels.Matrix(kept, self._kernels.Dtype[self.dtype], *shape)

    def _take(self, size: int) -> NDArray[np.uint8]:
        memory, self._arena = self._arena[:size], self._arena[size:]
        return memory

    def kv_cache(self, pages: Array, heads: int, head_dim: int) -> KvCache:
        return self._kernels.KvCache(pages, self._kernels.Dtype[self.dtype], heads, head_dim)

    def capture(self, forward: Callable[[int], object], most_rows: int) -> Callable[[int], object]:
        recorded: list[Any] = []
        self._recording = recorded
        try:
            forward(most_rows)
        finally:
            self._recording = None
        parts: list[Callable[[int], object]] = []
        tape = None
        for entry in recorded:
            if callable(entry):
                parts.append(entry)
                tape = None
                continue
            if tape is None:
                tape = self._kernels.Tape()
                parts.append(partial(tape.run, self._pool))
            tape.append(entry)

        def replay(rows: int) -> None:
            for part in parts:
                part(rows)

        return replay

    def host_call(self, function: Callable[[int], object], rows: int) -> None:
        if self._recording is None:
            function(rows)
        else:
            self._recording.append(function)

    def _issue(self, launch: Any) -> None:
        if self._recording is None:
            launch.run(self._pool)
        else:
            self._recording.append(launch)

    def embed(self, out: Array, tokens: Array, table: Matrix, scale: float) -> None:
        self._issue(self._kernels.embed(out, tokens, table, scale))

    def gather(self, out: Array, x: Array, sources: Array) -> None:
        self._issue(self._kernels.gather(out, x, sources))

    def rms_norm(self, out: Array, x: Array, weight: Array, eps: float) -> None:
        self._issue(self._kernels.rms_norm(out, x, weight, eps))

    def linear(
        self,
        out: Array,
        x: Array,
        matrix: Matrix,
        bias: Array | None = None,
        scale: float = 1.0,
        accumulate: bool = False,
    ) -> None:
        self._issue(self._kernels.linear(out, x, matrix, bias, scale, accumulate))

    def rope_angles(self, out: Array, positions: Array, frequencies: Array, scale: float) -> None:
        self._issue(self._kernels.rope_angles(out, positions, frequencies, scale))

    def rope(self, x: Array, angles: Array, head_dim: int) -> None:
        self._issue(self._kernels.rope(x, angles, head_dim))

    def write_cache(self, cache: KvCache, keys: Array, values: Array, slots: Array) -> None:
        self._issue(self._kernels.write_cache(cache, keys, values, slots))

    def attention(
        self,
        out: Array,
        queries: Array,
        cache: KvCache,
        batch: Batch,
        scale: float,
        log_sums: Array | None = None,
    ) -> None:
        where = batch.starts, batch.positions, batch.page_table
        self._issue(self._kernels.attention(out, queries, cache, *where, scale, log_sums))

    def route(self, experts: Array, weights: Array, logits: Array, renormalise: bool) -> None:
        self._issue(self._kernels.route(experts, weights, logits, renormalise))

    def moe(
        self,
        out: Array,
        x: Array,
        experts: Array,
        weights: Array,
        gate_up: Matrix,
        down: Matrix,
        workspace: Array,
        scale: float,
    ) -> None:
        self._issue(self._kernels.moe(out, x, experts, weights, gate_up, down, workspace, scale))

    def reweigh(
        self, logits: Array, tokens: NDArray[Any], penalty: float, offsets: NDArray[np.float32]
    ) -> None:
        old = logits[tokens]
        logits[tokens] = np.where(old > 0, old / penalty, old * penalty) + offsets

    def sample(self, logits: Array, draws: list[Draw]) -> list[int]:
        tokens = np.empty(len(draws), np.int32)
        self._kernels.sample(tokens, logits, np.array(draws, np.float64)).run(self._pool)
        return list(tokens.tolist())

    def score(
        self, logits: Array, tokens: list[int], best: int
    ) -> list[tuple[list[int], list[float], int]]:
        ids = np.empty((len(tokens), 1 + best), np.int32)
        ids[:, 0] = tokens
        logprobs, ranks = np.empty(ids.shape, np.float32), np.empty(len(tokens), np.int32)
        self._kernels.score(ids, logprobs, ranks, logits).run(self._pool)
        return list(zip(ids.tolist(), logprobs.tolist(), ranks.tolist(), strict=True))
