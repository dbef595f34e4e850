"""The ops: everything that a model's forward pass can compute.

Each op writes into buffers that the caller owns. Activations are fp32 and 2-D, with a row for each
token of the step, and may be column slices of a wider buffer. Besides these ops, models use only
slicing, `reshape` and `shape`, which NumPy and torch share.

`ops/torch.py` is the reference implementation of every op, and the kernels of the other
backends are tested against it. Every backend takes the argument names that are given here.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from stoker.contract.settings import DTYPE_BYTES, Dtype
from stoker.ops.layouts import padded

Array = Any  # a NumPy array or a torch tensor
Matrix = Any  # weights in the backend's own layout, from `Backend.matrix`
KvCache = Any  # one layer's pages of keys and values, in the backend's own layout; has `heads`
RowCache = Any  # one layer's pages of plain vectors: MLA's latents, or an indexer's keys
AdapterWeights = Any  # a matrix's LoRA adapter slots, from `Backend.adapter_weights`
BufferType = Literal["float32", "float64", "int32", "uint8"]
Activation = Literal["sigmoid", "silu", "gelu", "gelu_tanh", "softplus"]

NO_ADAPTER = 0  # the adapter slot of a row that the base model alone computes
FP8_SCALED = 128  # values of a cached FP8 row that share an fp32 scale


def kv_bytes_per_token(
    heads: int, head_dim: int, dtype: Dtype, fp8: bool = False, value_dim: int = 0
) -> int:
    """Values are as wide as keys, unless `value_dim` is given."""
    elements = heads * (padded(head_dim) + padded(value_dim or head_dim))
    return elements * (1 if fp8 else DTYPE_BYTES[dtype])


def row_bytes(width: int, dtype: Dtype, fp8: bool = False) -> int:
    """Returns the bytes of one entry of a `RowCache`, with its scales if it is FP8."""
    if fp8:
        return padded(width) + 4 * -(-width // FP8_SCALED)
    return padded(width) * DTYPE_BYTES[dtype]


def delta_state_floats(heads: int, key_dim: int, value_dim: int) -> int:
    """Returns the floats in one sequence's state for `Ops.delta_rule`."""
    return heads * key_dim * padded(value_dim, 32)


def scan_state_floats(heads: int, head_dim: int, state_size: int) -> int:
    """Returns the floats in one sequence's state for `Ops.selective_scan`."""
    return heads * padded(state_size) * padded(head_dim)


class Batch(NamedTuple):
    """One step's attention metadata. The int32 arrays keep their addresses from step to step."""

    positions: Array  # [rows]; a sequence's rows are adjacent and its positions consecutive
    # [rows]: page * PAGE_TOKENS + the offset in the page, or -1 if another rank holds the token.
    slot_mapping: Array
    query_starts: Array  # each sequence's first row, and then the number of rows
    page_table: Array  # [sequences, pages]
    state_slots: Array  # [sequences]: its row in each recurrent state, zeroed at position 0
    # [rows], under context parallelism: the last of this rank's tokens that a row sees, or -1.
    local_positions: Array = None

    def local(self) -> "Batch":
        """Returns the batch with its positions counted among the tokens that this rank caches."""
        if self.local_positions is None:
            return self
        return self._replace(positions=self.local_positions)


class AttentionOptions(NamedTuple):
    """What a layer's attention has beyond a causal softmax over the whole context."""

    # A row sees its own token and the `window - 1` before it. No page is read that lies wholly
    # before the window of its sequence's first row, so the page table may hold anything for it.
    window: int | None = None
    # [rows] of int32: a row also sees later tokens up to this position, but none after its chunk.
    # The last position that a row sees must not decrease within a sequence.
    look_ahead: Array | None = None
    sinks: Array | None = None  # [heads]: one more logit in each softmax, which has no value
    soft_cap: float | None = None  # a scaled score x becomes soft_cap * tanh(x / soft_cap)
    # Under context parallelism, `num_ranks` caches take a sequence's tokens in turns of
    # `PAGE_TOKENS`. Positions count the tokens of all of them, and a row sees those of `rank`.
    rank: int = 0
    num_ranks: int = 1


