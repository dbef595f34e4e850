"""Decode context parallelism: attention over a cache that ranks hold in turns of 16 tokens."""

from collections.abc import Callable

from stoker.manifest.builder import ManifestBuilder
from stoker.ops.interface import Array, Ops

# `attend(out, queries, log_sums)` runs an attention op on this rank's part of the cache.
Attend = Callable[[Array, Array, Array | None], None]


class ContextParallelAttention:
    """Every rank answers all its neighbours' queries from its own part of the context.

    The answers then go back to the rank that owns each head, weighed by their log-sum-exp.
    """

    def __init__(
        self, builder: ManifestBuilder, num_heads: int, head_dim: int, value_dim: int | None = None
    ) -> None:
        value_dim = value_dim or head_dim
        self._group = builder.sharding.context
        self._uses_all_to_all = builder.sharding.all_to_all
        self._num_heads = num_heads
        if (size := self._group.size) > 1:
            self._queries = builder.scratch("all queries", size * num_heads * head_dim)
            self._answers = builder.scratch("partial answers", size * num_heads * value_dim)
            self._log_sums = builder.scratch("log sums", size * num_heads)
            self._all_log_sums = builder.scratch("all log sums", size * size * num_heads)

    def __call__(self, ops: Ops, attend: Attend, queries: Array, *, out: Array) -> Array:
        group = self._group
        rows = len(queries)
        if group.size == 1:
            attend(out, queries, None)
            return out
        answers = self._answers.rows(rows)
        log_sums = self._log_sums.rows(rows)
        attend(answers, group.low_precision.all_gather(self._queries.rows(rows), queries), log_sums)
        if self._uses_all_to_all:
            group.low_precision.all_to_all(answers, answers)
            group.all_to_all(log_sums, log_sums)
            ops.merge_attention(out, answers, log_sums, self._num_heads)
        else:
            all_log_sums = group.all_gather(self._all_log_sums.rows(rows), log_sums)
            all_heads = group.size * self._num_heads
            ops.merge_attention(answers, answers, all_log_sums, all_heads, group.rank)
            group.low_precision.reduce_scatter(out, answers)
        return out
