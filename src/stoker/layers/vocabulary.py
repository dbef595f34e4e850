"""The embedding table and the head. Each rank has a run of the vocabulary."""

from stoker.contract.errors import StartupError
from stoker.layers.basic import Linear
from stoker.ops.interface import Array, Ops
from stoker.weights.blueprint import Blueprint
from stoker.weights.formats import is_quantised

HEAD = "lm_head"


class VocabParallelEmbedding:
    def __init__(self, plan: Blueprint, table: str, size: int, width: int, *, tied: bool) -> None:
        tied = tied and _one_table(plan, table)
        if tied and not plan.holds(table) and plan.holds(HEAD):
            table = HEAD
        if any(f"{table}.{each}" in plan.stored for each in ("trellis", "g_idx", "weight_g_idx")):
            raise StartupError(f"{table} is rotated or reordered, so it cannot embed tokens")
        self.group = plan.split.tensor
        self.own = plan.split.padded_share(size, "tokens")
        self.block = -(-size // self.group.size)  # a rank's columns of logits, with any padding

        def rows_of(name: str) -> Linear:
            spans = [(name, self.own.start, len(self.own))]
            return Linear(plan, {name: size}, width, spans=spans, coarsest="int8")

        self.table = rows_of(table)
        self.head = self.table if tied else rows_of(HEAD)
        if tied:
            plan.skip(r"lm_head\.weight")

    def embed(self, ops: Ops, out: Array, tokens: Array, scale: float) -> None:
        """Other ranks' tokens give zeros, so the ranks' results have yet to be summed."""
        ops.embed(out, tokens, self.table.matrix.value, scale, self.own.start)

    def logits(self, ops: Ops, out: Array, x: Array, scale: float) -> None:
        """`out` has a block for each rank."""
        own = out[:, self.own.start : self.own.start + self.block]
        self.head(ops, own[:, : len(self.own)], x, scale)
        if self.group.size > 1:
            self.group.all_gather(out, own)


def _one_table(plan: Blueprint, table: str) -> bool:
    """A tied checkpoint may keep either tensor or both. If they differ, both count, as they do in
    transformers: merged fine-tunes can look like that."""
    if not plan.holds(table) or not plan.holds(HEAD):
        return True
    if is_quantised(plan.stored, table) or is_quantised(plan.stored, HEAD):
        return False
    return plan.stored[f"{table}.weight"].equals(plan.stored[f"{HEAD}.weight"])