CAUSAL = AttentionOptions()


class Decay(NamedTuple):
    """How the delta rule turns a logit x into the logarithm of a decay.

    That is floor * sigmoid(rate * (x + bias)), or -rate * softplus(x + bias) if `floor` is 0.
    """

    rates: Array  # [heads]
    biases: Array  # [heads], or [heads * key_dim] for a decay per key channel
    floor: float


class ScanConstants(NamedTuple):
    """The constants of one Mamba-2 layer's scan. Each array has a value for each head."""

    rates: Array  # of decay: Mamba's -A
    biases: Array  # of the steps' logits
    skips: Array  # Mamba's D
    min_step: float
    max_step: float


class StreamMixing(NamedTuple):
    """The constants of one hyper-connection (mHC) among n residual streams."""

    base: Array  # biases, side by side: n for reading, n for writing and n * n for mixing
    scales: Array  # [3]: for reading, writing and mixing
    norm_eps: float
    eps: float
    rounds: int  # of Sinkhorn's iteration


class Selection(NamedTuple):
    """The tokens that each row attends to in sparse attention."""

    positions: Array  # [rows, budget + pool size - 1], ascending
    lasts: Array  # [rows, 1]: the index of a row's last position, or -1


class Glu(NamedTuple):
    """The activation between an MLP's two products.

    It joins a gated matrix's halves as activation(min(gate, limit)) * (clamp(up, -limit, limit) +
    up_offset). The exceptions are for a matrix that has no gate: "relu2" is relu(y) ** 2, and the
    "plain" ones are the activation of y. The others leave such a matrix's outputs as they are.
    """

    activation: Literal["silu", "gelu", "gelu_tanh", "relu2", "plain_gelu", "plain_gelu_tanh"] = (
        "silu"
    )
    limit: float = math.inf
    slope: float = 1.0  # "silu" is x * sigmoid(slope * x)
    up_offset: float = 0.0

    @property
    def is_gated(self) -> bool:
        return self.activation in ("silu", "gelu", "gelu_tanh")


SWIGLU = Glu()
GEGLU = Glu("gelu")
RELU2 = Glu("relu2")
GELU = Glu("plain_gelu")


class Adapters(NamedTuple):
    """The LoRA adapters of a matrix, and the one that each row uses.

    With them, a row's product is gains * (x @ matrix.T) + (x @ A.T) @ B.T, where the gains are
    DoRA's or else 1. Any bias, activation and scale come after that. A row whose slot is
    `NO_ADAPTER`, or is empty, gets what it would get without them.
    """

    weights: AdapterWeights
    slots: Array  # [rows] of int32, counted from 1


class Projection(NamedTuple):
    """The arguments of an `Ops.linear` that neither scales nor accumulates."""

    out: Array
    x: Array
    matrix: Matrix
    bias: Array | None = None
    glu: Glu = SWIGLU
    adapters: Adapters | None = None


class SigmoidRouting(NamedTuple):
    """The options of `Ops.route` that apply when it has a bias."""

    # The experts are cut into `num_groups` equal runs, and only those of the best `top_groups` may
    # be chosen. A group ranks by the sum of its two best scores, and a tie goes to the earlier one.
    num_groups: int = 1
    top_groups: int = 1
    eps: float = 1e-20  # is added to the sum that renormalises
    soft_cap: float = 0.0  # unless it is 0, logits first become soft_cap * tanh(logits / soft_cap)


PLAIN_SIGMOID = SigmoidRouting()


