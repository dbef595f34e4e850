"""A mixture of SwiGLU experts behind a router, perhaps beside one that every token uses."""

import math
from collections.abc import Iterator, Sequence

from stoker.layers.basic import Linear, Mlp, columns
from stoker.ops.interface import Array, Glu, Ops
from stoker.ops.layouts import MatrixShape
from stoker.weights.blueprint import Blueprint, Slot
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
        self.glu = Glu(limit=limit)
        self.shared, self.shared_gate = shared, shared_gate
        routers = [f"{name}.router.layer", f"{name}.router", f"{name}.gate"]
        router = next(filter(plan.holds, routers), routers[-1])
        gates = {router: experts} | ({f"{name}.shared_expert_gate": 1} if shared_gate else {})
        self.router = Linear(plan, gates, width, coarsest="stored")
        bias = f"{router}.e_score_correction_bias"
        self.bias = plan.tensor({bias: (experts,)}) if sigmoid else None
        self.group, split = plan.split.tensor, plan.split
        # A rank has some experts whole, or a share of each. Reordered inputs cannot be shared out.
        whole = split.whole_experts or plan.reordered
        self.own = split.about_share(experts, "experts") if whole else range(experts)
        channels = range(inner) if whole else split.share(inner, "channels per expert")

        def matrices(ids: Sequence[int]) -> tuple[Slot, Slot]:
            gate_up, down = _expert_pieces(plan, name, (experts, inner, width), ids, channels)
            return (
                plan.matrix(MatrixShape(len(channels), width, len(ids), True), gate_up),
                plan.matrix(MatrixShape(width, len(channels), len(ids)), down),
            )

        self.gate_up, self.down = matrices(self.own)
        with plan.held_if(False):
            matrices([expert for expert in range(experts) if expert not in self.own])
        self.logits = plan.scratch("router", self.router.outputs)
        self.chosen = plan.scratch("chosen experts", top_k, "int32")
        self.weights = plan.scratch("expert weights", top_k)
        self.workspace = plan.scratch("experts", top_k * (len(channels) + width))

    def add_to(self, ops: Ops, residual: Array, x: Array, scale: float = 1.0) -> None:
        rows = x.shape[0]
        chosen, weights, workspace = self.chosen[:rows], self.weights[:rows], self.workspace[:rows]
        logits, gate = columns(self.router(ops, self.logits[:rows], x), self.experts)
        ops.route(chosen, weights, logits, self.renormalise, self.bias and self.bias.value)
        experts = self.gate_up.value, self.down.value, workspace
        with self.group.summing(ops, residual):
            ops.moe(
                residual,
                x,
                chosen,
                weights,
                *experts,
                scale * self.routed_scale,
                self.own.start,
                self.glu,
            )
            if self.shared:
                self.shared.add_to(ops, residual, x, scale, gate if self.shared_gate else None)


def _expert_pieces(
    plan: Blueprint, name: str, sizes: tuple[int, int, int], ids: Sequence[int], channels: range
) -> tuple[Iterator[list[Piece]], Iterator[list[Piece]]]:
    """Where the gate and up rows, and the down rows, are stored: stacked, or expert by expert."""
    (experts, inner, width), top, rows = sizes, channels.start, len(channels)
    columns = channels if rows < inner else None
    for gate_up, down in (
        (f"{name}.input_linear.weight", f"{name}.output_linear.weight"),
        (f"{name}.experts.gate_up_proj", f"{name}.experts.down_proj"),
    ):
        if gate_up in plan.stored:
            wide, narrow = (experts, 2 * inner, width), (experts, width, inner)
            return (
                (
                    [Piece(gate_up, wide, half * inner + top, rows) for half in (2 * e, 2 * e + 1)]
                    for e in ids
                ),
                ([Piece(down, narrow, e * width, width, columns=columns)] for e in ids),
            )
    modules = [f"{name}.experts.{expert}" for expert in ids]
    return (
        (
            [Piece(f"{m}.{half}_proj.weight", (inner, width), top, rows) for half in ("gate", "up")]
            for m in modules
        ),
        (
            [Piece(f"{m}.down_proj.weight", (width, inner), 0, width, columns=columns)]
            for m in modules
        ),
    )
