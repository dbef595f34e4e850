"""Sparse multi-head latent attention (MLA), and the indexer that chooses what it reads."""

from typing import NamedTuple

from stoker.layers.basic import LayerNorm, Linear, RmsNorm, RowParallelLinear, columns, shares
from stoker.layers.context import SharedContext
from stoker.layers.journal import Journal
from stoker.ops.interface import Array, Batch, Ops, Selection, row_bytes
from stoker.ops.layouts import MatrixShape
from stoker.weights.blueprint import Blueprint
from stoker.weights.matrices import Piece


class SparseShape(NamedTuple):
    heads: int
    query_rank: int
    rank: int  # of the cached latent
    key_dim: int
    value_dim: int
    index_heads: int
    index_dim: int
    pool: int  # tokens that are chosen together
    budget: int  # tokens chosen, beside those of the unfinished pool


class Indexer:
    """Its scores lack the model's constant factors, which change no ranking."""

    def __init__(self, plan: Blueprint, name: str, width: int, shape: SparseShape) -> None:
        self.dim = dim = shape.index_dim
        modules = {f"{name}.wk": dim, f"{name}.index_kpool_compress_gate": dim}
        modules[f"{name}.weights_proj"] = shape.index_heads
        self.input = Linear(plan, modules, width, coarsest="stored")
        queries = {f"{name}.wq_b": shape.index_heads * dim}
        self.query = Linear(plan, queries, shape.query_rank, coarsest="int8")
        self.key_norm = LayerNorm(plan, f"{name}.k_norm", dim, 1e-6)
        self.biases = plan.tensor({f"{name}.index_kpool_compress_ape": (shape.pool, dim)})
        self.tail = plan.state(2 * shape.pool * dim)
        self.cache = plan.cache(
            row_bytes(dim, plan.dtype) // shape.pool,
            lambda ops, pages: ops.row_cache(pages, dim, shape.pool),
        )
        self.pool_keys = Journal(plan, self._pool_keys, dim, dim)
        self.projected = plan.scratch("index keys", self.input.outputs)
        self.queries = plan.scratch("index queries", self.query.outputs)
        self.group, self.pool = plan.split.context, shape.pool
        if self.group.size > 1:
            self.candidates = plan.scratch("candidates", listed := 2 * shape.budget // shape.pool)
            self.all_candidates = plan.scratch("all candidates", self.group.size * listed)

    def __call__(self, ops: Ops, out: Selection, x: Array, narrow: Array, batch: Batch) -> None:
        rows, cache = x.shape[0], self.cache.value
        projected = self.input(ops, self.projected[:rows], x)
        keys, gates, weights = columns(projected, self.dim, self.dim)
        self.key_norm(ops, keys, keys)
        self.pool_keys(ops, batch, keys, gates)
        queries = self.query(ops, self.queries[:rows], narrow)
        candidates = self.candidates[:rows] if self.group.size > 1 else None
        ops.select_tokens(out, queries, weights, cache, batch, candidates)
        if candidates is not None:
            everyone = self.group.all_gather(self.all_candidates[:rows], candidates)
            ops.narrow_selection(out, everyone, self.pool, self.group.rank)

    def _pool_keys(self, ops: Ops, batch: Batch, keys: Array, gates: Array) -> None:
        cache, tail = self.cache.value, self.tail.value
        ops.pool_keys(cache, keys, gates, self.biases.value, tail, batch.local())


class SparseAttention:
    """Keys and values are never made. Each head's query is carried into the latent's space, and
    its result back out of it."""

    def __init__(
        self,
        plan: Blueprint,
        name: str,
        width: int,
        shape: SparseShape,
        eps: float,
        *,
        bias: bool,
        own_indexer: bool,  # otherwise the layer before it has left a selection
    ) -> None:
        query_rank, rank, key_dim, value_dim = shape[1:5]
        own = plan.split.share(shape.heads, "attention heads")
        plan.split.cached_heads(1)  # all heads read the same latent
        heads = len(own)
        self.query_rank, self.scale = query_rank, key_dim**-0.5
        modules = {f"{name}.q_a_proj": query_rank, f"{name}.kv_a_proj_with_mqa": rank}
        self.input = Linear(plan, modules, width, bias=bias, coarsest="int8")
        self.query_norm = RmsNorm(plan, f"{name}.q_a_layernorm", query_rank, eps)
        self.latent_norm = RmsNorm(plan, f"{name}.kv_a_layernorm", rank, eps)
        self.indexer = Indexer(plan, f"{name}.indexer", width, shape) if own_indexer else None
        query, width_of_all = f"{name}.q_b_proj", shape.heads * key_dim
        spans = shares(plan, query, width_of_all)
        self.query = Linear(plan, {query: width_of_all}, query_rank, spans=spans)
        stored = f"{name}.kv_b_proj.weight", (shape.heads * (key_dim + value_dim), rank)
        tops = [head * (key_dim + value_dim) for head in own]
        self.into_latent = plan.matrix(
            MatrixShape(rank, key_dim, heads),
            [[Piece(*stored, top, key_dim, transposed=True)] for top in tops],
            "int8",
        )
        self.out_of_latent = plan.matrix(
            MatrixShape(value_dim, rank, heads),
            [[Piece(*stored, top + key_dim, value_dim)] for top in tops],
            "int8",
        )
        self.output = RowParallelLinear(
            plan, f"{name}.o_proj", width, shape.heads * value_dim, bias=bias
        )
        self.context = SharedContext(plan, heads, rank)
        self.cache = plan.cache(
            row_bytes(rank, plan.dtype, plan.fp8_cache),
            lambda ops, pages: ops.row_cache(pages, rank, fp8=plan.fp8_cache),
        )
        self.positions = plan.scratch("selected", shape.budget + shape.pool - 1, "int32")
        self.lasts = plan.scratch("last selected", 1, "int32")
        self.projected = plan.scratch("latents", self.input.outputs)
        self.queries = plan.scratch("heads", heads * key_dim)
        self.carried = plan.scratch("latent queries", heads * rank)
        self.mixed = plan.scratch("latent results", heads * rank)
        self.values = plan.scratch("heads", heads * value_dim)

    def add_to(self, ops: Ops, residual: Array, x: Array, batch: Batch) -> None:
        rows, cache = x.shape[0], self.cache.value
        narrow, latent = columns(self.input(ops, self.projected[:rows], x), self.query_rank)
        self.query_norm(ops, narrow, narrow)
        ops.write_rows(cache, self.latent_norm(ops, latent, latent), batch.slot_mapping)
        selection = Selection(self.positions[:rows], self.lasts[:rows])
        if self.indexer:
            self.indexer(ops, selection, x, narrow, batch.local())
        carried, mixed, values = self.carried[:rows], self.mixed[:rows], self.values[:rows]
        ops.linear(carried, self.query(ops, self.queries[:rows], narrow), self.into_latent.value)

        def attend(out: Array, queries: Array, log_sums: Array) -> None:
            ops.sparse_attention(out, queries, cache, selection, batch, self.scale, log_sums)

        self.context(ops, mixed, carried, attend)
        ops.linear(values, mixed, self.out_of_latent.value)
        self.output.add_to(ops, residual, values)
