"""Linear attention by the gated delta rule: Gated DeltaNet, and Kimi Delta Attention (KDA)."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from stoker.layers.interface import ForwardBatch
from stoker.layers.linear import (
    Linear,
    RowParallelLinear,
    Span,
    sharded_rows,
    sharded_spans,
    spans_by_field,
    split_columns,
)
from stoker.layers.mixers.journal import Journal
from stoker.layers.norm import RmsNorm
from stoker.manifest.builder import ManifestBuilder
from stoker.ops.interface import Activation, Array, Decay, Ops, delta_state_floats
from stoker.parallel.sharding import Sharding

Projections = tuple[dict[str, int], list[Span]]  # the modules and the spans of a `Linear`


class DeltaShape(NamedTuple):
    hidden_size: int
    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_kernel_size: int

    @property
    def value_width(self) -> int:
        return self.num_value_heads * self.value_dim

    @property
    def qkv_widths(self) -> list[int]:
        key_width = self.num_key_heads * self.key_dim
        return [key_width, key_width, self.value_width]

    @property
    def qkv_width(self) -> int:
        return sum(self.qkv_widths)

    def on_this_rank(self, sharding: Sharding) -> "DeltaShape":
        num_key_heads = len(sharding.share(self.num_key_heads, "recurrent key heads"))
        num_value_heads = num_key_heads * self.num_value_heads // self.num_key_heads
        return self._replace(num_key_heads=num_key_heads, num_value_heads=num_value_heads)


class DeltaRule:
    """The short convolution and the recurrence, with their states. Both mixers are built on it."""

    def __init__(
        self,
        builder: ManifestBuilder,
        name: str,
        shape: DeltaShape,
        *,
        decays_per_head: int,
        decay_floor: float,  # as in `Decay`
    ) -> None:
        sharding = builder.sharding
        own = shape.on_this_rank(sharding)
        self._key_dim = shape.key_dim
        self._decay_floor = decay_floor

        convolutions = [f"{name}.q_conv1d", f"{name}.k_conv1d", f"{name}.v_conv1d"]
        if not builder.checkpoint.holds(convolutions[0]):
            convolutions = [f"{name}.conv1d"]
        conv_shape = shape.qkv_width // len(convolutions), 1, shape.conv_kernel_size
        self.conv_weight = builder.tensor(
            {f"{module}.weight": conv_shape for module in convolutions},
            rows=sharded_rows(sharding, shape.qkv_widths),
            transform="transpose",
        )
        self.decay_rates = builder.tensor(
            {f"{name}.A_log": (shape.num_value_heads,)},
            rows=sharded_rows(sharding, [shape.num_value_heads]),
            transform="exp",
        )
        num_decays = decays_per_head * shape.num_value_heads
        self.decay_biases = builder.tensor(
            {f"{name}.dt_bias": (num_decays,)}, rows=sharded_rows(sharding, [num_decays])
        )

        self.conv_state = builder.state(f"{name}.conv", shape.conv_kernel_size * own.qkv_width)
        num_floats = delta_state_floats(own.num_value_heads, shape.key_dim, shape.value_dim)
        self.state = builder.state(f"{name}.recurrence", num_floats)
        widths = own.qkv_width, decays_per_head * own.num_value_heads, own.num_value_heads
        self._journal = builder.register(Journal(name, self._advance, widths))
        self._result = builder.scratch("attention", own.value_width)

    def __call__(
        self, ops: Ops, qkv: Array, decays: Array, betas: Array, batch: ForwardBatch
    ) -> Array:
        """`decays` and `betas` are logits. A beta is the strength with which a token writes."""
        self._journal(ops, batch, qkv, decays, betas)
        return self._result.rows(len(qkv))

    def _advance(
        self, ops: Ops, batch: ForwardBatch, qkv: Array, decays: Array, betas: Array
    ) -> None:
        ops.convolve(qkv, self.conv_weight.value, self.conv_state.value, batch.sequences)
        ops.delta_rule(
            self._result.rows(len(qkv)),
            qkv,
            decays,
            betas,
            decay=Decay(self.decay_rates.value, self.decay_biases.value, self._decay_floor),
            key_dim=self._key_dim,
            states=self.state.value,
            batch=batch.sequences,
        )


class GatedDeltaNet:
    """The delta rule with one decay for each head."""

    def __init__(
        self,
        builder: ManifestBuilder,
        name: str,
        shape: DeltaShape,
        *,
        norm_eps: float,
        gate_activation: Activation,
    ) -> None:
        own = shape.on_this_rank(builder.sharding)
        self._gate_activation = gate_activation
        self._widths = own.qkv_width, own.value_width, own.num_value_heads
        if builder.checkpoint.holds(f"{name}.in_proj_qkv"):
            modules, spans = self._separate_projections(builder.sharding, name, shape)
        else:
            modules, spans = self._interleaved_projections(builder.sharding, name, shape)
        self.in_proj = Linear(builder, modules, shape.hidden_size, spans=spans, scratch="qkv")
        self.delta_rule = DeltaRule(builder, name, shape, decays_per_head=1, decay_floor=0.0)
        self.norm = RmsNorm(builder, f"{name}.norm", shape.value_dim, norm_eps)
        self.out_proj = RowParallelLinear(
            builder, f"{name}.out_proj", inputs=shape.value_width, outputs=shape.hidden_size
        )

    def __call__(
        self, ops: Ops, x: Array, batch: ForwardBatch, *, add_to: Array, scale: float = 1.0
    ) -> None:
        qkv, gate, betas, decays = split_columns(self.in_proj(ops, x), *self._widths)
        y = self.delta_rule(ops, qkv, decays, betas, batch)
        self.norm.and_gate(ops, y, self._gate_activation, gate)
        self.out_proj(ops, y, add_to=add_to, scale=scale)

    @staticmethod
    def _separate_projections(sharding: Sharding, name: str, shape: DeltaShape) -> Projections:
        widths = {
            f"{name}.in_proj_qkv": shape.qkv_widths,
            f"{name}.in_proj_z": [shape.value_width],
            f"{name}.in_proj_b": [shape.num_value_heads],
            f"{name}.in_proj_a": [shape.num_value_heads],
        }
        return _shard_projections(sharding, widths)

    @staticmethod
    def _interleaved_projections(sharding: Sharding, name: str, shape: DeltaShape) -> Projections:
        """In this form, all the rows that belong to one key head are stored together."""
        qkvz = f"{name}.in_proj_qkvz"
        ba = f"{name}.in_proj_ba"
        modules = {qkvz: shape.qkv_width + shape.value_width, ba: 2 * shape.num_value_heads}
        key_heads = sharding.share(shape.num_key_heads)
        heads_per_key = shape.num_value_heads // shape.num_key_heads
        values_per_key = heads_per_key * shape.value_dim
        qkvz_widths = [shape.key_dim, shape.key_dim, values_per_key, values_per_key]
        fields = spans_by_field(qkvz, key_heads, qkvz_widths)
        fields += spans_by_field(ba, key_heads, [heads_per_key, heads_per_key])
        return modules, list(chain.from_iterable(fields))


class KimiDeltaAttention:
    """The delta rule with one decay for each key channel. Decays and gates are of low rank."""

    def __init__(
        self,
        builder: ManifestBuilder,
        name: str,
        shape: DeltaShape,
        *,
        norm_eps: float,
        decay_floor: float,
    ) -> None:
        sharding = builder.sharding
        own = shape.on_this_rank(sharding)
        low_rank = shape.key_dim
        self._widths = own.qkv_width, own.num_value_heads, low_rank

        if builder.checkpoint.holds(f"{name}.qkv_proj"):
            widths = {f"{name}.qkv_proj": shape.qkv_widths}
        else:
            widths = {f"{name}.{each}_proj": [shape.value_width] for each in "qkv"}
        widths[f"{name}.b_proj"] = [shape.num_value_heads]
        modules, spans = _shard_projections(sharding, widths)
        for module in (f"{name}.f_a_proj", f"{name}.g_a_proj"):  # Every rank has these whole.
            modules[module] = low_rank
            spans.append(Span(module, 0, low_rank))
        self.in_proj = Linear(builder, modules, shape.hidden_size, spans=spans, scratch="qkv")

        def widening(module: str) -> Linear:
            return Linear(
                builder,
                {module: shape.value_width},
                low_rank,
                spans=sharded_spans(sharding, module, [shape.value_width]),
                min_precision="int8",
                scratch="gates",
            )

        self.decay_proj = widening(f"{name}.f_b_proj")
        self.gate_proj = widening(f"{name}.g_b_proj")
        self.delta_rule = DeltaRule(
            builder, name, shape, decays_per_head=shape.key_dim, decay_floor=decay_floor
        )
        self.norm = RmsNorm(builder, f"{name}.o_norm", shape.value_dim, norm_eps)
        self.o_proj = RowParallelLinear(
            builder, f"{name}.o_proj", inputs=shape.value_width, outputs=shape.hidden_size
        )

    def __call__(
        self, ops: Ops, x: Array, batch: ForwardBatch, *, add_to: Array, scale: float = 1.0
    ) -> None:
        qkv, betas, decays, gate = split_columns(self.in_proj(ops, x), *self._widths)
        y = self.delta_rule(ops, qkv, self.decay_proj(ops, decays), betas, batch)
        self.norm.and_gate(ops, y, "sigmoid", self.gate_proj(ops, gate))
        self.o_proj(ops, y, add_to=add_to, scale=scale)


def _shard_projections(sharding: Sharding, fields: Mapping[str, Sequence[int]]) -> Projections:
    """Returns this rank's share of modules whose outputs are fields of the given widths."""
    modules = {module: sum(widths) for module, widths in fields.items()}
    spans: list[Span] = []
    for module, widths in fields.items():
        spans += sharded_spans(sharding, module, widths)
    return modules, spans
