"""The indexer of Qwen's sparse attention (QSA), which chooses what an `Attention` layer reads."""

from typing import NamedTuple

from stoker.layers.interface import ForwardBatch
from stoker.layers.linear import Linear, split_columns
from stoker.layers.mixers.journal import Journal
from stoker.layers.norm import RmsNorm
from stoker.layers.rope import RotaryEmbedding
from stoker.manifest.builder import ManifestBuilder
from stoker.ops.interface import Array, Ops, Selection


class IndexerShape(NamedTuple):
    hidden_size: int
    num_heads: int  # of queries, which all meet one head of keys
    head_dim: int
    rotary_dim: int
    pool_size: int  # a pool is a run of tokens that is scored and chosen as one
    top_k: int  # tokens that are chosen, beside those of the last, unfinished pool


class AveragingIndexer:
    """A pool's key is the mean of its tokens' keys, normed and rotated at its first position.

    Its score is the sum over heads of relu(query . key). Every rank holds all the heads.
    """

    def __init__(
        self,
        builder: ManifestBuilder,
        name: str,
        shape: IndexerShape,
        rope: RotaryEmbedding,
        *,
        norm_eps: float,
    ) -> None:
        dim = shape.head_dim
        self._shape = shape
        self._rope = rope
        self.qk_proj = Linear(
            builder,
            {f"{name}.index_qk_proj": (shape.num_heads + 1) * dim},
            shape.hidden_size,
            min_precision="dtype",
            scratch="index queries and keys",
        )
        self.q_norm = RmsNorm(builder, f"{name}.q_layernorm", dim, norm_eps, one_plus_weight=True)
        self.k_norm = RmsNorm(builder, f"{name}.k_layernorm", dim, norm_eps, one_plus_weight=True)
        self.unfinished_pool = builder.state(name, dim + shape.rotary_dim)
        self.cache = builder.pooled_cache(name, dim, shape.pool_size)
        widths = dim, shape.rotary_dim
        self._journal = builder.register(Journal(name, self._average_keys, widths))

        self._selected = builder.scratch("selected", shape.top_k + shape.pool_size - 1, "int32")
        self._last_selected = builder.scratch("last selected", 1, "int32")
        self._group = builder.sharding.context
        if self._group.size > 1:
            width = 2 * shape.top_k // shape.pool_size  # a score and an index for each pool
            self._candidates = builder.scratch("candidates", width)
            self._all_candidates = builder.scratch("all candidates", self._group.size * width)

    def __call__(self, ops: Ops, x: Array, batch: ForwardBatch) -> Selection:
        shape = self._shape
        rows = len(x)
        angles = self._rope.angles(rows)
        queries, keys = split_columns(self.qk_proj(ops, x), shape.num_heads * shape.head_dim)
        self._journal(ops, batch, keys, angles)
        self.q_norm(ops, queries, out=queries)
        ops.rope(queries, angles, shape.head_dim)

        selection = Selection(self._selected.rows(rows), self._last_selected.rows(rows))
        pages = batch.for_cache(self.cache).local()
        candidates = self._candidates.rows(rows) if self._group.size > 1 else None
        ops.select_tokens(selection, queries, None, self.cache.value, pages, candidates)
        if candidates is not None:
            all_candidates = self._group.all_gather(self._all_candidates.rows(rows), candidates)
            ops.narrow_selection(selection, all_candidates, shape.pool_size, self._group.rank)
        return selection

    def _average_keys(self, ops: Ops, batch: ForwardBatch, keys: Array, angles: Array) -> None:
        ops.average_keys(
            self.cache.value,
            keys,
            angles,
            weight=self.k_norm.weight.value,
            eps=self.k_norm.eps,
            tails=self.unfinished_pool.value,
            batch=batch.for_cache(self.cache),
        )
