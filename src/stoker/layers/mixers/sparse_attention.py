"""Sparse multi-head latent attention (MLA), and the indexer that chooses what it reads."""

from typing import NamedTuple

from stoker.layers.interface import ForwardBatch
from stoker.layers.linear import Linear, RowParallelLinear, sharded_spans, split_columns
from stoker.layers.mixers.context_parallel import ContextParallelAttention
from stoker.layers.mixers.journal import Journal
from stoker.layers.norm import LayerNorm, RmsNorm
from stoker.manifest.builder import ManifestBuilder
from stoker.manifest.records import MatrixSpec, Piece
from stoker.ops.interface import Array, Ops, Selection
from stoker.ops.layouts import MatrixShape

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
        dim, rows = self._head_dim, len(x)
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
    """MLA in its absorbed form, in which keys and values are never made.

    Each head's query is carried into the latent's space, and its result is carried back out.
    """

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
        sharding = builder.sharding
        heads = sharding.share(shape.num_heads, "attention heads")
        sharding.cached_heads(1)  # All heads read the same latent.
        q_rank, kv_rank = shape.q_lora_rank, shape.kv_lora_rank
        self._q_lora_rank = q_rank
        self._softmax_scale = shape.key_dim**-0.5

        self.down_proj = Linear(
            builder,
            {f"{name}.q_a_proj": q_rank, f"{name}.kv_a_proj_with_mqa": kv_rank},
            shape.hidden_size,
            bias=bias,
            min_precision="int8",
            scratch="latents",
        )
        self.q_norm = RmsNorm(builder, f"{name}.q_a_layernorm", q_rank, norm_eps)
        self.kv_norm = RmsNorm(builder, f"{name}.kv_a_layernorm", kv_rank, norm_eps)
        self.indexer = Indexer(builder, f"{name}.indexer", shape) if has_indexer else None
        q_module, q_outputs = f"{name}.q_b_proj", shape.num_heads * shape.key_dim
        q_spans = sharded_spans(sharding, q_module, [q_outputs])
        self.q_proj = Linear(builder, {q_module: q_outputs}, q_rank, spans=q_spans, scratch="heads")
        into_latent, out_of_latent = _absorbed_matrices(f"{name}.kv_b_proj", shape, heads)
        self.into_latent = builder.matrix(into_latent)
        self.out_of_latent = builder.matrix(out_of_latent)
        self.o_proj = RowParallelLinear(
            builder,
            f"{name}.o_proj",
            inputs=shape.num_heads * shape.value_dim,
            outputs=shape.hidden_size,
            bias=bias,
        )

        self.cache = builder.latent_cache(name, kv_rank)
        self._context_parallel = ContextParallelAttention(builder, len(heads), kv_rank)
        most_selected = shape.index_top_k + shape.index_pool_size - 1
        self._selected = builder.scratch("selected", most_selected, "int32")
        self._last_selected = builder.scratch("last selected", 1, "int32")
        self._latent_queries = builder.scratch("latent queries", len(heads) * kv_rank)
        self._latent_results = builder.scratch("latent results", len(heads) * kv_rank)
        self._values = builder.scratch("heads", len(heads) * shape.value_dim)

    def __call__(
        self, ops: Ops, x: Array, batch: ForwardBatch, *, add_to: Array, scale: float = 1.0
    ) -> None:
        rows = len(x)
        cache, pages = self.cache.value, batch.for_cache(self.cache)
        q_latent, kv_latent = split_columns(self.down_proj(ops, x), self._q_lora_rank)
        self.q_norm(ops, q_latent, out=q_latent)
        self.kv_norm(ops, kv_latent, out=kv_latent)
        ops.write_rows(cache, kv_latent, pages.slot_mapping)
        selection = Selection(self._selected.rows(rows), self._last_selected.rows(rows))
        if self.indexer:
            self.indexer(ops, x, q_latent, batch, out=selection)

        def attend(out: Array, q: Array, log_sums: Array | None) -> None:
            ops.sparse_attention(out, q, cache, selection, pages, self._softmax_scale, log_sums)

        queries, values = self._latent_queries.rows(rows), self._values.rows(rows)
        ops.linear(queries, self.q_proj(ops, q_latent), self.into_latent.value)
        attended = self._context_parallel(ops, attend, queries, out=self._latent_results.rows(rows))
        ops.linear(values, attended, self.out_of_latent.value)
        self.o_proj(ops, values, add_to=add_to, scale=scale)


def _absorbed_matrices(
    module: str, shape: SparseShape, heads: range
) -> tuple[MatrixSpec, MatrixSpec]:
    """Cuts the stored up-projection into two block-diagonal matrices, with a block for each head.

    The first is the transposed key rows, and the second is the value rows.
    """
    rows_per_head = shape.key_dim + shape.value_dim
    keys = Piece(
        name=f"{module}.weight",
        shape=(shape.num_heads * rows_per_head, shape.kv_lora_rank),
        first=0,
        rows=shape.key_dim,
        expert_stride=rows_per_head,
    )
    into_latent = MatrixSpec(
        name=f"{module}.keys",
        shape=MatrixShape(shape.kv_lora_rank, shape.key_dim, len(heads)),
        pieces=(keys._replace(transposed=True),),
        experts=heads,
        min_precision="int8",
    )
    out_of_latent = MatrixSpec(
        name=f"{module}.values",
        shape=MatrixShape(shape.value_dim, shape.kv_lora_rank, len(heads)),
        pieces=(keys._replace(first=shape.key_dim, rows=shape.value_dim),),
        experts=heads,
        min_precision="int8",
    )
    return into_latent, out_of_latent
