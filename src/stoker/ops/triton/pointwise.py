"""Norms, activations, RoPE and copies: the ops that treat each row on its own."""

from __future__ import annotations

import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stoker.ops.interface import Activation
from stoker.ops.triton.base import TILE, DeviceOps, cdiv, next_power_of_2
from stoker.ops.triton.kernel import Count, Indices, Kernel, Real, Size, Values, inline
from stoker.ops.triton.numbers import gelu_gate, gelu_tanh_gate, sigmoid, soft_capped, softplus

TILE_COLUMNS = tl.constexpr(256)
TILE_ROWS = tl.constexpr(TILE // 256)


@inline
def tile(rows: tensor, width: tensor) -> tuple[tensor, tensor, tensor]:
    """Returns this program's rows, its columns and their mask, on the grid from `tiles`."""
    row = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    column = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    return row, column, (row < rows) & (column < width)


def tiles(rows: int, width: int) -> tuple[int, int]:
    return cdiv(rows, TILE_ROWS.value), cdiv(width, TILE_COLUMNS.value)


@Kernel
def _normalise(
    out: Values,
    out_stride: Size,
    x: Values,
    x_stride: Size,
    weight: Values,
    bias: Values,
    runs: Count,
    per_row: Count,
    eps: Real,
    WIDTH: constexpr,
    BLOCK: constexpr,
    RUNS: constexpr,
) -> None:
    """Applies RMSNorm, or LayerNorm if there is a bias, to runs of WIDTH values.

    A run is a whole row or one head of it. There are `runs` in all, and RUNS for each program.
    """
    run = tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)[:, None]
    place = tl.arange(0, BLOCK)[None, :]
    row = run // per_row
    column = run % per_row * WIDTH + place
    inside = (run < runs) & (place < WIDTH)
    y = tl.load(x + row * x_stride + column, inside, other=0.0)
    if bias is not None:
        y = tl.where(inside, y - tl.sum(y, 1)[:, None] / WIDTH, 0.0)
    y *= tl.rsqrt(tl.sum(y * y, 1)[:, None] / WIDTH + eps)
    y *= tl.load(weight + place, place < WIDTH)
    if bias is not None:
        y += tl.load(bias + place, place < WIDTH)
    tl.store(out + row * out_stride + column, y, inside)


