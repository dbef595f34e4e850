"""Linear attention by the gated delta rule: Qwen's Gated DeltaNet and GLM's KDA."""

from typing import NamedTuple

import numpy as np

from stoker.layers.basic import Linear, RmsNorm, columns, per_head
from stoker.ops.interface import Array, Batch, Decay, Ops, delta_state_floats
from stoker.weights.blueprint import Blueprint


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
    def channels(self) -> int:
        """Of the queries, keys and values together."""
        return 2 * self.key_heads * self.key_dim + self.values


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
        self.taps = plan.tensor({**stored}, lambda taps: taps[:, 0].T)
        self.rates = plan.tensor({f"{name}.A_log": (shape.heads,)}, np.exp)
        self.biases = plan.tensor({f"{name}.dt_bias": (decays,)})
        self.history = plan.state(shape.taps * shape.channels)
        self.state = plan.state(delta_state_floats(shape.heads, shape.key_dim, shape.value_dim))
        self.mixed = plan.scratch("attention", shape.values)

    def __call__(
        self, ops: Ops, qkv: Array, decays: Array, strengths: Array, batch: Batch
    ) -> Array:
        out, decay = (
            self.mixed[: qkv.shape[0]],
            Decay(self.rates.value, self.biases.value, self.floor),
        )
        ops.convolve(qkv, self.taps.value, self.history.value, batch)
        ops.delta_rule(out, qkv, decays, strengths, decay, self.key_dim, self.state.value, batch)
        return out


class GatedDeltaNet:
    """One decay per head."""

    def __init__(
        self, plan: Blueprint, name: str, width: int, shape: DeltaShape, eps: float
    ) -> None:
        self.widths = shape.channels, shape.values, shape.heads
        sizes = zip(("qkv", "z", "b", "a"), (*self.widths, shape.heads), strict=True)
        modules, spans = {f"{name}.in_proj_{each}": rows for each, rows in sizes}, []
        if not plan.holds(f"{name}.in_proj_qkv"):  # Qwen3-Next groups its rows by key head
            qkvz, ba = f"{name}.in_proj_qkvz", f"{name}.in_proj_ba"
            modules = {qkvz: shape.channels + shape.values, ba: 2 * shape.heads}
            group = shape.heads // shape.key_heads
            fields = [shape.key_dim] * 2 + [group * shape.value_dim] * 2
            spans = per_head(qkvz, shape.key_heads, fields)
            spans += per_head(ba, shape.key_heads, (group, group))
        self.input = Linear(plan, modules, width, spans=spans)
        self.rule = DeltaRule(plan, name, shape, shape.heads, floor=0.0)
        self.norm = RmsNorm(plan, f"{name}.norm", shape.value_dim, eps)
        self.output = Linear(plan, {f"{name}.out_proj": width}, shape.values)
        self.projected = plan.scratch("qkv", self.input.outputs)

    def add_to(
        self, ops: Ops, residual: Array, x: Array, scale: float, batch: Batch, angles: Array
    ) -> None:
        projected = self.input(ops, self.projected[: x.shape[0]], x)
        qkv, gate, strengths, decays = columns(projected, *self.widths)
        mixed = self.rule(ops, qkv, decays, strengths, batch)
        ops.activate(self.norm(ops, mixed, mixed), "silu", gate)
        self.output(ops, residual, mixed, scale, accumulate=True)


class Kda:
    """One decay per key channel. Decays and output gates each pass through a narrow layer."""

    def __init__(
        self, plan: Blueprint, name: str, width: int, shape: DeltaShape, eps: float, floor: float
    ) -> None:
        rank = shape.key_dim
        self.widths = shape.channels, rank, rank
        modules = {f"{name}.{each}_proj": shape.values for each in "qkv"}
        if plan.holds(f"{name}.qkv_proj"):
            modules = {f"{name}.qkv_proj": shape.channels}
        modules |= {f"{name}.f_a_proj": rank, f"{name}.g_a_proj": rank}
        self.input = Linear(plan, modules | {f"{name}.b_proj": shape.heads}, width)
        self.decay = Linear(plan, {f"{name}.f_b_proj": shape.values}, rank, coarsest="int8")
        self.gate = Linear(plan, {f"{name}.g_b_proj": shape.values}, rank, coarsest="int8")
        self.rule = DeltaRule(plan, name, shape, shape.values, floor)
        self.norm = RmsNorm(plan, f"{name}.o_norm", shape.value_dim, eps)
        self.output = Linear(plan, {f"{name}.o_proj": width}, shape.values)
        self.projected = plan.scratch("qkv", self.input.outputs)
        self.widened = plan.scratch("gates", shape.values)

    def add_to(self, ops: Ops, residual: Array, x: Array, batch: Batch) -> None:
        projected, widened = self.projected[: x.shape[0]], self.widened[: x.shape[0]]
        qkv, decays, gate, strengths = columns(self.input(ops, projected, x), *self.widths)
        mixed = self.rule(ops, qkv, self.decay(ops, widened, decays), strengths, batch)
        ops.activate(self.norm(ops, mixed, mixed), "sigmoid", self.gate(ops, widened, gate))
        self.output(ops, residual, mixed, accumulate=True)
