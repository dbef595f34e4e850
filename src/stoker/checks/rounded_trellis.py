"""The twin of `csrc/kernels/matmul/trellis.h`, which multiplies EXL3's experts as integers.

It makes that kernel's two roundings, so that a comparison need not allow for them.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from stoker.checks.cases.weights import Expert
from stoker.ops.layouts import BLOCK_SIDE, RUN, Codebook, MatrixShape
from stoker.ops.rows import MUL1_STEP, Trellis, decode_trellis, trellis_terms
from stoker.ops.torch import Weights

SIZE_LIMIT = 2040.0  # of the eight integers of a run that have the same place in their blocks
MIDDLE_BYTE_SUM = 510.25  # The "mul1" codebook's weight is zero there.
CUT_MANTISSA_GAIN = 1.0022026  # restores what cutting a float16 to 8 bits loses on average


class RoundedPart(NamedTuple):
    weights: Tensor  # [outputs, padded inputs]
    input_scales: Tensor

    def multiply(self, x: Tensor) -> Tensor:
        scales = self.input_scales
        rotated = _rotate(pad(x, (0, len(scales) - x.shape[1])) * scales)
        return (_rotate(_round_runs(rotated)) / scales) @ self.weights.T


class RoundedExperts(Weights):
    """Experts whose parts are all in EXL3."""

    parts: list[list[RoundedPart]]  # of each expert

    def multiply(self, x: Tensor, expert: int) -> Tensor:
        return torch.cat([part.multiply(x) for part in self.parts[expert]], dim=1)


def rounded_experts(shape: MatrixShape, experts: list[Expert]) -> RoundedExperts:
    distinct = {id(expert): expert for expert in experts}
    decoded = {key: _decode(expert) for key, expert in distinct.items()}
    matrix = RoundedExperts([], shape)
    matrix.parts = [decoded[id(expert)] for expert in experts]
    return matrix


def _decode(expert: Expert) -> list[RoundedPart]:
    parts = []
    for part in expert:
        (period,) = part.periods
        assert isinstance(period, Trellis)
        weights = torch.from_numpy(decode_trellis(period, part.traced.layout, _rounded_values))
        rows = (part.traced.skipped + torch.arange(part.traced.outputs)) % period.rows
        parts.append(RoundedPart(weights[rows], torch.from_numpy(period.input_scales)))
    return parts


def _rounded_values(states: NDArray[np.uint32], codebook: Codebook) -> NDArray[np.float64]:
    terms = trellis_terms(states, codebook)
    if codebook == "mul1":
        return np.asarray((terms.sum(-1) - MIDDLE_BYTE_SUM) * MUL1_STEP)
    cut = (terms.view(np.uint16) & 0xFFF8).view(np.float16)
    return np.asarray(cut.sum(-1, dtype=np.float64) * CUT_MANTISSA_GAIN)


def _round_runs(rotated: Tensor) -> Tensor:
    """Rounds to whole numbers of at most 8 significant bits, under a scale for each run."""
    runs = rotated.reshape(-1, RUN // BLOCK_SIDE, BLOCK_SIDE)
    peaks = runs.abs().sum(1, keepdim=True).amax(2, keepdim=True).clamp(min=1e-30)
    integers = (runs * (SIZE_LIMIT / peaks)).bfloat16().float().round()
    return (integers * (peaks / SIZE_LIMIT)).reshape(rotated.shape)


def _rotate(x: Tensor) -> Tensor:
    """Applies the Hadamard transform, which is its own inverse, in the kernel's order of sums."""
    rotated: Tensor = x * RUN**-0.5
    for apart in (1, 2, 4, 8, 16, 32, 64):
        a, b = rotated.reshape(-1, 2, apart).unbind(1)
        rotated = torch.stack([a + b, a - b], 1)
    return rotated.reshape(x.shape)
