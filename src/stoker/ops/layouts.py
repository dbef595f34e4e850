"""The shapes of matrices, and the few layouts in which a backend holds their weights."""

from typing import Literal, NamedTuple

from stoker.contract.settings import DTYPE_BYTES, Dtype

Kind = Dtype | Literal["float8", "int8", "int4", "trellis"]
Codebook = Literal["3inst", "mcg", "mul1"]

BLOCK_SIDE = 16  # matrices and heads are stored padded to a multiple of this
SPAN = 32  # inputs that the integer kernels take together; quantised rows are padded to it
RUN = 128  # values in one Hadamard transform of EXL3, whose layout is called "trellis"


def padded(size: int, multiple: int = BLOCK_SIDE) -> int:
    """Rounds `size` up to a multiple."""
    return -(-size // multiple) * multiple


class MatrixShape(NamedTuple):
    """`experts` matrices of [outputs, inputs].

    A gated matrix is a fused gate_up projection: `outputs` gate rows, and then as many up rows.
    """

    outputs: int
    inputs: int
    experts: int = 1
    gated: bool = False


class AdapterShape(NamedTuple):
    """The LoRA adapters of one matrix: in each slot, an A and a B for each expert and module."""

    num_slots: int
    max_rank: int
    inputs: int
    # For each module that is fused into the matrix, its runs of the outputs. Those of a gated
    # matrix count through the gate and then the up projection.
    modules: tuple[tuple[range, ...], ...]
    dtype: Dtype
    experts: int = 1

    @property
    def outputs(self) -> int:
        return sum(len(run) for runs in self.modules for run in runs)

    @property
    def nbytes(self) -> int:
        """An upper bound on every backend. It includes DoRA's fp32 gain for each output."""
        sides = [self.inputs] * len(self.modules)
        sides += [len(run) for runs in self.modules for run in runs]
        values = padded(self.max_rank) * sum(padded(side, 4 * BLOCK_SIDE) for side in sides)
        one_adapter = values * DTYPE_BYTES[self.dtype] + 4 * padded(self.outputs)
        return self.num_slots * self.experts * one_adapter


class Layout(NamedTuple):
    """How weights are held. A quantised weight is (level - zero point) * scale."""

    kind: Kind
    bits: int
    group: int = 0  # inputs that share a scale and a zero point; 0 if there are no groups
    scale_dtype: Dtype = "float32"
    zeros: bool = False  # whether zero points are stored; otherwise each is the middle level
    codebook: Codebook = "3inst"  # for EXL3

    @classmethod
    def plain(cls, dtype: Dtype) -> "Layout":
        return cls(dtype, 8 * DTYPE_BYTES[dtype])

    def size(self, rows: int, inputs: int) -> int:
        """Returns an upper bound on the bytes that so many rows take in memory."""
        if self.kind == "trellis":
            rows = padded(rows, RUN)
            inputs = padded(inputs, RUN)
            return rows * inputs * self.bits // 8 + 4 * (rows + inputs)
        if not self.group:
            return padded(rows) * padded(inputs) * self.bits // 8
        inputs = padded(inputs, SPAN)
        scales = -(-inputs // self.group) * (DTYPE_BYTES[self.scale_dtype] + self.zeros)
        return padded(rows) * (inputs * self.bits // 8 + padded(scales, 4))
