"""The check of a first start on a GPU: each kernel variant is compared with its reference."""

import threading
from concurrent.futures import Future

import torch

from stoker.checks.cases.calls import Call, TracedMatrix
from stoker.checks.cases.case import cases_of
from stoker.checks.cases.selection import for_a_first_start
from stoker.checks.compare import Comparer
from stoker.checks.passes import PassRecord
from stoker.checks.reference import ReferenceRunner
from stoker.checks.runner import Runner
from stoker.checks.triton import VariantFinder
from stoker.contract.errors import StartupError
from stoker.contract.progress import Progress
from stoker.ops.triton.backend import TritonOps

CONTEXT_TOKENS = 600  # enough for many pages and for several splits of attention
ACTIVATION_BYTES = 1 << 30  # a bound on the GPU memory that a case needs beside its weights


class KernelCheck:
    """Runs the check on a thread while the weights load, in memory that they will later take.

    Loading launches none of Stoker's kernels, so this thread has the scratch memory to itself.
    """

    def __init__(
        self, ops: TritonOps, calls: list[Call], record: PassRecord, progress: Progress
    ) -> None:
        self._ops = ops
        self._record = record
        self._progress = progress
        self._calls = for_a_first_start(calls, VariantFinder(ops).variants_of)
        weights = (
            sum(each.nbytes for each in call.arguments_of(TracedMatrix)) for call in self._calls
        )
        # torch's allocator may still hold the weights of the case before.
        self._needed_bytes = 2 * max(weights, default=0) + ACTIVATION_BYTES
        self._outcome: Future[None] = Future()

    def start(self, unloaded_bytes: int) -> None:
        threading.Thread(target=self._run, name="stoker-kernel-check", daemon=True).start()
        self.keep_up(unloaded_bytes)

    def keep_up(self, unloaded_bytes: int) -> None:
        """Raises any failure so far, and waits for the check once loading needs its memory."""
        if self._outcome.done() or unloaded_bytes < self._needed_bytes:
            self._outcome.result()

    def _run(self) -> None:
        try:
            self._ops.device.enter_thread()
            self._compare_all()
            self._record.write()
            self._progress.begin("loading the weights")
        except BaseException as error:
            self._outcome.set_exception(error)
        else:
            self._outcome.set_result(None)

    def _compare_all(self) -> None:
        reference = ReferenceRunner(self._ops.dtype, torch.get_num_threads())
        reference.ops.pulse = self._progress.pulse
        comparer = Comparer(Runner(self._ops), reference, replays=1)
        for call in self._calls:
            for case in cases_of(call, CONTEXT_TOKENS):
                # The GPU may report this op's error to the loading thread, so the progress names
                # the op.
                self._progress.begin(f"checking the op {case} beside loading the weights")
                if fault := comparer.compare(case).fault:
                    raise StartupError(
                        f"the op {case} {fault}, on {self._ops.description}; `stoker doctor` with "
                        "the same flags gives a report to send, and --skip-kernel-check starts "
                        "regardless"
                    )
