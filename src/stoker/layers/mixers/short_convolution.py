"""A gated short convolution, which mixes each token with only the few before it."""

from stoker.layers.interface import ForwardBatch
from stoker.layers.linear import Linear, RowParallelLinear, sharded_spans, split_columns
from stoker.layers.mixers.journal import Journal
from stoker.manifest.builder import ManifestBuilder
from stoker.ops.interface import Array, Ops


class ShortConvolution:
    """Computes out_proj(C * convolution(B * x)). Each rank has a share of the channels."""

    def __init__(
        self,
        builder: ManifestBuilder,
        name: str,
        hidden_size: int,
        *,
        kernel_size: int,
        bias: bool = False,  # in the convolution and in both projections
    ) -> None:
        channels = builder.sharding.share(hidden_size, "convolution channels")
        self._width = len(channels)
        in_proj = f"{name}.in_proj"
        self.in_proj = Linear(
            builder,
            {in_proj: 3 * hidden_size},
            hidden_size,
            spans=sharded_spans(builder.sharding, in_proj, [hidden_size] * 3),
            bias=bias,
            scratch="qkv",
        )
        self.conv_weight = builder.tensor(
            {f"{name}.conv.weight": (hidden_size, 1, kernel_size)},
            rows=[channels],
            transform="transpose",
        )
        self.conv_bias = None
        if bias:
            self.conv_bias = builder.tensor({f"{name}.conv.bias": (hidden_size,)}, rows=[channels])
        self.out_proj = RowParallelLinear(
            builder, f"{name}.out_proj", inputs=hidden_size, outputs=hidden_size, bias=bias
        )
        self.state = builder.state(f"{name}.conv", kernel_size * self._width)
        self._journal = builder.register(Journal(name, self._convolve, (self._width,)))

    def __call__(
        self, ops: Ops, x: Array, batch: ForwardBatch, *, add_to: Array, scale: float = 1.0
    ) -> None:
        b, c, y = split_columns(self.in_proj(ops, x), self._width, self._width)
        ops.multiply(y, b)
        self._journal(ops, batch, y)
        ops.multiply(y, c)
        self.out_proj(ops, y, add_to=add_to, scale=scale)

    def _convolve(self, ops: Ops, batch: ForwardBatch, y: Array) -> None:
        ops.convolve(
            y,
            taps=self.conv_weight.value,
            history=self.state.value,
            batch=batch.sequences,
            bias=self.conv_bias.value if self.conv_bias else None,
            with_silu=False,
        )
