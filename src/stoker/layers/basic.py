"""Linear maps, norms and the dense MLP."""

import math
from collections.abc import Sequence

import numpy as np

from stoker.ops.interface import Array, Glu, Ops
from stoker.ops.layouts import MatrixShape
from stoker.weights.blueprint import Blueprint, Coarsest
from stoker.weights.formats import bias_size
from stoker.weights.matrices import Piece

Span = tuple[str, int, int]  # a module, its first output and a number of outputs


class Linear:
    """One or more stored modules that read the same input, fused into one matrix.

    `modules` gives each one's outputs, and `spans` may choose among those and order them. If
    `gated`, they are a gate and an up projection, and the result is their SwiGLU.
    """

    def __init__(
        self,
        plan: Blueprint,
        modules: dict[str, int],
        inputs: int | tuple[int, ...],  # a convolution's are stored in several dimensions
        *,
        spans: Sequence[Span] = (),
        columns: range | None = None,  # the inputs that this rank has; the first rank adds the bias
        bias: bool = False,
        gated: bool = False,
        limit: float = math.inf,
        coarsest: Coarsest = "int4",
        sensitive: str = "",  # a module that is never rounded to 4 bits
    ) -> None:
        inputs = (inputs,) if isinstance(inputs, int) else inputs
        spans = spans or [(name, 0, rows) for name, rows in modules.items()]
        self.outputs = sum(rows for _, _, rows in spans) // (1 + gated)
        pieces = [
            # A bare parameter is stored under its own name.
            Piece(
                name + ".weight" * (name not in plan.stored),
                (modules[name], *inputs),
                top,
                rows,
                columns=columns,
                sensitive=name == sensitive,
            )
            for name, top, rows in spans
        ]
        shape = MatrixShape(
            self.outputs, len(columns) if columns else math.prod(inputs), gated=gated
        )
        self.matrix = plan.matrix(shape, [pieces], coarsest)
        self.bias = None
        self.glu = Glu(limit=limit)
        if bias:
            sizes = {name: bias_size(plan.stored, name, rows) for name, rows in modules.items()}
            tops = dict(zip(sizes, np.cumsum([0, *sizes.values()]), strict=False))
            order = np.concatenate([tops[name] + first + np.arange(n) for name, first, n in spans])
            counted = not columns or columns.start == 0
            biases = {f"{name}.bias": (size,) for name, size in sizes.items()}
            self.bias = plan.tensor({**biases}, lambda values: values[order] * counted)

    def __call__(
        self, ops: Ops, out: Array, x: Array, scale: float = 1.0, *, accumulate: bool = False
    ) -> Array:
        ops.linear(
            out, x, self.matrix.value, self.bias and self.bias.value, scale, accumulate, self.glu
        )
        return out


class RowParallelLinear:
    """A sublayer's last map, which adds to the residual. Each rank has a share of its inputs.

    Inputs that are sorted by quantisation group cannot be divided so. Then the ranks gather all
    the inputs, and each computes a share of the outputs.
    """

    def __init__(
        self, plan: Blueprint, module: str, outputs: int, inputs: int, *, bias: bool = False
    ) -> None:
        self.group, self.own, self.gathered, columns = plan.split.tensor, range(outputs), None, None
        if self.group.size > 1 and plan.reordered:
            self.own = plan.split.about_share(outputs, "outputs")
            self.gathered = plan.scratch("all inputs", inputs)
        elif self.group.size > 1:
            columns = plan.split.share(inputs)
        spans = [(module, self.own.start, len(self.own))]
        self.map = Linear(plan, {module: outputs}, inputs, spans=spans, columns=columns, bias=bias)

    def add_to(self, ops: Ops, residual: Array, x: Array, scale: float = 1.0) -> None:
        if self.gathered:
            x = self.group.all_gather(self.gathered[: x.shape[0]], x)
        with self.group.summing(ops, residual):
            self.map(ops, residual[:, self.own.start : self.own.stop], x, scale, accumulate=True)


def shares(plan: Blueprint, module: str, *widths: int) -> list[Span]:
    """For a module with fields of these widths, one after another: this rank's share of each."""
    owns = [plan.split.share(width) for width in widths]
    return [(module, sum(widths[:at]) + own.start, len(own)) for at, own in enumerate(owns)]


def per_head(module: str, heads: range, widths: Sequence[int]) -> list[Span]:
    """For a module whose every head has fields of these widths: each field's heads together."""
    return [
        (module, head * sum(widths) + sum(widths[:field]), width)
        for field, width in enumerate(widths)
        for head in heads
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


def norm_weights(norms: Sequence[RmsNorm]) -> tuple[list[Array], float]:
    """Of norms that share an epsilon, and that epsilon."""
    return [norm.weight.value for norm in norms], norms[0].eps if norms else 0.0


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
        own = plan.split.share(inner, "MLP channels")
        self.gate_up = gate_up(plan, name, width, inner, own=own, bias=bias, limit=limit)
        self.down = RowParallelLinear(plan, f"{name}.down_proj", width, inner, bias=bias)
        self.hidden = plan.scratch("mlp", len(own))

    def add_to(
        self, ops: Ops, residual: Array, x: Array, scale: float = 1.0, gate: Array | None = None
    ) -> None:
        """`gate` is a logit for each row, whose sigmoid weighs the result."""
        hidden = self.gate_up(ops, self.hidden[: x.shape[0]], x)
        if gate is not None:
            ops.activate(hidden, "sigmoid", gate)
        self.down.add_to(ops, residual, hidden, scale)


def gate_up(
    plan: Blueprint,
    name: str,
    width: int,
    inner: int,
    *,
    bias: bool,
    limit: float,
    own: range | None = None,
    coarsest: Coarsest = "int4",
) -> Linear:
    """The first half of an MLP, stored as two modules or as one."""
    modules = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
    own = own or range(inner)
    spans = [(module, own.start, len(own)) for module in modules]
    if plan.holds(fused := f"{name}.gate_up_proj"):
        modules = {fused: 2 * inner}
        spans = [(fused, top + own.start, len(own)) for top in (0, inner)]
    return Linear(
        plan, modules, width, spans=spans, bias=bias, gated=True, limit=limit, coarsest=coarsest
    )
