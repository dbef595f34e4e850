"""Grouped-query attention over the paged KV cache."""

import re
from collections.abc import Callable
from itertools import accumulate
from typing import Literal, NamedTuple

from stoker.layers.interface import ForwardBatch
from stoker.layers.linear import Linear, RowParallelLinear, Span, spans_by_field, split_columns
from stoker.layers.mixers.cache_scales import CacheScales, find_cache_scales
from stoker.layers.mixers.context_parallel import ContextParallelAttention
from stoker.layers.norm import RmsNorm, WeightlessRmsNorm
from stoker.layers.rope import ROTARY_POSITIONS, RotaryEmbedding
from stoker.manifest.builder import ManifestBuilder
from stoker.manifest.handles import Handle
from stoker.manifest.records import CacheSpec, TensorSpec
from stoker.ops.interface import Activation, Array, AttentionOptions, Ops, Selection

# The row input that lets a row see later tokens of its own chunk. It holds the last position that
# the row sees. A position at or before the row's own, such as the default of 0, leaves it causal.
LOOK_AHEAD = "look_ahead"

# From a layer's input, this chooses the tokens that each row attends to.
Indexer = Callable[[Ops, Array, ForwardBatch], Selection]


class AttentionShape(NamedTuple):
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    value_dim: int | None = None  # of a value head; by default `head_dim`


class QkNorm(NamedTuple):
    """Asks for an RMS norm of the queries and one of the keys, before they are rotated."""

    eps: float
    over: Literal["each_head", "all_heads"] = "each_head"
    one_plus_weight: bool = False
    weightless: bool = False  # the checkpoint stores no weights; this is only for "each_head"
    modules: tuple[str, str] = ("q_norm", "k_norm")


class Values(NamedTuple):
    """Says how the values differ from a plain projection."""

    from_keys: bool = False  # there is no v_proj: they are the keys, before their norm and RoPE
    norm_eps: float | None = None  # asks for a weightless RMS norm of each head
    scale: float = 1.0


class GateProjection(NamedTuple):
    """Asks for a projection of the layer's input, whose activation multiplies the heads' output."""

    module: str  # within the layer, such as "g_proj"
    activation: Activation = "sigmoid"
    per_head: bool = False  # it has one output for each head, and not one for each column


class QueryScaling(NamedTuple):
    """Multiplies a query by 1 + beta * ln(1 + position // period), as Llama 4 does."""

    beta: float
    period: int


