"""The records of a manifest. Each names one thing that a rank must load or allocate."""

import math
from typing import Literal, NamedTuple

import msgspec

from stoker.ops.interface import BufferType
from stoker.ops.layouts import AdapterShape, MatrixShape

# The lowest precision that a matrix may be rounded to as it loads. "dtype" is that of `--dtype`,
# and "stored" also keeps weights that are stored in fp32 as they are.
MinPrecision = Literal["int4", "int5", "int6", "int8", "dtype", "stored"]
# Every step multiplies by a "dense" matrix, and by only some of an "expert" one. A "lookup" is an
# embedding table that no head shares.
MatrixRole = Literal["dense", "expert", "lookup", "vision"]
# How an adapter's A and B become a matrix's. Under "heads", each of the matrix's experts is a run
# of one module's outputs. With "transposed heads" those are its inputs, and A and B change places.
AdapterForm = Literal["plain", "embedding", "heads", "transposed heads"]
Transform = Literal["none", "plus_one", "exp", "zero", "transpose"]

FULL_ATTENTION = "full"  # the cache group of layers that keep every token


class Piece(NamedTuple):
    """A run of consecutive rows of a stored weight. Stacked experts count as one long run."""

    name: str  # of the stored weight; "{expert}" in it stands for an expert's number
    shape: tuple[int, ...]  # as the weight is stored when it is not quantised
    first: int
    rows: int
    expert_stride: int = 0  # rows from one expert's piece to the next, in a stacked weight
    transposed: bool = False  # these rows are the matrix's inputs
    # The stored columns to take, if not all. Only those of a transposed piece may have a step.
    columns: range | None = None
    keep_6_bits: bool = False  # even where the rest of its matrix is rounded to 4
    step: int = 1  # from one of its rows to the next; 2 where gate rows alternate with up ones

    @property
    def outputs(self) -> int:
        if not self.transposed:
            return self.rows
        return len(self.columns) if self.columns else self.shape[-1]

    def of_expert(self, expert: int) -> "Piece":
        name = self.name.replace("{expert}", str(expert))
        return self._replace(name=name, first=self.first + expert * self.expert_stride)


class MatrixStorage(NamedTuple):
    """How a matrix will be held. That depends on the checkpoint's formats and on the settings."""

    nbytes: int = 0
    bfloat16_bytes: int = 0  # of `nbytes`; the CPU kernels may hold these in fewer bits
    quantised_kinds: frozenset[str] = frozenset()  # of the pieces that are stored quantised
    has_integer_products: bool = False  # whether the CPU rounds any piece's inputs to integers
    # For quantised pieces that ranks share by input: the number of inputs, and the size of the
    # groups that no rank's share may cut.
    input_groups: frozenset[tuple[int, int]] = frozenset()


class Record(msgspec.Struct, frozen=True, kw_only=True):
    name: str


class MatrixSpec(Record, frozen=True, kw_only=True):
    """A matrix, or one for each of several experts. Its rows are its pieces, one under another."""

    shape: MatrixShape
    pieces: tuple[Piece, ...]
    experts: range = range(1)  # their numbers in the checkpoint
    min_precision: MinPrecision = "int4"
    role: MatrixRole = "dense"
    active_share: float = 1.0  # of the experts, the share that one token uses
    storage: MatrixStorage = MatrixStorage()

    @property
    def nbytes(self) -> int:
        return self.storage.nbytes

    @property
    def multiply_adds(self) -> int:
        """The work of multiplying one row by the matrix, or by the experts that the row uses."""
        shape = self.shape
        num_rows = 2 * shape.outputs if shape.gated else shape.outputs
        return round(num_rows * shape.inputs * shape.experts * self.active_share)


class AdapterTarget(NamedTuple):
    """A module that can take a LoRA adapter, with the sizes that it has on a single rank."""

    outputs: int
    inputs: int
    max_rank: int
    experts: int = 0  # for a parameter that stacks them
    is_embedding: bool = False  # its inputs are then the vocabulary's tokens
    takes_dora: bool = True


class AdapterShare(NamedTuple):
    """The part of a module's adapter that goes into a matrix on this rank."""

    module: str  # "{expert}" in it stands for an expert's number
    target: AdapterTarget
    rows: tuple[range, ...]  # of B, in the matrix's order
    inputs: range  # the columns of A


class AdaptedModule(NamedTuple):
    """Outputs of a matrix that share an A."""

    shares: tuple[AdapterShare, ...]  # one for each name by which an adapter may know them
    pieces: tuple[Piece, ...]  # of the base's matrix, whose norms DoRA needs


