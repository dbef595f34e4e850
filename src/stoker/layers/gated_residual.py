"""Qwen's gated residual, which joins a sublayer to several residual streams.

Unlike a hyper-connection (mHC), it has a gate for each value that is read, and never mixes the
streams. Every rank holds all of its weights.
"""

import re
from typing import NamedTuple

from stoker.layers.linear import Linear
from stoker.manifest.builder import ManifestBuilder
from stoker.ops.interface import Array, Ops


class StreamShape(NamedTuple):
    hidden_size: int  # of one stream
    num_streams: int
    gate_rank: int
    norm_eps: float

    @property
    def width(self) -> int:
        return self.num_streams * self.hidden_size


class StreamNorm:
    """An RMS norm of each stream, which multiplies by 1 + that stream's own stored weights."""

    def __init__(self, builder: ManifestBuilder, name: str, shape: StreamShape) -> None:
        self._shape = shape
        self.weight = builder.tensor({f"{name}.weight": (shape.width,)}, transform="plus_one")

    def __call__(self, ops: Ops, streams: Array, *, out: Array) -> Array:
        """`out` may be `streams`."""
        shape = self._shape
        ops.norm_streams(out, streams, self.weight.value, shape.num_streams, shape.norm_eps)
        return out


class GatedResidual:
    """With n streams, and z = norm(streams), it computes

    the sublayer's input = the mean over the streams of z * sigmoid(up(silu(down(z) / n)))
    each stream += the sublayer's output * 2 * sigmoid(that stream's entry of inject(z) / n)
    """

    def __init__(
        self, builder: ManifestBuilder, name: str, shape: StreamShape, *, writes: bool = True
    ) -> None:
        self._shape = shape
        self.norm = StreamNorm(builder, f"{name}.hc_norm", shape)
        modules = {f"{name}.input_mix_weight_down": shape.gate_rank}
        if writes:
            modules[f"{name}.block_inject_weight"] = shape.num_streams
        self.down = Linear(builder, modules, shape.width, min_precision="int8")
        self.up = Linear(
            builder,
            {f"{name}.input_mix_weight_up": shape.width},
            shape.gate_rank,
            min_precision="int8",
            scratch="stream gates",
        )
        self._normed = builder.scratch("normed streams", shape.width)
        self._logits = builder.scratch("stream logits", self.down.outputs)
        self._input = builder.scratch("normed", shape.hidden_size)
        self._output = builder.scratch("sublayer", shape.hidden_size)

    def read(self, ops: Ops, streams: Array) -> tuple[Array, Array]:
        """Returns the sublayer's input, and zeros for it to add its output to."""
        x = self._input.rows(len(streams))
        y = self._output.rows(len(streams))
        self.merge(ops, streams, out=x, zeros=y)
        return x, y

    def write(self, ops: Ops, streams: Array, y: Array) -> None:
        """Adds the sublayer's output to each stream, by the logits that `read` left."""
        logits = self._logits.rows(len(streams))
        ops.add_to_streams(streams, y, logits[:, self._shape.gate_rank :])

    def merge(self, ops: Ops, streams: Array, *, out: Array, zeros: Array | None = None) -> None:
        """Sets `out`, which may be one of the streams, to their gated mean."""
        rows = len(streams)
        shape = self._shape
        normed = self.norm(ops, streams, out=self._normed.rows(rows))
        logits = self.down(ops, normed, out=self._logits.rows(rows), scale=1 / shape.num_streams)
        narrow = logits[:, : shape.gate_rank]
        ops.activate(narrow, "silu")
        ops.gate_streams(out, normed, self.up(ops, narrow), zeros)


class GatedReadout:
    """Merges the streams for the head, in the place of a final norm."""

    def __init__(self, builder: ManifestBuilder, name: str, shape: StreamShape) -> None:
        self._hidden_size = shape.hidden_size
        self._residual = GatedResidual(builder, name, shape, writes=False)
        # Some exports keep this, although nothing is written back.
        builder.skip(rf"{re.escape(name)}\.block_inject_weight\..*")

    def __call__(self, ops: Ops, x: Array) -> Array:
        """Returns the result, which overwrites the first stream."""
        hidden = x[:, : self._hidden_size]
        self._residual.merge(ops, x, out=hidden)
        return hidden
