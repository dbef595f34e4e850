"""A mixture of SwiGLU experts behind a softmax router."""

from stoker.layers.basic import Linear
from stoker.ops.interface import Array, MatrixShape, Ops
from stoker.weights.blueprint import Blueprint, Piece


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
    ) -> None:
        self.renormalise = renormalise
        routers = [f"{name}.router.layer", f"{name}.router", f"{name}.gate"]
        router = next((r for r in routers if f"{r}.weight" in plan.stored), routers[-1])
        self.router = Linear(plan, {router: experts}, width)
        gate_up, down = _expert_pieces(plan, name, width, inner, experts)
        self.gate_up = plan.matrix(MatrixShape(inner, width, experts, gated=True), gate_up)
        self.down = plan.matrix(MatrixShape(width, inner, experts), down)
        self.logits = plan.scratch("router", experts)
        self.chosen = plan.scratch("chosen experts", top_k, "int32")
        self.weights = plan.scratch("expert weights", top_k)
        self.workspace = plan.scratch("experts", top_k * (inner + width))

    def add_to(self, ops: Ops, residual: Array, x: Array, scale: float) -> None:
        rows = x.shape[0]
        chosen, weights = self.chosen[:rows], self.weights[:rows]
        ops.route(chosen, weights, self.router(ops, self.logits[:rows], x), self.renormalise)
        matrices = self.gate_up.value, self.down.value
        ops.moe(residual, x, chosen, weights, *matrices, self.workspace[:rows], scale)


def _expert_pieces(
    plan: Blueprint, name: str, width: int, inner: int, experts: int
) -> tuple[list[list[Piece]], list[list[Piece]]]:
    """Where the gate and up rows, and the down rows, are stored: stacked, or expert by expert."""
    for gate_up, down in (
        (f"{name}.input_linear.weight", f"{name}.output_linear.weight"),
        (f"{name}.experts.gate_up_proj", f"{name}.experts.down_proj"),
    ):
        if gate_up in plan.stored:
            halves = [
                Piece(gate_up, (experts, 2 * inner), h * inner, inner) for h in range(2 * experts)
            ]
            return (
                [halves[2 * expert : 2 * expert + 2] for expert in range(experts)],
                [[Piece(down, (experts, width), e * width, width)] for e in range(experts)],
            )
    modules = [f"{name}.experts.{expert}" for expert in range(experts)]
    return (
        [
            [Piece.whole(f"{m}.{half}_proj.weight", inner) for half in ("gate", "up")]
            for m in modules
        ],
        [[Piece.whole(f"{m}.down_proj.weight", width)] for m in modules],
    )
