"""The ops. Each writes into buffers that the caller owns, and works on one row per token.

Besides these ops, models use only slicing, `reshape` and `shape`, which NumPy and torch share.
Activations are 2-D and may be column slices of a wider buffer. `ops/torch.py` is the plain
statement of what each op computes.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from stoker.contract.settings import DTYPE_BYTES, Dtype
from stoker.ops.layouts import padded

Array = Any  # a NumPy array or a torch tensor
Matrix = Any  # weights in the backend's own layout
KvCache = Any  # one layer's pages of keys and values, in the backend's own layout
RowCache = Any  # one layer's pages of latents or of pooled keys
BufferType = Literal["float32", "float64", "int32", "uint8"]
Activation = Literal["sigmoid", "silu", "gelu", "gelu_tanh"]

FP8_SCALED = 128  # values of a cached FP8 row that share an fp32 scale


def kv_bytes_per_token(heads: int, head_dim: int, dtype: Dtype, fp8: bool = False) -> int:
    return 2 * heads * padded(head_dim) * (1 if fp8 else DTYPE_BYTES[dtype])


def row_bytes(width: int, dtype: Dtype, fp8: bool = False) -> int:
    if fp8:
        return padded(width) + 4 * -(-width // FP8_SCALED)
    return padded(width) * DTYPE_BYTES[dtype]


def delta_state_floats(heads: int, key_dim: int, value_dim: int) -> int:
    return heads * key_dim * padded(value_dim, 32)


class Batch(NamedTuple):
    """Where a step's rows belong. The int32 arrays stay at fixed addresses from step to step."""

    positions: Array  # [rows]; a sequence's rows are adjacent and its positions consecutive
    # [rows]: page * PAGE_TOKENS + the offset in the page, or -1 if another rank holds the token.
    slot_mapping: Array
    query_starts: Array  # each sequence's first row, and then the number of rows
    page_table: Array  # [sequences, pages]
    state_slots: Array  # [sequences]: a row of every state, which is all zeros at position 0
    # [rows], under context parallelism: the last of this rank's tokens that a row sees, or -1.
    local_positions: Array = None

    def local(self) -> "Batch":
        """Returns the batch with its positions counted among the tokens that this rank caches."""
        if self.local_positions is None:
            return self
        return self._replace(positions=self.local_positions)


class Decay(NamedTuple):
    """From a logit x to a log-decay: floor * sigmoid(rate * (x + bias)).

    If `floor` is 0, it is -rate * softplus(x + bias).
    """

    rates: Array  # [heads]
    biases: Array  # [heads], or [heads * key_dim] for a decay per key channel
    floor: float


class StreamMixing(NamedTuple):
    """The constants of one hyper-connection among n streams."""

    base: Array  # [n | n | n * n], for reading, writing and mixing
    scales: Array  # [3], for the same
    norm_eps: float
    eps: float
    rounds: int  # of Sinkhorn's iteration


class Selection(NamedTuple):
    """The tokens that each row attends to."""

    positions: Array  # [rows, budget + pool size - 1], rising
    lasts: Array  # [rows, 1]: the index of a row's last position, or -1


class Glu(NamedTuple):
    """Joins a gated matrix's halves: activation(min(gate, limit)) * clamp(up, -limit, limit)."""

    activation: Literal["silu", "gelu_tanh"] = "silu"
    limit: float = math.inf


SWIGLU = Glu()