@Kernel
def _activate(
    x: Values,
    x_stride: Size,
    gate: Values,
    gate_stride: Size,
    rows: Count,
    width: Size,
    KIND: constexpr,
    RUN: constexpr,
) -> None:
    """Sets x = f(x), or x *= f(gate). The gate has one column for each RUN of `x`."""
    row, column, inside = tile(rows, width)
    value = tl.load(x + row * x_stride + column, inside)
    activated = value
    if gate is not None:
        activated = tl.load(gate + row * gate_stride + column // RUN, inside)
    if KIND == "sigmoid":
        activated = sigmoid(activated)
    elif KIND == "silu":
        activated *= sigmoid(activated)
    elif KIND == "softplus":
        activated = softplus(activated)
    elif KIND == "gelu":
        activated *= gelu_gate(activated)
    else:
        activated *= gelu_tanh_gate(activated)
    tl.store(x + row * x_stride + column, activated if gate is None else value * activated, inside)


@Kernel
def _soft_cap(x: Values, x_stride: Size, rows: Count, width: Size, cap: Real) -> None:
    row, column, inside = tile(rows, width)
    x += row * x_stride + column
    tl.store(x, soft_capped(tl.load(x, inside), cap), inside)


@Kernel
def _scale_by_position(
    x: Values,
    x_stride: Size,
    positions: Indices,
    rows: Count,
    width: Size,
    beta: Real,
    period: Count,
) -> None:
    row, column, inside = tile(rows, width)
    periods = tl.load(positions + row, row < rows, other=0) // period
    x += row * x_stride + column
    tl.store(x, tl.load(x, inside) * (1 + beta * tl.log(1 + periods.to(tl.float32))), inside)


@Kernel
def _add(x: Values, x_stride: Size, y: Values, y_stride: Size, rows: Count, width: Size) -> None:
    row, column, inside = tile(rows, width)
    total = tl.load(x + row * x_stride + column, inside)
    total += tl.load(y + row * y_stride + column, inside)
    tl.store(x + row * x_stride + column, total, inside)


@Kernel
def _rescale(
    x: Values,
    x_stride: Size,
    scales: Values,
    centres: Values,
    rows: Count,
    width: Size,
    SHARED: constexpr,
) -> None:
    """Sets x = (x - centres) * scales. With SHARED, each of those is one value for all columns."""
    row, column, inside = tile(rows, width)
    place = tl.zeros_like(column) if SHARED else column
    value = tl.load(x + row * x_stride + column, inside)
    if centres is not None:
        value -= tl.load(centres + place, column < width)
    value *= tl.load(scales + place, column < width)
    tl.store(x + row * x_stride + column, value, inside)


@Kernel
def _clamp(
    out: Values,
    out_stride: Size,
    x: Values,
    x_stride: Size,
    bounds: Values,
    rows: Count,
    width: Size,
) -> None:
    row, column, inside = tile(rows, width)
    lowest = tl.load(bounds)
    highest = tl.load(bounds + 1)
    value = tl.load(x + row * x_stride + column, inside)
    value = tl.where(value < lowest, lowest, value)
    tl.store(out + row * out_stride + column, tl.where(value > highest, highest, value), inside)


@Kernel
def _multiply_elements(
    x: Values, x_stride: Size, y: Values, y_stride: Size, rows: Count, width: Size
) -> None:
    row, column, inside = tile(rows, width)
    product = tl.load(x + row * x_stride + column, inside)
    product *= tl.load(y + row * y_stride + column, inside)
    tl.store(x + row * x_stride + column, product, inside)


@Kernel
def _gather(
    out: Values,
    out_stride: Size,
    x: Values,
    x_stride: Size,
    sources: Indices,
    rows: Count,
    height: Count,
    width: Size,
) -> None:
    """Sets out = x[sources]. Without sources it copies `x`, and without `x` it writes zeros."""
    row, column, inside = tile(rows, width)
    y = 0.0
    if sources is not None:
        source = tl.load(sources + row, row < rows, other=-1).to(tl.int64)
        found = inside & (source >= 0) & (source < height)
        y = tl.load(x + source * x_stride + column, found, other=0.0)
    elif x is not None:
        y = tl.load(x + row.to(tl.int64) * x_stride + column, inside)
    tl.store(out + row * out_stride + column, y, inside)


@Kernel
def _mean_rows(
    out: Values,
    out_stride: Size,
    x: Values,
    x_stride: Size,
    spans: Indices,
    spans_stride: Count,
    height: Count,
    width: Size,
) -> None:
    """Averages one tile of columns over one span. The grid is (spans, tiles of columns)."""
    item = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    begin = tl.maximum(tl.load(spans + item * spans_stride), 0)
    end = tl.minimum(tl.load(spans + item * spans_stride + 1), height)
    total = tl.full((TILE_ROWS, TILE_COLUMNS), 0, tl.float32)
    for start in range(begin, end, TILE_ROWS):
        row = (start + tl.arange(0, TILE_ROWS)[:, None]).to(tl.int64)
        total += tl.load(x + row * x_stride + column, (row < end) & (column < width), other=0.0)
    mean = tl.sum(total, 0)[None, :] / tl.maximum(end - begin, 1)
    tl.store(out + item * out_stride + column, mean, column < width)


@Kernel
def _rope_angles(
    out: Values,
    out_stride: Size,
    positions: Indices,
    frequencies: Values,
    rows: Count,
    pairs: Size,
    scale: Real,
) -> None:
    row, pair, inside = tile(rows, pairs)
    position = tl.load(positions + row, row < rows).to(tl.float32)
    angle = (position * tl.load(frequencies + pair, pair < pairs)).to(tl.float64)
    # The angle is reduced to one turn in fp64, since a GPU's sine may be accurate only near zero.
    turn = tl.full((1, 1), 6.283185307179586, tl.float64)
    angle = (angle - tl.floor(angle / turn + 0.5) * turn).to(tl.float32)
    tl.store(out + row * out_stride + pair, tl.cos(angle) * scale, inside)
    tl.store(out + row * out_stride + pairs + pair, tl.sin(angle) * scale, inside)


@Kernel
def _rope(
    x: Values,
    x_stride: Size,
    angles: Values,
    angles_stride: Size,
    rows: Count,
    heads: Count,
    HEAD: constexpr,
    PAIRS: constexpr,
    INTERLEAVED: constexpr,
) -> None:
    row, column, inside = tile(rows, heads * PAIRS)
    pair = column % PAIRS
    first = x + row * x_stride + column // PAIRS * HEAD + (2 * pair if INTERLEAVED else pair)
    second = first + (1 if INTERLEAVED else PAIRS)
    angle = angles + row * angles_stride + pair
    a = tl.load(first, inside)
    b = tl.load(second, inside)
    cos = tl.load(angle, inside)
    sin = tl.load(angle + PAIRS, inside)
    tl.store(first, a * cos - b * sin, inside)
    tl.store(second, b * cos + a * sin, inside)


class Pointwise(DeviceOps):
    def gather(self, out: Tensor, x: Tensor, sources: Tensor) -> None:
        self._launch(
            _gather,
            tiles(*out.shape),
            out=out,
            x=x,
            sources=sources,
            rows=len(out),
            height=len(x),
            width=out.shape[1],
        )

    def mean_rows(self, out: Tensor, x: Tensor, spans: Tensor) -> None:
        width = out.shape[1]
        grid = len(out), cdiv(width, TILE_COLUMNS.value)
        self._launch(_mean_rows, grid, out=out, x=x, spans=spans, height=len(x), width=width)

    def copy(self, out: Tensor, x: Tensor) -> None:
        rows = min(len(out), len(x))
        width = x.shape[1]
        self._launch(
            _gather,
            tiles(rows, width),
            out=out,
            x=x,
            sources=None,
            rows=rows,
            height=0,
            width=width,
        )

    def add(self, x: Tensor, y: Tensor) -> None:
        self._launch(_add, tiles(*x.shape), x=x, y=y, rows=x.shape[0], width=x.shape[1])

    def rescale(self, x: Tensor, scales: Tensor, centres: Tensor | None = None) -> None:
        self._launch(
            _rescale,
            tiles(*x.shape),
            x=x,
            scales=scales,
            centres=centres,
            rows=len(x),
            width=x.shape[1],
            SHARED=len(scales) == 1,
        )

    def clamp(self, out: Tensor, x: Tensor, bounds: Tensor) -> None:
        rows, width = x.shape
        self._launch(
            _clamp, tiles(rows, width), out=out, x=x, bounds=bounds, rows=rows, width=width
        )

    def multiply(self, x: Tensor, y: Tensor) -> None:
        self._launch(
            _multiply_elements, tiles(*x.shape), x=x, y=y, rows=x.shape[0], width=x.shape[1]
        )

    def clear(self, x: Tensor) -> None:
        self._launch(
            _gather,
            tiles(*x.shape),
            out=x,
            x=None,
            sources=None,
            rows=len(x),
            height=0,
            width=x.shape[1],
        )

    def rms_norm(self, out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
        self.layer_norm(out, x, weight, None, eps)

    def layer_norm(
        self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float
    ) -> None:
        width = len(weight)
        block = next_power_of_2(len(weight))
        runs = x.numel() // width
        runs_per_program = cdiv(TILE, block)
        self._launch(
            _normalise,
            (cdiv(runs, runs_per_program),),
            out=out,
            x=x,
            weight=weight,
            bias=bias,
            runs=runs,
            per_row=x.shape[1] // width,
            eps=eps,
            WIDTH=width,
            BLOCK=block,
            RUNS=runs_per_program,
            warps=8 if block > TILE else 4,
        )

    def activate(self, x: Tensor, kind: Activation, gate: Tensor | None = None) -> None:
        self._launch(
            _activate,
            tiles(*x.shape),
            x=x,
            gate=gate,
            rows=x.shape[0],
            width=x.shape[1],
            KIND=kind,
            RUN=1 if gate is None else x.shape[1] // gate.shape[1],
        )

    def soft_cap(self, x: Tensor, cap: float) -> None:
        self._launch(_soft_cap, tiles(*x.shape), x=x, rows=len(x), width=x.shape[1], cap=cap)

    def scale_by_position(self, x: Tensor, positions: Tensor, beta: float, period: int) -> None:
        self._launch(
            _scale_by_position,
            tiles(*x.shape),
            x=x,
            positions=positions,
            rows=len(x),
            width=x.shape[1],
            beta=beta,
            period=period,
        )

    def rope_angles(
        self, out: Tensor, positions: Tensor, frequencies: Tensor, scale: float
    ) -> None:
        rows = len(out)
        pairs = len(frequencies)
        self._launch(
            _rope_angles,
            tiles(rows, pairs),
            out=out,
            positions=positions,
            frequencies=frequencies,
            rows=rows,
            pairs=pairs,
            scale=scale,
        )

    def rope(self, x: Tensor, angles: Tensor, head_dim: int, interleaved: bool = False) -> None:
        heads = x.shape[1] // head_dim
        pairs = angles.shape[1] // 2
        grid = tiles(len(x), heads * pairs)
        self._launch(
            _rope,
            grid,
            x=x,
            angles=angles,
            rows=len(x),
            heads=heads,
            HEAD=head_dim,
            PAIRS=pairs,
            INTERLEAVED=interleaved,
        )