class Ops(ABC):
    """All that a forward pass may call.

    The front imports this module, so it must not import NumPy or torch.
    """

    @abstractmethod
    def buffer(self, shape: tuple[int, ...], dtype: BufferType = "float32") -> Array:
        """Returns a new array with undefined contents. Its memory may be committed lazily."""

    @abstractmethod
    def write(self, buffer: Array, values: Any) -> None:
        """Copies a list or a NumPy array into the buffer's first rows."""

    @abstractmethod
    def kv_cache(
        self,
        pages: Array,
        heads: int,
        head_dim: int,
        fp8: bool = False,
        value_dim: int = 0,
        may_round: bool = False,
    ) -> KvCache:
        """Returns a KV cache that is stored in `pages`, a uint8 buffer of [pages, bytes].

        Its values are as wide as its keys, unless `value_dim` is given. With `may_round`, a
        backend may hold 16-bit integers in place of bf16, and round the queries and the softmax's
        weights to match.
        """

    @abstractmethod
    def row_cache(self, pages: Array, width: int, pool: int = 1, fp8: bool = False) -> RowCache:
        """Returns a cache in `pages` with one vector of `width` for every `pool` tokens."""

    def host_call(self, function: Callable[[int], object], rows: int) -> None:
        """Calls `function(rows)` between ops, and again whenever a captured step is replayed.

        A CUDA graph instead repeats the device work that the function queued during the capture.
        """
        function(rows)

    @abstractmethod
    def embed(
        self,
        out: Array,
        tokens: Array,
        table: Matrix,
        scale: float,
        first: int = 0,
        adapters: Adapters | None = None,
    ) -> None:
        """Sets out = table[tokens - first] * scale, or zeros for a token outside this shard.

        To `adapters`, a token is a one-hot row, and the matrix is the table's transpose.
        """

    @abstractmethod
    def gather(self, out: Array, x: Array, sources: Array) -> None:
        """Sets out = x[sources]."""

    @abstractmethod
    def mean_rows(self, out: Array, x: Array, spans: Array) -> None:
        """Sets out[i] to the mean of x[spans[i, 0] : spans[i, 1]], or to zeros if that is empty."""

    def copy(self, out: Array, x: Array) -> None:
        """Sets out = x, for as many rows as both have. In a capture, `out` may be the shorter."""

        def run(rows: int) -> None:
            out[:rows] = x[: min(rows, len(out))]

        self.host_call(run, len(x))

    @abstractmethod
    def rms_norm(self, out: Array, x: Array, weight: Array, eps: float) -> None:
        """Normalises each run of `len(weight)` columns: the row, or a head. `out` may be `x`."""

    @abstractmethod
    def layer_norm(self, out: Array, x: Array, weight: Array, bias: Array, eps: float) -> None:
        """Applies LayerNorm to each row. `out` may be `x`."""

    @abstractmethod
    def activate(self, x: Array, kind: Activation, gate: Array | None = None) -> None:
        """Sets x = f(x), or x *= f(gate) if there is a gate.

        A narrower gate has one column for each equal run of columns: the whole row, or a head.
        """

    @abstractmethod
    def soft_cap(self, x: Array, cap: float) -> None:
        """Sets x = cap * tanh(x / cap)."""

    @abstractmethod
    def scale_by_position(self, x: Array, positions: Array, beta: float, period: int) -> None:
        """Multiplies each row by 1 + beta * ln(1 + position // period)."""

    @abstractmethod
    def add(self, x: Array, y: Array) -> None:
        """Adds `y` to `x` in place."""

    @abstractmethod
    def rescale(self, x: Array, scales: Array, centres: Array | None = None) -> None:
        """Sets x = (x - centres) * scales. Both have a value for each column, or one for all."""

    @abstractmethod
    def clamp(self, out: Array, x: Array, bounds: Array) -> None:
        """Sets `out` to `x` within `bounds`, which is [lowest, highest]. `out` may be `x`."""

    @abstractmethod
    def multiply(self, x: Array, y: Array) -> None:
        """Multiplies `x` by `y` in place, element by element."""

    @abstractmethod
    def clear(self, x: Array) -> None:
        """Sets `x` to zero."""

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
        adapters: Adapters | None = None,
    ) -> None:
        """Stores scale * (x @ matrix.T + bias) in `out`, or adds it with `accumulate`.

        `glu` comes before the scale, and joins the halves of a gated matrix. A matrix of several
        experts is block diagonal: each expert has its own run of the columns of `x` and of `out`.
        """

    def linear_pair(self, first: Projection, second: Projection) -> None:
        """Runs two products, of which neither reads the other's result. A backend may fuse them."""
        for each in (first, second):
            self.linear(**each._asdict())

    @abstractmethod
    def rope_angles(self, out: Array, positions: Array, frequencies: Array, scale: float) -> None:
        """Sets each row to scale * (the cosines, then the sines, of position * frequencies)."""

    @abstractmethod
    def rope(self, x: Array, angles: Array, head_dim: int, interleaved: bool = False) -> None:
        """Applies RoPE in place, to as many columns of each head as `angles` has.

        A pair is a column from each half of those (NeoX's style), or with `interleaved` two
        neighbours (GPT-J's style).
        """

    @abstractmethod
    def write_cache(self, cache: KvCache, keys: Array, values: Array, slots: Array) -> None:
        """Stores each row at its slot, unless that is -1. A page must be filled in order."""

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
        """Applies QK-norm and RoPE, and then `write_cache`. A backend may fuse the three.

        `heads` holds the queries and then the keys, and afterwards only the queries are defined.
        `norms` is empty, or the RMSNorm weights of the queries and of the keys. RoPE is skipped if
        `angles` is None.
        """
        queries = heads[:, : -cache.heads * head_dim]
        keys = heads[:, -cache.heads * head_dim :]
        for weight, x in zip(norms, (queries, keys), strict=False):
            self.rms_norm(x, x, weight, eps)
        if angles is not None:
            self.rope(heads, angles, head_dim)
        self.write_cache(cache, keys, values, slots)

    @abstractmethod
    def attention(
        self,
        out: Array,
        queries: Array,
        cache: KvCache,
        batch: Batch,
        scale: float,
        log_sums: Array | None = None,
        options: AttentionOptions = CAUSAL,
    ) -> None:
        """Lets each row attend to its sequence's cache, up to and including its own position.

        Positions may repeat: if all rows give the last position, attention is not causal.
        `log_sums`, [rows, heads], receives the log-sum-exp of the scaled scores and the sink. A row
        that sees no token, as at position -1, gets zeros. Heads of `out` are as wide as the values.
        """

    @abstractmethod
    def encoder_attention(
        self,
        out: Array,
        queries: Array,
        keys: Array,
        values: Array,
        query_starts: Array,
        head_dim: int,
        scale: float,
        window: int | None = None,
    ) -> None:
        """Lets each row attend to all the rows of its sequence, which must be whole in this step.

        `query_starts` is as in `Batch`. Neighbouring query heads may share a key and a value. With
        a `window`, a row sees only the rows that are at most so far from it, on either side.
        """

    @abstractmethod
    def merge_attention(
        self, out: Array, parts: Array, log_sums: Array, heads: int, first: int = 0
    ) -> None:
        """Sums attention results over parts of a context, weighted by their log-sum-exps.

        `log_sums` is [rows, all parts * heads]. `parts` holds the results of some of those parts,
        from `first` on, side by side. If it holds only one, it may be `out`.
        """

    @abstractmethod
    def write_rows(self, cache: RowCache, x: Array, slots: Array) -> None:
        """Stores each row of `x` at its slot, unless that is -1."""

    @abstractmethod
    def pool_keys(
        self, cache: RowCache, keys: Array, gates: Array, biases: Array, tails: Array, batch: Batch
    ) -> None:
        """Caches one key for each pool that this step completes.

        A pool is a few consecutive tokens, which sparse attention selects together. Its key is the
        sum of its tokens' keys, weighted by softmax(gates + biases) over those tokens. `biases` is
        [pool size, width]. `tails` is a state of 2 * pool size * width floats, which holds the
        tokens of a sequence's incomplete pool.
        """

    @abstractmethod
    def average_keys(
        self,
        cache: RowCache,
        keys: Array,
        angles: Array,
        weight: Array,
        eps: float,
        tails: Array,
        batch: Batch,
    ) -> None:
        """Caches one key for each pool that this step completes, in another way than `pool_keys`.

        The key is the mean of the pool's keys, after RMSNorm by `weight` and RoPE by the `angles`
        of its first token. The cache is not FP8. `tails` is a state as wide as a key and its angles
        together, which holds what is known of a sequence's incomplete pool.
        """

    @abstractmethod
    def select_tokens(
        self,
        out: Selection,
        queries: Array,
        weights: Array | None,
        cache: RowCache,
        batch: Batch,
        candidates: Array | None = None,
    ) -> None:
        """Selects the tokens of each row's best complete pools, and of its incomplete one.

        A pool's score is the sum over heads of weight * relu(query . key), and a tie goes to the
        earlier pool. `candidates`, [rows, 2 * the most pools that a row selects], receives the
        chosen pools' scores and then their indices. Both are padded with -1. Without `weights`,
        each head has a weight of 1.
        """

    @abstractmethod
    def narrow_selection(self, own: Selection, candidates: Array, pool: int, rank: int) -> None:
        """Drops this rank's pools that are not among the best of all ranks' `candidates`.

        This is for context parallelism. The incomplete pool always stays. Pages go to the ranks
        round-robin, which says which of two tied pools is the earlier. `pool` is the pool size.
        """

    @abstractmethod
    def indexed_attention(
        self,
        out: Array,
        queries: Array,
        cache: KvCache,
        selection: Selection,
        batch: Batch,
        scale: float,
        log_sums: Array | None = None,
    ) -> None:
        """Does what `attention` does, but each row sees only its selected tokens."""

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
        """Lets every head attend to the selected latents, which are both keys and values."""

    @abstractmethod
    def latent_attention(
        self,
        out: Array,
        queries: Array,
        cache: RowCache,
        rotary_queries: Array,
        rotary_cache: RowCache,
        batch: Batch,
        scale: float,
        selection: Selection | None = None,
        log_sums: Array | None = None,
    ) -> None:
        """Lets every head attend to the cached latents, which are both keys and values.

        A score is query . latent + rotary query . rotary key, where `rotary_cache` holds a key for
        each token and is never FP8. A row sees its `selection`, or else its sequence up to and
        including its own position. `log_sums` is as for `attention`.
        """

    @abstractmethod
    def convolve(
        self,
        x: Array,
        taps: Array,
        history: Array,
        batch: Batch,
        bias: Array | None = None,
        with_silu: bool = True,
    ) -> None:
        """Sets x = silu(a causal depthwise convolution of x, plus `bias`). The SiLU is optional.

        `taps` is [kernel size, columns], oldest first. `history` is a state of as many floats.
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
        """Runs the gated delta rule, after scaling queries and keys to unit length.

        `qkv` holds the queries, keys and values side by side. `decays` and `strengths` (beta) are
        logits. Neighbouring value heads may share a query and a key. `states` has a row of
        `delta_state_floats` for each state slot.
        """

    def norm_and_gate(
        self, x: Array, weight: Array, eps: float, kind: Activation, gate: Array
    ) -> None:
        """Runs `rms_norm` and `activate` on `x`, as wide as `gate`. A backend may fuse them."""
        self.rms_norm(x, x, weight, eps)
        self.activate(x, kind, gate)

    @abstractmethod
    def selective_scan(
        self,
        out: Array,
        xbc: Array,
        steps: Array,
        constants: ScanConstants,
        state_size: int,
        states: Array,
        batch: Batch,
    ) -> None:
        """Runs Mamba-2's recurrence. With ' the transpose, each head and token computes

            step = clamp(softplus(its logit in `steps` + bias), min_step, max_step)
            S = exp(-rate * step) * S + step * B x'
            out = S' C + skip * x

        `xbc` holds x, B and C side by side. B and C have `state_size` values for each group of
        neighbouring heads. `states` has a row of `scan_state_floats` for each state slot.
        """

    @abstractmethod
    def gated_mean_square(self, out: Array, x: Array, gate: Array) -> None:
        """Sets `out`, [rows, 1], to the mean square of each row of x * silu(gate)."""

    @abstractmethod
    def gated_norm(
        self,
        x: Array,
        gate: Array,
        weight: Array,
        groups: int,
        eps: float,
        mean_squares: Array | None = None,
    ) -> None:
        """Sets x = weight * RMSNorm(x * silu(gate)), normalising `groups` equal runs of columns.

        `weight` is as wide as `x`. If `x` is only one of several equal parts of a group,
        `mean_squares`, [rows, parts], has the `gated_mean_square` of each part.
        """

    @abstractmethod
    def weigh_streams(self, mix: Array, streams: Array, mixing: StreamMixing) -> None:
        """Turns `mix`, a projection of the unnormalised streams, into coefficients in place.

        They are laid out as `StreamMixing.base` is.
        """

    @abstractmethod
    def read_streams(self, out: Array, streams: Array, mix: Array | None = None) -> None:
        """Sets `out` to the streams' sum by their reading coefficients, or else to their mean."""

    def enter_streams(
        self, out: Array, zeros: Array, mix: Array, streams: Array, mixing: StreamMixing
    ) -> None:
        """Runs `weigh_streams` and `read_streams`, and clears `zeros`. A backend may fuse them."""
        self.weigh_streams(mix, streams, mixing)
        self.read_streams(out, streams, mix)
        self.clear(zeros)

    @abstractmethod
    def write_streams(self, streams: Array, y: Array, mix: Array) -> None:
        """Mixes the streams, and adds `y` to each by its writing coefficient."""

    @abstractmethod
    def norm_streams(
        self, out: Array, streams: Array, weight: Array, count: int, eps: float
    ) -> None:
        """Applies RMSNorm to each of `count` streams. `weight` is as wide as all of them.

        `out` may be `streams`.
        """

    @abstractmethod
    def gate_streams(
        self, out: Array, streams: Array, gates: Array, zeros: Array | None = None
    ) -> None:
        """Sets `out` to the mean over the streams of streams * sigmoid(gates). Clears `zeros`."""

    @abstractmethod
    def add_to_streams(self, streams: Array, y: Array, logits: Array) -> None:
        """Adds 2 * sigmoid(its logit) * y to each stream. `logits` is [rows, streams]."""

    @abstractmethod
    def match_streams(self, queries: Array, keys: Array, values: Array) -> None:
        """Replaces each stream of `queries` with `values` * sigmoid(sign(s) * sqrt(|s|)).

        s is that stream's query . key / sqrt(width), and |s| counts as at least 1e-6.
        """

    @abstractmethod
    def route(
        self,
        experts: Array,
        weights: Array,
        logits: Array,
        renormalise: bool,
        bias: Array | None = None,
        scales: Array | None = None,
        options: SigmoidRouting = PLAIN_SIGMOID,
    ) -> None:
        """Picks each row's top experts, best first, and their weights from softmax(logits).

        With a bias, the weights are sigmoid(logits), and experts rank by weight plus bias. A tie
        goes to the lower index. `renormalise` makes the chosen weights sum to 1. Last, each weight
        is multiplied by its expert's entry in `scales`.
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
        gate_up_bias: Array | None = None,
        down_bias: Array | None = None,
        gate_up_adapters: Adapters | None = None,
        down_adapters: Adapters | None = None,
    ) -> None:
        """Adds scale * the weighted sum of the chosen experts' outputs to `out`.

        `workspace` has top_k * (expert width + model width) columns. The matrices hold this rank's
        experts, from `first` on, and a choice of any other expert adds nothing. A bias is a vector
        with an entry for each row of its matrix, expert after expert.
        """
