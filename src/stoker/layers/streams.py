"""A manifold-constrained hyper-connection (mHC): how a sublayer reads and writes the streams."""

from stoker.layers.basic import Linear
from stoker.ops.interface import Array, Ops, StreamMixing
from stoker.weights.blueprint import Blueprint


class HyperConnection:
    def __init__(
        self,
        plan: Blueprint,
        name: str,
        *,
        width: int,
        streams: int,
        norm_eps: float,
        eps: float,
        rounds: int,
    ) -> None:
        count = streams * (streams + 2)
        self.constants = norm_eps, eps, rounds
        self.project = Linear(plan, {f"{name}_fn": count}, streams * width, coarsest="stored")
        self.base = plan.tensor({f"{name}_base": (count,)})
        self.scales = plan.tensor({f"{name}_scale": (3,)})
        self.mix = plan.scratch("stream coefficients", count)
        self.input = plan.scratch("normed", width)
        self.output = plan.scratch("sublayer", width)

    def read(self, ops: Ops, streams: Array) -> tuple[Array, Array]:
        """The sublayer's input, and zeros for it to add its output to."""
        rows = streams.shape[0]
        mix, x, y = (
            self.project(ops, self.mix[:rows], streams),
            self.input[:rows],
            self.output[:rows],
        )
        mixing = StreamMixing(self.base.value, self.scales.value, *self.constants)
        ops.enter_streams(x, y, mix, streams, mixing)
        return x, y

    def write(self, ops: Ops, streams: Array, y: Array) -> None:
        ops.write_streams(streams, y, self.mix[: streams.shape[0]])
