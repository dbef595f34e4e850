"""A mixture of SwiGLU experts behind a router, perhaps beside one that every token uses."""

import math

from stoker.layers.basic import Linear, Mlp, columns
from stoker.ops.interface import Array, Ops
from stoker.ops.layouts import MatrixShape
from stoker.weights.blueprint import Blueprint
from stoker.weights.matrices import Piece


class Moe:
    def __init__(
        self,
        plan: Blueprint,
        name: str,
        *,
        width: int,
        inner: int,
        experts: int,
        top_k: int,
        renormalise: bool,
        sigmoid: bool = False,  # route by biased sigmoids, not by a softmax
        routed_scale: float = 1.0,
        limit: float = math.inf,
        shared: Mlp | None = None,
        shared_gate: bool = False,
    ) -> None:
        self.experts, self.renormalise, self.routed_scale = experts, renormalise, routed_scale
        self.shared, self.shared_gate = shared, shared_gate
        routers = [f"{name}.router.layer", f"{name}.router", f"{name}.gate"]
        router = next(filter(plan.holds, routers), routers[-1])
        gates = {router: experts} | ({f"{name}.shared_expert_gate": 1} if shared_gate else {})
        self.router = Linear(plan, gates, width, coarsest="stored")
        bias = f"{router}.e_score_correction_bias"
        self.bias = plan.tensor({bias: (experts,)}) if sigmoid else None
        gate_up, down = _expert_pieces(plan, name, width, inner, experts)
        self.gate_up = plan.matrix(MatrixShape(inner, width, experts, True, limit), gate_up)
        self.down = plan.matrix(MatrixShape(width, inner, experts), down)
        self.logits = plan.scratch("router", self.router.outputs)
        self.chosen = plan.scratch("chosen experts", top_k, "int32")
        self.weights = plan.scratch("expert weights", top_k)
        self.workspace = plan.scratch("experts", top_k * (inner + width))

    def add_to(self, ops: Ops, residual: Array, x: Array, scale: float = 1.0) -> None:
        rows = x.shape[0]
        chosen, weights, workspace = self.chosen[:rows], self.weights[:rows], self.workspace[:rows]
        logits, gate = columns(self.router(ops, self.logits[:rows], x), self.experts)
        ops.route(chosen, weights, logits, self.renormalise, self.bias and self.bias.value)
        matrices = self.gate_up.value, self.down.value
        ops.moe(residual, x, chosen, weights, *matrices, workspace, scale * self.routed_scale)
        if self.shared:
            self.shared.add_to(ops, residual, x, scale, gate if self.shared_gate else None)


def _expert_pieces(
    plan: Blueprint, name: str, width: int, inner: int, experts: int
) -> tuple[list[list[Piece]], list[list[Piece]]]:
    """Where the gate and up rows, and the down rows, are stored: stacked, or expert by expert."""
    for gate_up, down in (
        (f"{name}.input_linear.weight", f"{name}.output_linear.weight"),
        (f"{name}.experts.gate_up_proj", f"{name}.experts.down_proj"),
    ):
        if gate_up in plan.stored:
            shape = experts, 2 * inner, width
            halves = [Piece(gate_up, shape, half * inner, inner) for half in range(2 * experts)]
            return (
                [halves[2 * expert : 2 * expert + 2] for expert in range(experts)],
                [[Piece(down, (experts, width, inner), e * width, width)] for e in range(experts)],
            )
    modules = [f"{name}.experts.{expert}" for expert in range(experts)]
    return (
        [
            [Piece.whole(f"{m}.{half}_proj.weight", inner, width) for half in ("gate", "up")]
            for m in modules
        ],
        [[Piece.whole(f"{m}.down_proj.weight", width, inner)] for m in modules],
    )
