"""Where the steps' time goes: `--enable-step-profile`. It adds a few microseconds to each op."""

import itertools
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from stoker.contract.errors import StartupError
from stoker.contract.settings import PAGE_TOKENS
from stoker.ops.backend import Backend
from stoker.ops.interface import Batch
from stoker.ops.layouts import Layout, MatrixShape
from stoker.ops.native import NativeOps
from stoker.ops.rows import Floats, Part

REPORT_SECONDS = 10
STORAGE = {"buffer", "write", "matrix", "kv_cache", "row_cache"}  # the rest compute
OUTSIDE = "outside kernels"
NEEDS_NATIVE = "--enable-step-profile needs --backend native"


class Profile:
    """Made before the model loads, since it has to see the size of every matrix and cache."""

    def __init__(self, ops: Backend) -> None:
        if not isinstance(ops, NativeOps):
            raise StartupError(NEEDS_NATIVE)
        self.bandwidth = _bandwidth(NativeOps("float32", ops.threads))
        self._ops = ops
        self._bytes: dict[int, float] = {}  # by id: of a matrix's expert, or of a cache's token
        self._experts: dict[int, int] = {}
        self._step: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        self._totals: dict[str, tuple[list[int], dict[str, list[float]]]] = {}
        self._mark = self._reported = 0.0
        self._began: float | None = None
        self._wrap("matrix", self._sized_matrix)
        for name in ("kv_cache", "row_cache"):
            self._wrap(name, self._sized_cache)
        for name in Backend.__abstractmethods__ - STORAGE:
            self._wrap(name, self._timed)

    def begin_step(self) -> None:
        """Between the steps of a busy spell, planning and messages count too."""
        if self._began is None:
            self._began = self._reported = time.perf_counter()
            self._step.clear()

    def end_step(self, tokens: int, *, idle: bool) -> None:
        now, step = time.perf_counter(), self._step
        step[OUTSIDE][0] = now - (self._began or now) - sum(each[0] for each in step.values())
        kind = "1 token" if tokens <= 1 else "2 to 32 tokens" if tokens <= 32 else "over 32 tokens"
        if tokens:
            steps, totals = self._totals.setdefault(kind, ([], {}))
            steps.append(tokens)
            for name, figures in step.items():
                totals[name] = [*np.add(totals.get(name, 0), figures)]
        step.clear()
        if self._totals and (idle or now - self._reported > REPORT_SECONDS):
            print(self.report(), file=sys.stderr, flush=True)
            self._reported = now
        self._began = None if idle else time.perf_counter()

    def report(self) -> str:
        """Of the steps since the last one."""
        lines = []
        for kind, (steps, totals) in sorted(self._totals.items()):
            whole = np.sum([*totals.values()], axis=0)
            lines.append(
                f"Profile of {len(steps)} steps of {kind}, {np.mean(steps):.0f} on average"
            )
            limit = f"of {self.bandwidth / 1e9:.1f} GB/s"
            lines.append(f"  {'':18}{'ms/step':>9}{'share':>7}{'MB/step':>9}{limit:>15}")
            ranked = sorted(totals.items(), key=lambda item: -item[1][0])
            for name, (seconds, moved) in [*ranked, ("all", whole)]:
                line = f"  {name:18}{1e3 * seconds / len(steps):9.3f}{seconds / whole[0]:7.1%}"
                if moved:
                    line += (
                        f"{moved / len(steps) / 1e6:9.1f}{moved / seconds / self.bandwidth:15.0%}"
                    )
                lines.append(line)
        self._totals.clear()
        return "\n".join(lines)

    def _wrap(self, name: str, wrapper: Callable[..., Any]) -> None:
        op = getattr(self._ops, name)
        setattr(self._ops, name, lambda *arguments, **named: wrapper(op, *arguments, **named))

    def _sized_matrix(self, op: Any, shape: MatrixShape, experts: Any) -> Any:
        before, matrix = self._ops.packed_bytes, op(shape, experts)
        self._bytes[id(matrix)] = (self._ops.packed_bytes - before) / shape.experts
        self._experts[id(matrix)] = shape.experts
        return matrix

    def _sized_cache(self, op: Any, pages: Any, *arguments: Any, **named: Any) -> Any:
        cache = op(pages, *arguments, **named)
        self._bytes[id(cache)] = pages.shape[1] / PAGE_TOKENS
        return cache

    def _timed(self, op: Any, *arguments: Any, **named: Any) -> Any:
        def start(rows: int) -> None:
            self._mark = time.perf_counter()

        def stop(rows: int) -> None:
            figures = self._step[op.__name__]
            figures[0] += time.perf_counter() - self._mark
            figures[1] += self._moved(op.__name__, rows, arguments)

        rows = next(len(each) for each in arguments if isinstance(each, np.ndarray))
        self._ops.host_call(start, rows)
        result = op(*arguments, **named)
        self._ops.host_call(stop, rows)
        return result

    def _moved(self, name: str, rows: int, arguments: tuple[Any, ...]) -> float:
        """Bytes of weights, cache and state, each counted once. Activations are left out."""
        sizes = self._bytes
        match name, arguments:
            case "linear", (_, _, matrix, *_):
                return sizes[id(matrix)] * self._experts[id(matrix)]
            case "moe", (_, _, experts, _, gate_up, down, _, _, first, _):
                used = sum(0 <= e - first < self._experts[id(down)] for e in {*experts[:rows].flat})
                return int(used) * (sizes[id(gate_up)] + sizes[id(down)])
            case ("attention", (_, _, cache, batch, *_)) | (
                "select_tokens",
                (_, _, _, cache, batch, _),
            ):
                tokens = sum(int(batch.positions[end - 1]) + 1 for end in _ends(batch, rows))
                return tokens * sizes[id(cache)]
            case "sparse_attention", (_, _, cache, selection, *_):
                return int(selection.lasts[:rows].sum() + rows) * sizes[id(cache)]
            case "delta_rule", (*_, states, batch):  # read and written
                return int(2 * states[0].nbytes * len(_ends(batch, rows)))
        return 0


def _ends(batch: Batch, rows: int) -> list[int]:
    return [*itertools.takewhile(lambda end: end < rows, batch.query_starts[1:].tolist()), rows]


def _bandwidth(ops: NativeOps) -> float:
    """Bytes a second, at best, of one row times a plain matrix far larger than any cache."""
    side, rows = 2048, np.ones((2048, 2048), np.float32).view(np.uint8)
    part = Part(Layout.plain("float32"), 32 * side, [Floats(rows, "float32")] * 32)
    matrix, best = ops.matrix(MatrixShape(32 * side, side), [[part]]), float("inf")
    out, x = np.empty((1, 32 * side), np.float32), np.ones((1, side), np.float32)
    for _ in range(8):
        began = time.perf_counter()
        ops.linear(out, x, matrix)
        best = min(best, time.perf_counter() - began)
    return 32 * rows.nbytes / best
