"""The embedding table and the language-model head. Each rank has a run of the vocabulary."""

import copy

from stoker.contract.errors import StartupError
from stoker.layers.adapters import embedding_adapters, linear_adapters
from stoker.layers.linear import Linear, Span
from stoker.manifest.builder import ManifestBuilder, TensorIndex
from stoker.manifest.records import MatrixRole, MinPrecision
from stoker.ops.interface import Array, Ops

HEAD_MODULE = "lm_head"
NO_TOKEN = -1  # It embeds as zeros, and stands where something else is put in afterwards.


class VocabParallelEmbedding:
    def __init__(
        self,
        builder: ManifestBuilder,
        module: str,
        vocab_size: int,
        hidden_size: int,
        *,
        tied: bool,  # config.json says that the head shares this table
        scale: float = 1.0,
        lookup_precision: MinPrecision = "int4",  # A table that is a head too keeps 6 bits.
    ) -> None:
        checkpoint = builder.checkpoint
        self.vocab_size = vocab_size
        self.hidden_size = hidden_size
        self.is_tied = tied and _has_one_table(checkpoint, module)
        self.own_tokens = builder.sharding.padded_share(vocab_size, "tokens")
        self._scale = scale
        self._lookup_precision = lookup_precision
        stored = module
        if self.is_tied:
            builder.skip(rf"{HEAD_MODULE}\.weight")
            if not checkpoint.holds(module) and checkpoint.holds(HEAD_MODULE):
                stored = HEAD_MODULE
        if not checkpoint.has_plain_rows(stored):
            raise StartupError(f"{stored} is rotated or reordered, so it cannot embed tokens")
        self.stored_module = stored
        # A tied table is loaded under one of its two names, and an update may use the other.
        other = HEAD_MODULE if stored == module else module
        self.aliases = {f"{other}.weight": f"{stored}.weight"} if self.is_tied else {}
        self.table = self.declare_rows(builder, stored, "dense" if self.is_tied else "lookup")
        self._adapters = embedding_adapters(builder, self.table.matrix.spec, module)

    def declare_rows(self, builder: ManifestBuilder, module: str, role: MatrixRole) -> Linear:
        """Declares this rank's rows of a module that has one for each token."""
        return Linear(
            builder,
            {module: self.vocab_size},
            self.hidden_size,
            spans=[Span(module, self.own_tokens.start, len(self.own_tokens))],
            min_precision=self._lookup_precision if role == "lookup" else "int6",
            role=role,
            takes_adapters=False,
        )

    def __call__(self, ops: Ops, tokens: Array, *, out: Array) -> None:
        """Other ranks' tokens give zeros, so the ranks' results have yet to be summed."""
        table = self.table.matrix.value
        adapters = self._adapters.for_rows(len(tokens))
        ops.embed(out, tokens, table, self._scale, self.own_tokens.start, adapters)


class LmHead:
    """Turns final hidden states into logits."""

    def __init__(
        self,
        builder: ManifestBuilder,
        embedding: VocabParallelEmbedding,
        scale: float = 1.0,
        soft_cap: float | None = None,  # a scaled logit x becomes soft_cap * tanh(x / soft_cap)
    ) -> None:
        self.vocab_size = embedding.vocab_size
        self._group = builder.sharding.tensor
        self._own_tokens = embedding.own_tokens
        self._scale = scale
        self._soft_cap = soft_cap
        # Every rank gives the same number of columns, so the last rank's may end in padding.
        self._columns_per_rank = -(-self.vocab_size // self._group.size)
        self.padded_vocab_size = self._group.size * self._columns_per_rank
        if embedding.is_tied:
            # As in PEFT, the head and the embedding still have an adapter each.
            self.linear = copy.copy(embedding.table)
        else:
            self.linear = embedding.declare_rows(builder, HEAD_MODULE, "dense")
        matrix = self.linear.matrix.spec
        self.linear.adapters = linear_adapters(builder, matrix, [HEAD_MODULE])

    def __call__(self, ops: Ops, x: Array, *, out: Array) -> None:
        """`out` is [rows, padded_vocab_size]."""
        first = self._own_tokens.start
        own = out[:, first : first + self._columns_per_rank]
        logits = self.linear(ops, x, out=own[:, : len(self._own_tokens)], scale=self._scale)
        if self._soft_cap:
            ops.soft_cap(logits, self._soft_cap)
        if self._group.size > 1:
            self._group.all_gather(out, own)


def _has_one_table(checkpoint: TensorIndex, table: str) -> bool:
    """A tied checkpoint may keep either tensor or both.

    If the two differ, as they can in a merged fine-tune, both count. transformers does the same.
    """
    if not checkpoint.holds(table) or not checkpoint.holds(HEAD_MODULE):
        return True
    return checkpoint.are_equal(table, HEAD_MODULE)
