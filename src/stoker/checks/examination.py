"""The kernel check of `stoker doctor`: each op is compared at several sizes, and timed."""

from collections.abc import Collection, Hashable
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

from stoker.checks.cases.calls import RAGGED_ROWS, Call
from stoker.checks.cases.case import Case, cases_of
from stoker.checks.cases.selection import at_sizes, covering
from stoker.checks.compare import Comparer, rounds_trellis
from stoker.checks.runner import Runner
from stoker.checks.timing import CpuTimer, Timer
from stoker.checks.work import work_of
from stoker.contract.doctor import OpResult
from stoker.contract.errors import StartupError
from stoker.contract.settings import Settings
from stoker.ops.backend import Backend
from stoker.ops.builds import load_kernels
from stoker.ops.native import NativeOps

MAX_PROMPT_ROWS = 2048  # a larger step launches the same kernels, and is slow on the reference


class Coverage(NamedTuple):
    rows: set[int]  # the sizes of step that every kind of call is tried at
    context: int  # in tokens
    replays: int  # further runs, which must give the same bits


class Examination:
    """Makes the cases for one rank's calls, and runs them on the CPU kernels.

    `TritonExamination` does the same on a GPU.
    """

    def __init__(self, ops: Backend, calls: list[Call], settings: Settings, threads: int) -> None:
        self._ops = ops
        self._threads = threads
        coverage = self._coverage(settings)
        self._replays = coverage.replays
        chosen = covering(calls, self.variants_of, at_sizes(calls, coverage.rows))
        self.cases = [case for call in chosen for case in cases_of(call, coverage.context)]

    def variants_of(self, call: Call) -> Collection[Hashable]:
        """Returns the kernel variants that a call launches. The CPU kernels have none."""
        return ()

    def prepare(self) -> None:
        """Creates the reference backend, and measures the machine's peak bandwidth and FLOPs."""
        ops = self._ops
        if find_spec("torch"):
            from stoker.checks.reference import ReferenceRunner

            reference: Runner = ReferenceRunner(ops.dtype, self._threads, rounds_trellis(ops))
            self.reference = "the torch reference"
        else:
            reference = Runner(NativeOps(ops.dtype, self._threads, load_kernels("portable")))
            self.reference = "the portable kernels, since torch is not installed"
        reference.ops.pulse = ops.pulse
        self._comparer = Comparer(Runner(ops), reference, self._replays)
        self.timer = self._make_timer()

    def run(self, case: Case, rank: int) -> OpResult:
        """Compares and times one case."""
        call = case.call
        backend = self._comparer.backend
        try:
            comparison = self._comparer.compare(case)
        except StartupError as error:  # a kernel did not compile, but the device is still usable
            fault = f"cannot run: {error}"
            return OpResult(rank=rank, op=call.op, case=case.description, fault=fault)
        placed = comparison.placed
        inputs = comparison.inputs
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

    def _coverage(self, settings: Settings) -> Coverage:
        rows = {1, RAGGED_ROWS, settings.max_num_seqs, min(settings.token_budget, MAX_PROMPT_ROWS)}
        return Coverage(rows, context=8192, replays=3)

    def _make_timer(self) -> Timer:
        if isinstance(self._ops, NativeOps):
            return CpuTimer(self._ops.sibling("bfloat16"))
        return CpuTimer(NativeOps("bfloat16", self._threads))
