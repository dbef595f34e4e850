"""Linear maps, norms and the dense MLP."""

import math
from collections.abc import Sequence

import numpy as np

from stoker.ops.interface import Array, Ops
from stoker.ops.layouts import MatrixShape
from stoker.weights.blueprint import Blueprint, Coarsest
from stoker.weights.matrices import Piece

Span = tuple[str, int, int]  # a module, its first output and a number of outputs


class Linear:
    """One or more stored modules that read the same input, fused into one matrix.

    `modules` gives each one's outputs, and `spans` may put those in another order. If `gated`,
    they are a gate and an up projection, and the result is their SwiGLU.
    """

    def __init__(
        self,
        plan: Blueprint,
        modules: dict[str, int],
        inputs: int | tuple[int, ...],  # a convolution's are stored in several dimensions
        *,
        spans: Sequence[Span] = (),
        bias: bool = False,
        gated: bool = False,
        limit: float = math.inf,
        coarsest: Coarsest = "int4",
    ) -> None:
        inputs = (inputs,) if isinstance(inputs, int) else inputs
        spans = spans or [(name, 0, rows) for name, rows in modules.items()]
        self.outputs = sum(modules.values()) // (1 + gated)
        pieces = [
            # A bare parameter is stored under its own name.
            Piece(name + ".weight" * (name not in plan.stored), (modules[name], *inputs), top, n)
            for name, top, n in spans
        ]
        shape = MatrixShape(self.outputs, math.prod(inputs), gated=gated, limit=limit)
        self.matrix = plan.matrix(shape, [pieces], coarsest)
        self.bias = None
        if bias:
            tops = dict(zip(modules, np.cumsum([0, *modules.values()]), strict=False))
            order = np.concatenate([tops[name] + first + np.arange(n) for name, first, n in spans])
            biases = {f"{name}.bias": (rows,) for name, rows in modules.items()}
            self.bias = plan.tensor({**biases}, lambda values: values[order])

    def __call__(
        self, ops: Ops, out: Array, x: Array, scale: float = 1.0, *, accumulate: bool = False
    ) -> Array:
        ops.linear(out, x, self.matrix.value, self.bias and self.bias.value, scale, accumulate)
        return out


def per_head(module: str, heads: int, widths: Sequence[int]) -> list[Span]:
    """For a module whose every head has fields of these widths: each field's heads together."""
    return [
        (module, head * sum(widths) + sum(widths[:field]), width)
        for field, width in enumerate(widths)
        for head in range(heads)
    ]


def columns(x: Array, *widths: int) -> list[Array]:
    """`x` cut into runs of these widths, and then the rest."""
    ends = np.cumsum(widths).tolist()
    return [x[:, start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]


class RmsNorm:
    """If `centred`, the stored weight counts from one."""

    def __init__(
        self, plan: Blueprint, name: str, width: int, eps: float, *, centred: bool = False
    ) -> None:
        self.weight = plan.tensor({f"{name}.weight": (width,)}, lambda weight: weight + centred)
        self.eps = eps

    def __call__(self, ops: Ops, out: Array, x: Array) -> Array:
        ops.rms_norm(out, x, self.weight.value, self.eps)
        return out


class LayerNorm:
    def __init__(self, plan: Blueprint, name: str, width: int, eps: float) -> None:
        self.weight = plan.tensor({f"{name}.weight": (width,)})
        self.bias = plan.tensor({f"{name}.bias": (width,)})
        self.eps = eps

    def __call__(self, ops: Ops, out: Array, x: Array) -> Array:
        ops.layer_norm(out, x, self.weight.value, self.bias.value, self.eps)
        return out


class Mlp:
    """down(silu(gate(x)) * up(x)), with gate and up clamped at `limit`."""

    def __init__(
        self,
        plan: Blueprint,
        name: str,
        width: int,
        inner: int,
        *,
        bias: bool = False,
        limit: float = math.inf,
    ) -> None:
        self.gate_up = gate_up(plan, name, width, inner, bias=bias, limit=limit)
        self.down = Linear(plan, {f"{name}.down_proj": width}, inner, bias=bias)
        self.hidden = plan.scratch("mlp", inner)

    def add_to(
        self, ops: Ops, residual: Array, x: Array, scale: float = 1.0, gate: Array | None = None
    ) -> None:
        """`gate` is a logit for each row, whose sigmoid weighs the result."""
        hidden = self.gate_up(ops, self.hidden[: x.shape[0]], x)
        if gate is not None:
            ops.activate(hidden, "sigmoid", gate)
        self.down(ops, residual, hidden, scale, accumulate=True)


def gate_up(
    plan: Blueprint,
    name: str,
    width: int,
    inner: int,
    *,
    bias: bool,
    limit: float,
    coarsest: Coarsest = "int4",
) -> Linear:
    """The first half of an MLP, stored as two modules or as one."""
    modules = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
    spans: list[Span] = []
    if plan.holds(fused := f"{name}.gate_up_proj"):
        modules, spans = {fused: 2 * inner}, per_head(fused, 1, (inner, inner))
    return Linear(
        plan, modules, width, spans=spans, bias=bias, gated=True, limit=limit, coarsest=coarsest
    )
