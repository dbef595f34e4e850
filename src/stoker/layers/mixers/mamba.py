"""Mamba-2: a short convolution, a selective scan and a gated norm, between two projections."""

import math
from typing import NamedTuple

from stoker.layers.interface import ForwardBatch
from stoker.layers.linear import Linear, RowParallelLinear, Span, split_columns
from stoker.layers.mixers.journal import Journal
from stoker.manifest.builder import ManifestBuilder
from stoker.ops.interface import Array, Ops, ScanConstants, scan_state_floats


class MambaShape(NamedTuple):
    hidden_size: int
    num_heads: int
    head_dim: int
    num_groups: int  # of neighbouring heads, which share B and C and are normalised together
    state_size: int
    conv_kernel_size: int

    @property
    def inner_size(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def xbc_width(self) -> int:
        return self.inner_size + 2 * self.num_groups * self.state_size


class Mamba2:
    """Each rank has a share of the heads. With fewer groups than ranks, neighbours divide one."""

    def __init__(
        self,
        builder: ManifestBuilder,
        name: str,
        shape: MambaShape,
        *,
        norm_eps: float,
        step_limits: tuple[float, float] = (0.0, math.inf),
        conv_bias: bool = True,
        projection_bias: bool = False,
    ) -> None:
        heads = builder.sharding.share(shape.num_heads, "Mamba heads")
        groups = builder.sharding.replicated_share(shape.num_groups, "Mamba groups")
        own = self._own = shape._replace(num_heads=len(heads), num_groups=len(groups))
        self._step_limits = step_limits

        # The projection's outputs are the gate, x, B, C and the steps. The convolution has the
        # middle three.
        channels = _scaled(heads, shape.head_dim)
        b_rows = _shifted(_scaled(groups, shape.state_size), shape.inner_size)
        xbc_rows = [channels, b_rows, _shifted(b_rows, shape.num_groups * shape.state_size)]
        first_step = shape.inner_size + shape.xbc_width
        projected_rows = [
            channels,
            *(_shifted(rows, shape.inner_size) for rows in xbc_rows),
            _shifted(heads, first_step),
        ]
        in_proj = f"{name}.in_proj"
        self.in_proj = Linear(
            builder,
            {in_proj: first_step + shape.num_heads},
            shape.hidden_size,
            spans=[Span(in_proj, rows.start, len(rows)) for rows in projected_rows],
            bias=projection_bias,
            scratch="qkv",
        )
        self.conv_weight = builder.tensor(
            {f"{name}.conv1d.weight": (shape.xbc_width, 1, shape.conv_kernel_size)},
            rows=xbc_rows,
            transform="transpose",
        )
        self.conv_bias = None
        if conv_bias:
            bias_shape = {f"{name}.conv1d.bias": (shape.xbc_width,)}
            self.conv_bias = builder.tensor(bias_shape, rows=xbc_rows)
        per_head = (shape.num_heads,)
        self.rates = builder.tensor({f"{name}.A_log": per_head}, rows=[heads], transform="exp")
        self.step_biases = builder.tensor({f"{name}.dt_bias": per_head}, rows=[heads])
        self.skips = builder.tensor({f"{name}.D": per_head}, rows=[heads])
        self.norm = _GatedNorm(builder, f"{name}.norm", shape, channels, norm_eps)
        self.out_proj = RowParallelLinear(
            builder,
            f"{name}.out_proj",
            inputs=shape.inner_size,
            outputs=shape.hidden_size,
            bias=projection_bias,
        )

        self.conv_state = builder.state(f"{name}.conv", shape.conv_kernel_size * own.xbc_width)
        num_floats = scan_state_floats(own.num_heads, shape.head_dim, shape.state_size)
        self.state = builder.state(f"{name}.scan", num_floats)
        widths = own.xbc_width, own.num_heads
        self._journal = builder.register(Journal(name, self._advance, widths))
        self._scanned = builder.scratch("attention", own.inner_size)

    def __call__(
        self, ops: Ops, x: Array, batch: ForwardBatch, *, add_to: Array, scale: float = 1.0
    ) -> None:
        own = self._own
        gate, xbc, steps = split_columns(self.in_proj(ops, x), own.inner_size, own.xbc_width)
        self._journal(ops, batch, xbc, steps)
        y = self._scanned.rows(len(x))
        self.norm.normalise_in_place(ops, y, gate)
        self.out_proj(ops, y, add_to=add_to, scale=scale)

    def _advance(self, ops: Ops, batch: ForwardBatch, xbc: Array, steps: Array) -> None:
        bias = self.conv_bias.value if self.conv_bias else None
        ops.convolve(xbc, self.conv_weight.value, self.conv_state.value, batch.sequences, bias=bias)
        min_step, max_step = self._step_limits
        constants = ScanConstants(
            rates=self.rates.value,
            biases=self.step_biases.value,
            skips=self.skips.value,
            min_step=min_step,
            max_step=max_step,
        )
        ops.selective_scan(
            self._scanned.rows(len(xbc)),
            xbc,
            steps,
            constants=constants,
            state_size=self._own.state_size,
            states=self.state.value,
            batch=batch.sequences,
        )


class _GatedNorm:
    """Computes RMSNorm(x * silu(gate)) in each group of heads.

    Ranks that divide a group exchange the mean squares of their parts, which is one float a row.
    """

    def __init__(
        self, builder: ManifestBuilder, name: str, shape: MambaShape, channels: range, eps: float
    ) -> None:
        ranks = self._ranks = builder.sharding.tensor
        self._eps = eps
        self._own_groups = max(1, shape.num_groups // ranks.size)
        self._ranks_per_group = max(1, ranks.size // shape.num_groups)
        self.weight = builder.tensor({f"{name}.weight": (shape.inner_size,)}, rows=[channels])
        if self._ranks_per_group > 1:
            self._own_mean_square = builder.scratch("mean square", 1)
            self._mean_squares = builder.scratch("mean squares", ranks.size)

    def normalise_in_place(self, ops: Ops, x: Array, gate: Array) -> None:
        parts = None
        if self._ranks_per_group > 1:
            own = self._own_mean_square.rows(len(x))
            ops.gated_mean_square(own, x, gate)
            gathered = self._ranks.all_gather(self._mean_squares.rows(len(x)), own)
            first = self._ranks.rank - self._ranks.rank % self._ranks_per_group
            parts = gathered[:, first : first + self._ranks_per_group]
        ops.gated_norm(
            x, gate, self.weight.value, groups=self._own_groups, eps=self._eps, mean_squares=parts
        )


def _scaled(items: range, width: int) -> range:
    """Returns the rows of these items, if each item has `width` rows."""
    return range(items.start * width, items.stop * width)


def _shifted(rows: range, offset: int) -> range:
    return range(rows.start + offset, rows.stop + offset)
