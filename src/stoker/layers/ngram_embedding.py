"""An embedding of each token's latest n-grams, which a layer adds to its residual streams.

Qwen calls this a per-layer embedding (PLE). Its table is far larger than the memory that it is
worth, so the table stays on disk. Before each step, the model runner writes the rows that the step
needs into a scratch buffer.
"""

import functools
import itertools
import math
from typing import NamedTuple

from stoker.layers.gated_residual import StreamNorm, StreamShape
from stoker.layers.interface import ForwardBatch
from stoker.layers.linear import Linear, split_columns
from stoker.layers.mixers.journal import Journal
from stoker.manifest.builder import ManifestBuilder
from stoker.manifest.handles import Handle
from stoker.manifest.records import NgramTableSpec, ScratchSpec
from stoker.ops.interface import Array, Ops

_WORD = 1 << 64
_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # SplitMix64's increment
_SEED_STEP = 10007  # from one table's seed to the next's


class NgramShape(NamedTuple):
    vocab_size: int
    boundary_token: int  # no n-gram reaches back past one of these
    ngram_size: int  # the longest; the shortest has two tokens
    heads_per_ngram: int  # each head hashes an n-gram into rows of its own
    embedding_size: int  # of all heads' rows, side by side
    min_rows_per_head: int
    row_multiple: int  # the table is padded to a multiple of this many rows
    num_shards: int
    seed: int
    conv_kernel_size: int
    # If they are given, these replace what would follow from `seed` and `min_rows_per_head`.
    multipliers: tuple[int, ...] = ()
    head_rows: tuple[int, ...] = ()

    @property
    def num_heads(self) -> int:
        return (self.ngram_size - 1) * self.heads_per_ngram


class NgramEmbedding:
    """With e as the table's rows, each stream gets

    v = value(e) * sigmoid(the signed root of norm(stream) . norm(its key(e)) / sqrt(hidden_size))
    stream += v + silu(convolution(norm(v)))

    The convolution's taps are `ngram_size` tokens apart. Every rank holds all of the weights.
    """

    def __init__(
        self,
        builder: ManifestBuilder,
        name: str,
        shape: NgramShape,
        streams: StreamShape,
        *,
        table_index: int,  # among the model's tables
    ) -> None:
        self._width = width = streams.width
        self._embeddings = builder.scratch(f"{name} rows", shape.embedding_size)
        table = _table(builder, f"{name}.ple_embedding", shape, table_index, self._embeddings.spec)
        builder.register(Handle(table))
        self.kv_proj = Linear(
            builder,
            {f"{name}.key_proj": width, f"{name}.value_proj": streams.hidden_size},
            shape.embedding_size,
            min_precision="int8",
            scratch="n-gram keys and values",
        )
        self.query_norm = StreamNorm(builder, f"{name}.norm_query", streams)
        self.key_norm = StreamNorm(builder, f"{name}.norm_key", streams)
        self.conv_norm = StreamNorm(builder, f"{name}.norm_conv", streams)
        self.conv_weight = builder.tensor(
            {f"{name}.conv1d.weight": (width, 1, shape.conv_kernel_size)},
            transform="transpose",
            dilation=shape.ngram_size,
        )
        reach = (shape.conv_kernel_size - 1) * shape.ngram_size + 1
        self.conv_state = builder.state(f"{name}.conv", reach * width)
        self._journal = builder.register(Journal(name, self._convolve, (width,)))
        self._added = builder.scratch("normed streams", width)

    def add_to(self, ops: Ops, streams: Array, batch: ForwardBatch) -> None:
        rows = len(streams)
        keys, values = split_columns(self.kv_proj(ops, self._embeddings.rows(rows)), self._width)
        self.key_norm(ops, keys, out=keys)
        added = self.query_norm(ops, streams, out=self._added.rows(rows))
        ops.match_streams(added, keys, values)
        ops.add(streams, added)
        self.conv_norm(ops, added, out=added)
        self._journal(ops, batch, added)
        ops.add(streams, added)

    def _convolve(self, ops: Ops, batch: ForwardBatch, x: Array) -> None:
        ops.convolve(x, self.conv_weight.value, self.conv_state.value, batch.sequences)


def _table(
    builder: ManifestBuilder, name: str, shape: NgramShape, index: int, output: ScratchSpec
) -> NgramTableSpec:
    """Each head of each table has a different prime number of rows."""
    head_rows = shape.head_rows
    if not head_rows:
        primes = _primes_from(shape.min_rows_per_head, (index + 1) * shape.num_heads)
        head_rows = primes[index * shape.num_heads :]
    num_rows = -(-sum(head_rows) // shape.row_multiple) * shape.row_multiple
    module = f"{name}.ngram_embedding"
    shards = [(f"{module}.weight", num_rows)]
    if f"{module}.weight" not in builder.checkpoint:
        most = -(-num_rows // shape.num_shards)
        shards = [
            (f"{module}.shard_{number}.weight", min(most, num_rows - first))
            for number, first in enumerate(range(0, num_rows, most))
        ]
    return NgramTableSpec(
        name=name,
        shards=tuple(shards),
        width=shape.embedding_size // shape.num_heads,
        multipliers=shape.multipliers or _multipliers(shape, shape.seed + _SEED_STEP * index),
        head_rows=head_rows,
        boundary_token=shape.boundary_token,
        output=output,
    )


@functools.cache
def _primes_from(lowest: int, count: int) -> tuple[int, ...]:
    def is_prime(number: int) -> bool:
        return all(number % divisor for divisor in range(2, math.isqrt(number) + 1))

    return tuple(itertools.islice(filter(is_prime, itertools.count(max(2, lowest))), count))


def _multipliers(shape: NgramShape, seed: int) -> tuple[int, ...]:
    """Returns an odd number for each token of an n-gram, whose product with an id fits an int64."""
    num_choices = max(1, (2**63 - 1) // shape.vocab_size // 2)
    states = (seed + _GOLDEN_RATIO * (place + 2) for place in range(shape.ngram_size))
    return tuple(2 * (_splitmix64(state % _WORD) % num_choices) + 1 for state in states)


def _splitmix64(state: int) -> int:
    """Returns SplitMix64's output for a state that has already been advanced."""
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ state >> shift) * multiplier % _WORD
    return state ^ state >> 31
