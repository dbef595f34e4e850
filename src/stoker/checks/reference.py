"""Runs cases on the reference ops, on the CPU, where no fault of a GPU or its compiler reaches."""

import torch
from torch import Tensor

from stoker.checks.cases.calls import TracedMatrix
from stoker.checks.cases.weights import Expert, RandomPart
from stoker.checks.rounded_trellis import rounded_experts
from stoker.checks.runner import Runner
from stoker.contract.settings import Dtype
from stoker.ops.layouts import MatrixShape
from stoker.ops.rows import Part
from stoker.ops.torch import TorchOps, Weights


class ReferenceRunner(Runner):
    """Runs cases on `TorchOps`. It decodes repeating rows once, and shares repeating experts."""

    def __init__(self, dtype: Dtype, threads: int, rounds_trellis: bool = False) -> None:
        super().__init__(TorchOps(dtype, threads))
        self.rounds_trellis = rounds_trellis

    def _pack(self, traced: TracedMatrix, experts: list[Expert]) -> Weights:
        if self.rounds_trellis and traced.has_trellis_experts and traced.kinds == {"trellis"}:
            return rounded_experts(traced.shape, experts)
        distinct = {id(expert): expert for expert in experts}
        decoded = {
            key: torch.cat([rows for part in expert for rows in self._decode(traced.shape, part)])
            for key, expert in distinct.items()
        }
        return Weights([decoded[id(expert)] for expert in experts], traced.shape)

    def _decode(self, shape: MatrixShape, part: RandomPart) -> list[Tensor]:
        """Returns [outputs, inputs] for each half of the part."""
        halves = []
        for period in part.periods:
            alone = Part(part.traced.layout, period.rows, [period], order=part.order)
            (values,) = self.ops.matrix(MatrixShape(period.rows, shape.inputs), [[alone]]).experts
            rows = (part.traced.skipped + torch.arange(part.traced.outputs)) % period.rows
            halves.append(values[rows])
            self.ops.pulse()
        return halves
