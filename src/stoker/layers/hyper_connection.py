"""A manifold-constrained hyper-connection (mHC), which joins a sublayer to several residuals."""

from stoker.layers.linear import Linear
from stoker.manifest.builder import ManifestBuilder
from stoker.ops.interface import Array, Ops, StreamMixing


class HyperConnection:
    """The hidden states are `num_streams` residual streams, side by side in each row."""

    def __init__(
        self,
        builder: ManifestBuilder,
        name: str,
        *,
        hidden_size: int,
        num_streams: int,
        norm_eps: float,
        eps: float,
        sinkhorn_rounds: int,
    ) -> None:
        # Each stream has a coefficient for reading, one for writing, and one for every stream.
        num_coefficients = num_streams * (num_streams + 2)
        self._norm_eps = norm_eps
        self._eps = eps
        self._sinkhorn_rounds = sinkhorn_rounds
        self.projection = Linear(
            builder,
            {f"{name}_fn": num_coefficients},
            num_streams * hidden_size,
            min_precision="stored",
        )
        self.base = builder.tensor({f"{name}_base": (num_coefficients,)})
        self.scales = builder.tensor({f"{name}_scale": (3,)})
        self._coefficients = builder.scratch("stream coefficients", num_coefficients)
        self._input = builder.scratch("normed", hidden_size)
        self._output = builder.scratch("sublayer", hidden_size)

    def read(self, ops: Ops, streams: Array) -> tuple[Array, Array]:
        """Returns the sublayer's input, and zeros for it to add its output to."""
        rows = len(streams)
        coefficients = self.projection(ops, streams, out=self._coefficients.rows(rows))
        mixing = StreamMixing(
            base=self.base.value,
            scales=self.scales.value,
            norm_eps=self._norm_eps,
            eps=self._eps,
            rounds=self._sinkhorn_rounds,
        )
        x = self._input.rows(rows)
        y = self._output.rows(rows)
        ops.enter_streams(x, y, coefficients, streams, mixing)
        return x, y

    def write(self, ops: Ops, streams: Array, y: Array) -> None:
        """Mixes the streams and adds the sublayer's output, by the coefficients of `read`."""
        ops.write_streams(streams, y, self._coefficients.rows(len(streams)))
