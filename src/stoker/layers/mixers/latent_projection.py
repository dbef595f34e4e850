"""The projections of multi-head latent attention (MLA), which all its kinds share."""

from typing import NamedTuple

from msgspec.structs import replace

from stoker.layers.adapters import absorbed_adapters
from stoker.layers.linear import (
    Linear,
    RowParallelLinear,
    Span,
    sharded_spans,
    spans_by_field,
    split_columns,
)
from stoker.layers.mixers.context_parallel import Attend, ContextParallelAttention
from stoker.layers.norm import RmsNorm
from stoker.manifest.builder import ManifestBuilder
from stoker.manifest.handles import Handle
from stoker.manifest.records import MatrixSpec, Piece
from stoker.ops.interface import Array, Ops
from stoker.ops.layouts import MatrixShape


class LatentShape(NamedTuple):
    hidden_size: int
    num_heads: int
    q_lora_rank: int  # 0 if the queries come straight from the hidden states
    kv_lora_rank: int  # the width of the cached latent
    key_dim: int  # of the part of a query or a key that is not rotated
    value_dim: int
    rotary_dim: int = 0  # of the part that is; all heads share one such key


class Compressed(NamedTuple):
    """What MLA keeps of the hidden states."""

    q_latent: Array  # [rows, q_lora_rank], or the hidden states themselves if that is 0
    kv_latent: Array  # [rows, kv_lora_rank]
    rotary_keys: Array  # [rows, rotary_dim], which are not rotated yet


class LatentProjection:
    """MLA in its absorbed form, in which keys and values are never made.

    Each head's query is carried into the latent's space, and its result is carried back out. Each
    rank has a share of the heads, and the whole latent.
    """

    def __init__(
        self,
        builder: ManifestBuilder,
        name: str,
        shape: LatentShape,
        *,
        norm_eps: float,
        bias: bool,  # on the projections from and to the hidden states
    ) -> None:
        heads = builder.sharding.share(shape.num_heads, "attention heads")
        builder.sharding.cached_heads(1)  # All heads read the same latent.
        self.num_heads = len(heads)  # of this rank
        self._shape = shape
        q_rank = shape.q_lora_rank
        kv_rank = shape.kv_lora_rank

        modules = {f"{name}.q_a_proj": q_rank} if q_rank else {}
        modules[f"{name}.kv_a_proj_with_mqa"] = kv_rank + shape.rotary_dim
        self.down_proj = Linear(
            builder, modules, shape.hidden_size, bias=bias, min_precision="int8", scratch="latents"
        )
        self.q_norm = None
        if q_rank:
            self.q_norm = RmsNorm(builder, f"{name}.q_a_layernorm", q_rank, norm_eps)
        self.kv_norm = RmsNorm(builder, f"{name}.kv_a_layernorm", kv_rank, norm_eps)
        q_module = f"{name}.q_b_proj" if q_rank else f"{name}.q_proj"
        self.q_proj = Linear(
            builder,
            {q_module: shape.num_heads * (shape.key_dim + shape.rotary_dim)},
            q_rank or shape.hidden_size,
            spans=_query_spans(builder, q_module, shape, heads),
            scratch="heads",
        )
        up_module = f"{name}.kv_b_proj"
        into_latent, out_of_latent = _absorbed_matrices(up_module, shape, heads)
        self.into_latent = _declare_absorbed(builder, into_latent, f"{name}.k_b_proj", shape)
        self.out_of_latent = _declare_absorbed(builder, out_of_latent, f"{name}.v_b_proj", shape)
        self._key_adapters = absorbed_adapters(builder, into_latent, up_module)
        self._value_adapters = absorbed_adapters(builder, out_of_latent, up_module)
        self.o_proj = RowParallelLinear(
            builder,
            f"{name}.o_proj",
            inputs=shape.num_heads * shape.value_dim,
            outputs=shape.hidden_size,
            bias=bias,
        )

        self._context_parallel = ContextParallelAttention(builder, len(heads), kv_rank)
        self._latent_queries = builder.scratch("latent queries", len(heads) * kv_rank)
        self._latent_results = builder.scratch("latent results", len(heads) * kv_rank)
        self._values = builder.scratch("heads", len(heads) * shape.value_dim)

    def compress(self, ops: Ops, x: Array) -> Compressed:
        """Projects the hidden states down, and normalises the two latents."""
        ranks = self._shape.q_lora_rank, self._shape.kv_lora_rank
        q_latent, kv_latent, rotary_keys = split_columns(self.down_proj(ops, x), *ranks)
        q_latent = self.q_norm(ops, q_latent, out=q_latent) if self.q_norm else x
        self.kv_norm(ops, kv_latent, out=kv_latent)
        return Compressed(q_latent, kv_latent, rotary_keys)

    def queries(self, ops: Ops, q_latent: Array) -> tuple[Array, Array]:
        """Returns each head's query in the latent's space, and its rotary part, not yet rotated."""
        plain_width = self.num_heads * self._shape.key_dim
        plain, rotary = split_columns(self.q_proj(ops, q_latent), plain_width)
        absorbed = self._latent_queries.rows(len(q_latent))
        adapters = self._key_adapters.for_rows(len(plain))
        ops.linear(absorbed, plain, self.into_latent.value, adapters=adapters)
        return absorbed, rotary

    def attend_and_expand(
        self, ops: Ops, attend: Attend, queries: Array, *, add_to: Array, scale: float
    ) -> None:
        """Runs `attend` on each rank's part of the context, and projects the results back out."""
        rows = len(queries)
        attended = self._context_parallel(ops, attend, queries, out=self._latent_results.rows(rows))
        values = self._values.rows(rows)
        adapters = self._value_adapters.for_rows(rows)
        ops.linear(values, attended, self.out_of_latent.value, adapters=adapters)
        self.o_proj(ops, values, add_to=add_to, scale=scale)


def _query_spans(
    builder: ManifestBuilder, module: str, shape: LatentShape, heads: range
) -> list[Span]:
    """Returns the rows of these heads' plain parts, and then those of their rotary parts."""
    if not shape.rotary_dim:
        return sharded_spans(builder.sharding, module, [shape.num_heads * shape.key_dim])
    plain, rotary = spans_by_field(module, heads, [shape.key_dim, shape.rotary_dim])
    return [*plain, *rotary]


def _absorbed_matrices(
    module: str, shape: LatentShape, heads: range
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


def _declare_absorbed(
    builder: ManifestBuilder, matrix: MatrixSpec, module: str, shape: LatentShape
) -> Handle[MatrixSpec]:
    """Takes the matrix from `module` if the checkpoint has cut it out already, as GGUF does.

    That weight is [heads, outputs, inputs], so it stays packed if it is quantised.
    """
    if builder.checkpoint.holds(module):
        outputs = matrix.shape.outputs
        stack = shape.num_heads, outputs, matrix.shape.inputs
        piece = Piece(f"{module}.weight", stack, first=0, rows=outputs, expert_stride=outputs)
        matrix = replace(matrix, pieces=(piece,))
    return builder.matrix(matrix)
