"""Attention over a cache that neighbouring ranks hold in turns of 16 tokens."""

from collections.abc import Callable

from stoker.ops.interface import Array, Ops
from stoker.weights.blueprint import Blueprint


class SharedContext:
    """Every rank answers all its neighbours' queries from its own part of the context. The answers
    then go back to the rank that owns each head, weighed by their log-sum-exp."""

    def __init__(self, plan: Blueprint, heads: int, dim: int) -> None:
        self.group, self.all_to_all, self.heads = plan.split.context, plan.split.all_to_all, heads
        if (size := self.group.size) > 1:
            self.queries = plan.scratch("all queries", size * heads * dim)
            self.answers = plan.scratch("partial answers", size * heads * dim)
            self.log_sums = plan.scratch("log sums", size * heads)
            self.all_log_sums = plan.scratch("all log sums", size * size * heads)

    def __call__(
        self, ops: Ops, out: Array, queries: Array, attend: Callable[[Array, Array, Array], None]
    ) -> None:
        """`attend(out, queries, log_sums)` is the attention op on this rank's cache."""
        group, rows = self.group, out.shape[0]
        if group.size == 1:
            return attend(out, queries, None)
        answers, log_sums = self.answers[:rows], self.log_sums[:rows]
        attend(answers, group.low_precision.all_gather(self.queries[:rows], queries), log_sums)
        if self.all_to_all:
            group.low_precision.all_to_all(answers, answers)
            ops.merge_attention(out, answers, group.all_to_all(log_sums, log_sums), self.heads)
        else:
            everyone = group.all_gather(self.all_log_sums[:rows], log_sums)
            ops.merge_attention(answers, answers, everyone, group.size * self.heads, group.rank)
            group.low_precision.reduce_scatter(out, answers)
        return None
