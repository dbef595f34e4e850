"""Linear maps, norms and the dense MLP."""

from stoker.ops.interface import Array, MatrixShape, Ops
from stoker.weights.blueprint import Blueprint, Piece


class Linear:
    """One or more stored modules that read the same input, fused into one matrix.

    `modules` gives each one's outputs. If `gated`, they are a gate and an up projection, and the
    result is silu(gate) * up.
    """

    def __init__(
        self,
        plan: Blueprint,
        modules: dict[str, int],
        inputs: int,
        *,
        bias: bool = False,
        gated: bool = False,
    ) -> None:
        self.outputs = sum(modules.values()) // (1 + gated)
        pieces = [Piece.whole(f"{name}.weight", rows) for name, rows in modules.items()]
        self.matrix = plan.matrix(MatrixShape(self.outputs, inputs, gated=gated), [pieces])
        biases = {f"{name}.bias": rows for name, rows in modules.items()}
        self.bias = plan.vector(biases) if bias else None

    def __call__(
        self, ops: Ops, out: Array, x: Array, scale: float = 1.0, *, accumulate: bool = False
    ) -> Array:
        ops.linear(out, x, self.matrix.value, self.bias and self.bias.value, scale, accumulate)
        return out


class RmsNorm:
    def __init__(self, plan: Blueprint, name: str, width: int, eps: float) -> None:
        self.weight = plan.vector({f"{name}.weight": width})
        self.eps = eps

    def __call__(self, ops: Ops, out: Array, x: Array) -> Array:
        ops.rms_norm(out, x, self.weight.value, self.eps)
        return out


class Mlp:
    """down(silu(gate(x)) * up(x))."""

    def __init__(self, plan: Blueprint, name: str, width: int, inner: int, *, bias: bool) -> None:
        halves = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
        self.gate_up = Linear(plan, halves, width, bias=bias, gated=True)
        self.down = Linear(plan, {f"{name}.down_proj": width}, inner, bias=bias)
        self.hidden = plan.scratch("mlp", inner)

    def add_to(self, ops: Ops, residual: Array, x: Array, scale: float) -> None:
        hidden = self.gate_up(ops, self.hidden[: x.shape[0]], x)
        self.down(ops, residual, hidden, scale, accumulate=True)
