"""Grouped-query attention over the paged KV cache."""

from typing import Literal, NamedTuple

from stoker.layers.interface import ForwardBatch
from stoker.layers.linear import (
    Linear,
    RowParallelLinear,
    Span,
    sharded_spans,
    spans_by_field,
    split_columns,
)
from stoker.layers.mixers.context_parallel import ContextParallelAttention
from stoker.layers.norm import RmsNorm
from stoker.layers.rope import RotaryEmbedding
from stoker.manifest.builder import ManifestBuilder
from stoker.ops.interface import Array, Ops


class AttentionShape(NamedTuple):
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int


class QkNorm(NamedTuple):
    """Asks for an RMS norm of the queries and one of the keys, before they are rotated."""

    eps: float
    over: Literal["each_head", "all_heads"] = "each_head"
    one_plus_weight: bool = False


class Attention:
    """Each rank has a share of the heads."""

    def __init__(
        self,
        builder: ManifestBuilder,
        name: str,
        shape: AttentionShape,
        rope: RotaryEmbedding | None,  # None leaves the layer without positions (NoPE)
        *,
        softmax_scale: float | None = None,  # by default head_dim ** -0.5
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: QkNorm | None = None,
        output_gate: bool = False,  # each head's query is followed by a gate for its output
    ) -> None:
        head_dim = self._head_dim = shape.head_dim
        heads = builder.sharding.share(shape.num_heads, "attention heads")
        kv_heads = builder.sharding.cached_heads(shape.num_kv_heads)
        self._q_width = len(heads) * head_dim
        self._kv_width = len(kv_heads) * head_dim
        self._rope = rope
        self._softmax_scale = head_dim**-0.5 if softmax_scale is None else softmax_scale
        self._has_output_gate = output_gate

        q, k, v = f"{name}.q_proj", f"{name}.k_proj", f"{name}.v_proj"
        q_outputs, kv_outputs = shape.num_heads * head_dim, shape.num_kv_heads * head_dim
        if output_gate:
            queries, gates = spans_by_field(q, heads, [head_dim, head_dim])
        else:
            queries, gates = sharded_spans(builder.sharding, q, [q_outputs]), []
        keys = Span(k, kv_heads.start * head_dim, self._kv_width)
        values = Span(v, kv_heads.start * head_dim, self._kv_width)
        self.qkv_proj = Linear(
            builder,
            {q: 2 * q_outputs if output_gate else q_outputs, k: kv_outputs, v: kv_outputs},
            shape.hidden_size,
            spans=[*queries, keys, values, *gates],
            bias=qkv_bias,
            keep_8_bits=v,
            scratch="qkv",
        )
        self.o_proj = RowParallelLinear(
            builder, f"{name}.o_proj", inputs=q_outputs, outputs=shape.hidden_size, bias=output_bias
        )

        self._norm_eps = qk_norm.eps if qk_norm else 0.0
        self._head_norms: list[RmsNorm] = []
        self._projection_norms: list[_AllHeadsNorm] = []
        norms = {f"{name}.q_norm": shape.num_heads, f"{name}.k_norm": shape.num_kv_heads}
        if qk_norm and qk_norm.over == "each_head":
            self._head_norms = [
                RmsNorm(
                    builder, norm, head_dim, qk_norm.eps, one_plus_weight=qk_norm.one_plus_weight
                )
                for norm in norms
            ]
        elif qk_norm:
            self._projection_norms = [
                _AllHeadsNorm(builder, norm, num_heads, head_dim, qk_norm)
                for norm, num_heads in norms.items()
            ]

        self.cache = builder.kv_cache(name, len(kv_heads), head_dim)
        self._context_parallel = ContextParallelAttention(builder, len(heads), head_dim)
        self._attended = builder.scratch("attention", self._q_width)

    def __call__(
        self, ops: Ops, x: Array, batch: ForwardBatch, *, add_to: Array, scale: float = 1.0
    ) -> None:
        cache, pages = self.cache.value, batch.for_cache(self.cache)
        qk_width = self._q_width + self._kv_width
        qk, v, gate = split_columns(self.qkv_proj(ops, x), qk_width, self._kv_width)
        q, k = split_columns(qk, self._q_width)
        for norm, projection in zip(self._projection_norms, (q, k), strict=False):
            norm.normalise_in_place(ops, projection)
        ops.rotate_and_cache(
            cache,
            qk,
            v,
            pages.slot_mapping,
            head_dim=self._head_dim,
            angles=self._rope.angles(len(x)) if self._rope else None,
            norms=[norm.weight.value for norm in self._head_norms],
            eps=self._norm_eps,
        )

        def attend(out: Array, queries: Array, log_sums: Array | None) -> None:
            ops.attention(out, queries, cache, pages.local(), self._softmax_scale, log_sums)

        attended = self._context_parallel(ops, attend, q, out=self._attended.rows(len(x)))
        if self._has_output_gate:
            ops.activate(attended, "sigmoid", gate)
        self.o_proj(ops, attended, add_to=add_to, scale=scale)


class _AllHeadsNorm:
    """One RMS norm over all heads. Ranks gather the heads, and each keeps its own of the result.

    With fewer heads than ranks, each head is gathered equally often, which leaves the RMS as it is.
    """

    def __init__(
        self, builder: ManifestBuilder, name: str, num_heads: int, head_dim: int, options: QkNorm
    ) -> None:
        group = self._group = builder.sharding.tensor
        own_width = max(1, num_heads // group.size) * head_dim
        firsts = [rank * num_heads // group.size * head_dim for rank in range(group.size)]
        self._norm = RmsNorm(
            builder,
            name,
            num_heads * head_dim,
            options.eps,
            one_plus_weight=options.one_plus_weight,
            rows=[range(first, first + own_width) for first in firsts],
        )
        if group.size > 1:
            self._gathered = builder.scratch("all heads", group.size * own_width)

    def normalise_in_place(self, ops: Ops, x: Array) -> None:
        if self._group.size == 1:
            self._norm(ops, x, out=x)
            return
        gathered = self._group.all_gather(self._gathered.rows(len(x)), x)
        self._norm(ops, gathered, out=gathered)
        first = self._group.rank * x.shape[1]
        ops.copy(x, gathered[:, first : first + x.shape[1]])
