"""Linear attention by the gated delta rule: Qwen's Gated DeltaNet and GLM's KDA."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from stoker.layers.basic import Linear, RmsNorm, RowParallelLinear, Span, columns, per_head, shares
from stoker.layers.journal import Journal
from stoker.ops.interface import Activation, Array, Batch, Decay, Ops, delta_state_floats
from stoker.weights.blueprint import Blueprint, Values


class DeltaShape(NamedTuple):
    key_heads: int
    heads: int  # of values
    key_dim: int
    value_dim: int
    taps: int

    @property
    def values(self) -> int:
        return self.heads * self.value_dim

    @property
    def fields(self) -> tuple[int, int, int]:
        """The widths of the queries, keys and values."""
        return self.key_heads * self.key_dim, self.key_heads * self.key_dim, self.values

    @property
    def channels(self) -> int:
        return sum(self.fields)

    def own(self, plan: Blueprint) -> "DeltaShape":
        """This rank's."""
        key_heads = len(plan.split.share(self.key_heads, "recurrent key heads"))
        return self._replace(key_heads=key_heads, heads=key_heads * self.heads // self.key_heads)


class DeltaRule:
    """What the two share: the convolution and the recurrence, with their states."""

    def __init__(
        self, plan: Blueprint, name: str, shape: DeltaShape, decays: int, floor: float
    ) -> None:
        self.key_dim, self.floor = shape.key_dim, floor
        convolutions = [f"{name}.{each}_conv1d" for each in "qkv"]
        if not plan.holds(convolutions[0]):
            convolutions = [f"{name}.conv1d"]
        channels = shape.channels // len(convolutions)
        stored = {f"{each}.weight": (channels, 1, shape.taps) for each in convolutions}
        own = shape.own(plan)

        def share(values: Values, *widths: int) -> Values:
            spans = shares(plan, name, *widths or [len(values)])
            return np.concatenate([values[top : top + rows] for _, top, rows in spans])

        self.taps = plan.tensor({**stored}, lambda taps: share(taps[:, 0], *shape.fields).T)
        self.rates = plan.tensor({f"{name}.A_log": (shape.heads,)}, lambda x: np.exp(share(x)))
        self.biases = plan.tensor({f"{name}.dt_bias": (decays,)}, share)
        self.history = plan.state(shape.taps * own.channels)
        self.state = plan.state(delta_state_floats(own.heads, shape.key_dim, shape.value_dim))
        self.mixed = plan.scratch("attention", own.values)
        own_decays = decays * own.heads // shape.heads
        self.advance = Journal(plan, self._advance, own.channels, own_decays, own.heads)

    def __call__(
        self, ops: Ops, qkv: Array, decays: Array, strengths: Array, batch: Batch
    ) -> Array:
        self.advance(ops, batch, qkv, decays, strengths)
        return self.mixed[: qkv.shape[0]]

    def _advance(self, ops: Ops, batch: Batch, qkv: Array, decays: Array, strengths: Array) -> None:
        out = self.mixed[: qkv.shape[0]]
        decay = Decay(self.rates.value, self.biases.value, self.floor)
        ops.convolve(qkv, self.taps.value, self.history.value, batch)
        ops.delta_rule(out, qkv, decays, strengths, decay, self.key_dim, self.state.value, batch)


class GatedDeltaNet:
    """One decay per head."""

    def __init__(
        self,
        plan: Blueprint,
        name: str,
        width: int,
        shape: DeltaShape,
        eps: float,
        gate_activation: Activation,
    ) -> None:
        own = shape.own(plan)
        self.gate_activation = gate_activation
        self.widths = own.channels, own.values, own.heads
        widths = {"qkv": shape.fields, "z": [shape.values], "b": [shape.heads], "a": [shape.heads]}
        modules, spans = _divided(plan, {f"{name}.in_proj_{n}": each for n, each in widths.items()})
        if not plan.holds(f"{name}.in_proj_qkv"):  # Qwen3-Next groups its rows by key head
            qkvz, ba = f"{name}.in_proj_qkvz", f"{name}.in_proj_ba"
            modules = {qkvz: shape.channels + shape.values, ba: 2 * shape.heads}
            group, heads = shape.heads // shape.key_heads, plan.split.share(shape.key_heads)
            fields = [shape.key_dim] * 2 + [group * shape.value_dim] * 2
            spans = per_head(qkvz, heads, fields) + per_head(ba, heads, (group, group))
        self.input = Linear(plan, modules, width, spans=spans)
        self.rule = DeltaRule(plan, name, shape, shape.heads, floor=0.0)
        self.norm = RmsNorm(plan, f"{name}.norm", shape.value_dim, eps)
        self.output = RowParallelLinear(plan, f"{name}.out_proj", width, shape.values)
        self.projected = plan.scratch("qkv", self.input.outputs)

    def add_to(
        self, ops: Ops, residual: Array, x: Array, scale: float, batch: Batch, angles: Array
    ) -> None:
        projected = self.input(ops, self.projected[: x.shape[0]], x)
        qkv, gate, strengths, decays = columns(projected, *self.widths)
        mixed = self.rule(ops, qkv, decays, strengths, batch)
        ops.activate(self.norm(ops, mixed, mixed), self.gate_activation, gate)
        self.output.add_to(ops, residual, mixed, scale)


class Kda:
    """One decay per key channel. Decays and output gates each pass through a narrow layer."""

    def __init__(
        self, plan: Blueprint, name: str, width: int, shape: DeltaShape, eps: float, floor: float
    ) -> None:
        rank, own = shape.key_dim, shape.own(plan)
        self.widths = own.channels, own.heads, rank
        widths = {f"{name}.{each}_proj": [shape.values] for each in "qkv"}
        if plan.holds(f"{name}.qkv_proj"):
            widths = {f"{name}.qkv_proj": [*shape.fields]}
        modules, spans = _divided(plan, widths | {f"{name}.b_proj": [shape.heads]})
        narrow = {f"{name}.f_a_proj": rank, f"{name}.g_a_proj": rank}
        spans += [(module, 0, rank) for module in narrow]
        self.input = Linear(plan, modules | narrow, width, spans=spans)
        self.decay, self.gate = (
            Linear(
                plan, {n: shape.values}, rank, spans=shares(plan, n, shape.values), coarsest="int8"
            )
            for n in (f"{name}.f_b_proj", f"{name}.g_b_proj")
        )
        self.rule = DeltaRule(plan, name, shape, shape.values, floor)
        self.norm = RmsNorm(plan, f"{name}.o_norm", shape.value_dim, eps)
        self.output = RowParallelLinear(plan, f"{name}.o_proj", width, shape.values)
        self.projected = plan.scratch("qkv", self.input.outputs)
        self.widened = plan.scratch("gates", own.values)

    def add_to(self, ops: Ops, residual: Array, x: Array, batch: Batch) -> None:
        projected, widened = self.projected[: x.shape[0]], self.widened[: x.shape[0]]
        qkv, strengths, decays, gate = columns(self.input(ops, projected, x), *self.widths)
        mixed = self.rule(ops, qkv, self.decay(ops, widened, decays), strengths, batch)
        ops.activate(self.norm(ops, mixed, mixed), "sigmoid", self.gate(ops, widened, gate))
        self.output.add_to(ops, residual, mixed)


def _divided(
    plan: Blueprint, fields: Mapping[str, Sequence[int]]
) -> tuple[dict[str, int], list[Span]]:
    """From the widths of each module's fields: its outputs, and this rank's share of those."""
    spans = [span for module, widths in fields.items() for span in shares(plan, module, *widths)]
    return {module: sum(widths) for module, widths in fields.items()}, spans
