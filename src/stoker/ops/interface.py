"""The ops. Each writes into buffers that the caller owns, and works on one row per token.

Besides these ops, models use only slicing, `reshape` and `shape`, which NumPy and torch share.
Activations are 2-D and may be column slices of a wider buffer. `ops/torch.py` is the plain
statement of what each op computes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.contract.settings import DTYPE_BYTES, Dtype

Array = Any  # a NumPy array or a torch tensor
Matrix = Any  # weights in the backend's own layout
KvCache = Any  # one layer's pages in the backend's own layout
BufferType = Literal["float32", "float64", "int32", "uint8"]

BLOCK_SIDE = 16  # matrices and heads are stored padded to a multiple of this


def padded(size: int) -> int:
    return -(-size // BLOCK_SIDE) * BLOCK_SIDE


class MatrixShape(NamedTuple):
    """`experts` matrices of [outputs, inputs]. A gated one has gate rows, then up rows."""

    outputs: int
    inputs: int
    experts: int = 1
    gated: bool = False

    def size(self, dtype: Dtype) -> int:
        """The most bytes that it takes in memory."""
        rows = self.experts * padded(self.outputs) * (1 + self.gated)
        return rows * padded(self.inputs) * DTYPE_BYTES[dtype]


class StoredRows(NamedTuple):
    """Rows of a matrix as a checkpoint stores them. They do not span a gate and an up half."""

    expert: int
    first_row: int
    data: NDArray[np.uint8]  # [rows, bytes]
    dtype: Dtype


def kv_bytes_per_token(heads: int, head_dim: int, dtype: Dtype) -> int:
    return 2 * heads * padded(head_dim) * DTYPE_BYTES[dtype]


class Batch(NamedTuple):
    """Where a step's rows belong. The int32 arrays stay at fixed addresses from step to step."""

    positions: Array  # [rows]; a sequence's rows are adjacent and its positions consecutive
    slots: Array  # [rows]: page * PAGE_TOKENS + place in the page
    starts: Array  # each sequence's first row, and then the number of rows
    page_table: Array  # [sequences, pages]


class Draw(NamedTuple):
    """How to pick one token. The filters apply in the order min-p, top-k, top-p."""

    temperature: float  # 0 picks the best token
    top_k: int  # 0 keeps all
    top_p: float
    min_p: float
    uniform: float  # in [0, 1): a place on the kept tokens' cumulative mass, in id order


class Ops(ABC):
    description: str
    dtype: Dtype  # of matrices and caches

    @abstractmethod
    def buffer(self, shape: tuple[int, ...], dtype: BufferType = "float32") -> Array:
        """An array whose memory is committed as it is touched. Its contents are undefined."""

    @abstractmethod
    def write(self, buffer: Array, values: Any) -> None:
        """Copies a list or a NumPy array into the buffer's first rows."""

    @abstractmethod
    def matrix(self, shape: MatrixShape, parts: Iterable[StoredRows]) -> Matrix:
        """Packs the parts, one at a time, in the backend's dtype."""

    @abstractmethod
    def kv_cache(self, pages: Array, heads: int, head_dim: int) -> KvCache:
        """Treats [pages, bytes] of uint8, which may hold anything, as keys and values."""

    def capture(self, forward: Callable[[int], object], most_rows: int) -> Callable[[int], object]:
        """Something that does what `forward(rows)` does, perhaps without running its Python.

        `forward` must only call ops, and pass each the first `rows` rows of fixed buffers.
        """
        return forward

    def host_call(self, function: Callable[[int], object], rows: int) -> None:
        """Calls `function(rows)` between ops, also each time that a capture is replayed."""
        function(rows)

    @abstractmethod
    def embed(self, out: Array, tokens: Array, table: Matrix, scale: float) -> None:
        """out = table[tokens] * scale."""

    @abstractmethod
    def gather(self, out: Array, x: Array, sources: Array) -> None:
        """out = x[sources]."""

    @abstractmethod
    def rms_norm(self, out: Array, x: Array, weight: Array, eps: float) -> None:
        """Normalises each run of `len(weight)` columns: the row, or a head. `out` may be `x`."""

    @abstractmethod
    def linear(
        self,
        out: Array,
        x: Array,
        matrix: Matrix,
        bias: Array | None = None,
        scale: float = 1.0,
        accumulate: bool = False,
    ) -> None:
        """Sets or adds scale * (x @ matrix.T + bias). A gated matrix gives silu(gate) * up."""

    @abstractmethod
    def rope_angles(self, out: Array, positions: Array, frequencies: Array, scale: float) -> None:
        """Each row becomes scale * (the cosines, then the sines, of position * frequencies)."""

    @abstractmethod
    def rope(self, x: Array, angles: Array, head_dim: int) -> None:
        """Rotates, in place, as many leading columns of each head as `angles` has."""

    @abstractmethod
    def write_cache(self, cache: KvCache, keys: Array, values: Array, slots: Array) -> None:
        """Stores each row at its slot. A page must be written from its first slot onwards."""

    @abstractmethod
    def attention(
        self,
        out: Array,
        queries: Array,
        cache: KvCache,
        batch: Batch,
        scale: float,
        log_sums: Array | None = None,
    ) -> None:
        """Each row attends to its sequence's cache, up to and including its own position.

        `log_sums`, [rows, heads], receives the log-sum-exp of the scaled scores.
        """

    @abstractmethod
    def route(self, experts: Array, weights: Array, logits: Array, renormalise: bool) -> None:
        """The top experts of softmax(logits), best first; of two equals, the lower index."""

    @abstractmethod
    def moe(
        self,
        out: Array,
        x: Array,
        experts: Array,
        weights: Array,
        gate_up: Matrix,
        down: Matrix,
        workspace: Array,
        scale: float,
    ) -> None:
        """Adds scale * the weighted sum of the chosen experts' outputs.

        `workspace` has top_k * (expert width + model width) columns.
        """

    @abstractmethod
    def reweigh(
        self, logits: Array, tokens: NDArray[Any], penalty: float, offsets: NDArray[np.float32]
    ) -> None:
        """In one row, shrinks these distinct tokens' logits by `penalty`, then adds `offsets`.

        To shrink is to divide a positive logit and to multiply a negative one.
        """

    @abstractmethod
    def sample(self, logits: Array, draws: list[Draw]) -> list[int]:
        """A token per row, or -1 where the row holds NaN or its largest logit is not finite."""

    @abstractmethod
    def score(
        self, logits: Array, tokens: list[int], best: int
    ) -> list[tuple[list[int], list[float], int]]:
        """Per row: its token and then the `best` ones, their log-probabilities, and its rank."""
