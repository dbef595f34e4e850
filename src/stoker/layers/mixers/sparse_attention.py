"""Sparse multi-head latent attention (MLA), and the indexer that chooses what it reads."""

from typing import NamedTuple

from stoker.layers.interface import ForwardBatch
from stoker.layers.linear import Linear, split_columns
from stoker.layers.mixers.journal import Journal
from stoker.layers.mixers.latent_projection import LatentProjection, LatentShape
from stoker.layers.norm import LayerNorm
from stoker.manifest.builder import ManifestBuilder
from stoker.ops.interface import Array, Ops, Selection

KEY_NORM_EPS = 1e-6


class SparseShape(NamedTuple):
    hidden_size: int
    num_heads: int
    q_lora_rank: int
    kv_lora_rank: int  # the width of the cached latent
    key_dim: int
    value_dim: int
    index_num_heads: int
    index_head_dim: int
    index_pool_size: int  # a pool is a run of tokens that the indexer scores and chooses as one
    index_top_k: int  # tokens that are chosen, beside those of the last, unfinished pool


class Indexer:
    """Scores each pool of the context for each row. It omits constant factors, which rank alike."""

    def __init__(self, builder: ManifestBuilder, name: str, shape: SparseShape) -> None:
        dim = self._head_dim = shape.index_head_dim
        pool_size = self._pool_size = shape.index_pool_size
        modules = {
            f"{name}.wk": dim,
            f"{name}.index_kpool_compress_gate": dim,
            f"{name}.weights_proj": shape.index_num_heads,
        }
        self.in_proj = Linear(
            builder, modules, shape.hidden_size, min_precision="stored", scratch="index keys"
        )
        self.query_proj = Linear(
            builder,
            {f"{name}.wq_b": shape.index_num_heads * dim},
            shape.q_lora_rank,
            min_precision="int8",
            scratch="index queries",
        )
        self.key_norm = LayerNorm(builder, f"{name}.k_norm", dim, KEY_NORM_EPS)
        self.pool_biases = builder.tensor({f"{name}.index_kpool_compress_ape": (pool_size, dim)})
        # The keys and gates of a sequence's unfinished pool wait here.
        self.unfinished_pool = builder.state(name, 2 * pool_size * dim)
        self.cache = builder.pooled_cache(name, dim, pool_size)
        self._journal = builder.register(Journal(name, self._pool_keys, (dim, dim)))
        self._group = builder.sharding.context
        if self._group.size > 1:
            width = 2 * shape.index_top_k // pool_size  # a score and an index for each pool
            self._candidates = builder.scratch("candidates", width)
            self._all_candidates = builder.scratch("all candidates", self._group.size * width)

    def __call__(
        self, ops: Ops, x: Array, q_latent: Array, batch: ForwardBatch, *, out: Selection
    ) -> None:
        dim = self._head_dim
        rows = len(x)
        keys, gates, head_weights = split_columns(self.in_proj(ops, x), dim, dim)
        self.key_norm(ops, keys, out=keys)
        self._journal(ops, batch, keys, gates)
        queries = self.query_proj(ops, q_latent)
        pages = batch.for_cache(self.cache).local()
        candidates = self._candidates.rows(rows) if self._group.size > 1 else None
        ops.select_tokens(out, queries, head_weights, self.cache.value, pages, candidates)
        if candidates is not None:
            all_candidates = self._group.all_gather(self._all_candidates.rows(rows), candidates)
            ops.narrow_selection(out, all_candidates, self._pool_size, self._group.rank)

    def _pool_keys(self, ops: Ops, batch: ForwardBatch, keys: Array, gates: Array) -> None:
        ops.pool_keys(
            self.cache.value,
            keys,
            gates,
            biases=self.pool_biases.value,
            tails=self.unfinished_pool.value,
            batch=batch.for_cache(self.cache).local(),
        )


class SparseAttention:
    """MLA without positions (NoPE), over the pools that an indexer chooses."""

    def __init__(
        self,
        builder: ManifestBuilder,
        name: str,
        shape: SparseShape,
        *,
        norm_eps: float,
        bias: bool,
        has_indexer: bool,  # if not, the layer reads what the last indexer selected
    ) -> None:
        latent_shape = LatentShape(
            hidden_size=shape.hidden_size,
            num_heads=shape.num_heads,
            q_lora_rank=shape.q_lora_rank,
            kv_lora_rank=shape.kv_lora_rank,
            key_dim=shape.key_dim,
            value_dim=shape.value_dim,
        )
        self._softmax_scale = shape.key_dim**-0.5
        self.projection = LatentProjection(
            builder, name, latent_shape, norm_eps=norm_eps, bias=bias
        )
        self.indexer = Indexer(builder, f"{name}.indexer", shape) if has_indexer else None
        self.cache = builder.latent_cache(name, shape.kv_lora_rank)
        most_selected = shape.index_top_k + shape.index_pool_size - 1
        self._selected = builder.scratch("selected", most_selected, "int32")
        self._last_selected = builder.scratch("last selected", 1, "int32")

    def __call__(
        self, ops: Ops, x: Array, batch: ForwardBatch, *, add_to: Array, scale: float = 1.0
    ) -> None:
        rows = len(x)
        cache = self.cache.value
        pages = batch.for_cache(self.cache)
        q_latent, kv_latent, _ = self.projection.compress(ops, x)
        ops.write_rows(cache, kv_latent, pages.slot_mapping)
        selection = Selection(self._selected.rows(rows), self._last_selected.rows(rows))
        if self.indexer:
            self.indexer(ops, x, q_latent, batch, out=selection)

        def attend(out: Array, q: Array, log_sums: Array | None) -> None:
            ops.sparse_attention(
                out, q, cache, selection, pages, scale=self._softmax_scale, log_sums=log_sums
            )

        queries, _ = self.projection.queries(ops, q_latent)
        self.projection.attend_and_expand(ops, attend, queries, add_to=add_to, scale=scale)