class AdapterSpec(Record, frozen=True, kw_only=True):
    """The LoRA adapter slots of one matrix. They are empty until an adapter is written."""

    shape: AdapterShape
    modules: tuple[AdaptedModule, ...]  # in the order of the shape's
    form: AdapterForm = "plain"
    experts: range = range(1)  # as in the matrix
    num_experts: int = 1  # on all ranks together


class ScaleRun(NamedTuple):
    """Consecutive values that are all one stored scale, or all its reciprocal."""

    entry: int  # of the flattened tensor
    length: int
    is_reciprocal: bool


class TensorSpec(Record, frozen=True, kw_only=True):
    """A small fp32 weight, such as a norm's. It is made of stored tensors, one under another."""

    parts: tuple[tuple[str, tuple[int, ...]], ...]  # each stored tensor's name and shape
    rows: tuple[range, ...] = ()  # the rows to keep, in their new order; all if there are none
    flat: bool = False  # the stored tensors are flattened first, so a row is one value
    transform: Transform = "none"  # applied last
    # This spaces a convolution's transposed taps so many rows apart, with zeros between them.
    dilation: int = 1
    scale_runs: tuple[ScaleRun, ...] = ()  # If there are any, they alone make up the weight.

    @property
    def nbytes(self) -> int:
        if self.scale_runs:
            return 4 * sum(run.length for run in self.scale_runs)
        shapes = [(math.prod(shape),) if self.flat else shape for _, shape in self.parts]
        num_rows = sum(map(len, self.rows)) or sum(shape[0] for shape in shapes)
        row_width = math.prod(shapes[0][1:])
        return 4 * num_rows * ((row_width - 1) * self.dilation + 1)


class ConstantSpec(Record, frozen=True, kw_only=True):
    """An fp32 vector that follows from the config, such as RoPE's frequencies."""

    values: tuple[float, ...]

    @property
    def nbytes(self) -> int:
        return 4 * len(self.values)


class ModuleSpec(Record, frozen=True, kw_only=True):
    """The weights of a model that another library loads and holds."""

    nbytes: int


class CacheSpec(Record, frozen=True, kw_only=True):
    """One layer's share of every page of a cache group. A group has one page table."""

    # "kv" holds keys and values. "latent" holds a row for each token, and "pooled" one for every
    # `tokens_per_row` tokens. "snapshots" is read by no layer, and only gives pages a size.
    kind: Literal["kv", "latent", "pooled", "snapshots"]
    bytes_per_token: int
    width: int = 0  # of a head, or of a row
    value_width: int = 0  # of a head's values
    num_heads: int = 1
    tokens_per_row: int = 1
    fp8: bool = False
    may_round: bool = False  # see `Ops.kv_cache`
    window: int = 0  # in tokens; 0 keeps every token

    @property
    def group(self) -> str:
        """Layers with the same window share a page table."""
        return f"window {self.window}" if self.window else FULL_ATTENTION


class StateSpec(Record, frozen=True, kw_only=True):
    """One layer's share of every sequence's recurrent state."""

    num_floats: int


class JournalSpec(Record, frozen=True, kw_only=True):
    """The inputs that advance a layer's state, which speculation keeps for a step's first rows."""

    widths: tuple[int, ...]


class ChosenExpertsSpec(Record, frozen=True, kw_only=True):
    """The experts that a layer's router picks for each row, which a feature may have it keep."""

    top_k: int
    num_experts: int


class ScratchSpec(Record, frozen=True, kw_only=True):
    """A buffer with a row for each token of a step. Layers that declare equal records share it."""

    width: int
    dtype: BufferType = "float32"


class NgramTableSpec(Record, frozen=True, kw_only=True):
    """An embedding table that stays on disk, and so counts for nothing in a rank's memory.

    Each head hashes one of the n-grams that end at a token into a run of rows of its own. The model
    runner looks those up on the host, and writes them side by side to `output` before the step.
    """

    shards: tuple[tuple[str, int], ...]  # each stored tensor's name, and its number of rows
    width: int  # of a row
    multipliers: tuple[int, ...]  # of the hash, for a token and for each one before it
    head_rows: tuple[int, ...]  # the length of each head's run
    boundary_token: int  # It stands for the tokens before a sequence, and before one of its kind.
    output: ScratchSpec

    @property
    def reach(self) -> int:
        """The number of earlier tokens in the longest n-gram."""
        return len(self.multipliers) - 1


class RowInputSpec(Record, frozen=True, kw_only=True):
    """An int32 for each token of a step, which the model runner writes before the step."""


class UncutSpec(Record, frozen=True, kw_only=True):
    """A run of tokens that see one another, such as an image's, so that no chunk may end in it."""

    max_tokens: int


class WorkspaceSpec(Record, frozen=True, kw_only=True):
    """Memory that a part of the model allocates for itself, and that sizing must leave free."""

    nbytes: int


WeightSpec = MatrixSpec | TensorSpec | ConstantSpec
