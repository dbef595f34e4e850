"""RMS and layer normalisation."""

from collections.abc import Sequence

from stoker.manifest.builder import ManifestBuilder
from stoker.manifest.records import Transform
from stoker.ops.interface import Activation, Array, Ops


class RmsNorm:
    """Normalises each run of `width` columns, which is a whole row or one head."""

    def __init__(
        self,
        builder: ManifestBuilder,
        name: str,
        width: int,
        eps: float,
        *,
        one_plus_weight: bool = False,  # the norm multiplies by 1 + the stored weight
        rows: Sequence[range] = (),  # the stored weights to use, in order; by default all
        scratch: str = "",  # the buffer that gets the result of a call without `out`
    ) -> None:
        self.eps = eps
        transform: Transform = "plus_one" if one_plus_weight else "none"
        self.weight = builder.tensor({f"{name}.weight": (width,)}, rows=rows, transform=transform)
        self._result = builder.scratch(scratch, width) if scratch else None

    def __call__(self, ops: Ops, x: Array, *, out: Array | None = None) -> Array:
        """`out` may be `x`."""
        if out is None:
            assert self._result, "this layer has no scratch buffer of its own"
            out = self._result.rows(len(x))
        ops.rms_norm(out, x, self.weight.value, self.eps)
        return out

    def and_gate(self, ops: Ops, x: Array, activation: Activation, gate: Array) -> None:
        """Normalises `x` in place, and then multiplies it by activation(gate)."""
        ops.norm_and_gate(x, self.weight.value, self.eps, activation, gate)


class WeightlessRmsNorm:
    """An `RmsNorm` for which a checkpoint stores nothing, since its weights are all 1."""

    def __init__(self, builder: ManifestBuilder, width: int, eps: float) -> None:
        self.eps = eps
        self.weight = builder.constant("ones", [1.0] * width)

    def __call__(self, ops: Ops, x: Array, *, out: Array) -> Array:
        """`out` may be `x`."""
        ops.rms_norm(out, x, self.weight.value, self.eps)
        return out


class LayerNorm:
    def __init__(
        self, builder: ManifestBuilder, name: str, width: int, eps: float, *, bias: bool = True
    ) -> None:
        self.eps = eps
        self.weight = builder.tensor({f"{name}.weight": (width,)})
        self.bias = (
            builder.tensor({f"{name}.bias": (width,)})
            if bias
            else builder.constant("zeros", [0.0] * width)
        )

    def __call__(self, ops: Ops, x: Array, *, out: Array) -> Array:
        """`out` may be `x`."""
        ops.layer_norm(out, x, self.weight.value, self.bias.value, self.eps)
        return out
