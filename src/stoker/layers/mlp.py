"""The dense MLP."""

from typing import NamedTuple

from stoker.layers.linear import Linear, RowParallelLinear, Span
from stoker.manifest.builder import ManifestBuilder
from stoker.ops.interface import SWIGLU, Array, Glu, Ops


class MlpNames(NamedTuple):
    """The names of the projections, below the name of an MLP or of one expert."""

    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"
    gate_up: str = "gate_up_proj"  # the gate's rows and then the up's, where they are one module


USUAL_PROJECTIONS = MlpNames()
NUMBERED_PROJECTIONS = MlpNames(gate="w1", up="w3", down="w2")


class Mlp:
    """Computes down(activation(gate(x)) * up(x)). Each rank has a share of the inner channels.

    With `glu=RELU2` there is no gate, and it computes down(relu(up(x)) ** 2).
    """

    def __init__(
        self,
        builder: ManifestBuilder,
        name: str,
        hidden_size: int,
        intermediate_size: int,
        *,
        bias: bool = False,
        glu: Glu = SWIGLU,
        names: MlpNames = USUAL_PROJECTIONS,
    ) -> None:
        channels = builder.sharding.share(intermediate_size, "MLP channels")
        if glu.is_gated:
            modules, spans = gate_up_modules(builder, name, intermediate_size, channels, names)
        else:
            up = f"{name}.{names.up}"
            modules = {up: intermediate_size}
            spans = [Span(up, channels.start, len(channels))]
        self.gate_up = Linear(
            builder, modules, hidden_size, spans=spans, bias=bias, glu=glu, scratch="mlp"
        )
        down = f"{name}.{names.down}"
        self.down = RowParallelLinear(
            builder,
            down,
            inputs=intermediate_size,
            outputs=hidden_size,
            bias=bias,
            min_precision=builder.down_precision,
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
        self.finish(ops, self.gate_up(ops, x), add_to=add_to, scale=scale, output_gate=output_gate)

    def finish(
        self, ops: Ops, hidden: Array, *, add_to: Array, scale: float, output_gate: Array | None
    ) -> None:
        """Does the rest of a call, from the result of `gate_up`."""
        if output_gate is not None:
            ops.activate(hidden, "sigmoid", output_gate)
        self.down(ops, hidden, add_to=add_to, scale=scale)


def gate_up_modules(
    builder: ManifestBuilder,
    name: str,
    intermediate_size: int,
    channels: range,
    names: MlpNames = USUAL_PROJECTIONS,
) -> tuple[dict[str, int], list[Span]]:
    """Finds an MLP's gate and up projections, which are stored as two modules or as one."""
    fused = f"{name}.{names.gate_up}"
    if builder.checkpoint.holds(fused):
        firsts = channels.start, intermediate_size + channels.start
        spans = [Span(fused, first, len(channels)) for first in firsts]
        return {fused: 2 * intermediate_size}, spans
    modules = {f"{name}.{names.gate}": intermediate_size, f"{name}.{names.up}": intermediate_size}
    return modules, [Span(module, channels.start, len(channels)) for module in modules]