PLAIN_VALUES = Values()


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
        values: Values = PLAIN_VALUES,
        query_scaling: QueryScaling | None = None,
        window: int | None = None,  # a row sees its own token and the window - 1 before it
        look_ahead: bool = False,  # the layer follows the `LOOK_AHEAD` row input
        sinks: str = "",  # the tensor within the layer that has one more softmax logit per head
        soft_cap: float | None = None,  # a scaled score x becomes soft_cap * tanh(x / soft_cap)
        output_gate: bool = False,  # in q_proj, each head's query is followed by its output's gate
        gate_projection: GateProjection | None = None,
        # An earlier layer's `cache`, which this one reads in place of keys and values of its own.
        # The two must have the same window, and be in one pipeline stage.
        shared_cache: Handle[CacheSpec] | None = None,
        indexer: Indexer | None = None,  # it cannot go with a window, look-ahead, sinks or a cap
    ) -> None:
        head_dim = self._head_dim = shape.head_dim
        value_dim = shape.value_dim or head_dim
        heads = builder.sharding.share(shape.num_heads, "attention heads")
        kv_heads = builder.sharding.cached_heads(shape.num_kv_heads)
        self._rope = rope
        self._softmax_scale = head_dim**-0.5 if softmax_scale is None else softmax_scale
        self._writes_cache = shared_cache is None

        # The fused projection gives queries, keys, values and gates, of which only the first are
        # always there.
        self._q_width = len(heads) * head_dim
        self._k_width = len(kv_heads) * head_dim if self._writes_cache else 0
        self._v_width = len(kv_heads) * value_dim if self._k_width and not values.from_keys else 0
        self._has_output_gate = output_gate
        self.qkv_proj = self._declare_qkv(builder, name, shape, heads, kv_heads, bias=qkv_bias)
        self.o_proj = RowParallelLinear(
            builder,
            f"{name}.o_proj",
            inputs=shape.num_heads * value_dim,
            outputs=shape.hidden_size,
            bias=output_bias,
        )
        self._gate = None
        if gate_projection:
            self._gate = _ProjectedGate(builder, name, shape, heads, gate_projection)

        self._norm_eps = qk_norm.eps if qk_norm else 0.0
        self._head_norms: list[RmsNorm | WeightlessRmsNorm] = []
        self._projection_norms: list[_AllHeadsNorm] = []
        if qk_norm:
            self._declare_qk_norms(builder, name, shape, qk_norm)
        self._query_scaling = query_scaling
        if query_scaling:
            builder.row_input(ROTARY_POSITIONS)

        # The output is linear in the values, so o_proj applies their scale at no cost.
        assert values.scale == 1 or not output_bias, "the scale would reach the bias too"
        self._value_scale = values.scale
        self._value_norm = None
        if values.norm_eps is not None:
            self._value_norm = WeightlessRmsNorm(builder, value_dim, values.norm_eps)
        self._copied_keys = None
        if values.from_keys and self._writes_cache:
            self._copied_keys = builder.scratch("values", self._k_width)

        if shared_cache:
            # Some checkpoints keep the weights that such a layer never uses.
            builder.skip(rf"{re.escape(name)}\.(k_proj|v_proj|k_norm)\..*")
        self.cache: Handle[CacheSpec] = shared_cache or builder.kv_cache(
            name,
            len(kv_heads),
            head_dim,
            window=window or 0,
            value_dim=value_dim,
            # The queries, keys and values then come from rounded activations already.
            may_round=self.qkv_proj.matrix.spec.storage.has_integer_products,
        )
        self._cache_scales = None
        if scale_names := find_cache_scales(builder, self.cache.spec, shape.num_kv_heads):
            self._cache_scales = CacheScales(
                builder,
                self.cache.spec,
                scale_names,
                kv_head_of_query=[head * shape.num_kv_heads // shape.num_heads for head in heads],
                written_heads=kv_heads if self._writes_cache else range(0),
            )

        context = builder.sharding.context
        self._options = AttentionOptions(
            window=window, soft_cap=soft_cap, rank=context.rank, num_ranks=context.size
        )
        assert not indexer or not (window or look_ahead or sinks or soft_cap)
        self._indexer = indexer
        self._looks_ahead = look_ahead
        if look_ahead:
            builder.row_input(LOOK_AHEAD)
        self._sinks = _declare_sinks(builder, f"{name}.{sinks}", shape, heads) if sinks else None
        self._context_parallel = ContextParallelAttention(builder, len(heads), head_dim, value_dim)
        self._attended = builder.scratch("attention", len(heads) * value_dim)

    def __call__(
        self, ops: Ops, x: Array, batch: ForwardBatch, *, add_to: Array, scale: float = 1.0
    ) -> None:
        cache = self.cache.value
        pages = batch.for_cache(self.cache)
        qk_width = self._q_width + self._k_width
        qk, v, gate = split_columns(self.qkv_proj(ops, x), qk_width, self._v_width)
        q, k = split_columns(qk, self._q_width)
        if self._writes_cache:
            v = self._finish_values(ops, k, v)
        for norm, projection in zip(self._projection_norms, (q, k), strict=False):
            norm.normalise_in_place(ops, projection)
        angles = self._rope.angles(len(x)) if self._rope else None
        head_norms = self._head_norms
        if self._cache_scales:  # A norm that came later would undo the scales.
            for head_norm, projection in zip(head_norms, (q, k), strict=False):
                head_norm(ops, projection, out=projection)
            head_norms = []
            self._cache_scales.scale_inputs(ops, qk, v)
        if self._writes_cache:
            ops.rotate_and_cache(
                cache,
                qk,
                v,
                pages.slot_mapping,
                head_dim=self._head_dim,
                angles=angles,
                norms=[norm.weight.value for norm in head_norms],
                eps=self._norm_eps,
            )
        else:
            for head_norm in head_norms:
                head_norm(ops, q, out=q)
            if angles is not None:
                ops.rope(q, angles, self._head_dim)
        if self._query_scaling:
            beta, period = self._query_scaling
            ops.scale_by_position(q, batch.inputs[ROTARY_POSITIONS], beta, period)

        options = self._options._replace(
            look_ahead=batch.inputs[LOOK_AHEAD] if self._looks_ahead else None,
            sinks=self._sinks.value if self._sinks else None,
        )

        selection = self._indexer(ops, x, batch) if self._indexer else None

        def attend(out: Array, queries: Array, log_sums: Array | None) -> None:
            factor = self._softmax_scale
            if selection is None:
                ops.attention(
                    out, queries, cache, pages, factor, log_sums=log_sums, options=options
                )
            else:
                ops.indexed_attention(
                    out, queries, cache, selection, pages, factor, log_sums=log_sums
                )

        attended = self._context_parallel(ops, attend, q, out=self._attended.rows(len(x)))
        if self._cache_scales:
            self._cache_scales.scale_result(ops, attended)
        if self._has_output_gate:
            ops.activate(attended, "sigmoid", gate)
        if self._gate:
            self._gate.multiply_in_place(ops, attended, x)
        self.o_proj(ops, attended, add_to=add_to, scale=scale * self._value_scale)

    def _finish_values(self, ops: Ops, k: Array, v: Array) -> Array:
        """Returns the values to cache, given the projections of the keys and of the values."""
        projected = v
        if self._copied_keys:
            projected = k
            v = self._copied_keys.rows(len(k))
        if self._value_norm:
            self._value_norm(ops, projected, out=v)
        elif self._copied_keys:
            ops.copy(v, projected)
        return v

    def _declare_qkv(
        self,
        builder: ManifestBuilder,
        name: str,
        shape: AttentionShape,
        heads: range,
        kv_heads: range,
        *,
        bias: bool,
    ) -> Linear:
        """Finds the projections, which are stored as one module each or all as one."""
        head_dim = shape.head_dim
        value_dim = shape.value_dim or head_dim
        q, k, v = f"{name}.q_proj", f"{name}.k_proj", f"{name}.v_proj"
        if self._has_output_gate:
            modules = {q: shape.num_heads * (head_dim + value_dim)}
            spans, gates = spans_by_field(q, heads, [head_dim, value_dim])
        else:
            modules = {q: shape.num_heads * head_dim}
            spans = [Span(q, heads.start * head_dim, self._q_width)]
            gates = []
        if self._k_width:
            modules[k] = shape.num_kv_heads * head_dim
            spans.append(Span(k, kv_heads.start * head_dim, self._k_width))
        value_index = len(spans)
        if self._v_width:
            modules[v] = shape.num_kv_heads * value_dim
            spans.append(Span(v, kv_heads.start * value_dim, self._v_width))
        spans += gates

        fused = f"{name}.qkv_proj"
        if builder.checkpoint.holds(fused):
            offsets = dict(zip(modules, accumulate(modules.values(), initial=0), strict=False))
            spans = [Span(fused, offsets[module] + first, count) for module, first, count in spans]
            modules = {fused: sum(modules.values())}
        return Linear(
            builder,
            modules,
            shape.hidden_size,
            spans=spans,
            bias=bias,
            keep_6_bits=spans[value_index] if self._v_width else "",
            scratch="qkv",
        )

    def _declare_qk_norms(
        self, builder: ManifestBuilder, name: str, shape: AttentionShape, options: QkNorm
    ) -> None:
        q_norm, k_norm = options.modules
        norms = {f"{name}.{q_norm}": shape.num_heads}
        if self._writes_cache:
            norms[f"{name}.{k_norm}"] = shape.num_kv_heads
        head_dim = shape.head_dim
        eps = options.eps
        for module, num_heads in norms.items():
            if options.over == "all_heads":
                norm = _AllHeadsNorm(builder, module, num_heads, head_dim, options)
                self._projection_norms.append(norm)
            elif options.weightless:
                self._head_norms.append(WeightlessRmsNorm(builder, head_dim, eps))
            else:
                self._head_norms.append(
                    RmsNorm(builder, module, head_dim, eps, one_plus_weight=options.one_plus_weight)
                )


def _declare_sinks(
    builder: ManifestBuilder, name: str, shape: AttentionShape, heads: range
) -> Handle[TensorSpec] | None:
    """A sink must count once, so under context parallelism only a group's first rank has any.

    That rank answers the queries of the whole group, whose heads follow its own.
    """
    context = builder.sharding.context
    first = heads.start - context.rank * len(heads)
    rows = range(first, first + context.size * len(heads))
    with builder.held_here(context.rank == 0):
        sinks = builder.tensor({name: (shape.num_heads,)}, rows=[rows])
    return sinks if context.rank == 0 else None


class _ProjectedGate:
    """It is no part of the fused projection, since it has no bias and often another format."""

    def __init__(
        self,
        builder: ManifestBuilder,
        name: str,
        shape: AttentionShape,
        heads: range,
        options: GateProjection,
    ) -> None:
        module = f"{name}.{options.module}"
        head_width = 1 if options.per_head else shape.value_dim or shape.head_dim
        self._activation = options.activation
        self._linear = Linear(
            builder,
            {module: shape.num_heads * head_width},
            shape.hidden_size,
            spans=[Span(module, heads.start * head_width, len(heads) * head_width)],
            min_precision="int8" if options.per_head else "int4",
            scratch="attention gate",
        )

    def multiply_in_place(self, ops: Ops, attended: Array, x: Array) -> None:
        ops.activate(attended, self._activation, self._linear(ops, x))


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
