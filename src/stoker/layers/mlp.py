"""The dense, gated MLP."""

from stoker.layers.linear import Linear, RowParallelLinear, Span
from stoker.manifest.builder import ManifestBuilder
from stoker.ops.interface import SWIGLU, Array, Glu, Ops


class Mlp:
    """Computes down(activation(gate(x)) * up(x)). Each rank has a share of the inner channels."""

    def __init__(
        self,
        builder: ManifestBuilder,
        name: str,
        hidden_size: int,
        intermediate_size: int,
        *,
        bias: bool = False,
        glu: Glu = SWIGLU,
    ) -> None:
        channels = builder.sharding.share(intermediate_size, "MLP channels")
        modules, spans = gate_up_modules(builder, name, intermediate_size, channels)
        self.gate_up = Linear(
            builder, modules, hidden_size, spans=spans, bias=bias, glu=glu, scratch="mlp"
        )
        self.down = RowParallelLinear(
            builder, f"{name}.down_proj", inputs=intermediate_size, outputs=hidden_size, bias=bias
        )

    def __call__(
        self,
        ops: Ops,
        x: Array,
        *,
        add_to: Array,
        scale: float = 1.0,
        output_gate: Array | None = None,
    ) -> None:
        """`output_gate` is a logit for each row, whose sigmoid weighs that row's result."""
        hidden = self.gate_up(ops, x)
        if output_gate is not None:
            ops.activate(hidden, "sigmoid", output_gate)
        self.down(ops, hidden, add_to=add_to, scale=scale)


def gate_up_modules(
    builder: ManifestBuilder, name: str, intermediate_size: int, channels: range
) -> tuple[dict[str, int], list[Span]]:
    """Finds an MLP's gate and up projections, which are stored as two modules or as one."""
    fused = f"{name}.gate_up_proj"
    if builder.checkpoint.holds(fused):
        firsts = channels.start, intermediate_size + channels.start
        spans = [Span(fused, first, len(channels)) for first in firsts]
        return {fused: 2 * intermediate_size}, spans
    modules = {f"{name}.gate_proj": intermediate_size, f"{name}.up_proj": intermediate_size}
    return modules, [Span(module, channels.start, len(channels)) for module in modules]
