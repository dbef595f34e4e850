"""The shapes of matrices, and the few layouts in which a backend holds their weights."""

import math
from typing import Literal, NamedTuple, get_args

from stoker.contract.settings import DTYPE_BYTES, Dtype

IntegerKind = Literal["int2", "int3", "int4", "int5", "int6", "int8"]
TableKind = Literal["fp4", "iq4"]  # Their 4-bit levels index a table of 16 values.
Kind = Dtype | IntegerKind | TableKind | Literal["float8", "trellis"]
# The last three take one byte: a signed whole number, an FP8, and a power of two.
ScaleDtype = Dtype | Literal["int8", "e4m3", "e8m0"]
Codebook = Literal["3inst", "mcg", "mul1"]

# The CPU multiplies these kinds of weights by activations that are rounded to integers.
INTEGER_PRODUCTS = frozenset({*get_args(IntegerKind), *get_args(TableKind)})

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
    """How weights are held.

    A quantised weight is (level - zero point) * scale, or table[level] * scale, or
    level * scale + minimum. Scales and minimums may be quantised in their turn, as in GGUF's
    K types and NVFP4. Each is then multiplied by a super-scale or a super-minimum first.
    """

    kind: Kind
    bits: int
    group: int = 0  # inputs that share a scale and a zero point; 0 if there are no groups
    scale_dtype: ScaleDtype = "float32"  # of minimums too
    zeros: bool = False  # whether zero points are stored; otherwise each is the middle level
    codebook: Codebook = "3inst"  # for EXL3
    minimums: bool = False  # whether minimums are stored; there is then no zero point
    super_group: int = 0  # inputs that share a super-scale, a multiple of `group`, or 0
    super_dtype: Dtype = "float16"

    @classmethod
    def plain(cls, dtype: Dtype) -> "Layout":
        return cls(dtype, 8 * DTYPE_BYTES[dtype])

    @classmethod
    def rounded(cls, kind: Literal["int4", "int5", "int6", "int8"], inputs: int) -> "Layout":
        """Returns the layout that `--quantization` gives rows of so many floats.

        Below 8 bits, each span has a scale and a minimum of a byte each, under a super-scale and a
        super-minimum for the whole row. That is half a bit for each weight, as a bf16 scale is.
        """
        bits = int(kind.removeprefix("int"))
        if bits == 8:
            return cls(kind, bits, SPAN, "bfloat16")
        row = padded(inputs, SPAN)
        return cls(kind, bits, SPAN, "int8", minimums=True, super_group=row, super_dtype="bfloat16")

    @property
    def scale_bytes(self) -> int:
        return {"float32": 4, "bfloat16": 2, "float16": 2}.get(self.scale_dtype, 1)

    @property
    def low_bits(self) -> int:
        """The bits of a level's lower part. Levels of 3, 5 and 6 bits also have an upper part."""
        return 1 << (self.bits.bit_length() - 1)

    def cut_at(self, step: int) -> "Layout":
        """Returns the layout of rows whose inputs are cut or moved in multiples of `step`.

        A super-group that a cut runs through becomes several, which repeat its super-scale.
        """
        if not self.super_group:
            return self
        return self._replace(super_group=math.gcd(self.super_group, step))

    def size(self, rows: int, inputs: int) -> int:
        """Returns an upper bound on the bytes that so many rows take in memory."""
        if self.kind == "trellis":
            rows = padded(rows, RUN)
            inputs = padded(inputs, RUN)
            return rows * inputs * self.bits // 8 + 4 * (rows + inputs)
        if not self.group:
            return padded(rows) * padded(inputs) * self.bits // 8
        inputs = padded(inputs, SPAN)
        numbers = 1 + self.minimums
        header = -(-inputs // self.group) * (numbers * self.scale_bytes + self.zeros)
        if self.super_group:
            header += -(-inputs // self.super_group) * numbers * DTYPE_BYTES[self.super_dtype]
        return padded(rows) * (inputs * self.bits // 8 + padded(header, 4))
