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

from stoker.checks.cases.calls import COMPUTING_OPS, has_kernel
from stoker.contract.errors import StartupError
from stoker.contract.settings import PAGE_TOKENS
from stoker.manifest.handles import Handle
from stoker.manifest.records import CacheSpec, MatrixSpec
from stoker.ops.backend import Backend
from stoker.ops.interface import Batch
from stoker.ops.native import NativeOps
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
        self.bandwidth = ops.read_bandwidth()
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
        for name in COMPUTING_OPS:
            if has_kernel(ops, name):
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
                    # What is read faster than memory allows must have come from the CPU's caches.
                    share = cost.nbytes / cost.seconds / self.bandwidth
                    line += f"{share:15.0%}" if share <= 1 else f"{'cached':>15}"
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
                ended = time.perf_counter()
                nbytes = self._bytes_read(name, num_rows, arguments.arguments)
                self._step[name.removesuffix("_pair")].add(_Cost(ended - self._op_began, nbytes))
                if self._step_began is not None:  # Counting the bytes is no part of the step.
                    self._step_began += time.perf_counter() - ended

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

        selection = arguments.get("selection")
        if not selection and name not in ("attention", "latent_attention", "select_tokens"):
            return 0
        window = arguments["options"].window if name == "attention" else None
        num_tokens = _num_cached_tokens_read(arguments["batch"], num_rows, window)
        if selection:  # The rows of a prefill select many of the same tokens.
            num_tokens = min(num_tokens, int(selection.lasts[:num_rows].sum()) + num_rows)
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


def _num_cached_tokens_read(batch: Batch, num_rows: int, window: int | None) -> int:
    """Counts the tokens that any row attends to. A page that sequences share counts once."""
    ends = _sequence_ends(batch, num_rows)
    num_tokens = 0
    pages = []
    for index, (first_row, end_row) in enumerate(itertools.pairwise([0, *ends])):
        first = max(0, int(batch.positions[first_row]) + 1 - window) if window else 0
        end = int(batch.positions[end_row - 1]) + 1
        num_tokens += end - first
        pages.append(batch.page_table[index, -(-first // PAGE_TOKENS) : end // PAGE_TOKENS])
    if len(pages) > 1:
        whole_pages = np.concatenate(pages)
        num_tokens -= PAGE_TOKENS * (len(whole_pages) - len(np.unique(whole_pages)))
    return num_tokens
