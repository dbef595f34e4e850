"""The parts of checking that only the Triton backend needs: kernel variants and a GPU timer."""

from collections.abc import Callable

import numpy as np
import torch

from stoker.checks.cases.batches import PageTables, Span
from stoker.checks.cases.calls import RAGGED_ROWS, Call, TracedBatch, TracedMatrix, halves
from stoker.checks.cases.case import cases_of
from stoker.checks.cases.weights import Expert
from stoker.checks.examination import Coverage, Examination
from stoker.checks.runner import Runner
from stoker.checks.timing import Timer
from stoker.contract.settings import DTYPE_BYTES, Settings
from stoker.ops.interface import AdapterWeights, Matrix
from stoker.ops.layouts import AdapterShape
from stoker.ops.rows import Part, Trellis
from stoker.ops.triton.backend import TritonOps
from stoker.ops.triton.devices.base import Device
from stoker.ops.triton.dry_run import DryRunDevice
from stoker.ops.triton.kernel import Variant

# These copy from the host or allocate their results, so a step runs them outside its graph.
UNCAPTURED_OPS = {"reweigh", "sample", "process_logits", "score"}


class VariantFinder(Runner):
    """Finds the kernel variants that a call launches, by running it on the dry-run device."""

    def __init__(self, ops: TritonOps) -> None:
        self.device = DryRunDevice(ops.device.hardware)
        super().__init__(TritonOps(ops.dtype, torch.get_num_threads(), self.device))
        self.ops.pulse = ops.pulse
        self._found: dict[Call, list[Variant]] = {}

    def variants_of(self, call: Call) -> list[Variant]:
        if call not in self._found:
            for traced in call.arguments_of(TracedMatrix):
                if traced not in self._matrices:
                    self._matrices[traced] = self._pack(traced, [])
            case = cases_of(call, context=0)[0]
            batch = None
            for traced in call.arguments_of(TracedBatch):
                tables = PageTables(np.random.default_rng(0), traced, case.mix)
                batch = tables.batch([Span(0, tokens) for tokens in case.mix])
            self.device.variants = {}
            self.place(case, batch, page_count=1).run()
            self._found[call] = list(self.device.variants)
        return self._found[call]

    def _adapter_weights(self, shape: AdapterShape) -> AdapterWeights:
        """A dry run reads no value, so the slots stay empty."""
        return self.ops.adapter_weights(shape)

    def _pack(self, traced: TracedMatrix, experts: list[Expert]) -> Matrix:
        """Returns a matrix without weights. A dry run reads only where an EXL3 tensor starts."""
        nothing = np.zeros(0, np.float32)
        order = np.zeros(traced.shape.inputs, np.int32)
        parts = {
            part: Part(
                layout=part.layout,
                outputs=part.outputs,
                rows=[
                    Trellis(nothing.view(np.uint8), nothing, nothing, first=part.skipped, rows=0)
                ],
                column=part.column,
                role=part.role,
                order=order if part.is_reordered else None,
            )
            for part in traced.distinct_parts
        }
        by_expert = [[parts[part] for part in expert] for expert in traced.experts]
        return self.ops.matrix(traced.shape, by_expert)


class DeviceTimer(Timer):
    """Takes as its roofline what torch reaches on a large sum and a large bfloat16 product."""

    def __init__(self, device: Device) -> None:
        self._device = device
        side = device.timed_side
        block = torch.zeros((2 * side, 2 * side), device=device.torch_device)
        self.bandwidth = block.nbytes / device.seconds(block.sum)
        square = torch.randn((side, side), device=device.torch_device).bfloat16()
        self.arithmetic = 2 * side**3 / device.seconds(lambda: square @ square)

    def seconds(self, call: Call, run: Callable[[], object], reset: Callable[[], object]) -> float:
        if call.op not in UNCAPTURED_OPS:
            reset()
            run = self._device.graph_of_op(run)
        return self._device.seconds(run, reset)

    def library_seconds(self, call: Call) -> float | None:
        """Times cuBLAS or hipBLAS, through torch, on operands that are in the weights' type.

        It is not captured, because hipBLASLt's first call on a capturing stream can end the process
        or hang it. The host queues the launch while the GPU is still flushing its caches.
        """
        matrix = call.arguments.get("matrix")
        if matrix is None or len(matrix.kinds) > 1 or not matrix.kinds <= DTYPE_BYTES.keys():
            return None
        (kind,) = matrix.kinds
        shape = matrix.shape
        outputs = sum(halves(shape, part) * part.outputs for part in matrix.experts[0])
        options = {"dtype": getattr(torch, kind), "device": self._device.torch_device}
        x = torch.randn((shape.experts, call.rows, shape.inputs), **options)
        weights = torch.randn((shape.experts, outputs, shape.inputs), **options)
        if shape.experts == 1:
            x = x[0]
            weights = weights[0]
        out = x @ weights.mT
        return self._device.seconds(lambda: torch.matmul(x, weights.mT, out=out))


class TritonExamination(Examination):
    """Makes the cases for one rank's calls, and runs them on the Triton kernels."""

    def __init__(self, ops: TritonOps, calls: list[Call], settings: Settings, threads: int) -> None:
        self._device = ops.device
        self._finder = VariantFinder(ops)
        super().__init__(ops, calls, settings, threads)

    def variants_of(self, call: Call) -> list[Variant]:
        return self._finder.variants_of(call)

    def prepare(self) -> None:
        """Also starts to compile the kernels, which goes on while the first cases run."""
        self._device.reserve_scratch(self._finder.device.scratch_bytes)
        self._device.prepare(each for case in self.cases for each in self.variants_of(case.call))
        super().prepare()

    def _coverage(self, settings: Settings) -> Coverage:
        """Covers less under the interpreter, which is slow and has no threads that could race."""
        if self._device.torch_device.type == "cpu":
            return Coverage({1, RAGGED_ROWS}, context=200, replays=1)
        return super()._coverage(settings)

    def _make_timer(self) -> Timer:
        return DeviceTimer(self._device)