class Ops(ABC):
    """All that a forward pass may call. The front imports it, so it must not need NumPy."""

    @abstractmethod
    def buffer(self, shape: tuple[int, ...], dtype: BufferType = "float32") -> Array:
        """An array whose memory is committed as it is touched. Its contents are undefined."""

    @abstractmethod
    def write(self, buffer: Array, values: Any) -> None:
        """Copies a list or a NumPy array into the buffer's first rows."""

    @abstractmethod
    def kv_cache(self, pages: Array, heads: int, head_dim: int, fp8: bool = False) -> KvCache:
        """Treats [pages, bytes] of uint8, which may hold anything, as keys and values."""

    @abstractmethod
    def row_cache(self, pages: Array, width: int, pool: int = 1, fp8: bool = False) -> RowCache:
        """The same for plain rows, one for every `pool` tokens."""

    def host_call(self, function: Callable[[int], object], rows: int) -> None:
        """Calls `function(rows)` between ops, also each time that a capture is replayed.

        A GPU's graph instead repeats the device work that the function queued when it was captured.
        """
        function(rows)

    @abstractmethod
    def embed(self, out: Array, tokens: Array, table: Matrix, scale: float, first: int = 0) -> None:
        """out = table[tokens - first] * scale, or zeros for a token that the table lacks."""

    @abstractmethod
    def gather(self, out: Array, x: Array, sources: Array) -> None:
        """out = x[sources]."""

    def copy(self, out: Array, x: Array) -> None:
        """out = x, for as many rows as both have. Under a capture, `out` may be the shorter."""

        def run(rows: int) -> None:
            out[:rows] = x[: min(rows, len(out))]

        self.host_call(run, len(x))

    @abstractmethod
    def rms_norm(self, out: Array, x: Array, weight: Array, eps: float) -> None:
        """Normalises each run of `len(weight)` columns: the row, or a head. `out` may be `x`."""

    @abstractmethod
    def layer_norm(self, out: Array, x: Array, weight: Array, bias: Array, eps: float) -> None:
        """`out` may be `x`."""

    @abstractmethod
    def activate(self, x: Array, kind: Activation, gate: Array | None = None) -> None:
        """x = f(x), or x *= f(gate). A gate of one column holds for its whole row."""

    @abstractmethod
    def add(self, x: Array, y: Array) -> None:
        """x += y."""

    @abstractmethod
    def clear(self, x: Array) -> None:
        """x = 0."""

    @abstractmethod
    def linear(
        self,
        out: Array,
        x: Array,
        matrix: Matrix,
        bias: Array | None = None,
        scale: float = 1.0,
        accumulate: bool = False,
        glu: Glu = SWIGLU,
    ) -> None:
        """Sets or adds scale * (x @ matrix.T + bias). `glu` joins the halves of a gated matrix.

        A matrix of several experts is block diagonal: each has its own run of columns.
        """

    @abstractmethod
    def rope_angles(self, out: Array, positions: Array, frequencies: Array, scale: float) -> None:
        """Each row becomes scale * (the cosines, then the sines, of position * frequencies)."""

    @abstractmethod
    def rope(self, x: Array, angles: Array, head_dim: int) -> None:
        """Rotates, in place, as many leading columns of each head as `angles` has."""

    @abstractmethod
    def write_cache(self, cache: KvCache, keys: Array, values: Array, slots: Array) -> None:
        """Stores each row at its slot. A page must be written from its first slot onwards."""

    def rotate_and_cache(
        self,
        cache: KvCache,
        heads: Array,
        values: Array,
        slots: Array,
        head_dim: int,
        angles: Array | None,
        norms: Sequence[Array],
        eps: float,
    ) -> None:
        """`rms_norm` with `norms`, if there are any, `rope` and `write_cache`; perhaps as one.

        `heads` is the queries and then the keys. Afterwards only the queries are defined.
        """
        halves = heads[:, : -values.shape[1]], heads[:, -values.shape[1] :]
        for weight, half in zip(norms, halves, strict=False):
            self.rms_norm(half, half, weight, eps)
        if angles is not None:
            self.rope(heads, angles, head_dim)
        self.write_cache(cache, halves[1], values, slots)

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

        Positions may also repeat: rows that all claim the last one attend without a mask.
        `log_sums`, [rows, heads], receives the log-sum-exp of the scaled scores. A row at position
        -1 gives zeros and -inf.
        """

    @abstractmethod
    def merge_attention(
        self, out: Array, parts: Array, log_sums: Array, heads: int, first: int = 0
    ) -> None:
        """Sums results over parts of a context, each by its share of the softmax over all parts.

        `log_sums` is [rows, all parts * heads], and `parts` has those from `first` on, side by
        side. `out` may be the only one.
        """

    @abstractmethod
    def write_rows(self, cache: RowCache, x: Array, slots: Array) -> None:
        """Stores each row at its slot."""

    @abstractmethod
    def pool_keys(
        self, cache: RowCache, keys: Array, gates: Array, biases: Array, tails: Array, batch: Batch
    ) -> None:
        """Caches, for each pool that is now whole, its keys weighed by softmax(gates + biases).

        `biases` is [pool size, width], and the softmax is over the pool's tokens. `tails` is the
        state that holds an unfinished pool, of 2 * pool size * width floats.
        """

    @abstractmethod
    def select_tokens(
        self,
        out: Selection,
        queries: Array,
        weights: Array,
        cache: RowCache,
        batch: Batch,
        candidates: Array | None = None,
    ) -> None:
        """The tokens of each row's best whole pools, and those of its unfinished one.

        A pool scores the sum over heads of weight * relu(query . key). Of equals, the earlier wins.
        `candidates`, [rows, 2 * the most pools], receives the chosen pools' scores and then their
        indices, with -1 for both past the last.
        """

    @abstractmethod
    def narrow_selection(self, own: Selection, candidates: Array, pool: int, rank: int) -> None:
        """Keeps the pools that are among the best of all ranks' `candidates`, and the unfinished.

        The ranks hold the sequence's pages in turn, which decides the earlier of two pools.
        """

    @abstractmethod
    def sparse_attention(
        self,
        out: Array,
        queries: Array,
        cache: RowCache,
        selection: Selection,
        batch: Batch,
        scale: float,
        log_sums: Array | None = None,
    ) -> None:
        """Every head attends to the selected rows of the cache, which are both keys and values."""

    @abstractmethod
    def convolve(self, x: Array, taps: Array, history: Array, batch: Batch) -> None:
        """x = silu(a causal convolution of each column). `taps` is [taps, columns], oldest first.

        `history` is a state of as many floats as `taps`.
        """

    @abstractmethod
    def delta_rule(
        self,
        out: Array,
        qkv: Array,
        decays: Array,
        strengths: Array,
        decay: Decay,
        key_dim: int,
        states: Array,
        batch: Batch,
    ) -> None:
        """The gated delta rule, on queries and keys scaled to unit length.

        `decays` and `strengths` are logits. Neighbouring heads may share a query and a key.
        """

    @abstractmethod
    def weigh_streams(self, mix: Array, streams: Array, mixing: StreamMixing) -> None:
        """Turns `mix`, a projection of the unnormalised streams, into their coefficients."""

    @abstractmethod
    def read_streams(self, out: Array, streams: Array, mix: Array | None = None) -> None:
        """The sum of the streams by their reading coefficients, or else their mean."""

    def enter_streams(
        self, out: Array, zeros: Array, mix: Array, streams: Array, mixing: StreamMixing
    ) -> None:
        """`weigh_streams`, `read_streams` and clearing `zeros`; perhaps as one."""
        self.weigh_streams(mix, streams, mixing)
        self.read_streams(out, streams, mix)
        self.clear(zeros)

    @abstractmethod
    def write_streams(self, streams: Array, y: Array, mix: Array) -> None:
        """Mixes the streams, and adds `y` to each by its writing coefficient."""

    @abstractmethod
    def route(
        self,
        experts: Array,
        weights: Array,
        logits: Array,
        renormalise: bool,
        bias: Array | None = None,
    ) -> None:
        """The top experts of softmax(logits), best first; of two equals, the lower index.

        With a bias, the weights are sigmoid(logits), and experts rank by weight plus bias.
        """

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
        first: int = 0,
        glu: Glu = SWIGLU,
    ) -> None:
        """Adds scale * the weighted sum of the chosen experts' outputs.

        `workspace` has top_k * (expert width + model width) columns. The matrices hold the experts
        from `first` on, and a choice of any other adds nothing.
        """
