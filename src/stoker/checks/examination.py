"""The full form of the comparison, for `stoker doctor`: each op at several sizes, and timed."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, cast

from stoker.checks.calls import RAGGED_ROWS, Call
from stoker.checks.cases import Case, cases_of
from stoker.checks.compare import Comparer
from stoker.checks.runner import Runner
from stoker.checks.selection import at_sizes, covering
from stoker.checks.timing import CpuTimer, Timer
from stoker.checks.work import work_of
from stoker.contract.checkup import OpResult
from stoker.contract.settings import Settings
from stoker.ops.interface import Ops
from stoker.ops.native import NativeOps, load_kernels

if TYPE_CHECKING:
    from stoker.ops.triton.backend import TritonOps

CONTEXT_TOKENS = 8192
MOST_PROMPT_ROWS = 2048  # a larger step launches the same kernels, and would keep the twin for long
REPLAYS = 3
# Triton's interpreter is ten thousand times slower than a card, and has no threads to race.
INTERPRETED_CONTEXT_TOKENS = 200
INTERPRETED_REPLAYS = 1


class Examination:
    """The cases that one rank's calls come to, and the means to run each."""

    def __init__(self, ops: Ops, calls: list[Call], settings: Settings, threads: int) -> None:
        self._ops, self._threads = ops, threads
        self.variants_of: Callable[[Call], list[Any]] = lambda call: []
        is_interpreted = False
        if not isinstance(ops, NativeOps):
            from stoker.checks.triton import VariantFinder

            self.variants_of = VariantFinder(cast("TritonOps", ops)).variants_of
            is_interpreted = cast("TritonOps", ops).device.where.type == "cpu"
        sizes, context, self._replays = {1, RAGGED_ROWS}, CONTEXT_TOKENS, REPLAYS
        if is_interpreted:
            context, self._replays = INTERPRETED_CONTEXT_TOKENS, INTERPRETED_REPLAYS
        else:
            sizes |= {settings.max_num_seqs, min(settings.token_budget, MOST_PROMPT_ROWS)}
        chosen = covering(calls, self.variants_of, at_sizes(calls, sizes))
        self.cases = [case for call in chosen for case in cases_of(call, context)]

    def prepare(self) -> None:
        """Starts to compile the kernels, opens the twin, and measures the machine's limits."""
        ops = self._ops
        self.timer: Timer
        if isinstance(ops, NativeOps):
            self.timer = CpuTimer(self._threads)
        else:
            from stoker.checks.triton import DeviceTimer

            device = cast("TritonOps", ops).device
            device.prepare(
                {each: None for case in self.cases for each in self.variants_of(case.call)}
            )
            self.timer = DeviceTimer(device)
        if find_spec("torch"):
            from stoker.checks.twin import TwinRunner

            reference: Runner = TwinRunner(ops.dtype, self._threads)
            self.reference = "the torch twin"
        else:
            reference = Runner(NativeOps(ops.dtype, self._threads, load_kernels("portable")))
            self.reference = "the portable kernels, since torch is not installed"
        reference.ops.pulse = ops.pulse
        self._comparer = Comparer(Runner(ops), reference, self._replays)

    def run(self, case: Case, rank: int) -> OpResult:
        call, backend = case.call, self._comparer.backend
        comparison = self._comparer.compare(case)
        placed, inputs = comparison.placed, comparison.inputs
        reset = partial(backend.reset_indices, placed, inputs)
        seconds = self.timer.seconds(call, placed.run, reset)
        work = work_of(case, inputs.steps[-1], self._ops.dtype, backend.held_bytes)
        return OpResult(
            rank=rank,
            op=call.op,
            case=case.description,
            fault=comparison.fault,
            error=comparison.error,
            tolerance=comparison.tolerance,
            seconds=seconds,
            share_of_limit=self.timer.share_of_limit(work, seconds),
            library_seconds=self.timer.library_seconds(call),
            variants=[str(variant) for variant in self.variants_of(call)],
        )
