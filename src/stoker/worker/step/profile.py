"""Shows where the steps' time goes, under `--enable-step-profile`. Each op takes a few µs more."""

import inspect
import itertools
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stoker.contract.errors import StartupError
from stoker.manifest.handles import Handle
from stoker.manifest.records import CacheSpec, MatrixSpec
from stoker.ops.backend import STORAGE_OPS, Backend
from stoker.ops.interface import Batch
from stoker.ops.layouts import Layout, MatrixShape
from stoker.ops.native import NativeOps
from stoker.ops.rows import Floats, Part
from stoker.worker.model.rank_model import RankModel

REPORT_SECONDS = 10
OUTSIDE = "outside kernels"
NEEDS_NATIVE = "--enable-step-profile needs --backend native"


@dataclass
class _Cost:
    seconds: float = 0.0
    nbytes: float = 0.0  # of weights, cache and state, each counted once; activations are left out

    def add(self, other: "_Cost") -> None:
        self.seconds += other.seconds
        self.nbytes += other.nbytes


@dataclass
class _Totals:
    """What the steps of one size class have cost since the last report."""

    step_tokens: list[int] = field(default_factory=list)
    by_op: defaultdict[str, _Cost] = field(default_factory=lambda: defaultdict(_Cost))


class Profile:
    """It must be made before the steps are captured, since it wraps the backend's ops."""

    def __init__(self, ops: Backend) -> None:
        if not isinstance(ops, NativeOps):
            raise StartupError(NEEDS_NATIVE)
        self.bandwidth = _bandwidth(NativeOps("float32", ops.threads))
        self._ops = ops
        # These are keyed by the id of the matrix or the cache that an op is given.
        self._matrices: dict[int, tuple[MatrixSpec, int]] = {}  # with the bytes as packed
        self._caches: dict[int, CacheSpec] = {}
        self._packed_so_far = 0
        self._step: defaultdict[str, _Cost] = defaultdict(_Cost)
        self._totals: defaultdict[str, _Totals] = defaultdict(_Totals)
        self._op_began = 0.0
        self._step_began: float | None = None
        self._last_report = 0.0
        for name in (Backend.__abstractmethods__ - STORAGE_OPS) | {"copy", "linear_pair"}:
            setattr(ops, name, self._timed(name, getattr(ops, name)))

    def add_weight(self, handle: Handle[Any]) -> None:
        """Notes a weight that was just loaded. It may be packed in fewer bits than declared."""
        if isinstance(handle.spec, MatrixSpec):
            nbytes = self._ops.packed_bytes - self._packed_so_far
            self._matrices[id(handle.value)] = handle.spec, nbytes
            self._packed_so_far = self._ops.packed_bytes

    def add_caches(self, model: RankModel) -> None:
        for cache in model.manifest.local(CacheSpec):
            self._caches[id(model.handles[cache].value)] = cache

    def begin_step(self) -> None:
        """While the worker stays busy, the scheduling and the messages between steps count too."""
        if self._step_began is None:
            self._step_began = self._last_report = time.perf_counter()
            self._step.clear()

    def end_step(self, num_tokens: int, *, idle: bool) -> None:
        now = time.perf_counter()
        in_kernels = sum(cost.seconds for cost in self._step.values())
        self._step[OUTSIDE].seconds = now - (self._step_began or now) - in_kernels
        if num_tokens:
            totals = self._totals[_size_class(num_tokens)]
            totals.step_tokens.append(num_tokens)
            for name, cost in self._step.items():
                totals.by_op[name].add(cost)
        self._step.clear()
        if self._totals and (idle or now - self._last_report > REPORT_SECONDS):
            print(self.report(), file=sys.stderr, flush=True)
            self._last_report = now
        self._step_began = None if idle else time.perf_counter()

    def report(self) -> str:
        """Returns a table for each size of step since the last report."""
        lines = []
        limit = f"of {self.bandwidth / 1e9:.1f} GB/s"
        for size_class, totals in sorted(self._totals.items()):
            num_steps = len(totals.step_tokens)
            mean_tokens = sum(totals.step_tokens) / num_steps
            lines.append(
                f"Profile of {num_steps} steps of {size_class}, {mean_tokens:.0f} on average"
            )
            lines.append(f"  {'':18}{'ms/step':>9}{'share':>7}{'MB/step':>9}{limit:>15}")
            whole = _Cost()
            for cost in totals.by_op.values():
                whole.add(cost)
            slowest_first = sorted(totals.by_op.items(), key=lambda item: -item[1].seconds)
            for name, cost in [*slowest_first, ("all", whole)]:
                line = f"  {name:18}{1e3 * cost.seconds / num_steps:9.3f}"
                line += f"{cost.seconds / whole.seconds:7.1%}"
                if cost.nbytes:
                    line += f"{cost.nbytes / num_steps / 1e6:9.1f}"
                    line += f"{cost.nbytes / cost.seconds / self.bandwidth:15.0%}"
                lines.append(line)
        self._totals.clear()
        return "\n".join(lines)

    def _timed(self, name: str, op: Callable[..., Any]) -> Callable[..., Any]:
        """Returns the op between two host calls, which a capture replays along with it."""
        signature = inspect.signature(op)

        def start(num_rows: int) -> None:
            self._op_began = time.perf_counter()

        def timed_op(*positional: Any, **named: Any) -> Any:
            arguments = signature.bind(*positional, **named)
            arguments.apply_defaults()

            def stop(num_rows: int) -> None:
                seconds = time.perf_counter() - self._op_began
                nbytes = self._bytes_read(name, num_rows, arguments.arguments)
                self._step[name.removesuffix("_pair")].add(_Cost(seconds, nbytes))

            own = arguments.args[0] if name == "linear_pair" else arguments.args
            num_rows = next(len(each) for each in own if isinstance(each, np.ndarray))
            self._ops.host_call(start, num_rows)
            result = op(*positional, **named)
            self._ops.host_call(stop, num_rows)
            return result

        return timed_op

    def _bytes_read(self, name: str, num_rows: int, arguments: Mapping[str, Any]) -> float:
        if name == "linear":
            return self._matrices[id(arguments["matrix"])][1]
        if name == "linear_pair":
            return sum(self._matrices[id(each.matrix)][1] for each in arguments.values())
        if name == "moe":
            spec, gate_up_bytes = self._matrices[id(arguments["gate_up"])]
            _, down_bytes = self._matrices[id(arguments["down"])]
            chosen = set(arguments["experts"][:num_rows].ravel().tolist())
            share_used = len(chosen.intersection(spec.experts)) / len(spec.experts)
            return share_used * (gate_up_bytes + down_bytes)
        if name in ("delta_rule", "selective_scan"):  # Each sequence's state is read and written.
            num_sequences = len(_sequence_ends(arguments["batch"], num_rows))
            return int(2 * arguments["states"][0].nbytes * num_sequences)

        if arguments.get("selection"):
            num_tokens = int(arguments["selection"].lasts[:num_rows].sum()) + num_rows
        elif name in ("attention", "latent_attention", "select_tokens"):
            batch = arguments["batch"]
            ends = _sequence_ends(batch, num_rows)
            num_tokens = sum(int(batch.positions[end - 1]) + 1 for end in ends)
        else:
            return 0
        # A vision tower's cache is not in the manifest.
        caches = (self._caches.get(id(arguments.get(each))) for each in ("cache", "rotary_cache"))
        return num_tokens * sum(cache.bytes_per_token for cache in caches if cache)


def _size_class(num_tokens: int) -> str:
    if num_tokens == 1:
        return "1 token"
    return "2 to 32 tokens" if num_tokens <= 32 else "over 32 tokens"


def _sequence_ends(batch: Batch, num_rows: int) -> list[int]:
    ends = batch.query_starts[1:].tolist()
    return [*itertools.takewhile(lambda end: end < num_rows, ends), num_rows]


def _bandwidth(ops: NativeOps) -> float:
    """Returns the best bytes per second of one row times a matrix far larger than any CPU cache."""
    side = 2048
    num_blocks = 32
    block = np.ones((side, side), np.float32).view(np.uint8)
    part = Part(Layout.plain("float32"), num_blocks * side, [Floats(block, "float32")] * num_blocks)
    matrix = ops.matrix(MatrixShape(num_blocks * side, side), [[part]])
    x = np.ones((1, side), np.float32)
    out = np.empty((1, num_blocks * side), np.float32)
    best_seconds = float("inf")
    for _ in range(8):
        began = time.perf_counter()
        ops.linear(out, x, matrix)
        best_seconds = min(best_seconds, time.perf_counter() - began)
    return num_blocks * block.nbytes / best_seconds
