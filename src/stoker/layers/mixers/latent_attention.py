"""Multi-head latent attention (MLA) with RoPE: dense, or over the tokens that an indexer picks."""

from typing import NamedTuple

from stoker.layers.interface import ForwardBatch
from stoker.layers.linear import Linear, split_columns
from stoker.layers.mixers.latent_projection import LatentProjection, LatentShape
from stoker.layers.norm import LayerNorm
from stoker.layers.rope import RotaryEmbedding
from stoker.manifest.builder import ManifestBuilder
from stoker.ops.interface import Array, Ops, Selection

# transformers gives the norms of the latents and of the indexer's keys this, whatever the config's
# `rms_norm_eps` is.
NORM_EPS = 1e-6


class Sparsity(NamedTuple):
    """The settings of DeepSeek Sparse Attention (DSA) for one layer."""

    top_k: int  # the most tokens that a row attends to
    num_heads: int  # of the indexer
    head_dim: int  # of the indexer; RoPE turns the first `rotary_dim` columns of each head
    interleaved_rope: bool  # of the indexer, which may differ from that of attention
    has_indexer: bool = True  # if not, the layer reads what the last indexer selected


class TokenIndexer:
    """Scores each token of the context for each row, and keeps the best.

    It omits constant factors and DeepSeek's Hadamard transform, which leave the ranking as it is.
    """

    def __init__(
        self, builder: ManifestBuilder, name: str, shape: LatentShape, sparsity: Sparsity
    ) -> None:
        self._sparsity = sparsity
        dim = sparsity.head_dim
        modules = {f"{name}.wk": dim, f"{name}.weights_proj": sparsity.num_heads}
        self.in_proj = Linear(
            builder, modules, shape.hidden_size, min_precision="stored", scratch="index keys"
        )
        self.query_proj = Linear(
            builder,
            {f"{name}.wq_b": sparsity.num_heads * dim},
            shape.q_lora_rank,
            min_precision="int8",
            scratch="index queries",
        )
        self.key_norm = LayerNorm(builder, f"{name}.k_norm", dim, NORM_EPS)
        self.cache = builder.pooled_cache(name, dim, tokens_per_row=1)
        self._group = builder.sharding.context
        if self._group.size > 1:
            width = 2 * sparsity.top_k  # a score and an index for each token
            self._candidates = builder.scratch("candidates", width)
            self._all_candidates = builder.scratch("all candidates", self._group.size * width)

    def __call__(
        self,
        ops: Ops,
        x: Array,
        q_latent: Array,
        batch: ForwardBatch,
        *,
        angles: Array,
        out: Selection,
    ) -> None:
        dim = self._sparsity.head_dim
        rows = len(x)
        cache = self.cache.value
        pages = batch.for_cache(self.cache).local()
        keys, head_weights = split_columns(self.in_proj(ops, x), dim)
        self.key_norm(ops, keys, out=keys)
        queries = self.query_proj(ops, q_latent)
        for heads in (keys, queries):
            ops.rope(heads, angles, dim, self._sparsity.interleaved_rope)
        ops.write_rows(cache, keys, pages.slot_mapping)
        candidates = self._candidates.rows(rows) if self._group.size > 1 else None
        ops.select_tokens(out, queries, head_weights, cache, pages, candidates)
        if candidates is not None:
            all_candidates = self._group.all_gather(self._all_candidates.rows(rows), candidates)
            ops.narrow_selection(out, all_candidates, pool=1, rank=self._group.rank)


class LatentAttention:
    """Each token leaves a latent and a rotary key in the cache, which all heads read.

    The rotary keys have a cache of their own, since FP8 is too coarse for them.
    """

    def __init__(
        self,
        builder: ManifestBuilder,
        name: str,
        shape: LatentShape,
        rope: RotaryEmbedding,
        *,
        softmax_scale: float,
        interleaved_rope: bool,
        bias: bool = False,
        sparsity: Sparsity | None = None,  # None attends to the whole context
    ) -> None:
        self._rope = rope
        self._rotary_dim = shape.rotary_dim
        self._interleaved_rope = interleaved_rope
        self._softmax_scale = softmax_scale
        self.projection = LatentProjection(builder, name, shape, norm_eps=NORM_EPS, bias=bias)
        self.cache = builder.latent_cache(name, shape.kv_lora_rank)
        self.rotary_cache = builder.pooled_cache(
            f"{name}.rotary_keys", shape.rotary_dim, tokens_per_row=1
        )

        self.indexer = None
        self._is_sparse = sparsity is not None
        if sparsity:
            self._selected = builder.scratch("selected", sparsity.top_k, "int32")
            self._last_selected = builder.scratch("last selected", 1, "int32")
            if sparsity.has_indexer:
                self.indexer = TokenIndexer(builder, f"{name}.indexer", shape, sparsity)

        self._group = builder.sharding.context
        if self._group.size > 1:
            width = self._group.size * self.projection.num_heads * shape.rotary_dim
            self._all_rotary_queries = builder.scratch("all rotary queries", width)

    def __call__(
        self, ops: Ops, x: Array, batch: ForwardBatch, *, add_to: Array, scale: float = 1.0
    ) -> None:
        rows = len(x)
        pages = batch.for_cache(self.cache).local()
        angles = self._rope.angles(rows)
        q_latent, kv_latent, rotary_keys = self.projection.compress(ops, x)
        queries, rotary_queries = self.projection.queries(ops, q_latent)
        for heads in (rotary_keys, rotary_queries):
            ops.rope(heads, angles, self._rotary_dim, self._interleaved_rope)
        ops.write_rows(self.cache.value, kv_latent, pages.slot_mapping)
        ops.write_rows(self.rotary_cache.value, rotary_keys, pages.slot_mapping)

        selection = None
        if self._is_sparse:
            selection = Selection(self._selected.rows(rows), self._last_selected.rows(rows))
            if self.indexer:
                self.indexer(ops, x, q_latent, batch, angles=angles, out=selection)
        if self._group.size > 1:  # Every rank answers all its neighbours' queries.
            gathered = self._all_rotary_queries.rows(rows)
            rotary_queries = self._group.low_precision.all_gather(gathered, rotary_queries)

        def attend(out: Array, q: Array, log_sums: Array | None) -> None:
            ops.latent_attention(
                out,
                q,
                self.cache.value,
                rotary_queries=rotary_queries,
                rotary_cache=self.rotary_cache.value,
                batch=pages,
                scale=self._softmax_scale,
                selection=selection,
                log_sums=log_sums,
            )

        self.projection.attend_and_expand(ops, attend, queries, add_to=add_to, scale=scale)
