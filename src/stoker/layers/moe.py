"""A mixture of experts: gated MLPs behind a router, perhaps beside one that every token uses."""

from typing import NamedTuple

from stoker.layers.linear import Linear, split_columns
from stoker.layers.mlp import Mlp
from stoker.manifest.builder import ManifestBuilder
from stoker.manifest.handles import Handle
from stoker.manifest.records import MatrixSpec, Piece
from stoker.ops.interface import SWIGLU, Array, Glu, Ops
from stoker.ops.layouts import MatrixShape


class MoeShape(NamedTuple):
    hidden_size: int
    intermediate_size: int  # of one expert
    num_experts: int
    top_k: int


class Routing(NamedTuple):
    renormalise: bool  # the chosen experts' weights are scaled to a sum of one
    sigmoid: bool = False  # experts rank by sigmoid plus a stored bias, and not by a softmax
    scale: float = 1.0  # on the routed experts' sum


class MoeNames(NamedTuple):
    """The names that tensors may have below the layer's own. The first that is stored counts."""

    routers: tuple[str, ...] = ("gate",)
    # Each pair names all experts' gate and up rows, and all their down rows. If no pair is stored,
    # each expert has modules of its own.
    stacks: tuple[tuple[str, str], ...] = (("experts.gate_up_proj", "experts.down_proj"),)


USUAL_NAMES = MoeNames()


class Moe:
    """A rank has a share of each expert's channels or, under expert parallelism, whole experts."""

    def __init__(
        self,
        builder: ManifestBuilder,
        name: str,
        shape: MoeShape,
        routing: Routing,
        *,
        names: MoeNames = USUAL_NAMES,
        glu: Glu = SWIGLU,
        shared_expert: Mlp | None = None,
        shared_expert_gate: str = "",  # a module whose one output gates the shared expert
    ) -> None:
        self._shape = shape
        self._routing = routing
        self._glu = glu
        self._group = builder.sharding.tensor
        self._gates_shared_expert = bool(shared_expert_gate)
        self.shared_expert = shared_expert

        routers = [f"{name}.{each}" for each in names.routers]
        router = next(filter(builder.checkpoint.holds, routers), routers[-1])
        modules = {router: shape.num_experts}
        if shared_expert_gate:
            modules[shared_expert_gate] = 1
        self.router = Linear(
            builder, modules, shape.hidden_size, min_precision="stored", scratch="router"
        )
        self.router_bias = None
        if routing.sigmoid:
            bias = f"{router}.e_score_correction_bias"
            self.router_bias = builder.tensor({bias: (shape.num_experts,)})

        every_expert = self._own_experts = range(shape.num_experts)
        channels = range(shape.intermediate_size)
        # Inputs that are sorted by quantisation group cannot be shared out.
        if builder.sharding.whole_experts or builder.checkpoint.has_reordered_inputs:
            self._own_experts = builder.sharding.about_share(shape.num_experts, "experts")
        else:
            channels = builder.sharding.share(shape.intermediate_size, "channels per expert")
        pieces = _find_experts(builder, name, names, shape, channels)
        self.gate_up, self.down = self._declare_experts(builder, name, pieces, self._own_experts)
        if self._own_experts != every_expert:
            with builder.held_here(False):
                self._declare_experts(builder, name, pieces, every_expert)

        self._chosen = builder.scratch("chosen experts", shape.top_k, "int32")
        self._weights = builder.scratch("expert weights", shape.top_k)
        workspace_width = shape.top_k * (len(channels) + shape.hidden_size)
        self._workspace = builder.scratch("experts", workspace_width)

    def __call__(self, ops: Ops, x: Array, *, add_to: Array, scale: float = 1.0) -> None:
        chosen = self._chosen.rows(len(x))
        weights = self._weights.rows(len(x))
        logits, shared_gate = split_columns(self.router(ops, x), self._shape.num_experts)
        bias = self.router_bias.value if self.router_bias else None
        ops.route(chosen, weights, logits, self._routing.renormalise, bias)
        with self._group.summing(ops, add_to):
            ops.moe(
                add_to,
                x,
                experts=chosen,
                weights=weights,
                gate_up=self.gate_up.value,
                down=self.down.value,
                workspace=self._workspace.rows(len(x)),
                scale=scale * self._routing.scale,
                first=self._own_experts.start,
                glu=self._glu,
            )
            if self.shared_expert:
                gate = shared_gate if self._gates_shared_expert else None
                self.shared_expert(ops, x, add_to=add_to, scale=scale, output_gate=gate)

    def _declare_experts(
        self, builder: ManifestBuilder, name: str, pieces: "_ExpertPieces", experts: range
    ) -> tuple[Handle[MatrixSpec], Handle[MatrixSpec]]:
        hidden_size, channels = self._shape.hidden_size, pieces.gate.rows
        active_share = self._shape.top_k / self._shape.num_experts
        gate_up = MatrixSpec(
            name=f"{name}.experts.gate_up_proj",
            shape=MatrixShape(channels, hidden_size, len(experts), gated=True),
            pieces=(pieces.gate, pieces.up),
            experts=experts,
            role="expert",
            active_share=active_share,
        )
        down = MatrixSpec(
            name=f"{name}.experts.down_proj",
            shape=MatrixShape(hidden_size, channels, len(experts)),
            pieces=(pieces.down,),
            experts=experts,
            role="expert",
            active_share=active_share,
        )
        return builder.matrix(gate_up), builder.matrix(down)


class _ExpertPieces(NamedTuple):
    gate: Piece
    up: Piece
    down: Piece


def _find_experts(
    builder: ManifestBuilder, name: str, names: MoeNames, shape: MoeShape, channels: range
) -> _ExpertPieces:
    """Returns where these channels of an expert are stored: in a stack, or in its own modules."""
    hidden, inner, num_experts, _ = shape
    columns = channels if len(channels) < inner else None
    for gate_up_name, down_name in names.stacks:
        stacked = f"{name}.{gate_up_name}"
        if stacked not in builder.checkpoint:
            continue
        stacked_shape = num_experts, 2 * inner, hidden
        gate = Piece(stacked, stacked_shape, channels.start, len(channels), expert_stride=2 * inner)
        down = Piece(
            name=f"{name}.{down_name}",
            shape=(num_experts, hidden, inner),
            first=0,
            rows=hidden,
            expert_stride=hidden,
            columns=columns,
        )
        return _ExpertPieces(gate, gate._replace(first=inner + channels.start), down)
    expert = name + ".experts.{expert}"
    return _ExpertPieces(
        gate=Piece(f"{expert}.gate_proj.weight", (inner, hidden), channels.start, len(channels)),
        up=Piece(f"{expert}.up_proj.weight", (inner, hidden), channels.start, len(channels)),
        down=Piece(f"{expert}.down_proj.weight", (hidden, inner), 0, hidden, columns=columns),
    )
