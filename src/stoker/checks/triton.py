"""What checking needs for the Triton backend alone: each call's variants, and a card's timer."""

from collections.abc import Callable

import numpy as np
import torch

from stoker.checks.cases.batches import PageTables, Span
from stoker.checks.cases.calls import RAGGED_ROWS, Call, TracedBatch, TracedMatrix, halves
from stoker.checks.cases.case import cases_of
from stoker.checks.cases.weights import Expert
from stoker.checks.examination import Examination, Thoroughness
from stoker.checks.runner import Runner
from stoker.checks.timing import Timer
from stoker.contract.settings import DTYPE_BYTES, Settings
from stoker.ops.interface import Matrix
from stoker.ops.rows import Part, Trellis
from stoker.ops.triton.backend import TritonOps
from stoker.ops.triton.devices.base import Device
from stoker.ops.triton.dry_run import DryRunDevice
from stoker.ops.triton.kernel import Variant

# These copy from the host or allocate their results, so a step runs them outside its graph.
UNCAPTURED_OPS = {"reweigh", "sample", "score"}


class VariantFinder(Runner):
    """Finds a call's variants by placing it as a comparison would, on tensors that hold nothing."""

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

    def _pack(self, traced: TracedMatrix, experts: list[Expert]) -> Matrix:
        """A rehearsal reads nothing of the rows but where a trellis starts."""
        nothing = np.zeros(0, np.float32)
        order = np.zeros(traced.shape.inputs, np.int32)
        parts = {
            part: Part(
                layout=part.layout,
                outputs=part.outputs,
                rows=[Trellis(nothing.view(np.uint8), nothing, nothing, part.skipped, 0)],
                column=part.column,
                role=part.role,
                order=order if part.is_reordered else None,
            )
            for part in traced.distinct_parts
        }
        return self.ops.matrix(
            traced.shape, [map(parts.__getitem__, own) for own in traced.experts]
        )


class DeviceTimer(Timer):
    """The limits are what torch reaches: a sum over a block, and a large product in bfloat16."""

    def __init__(self, device: Device) -> None:
        self._device = device
        side = device.timed_side
        block = torch.zeros((2 * side, 2 * side), device=device.where)
        self.bandwidth = block.nbytes / device.seconds(block.sum)
        square = torch.randn((side, side), device=device.where).bfloat16()
        self.arithmetic = 2 * side**3 / device.seconds(lambda: square @ square)

    def seconds(self, call: Call, run: Callable[[], object], reset: Callable[[], object]) -> float:
        if call.op not in UNCAPTURED_OPS:
            reset()
            run = self._device.graph_of_op(run)
        return self._device.seconds(run, reset)

    def library_seconds(self, call: Call) -> float | None:
        """Times cuBLAS or hipBLAS, through torch, on operands that are in the weights' type.

        It is not captured, because hipBLASLt's first call on a capturing stream can end the process
        or hang it. The host queues the launch while the card is still flushing its caches.
        """
        matrix = call.arguments.get("matrix")
        if matrix is None or len(matrix.kinds) > 1 or not matrix.kinds <= DTYPE_BYTES.keys():
            return None
        (kind,) = matrix.kinds
        shape = matrix.shape
        outputs = sum(halves(shape, part) * part.outputs for part in matrix.experts[0])
        options = {"dtype": getattr(torch, kind), "device": self._device.where}
        x = torch.randn((shape.experts, call.rows, shape.inputs), **options)
        weights = torch.randn((shape.experts, outputs, shape.inputs), **options)
        if shape.experts == 1:
            x, weights = x[0], weights[0]
        out = x @ weights.mT
        return self._device.seconds(lambda: torch.matmul(x, weights.mT, out=out))


class TritonExamination(Examination):
    def __init__(self, ops: TritonOps, calls: list[Call], settings: Settings, threads: int) -> None:
        self._device, self._finder = ops.device, VariantFinder(ops)
        super().__init__(ops, calls, settings, threads)

    def variants_of(self, call: Call) -> list[Variant]:
        return self._finder.variants_of(call)

    def prepare(self) -> None:
        """The kernels go on compiling while the first cases run."""
        self._device.reserve_scratch(self._finder.device.scratch_bytes)
        self._device.prepare(each for case in self.cases for each in self.variants_of(case.call))
        super().prepare()

    def _thoroughness(self, settings: Settings) -> Thoroughness:
        """The interpreter takes seconds for a launch, and has no threads that could race."""
        if self._device.where.type == "cpu":
            return Thoroughness({1, RAGGED_ROWS}, context=200, replays=1)
        return super()._thoroughness(settings)

    def _make_timer(self) -> Timer:
        return DeviceTimer(self._device)
