"""Norms, activations and rotations: ops in which every row stands alone."""

from __future__ import annotations

import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stoker.ops.interface import Activation
from stoker.ops.triton.base import TILE, DeviceOps, cdiv, whole_power
from stoker.ops.triton.kernel import Count, Indices, Kernel, Real, Size, Values, inline
from stoker.ops.triton.numbers import gelu_tanh_gate, sigmoid

STRIP = tl.constexpr(256)  # columns of a tile
BAND = tl.constexpr(TILE // 256)  # and its rows


@inline
def tile(rows: tensor, width: tensor) -> tuple[tensor, tensor, tensor]:
    """This program's rows and columns in the grid `tiles` gives, and which places exist."""
    row = tl.program_id(0).to(tl.int64) * BAND + tl.arange(0, BAND)[:, None]
    column = tl.program_id(1) * STRIP + tl.arange(0, STRIP)[None, :]
    return row, column, (row < rows) & (column < width)


def tiles(rows: int, width: int) -> tuple[int, int]:
    return cdiv(rows, BAND.value), cdiv(width, STRIP.value)


@Kernel
def _normalise(
    out: Values, out_stride: Size, x: Values, x_stride: Size, weight: Values, bias: Values,
    runs: Count, per_row: Count, eps: Real, WIDTH: constexpr, BLOCK: constexpr, RUNS: constexpr,
) -> None:  # fmt: skip
    """With a bias, it also takes away the mean."""
    run = tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)[:, None]
    place = tl.arange(0, BLOCK)[None, :]
    row, column = run // per_row, run % per_row * WIDTH + place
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
    x: Values, x_stride: Size, gate: Values, gate_stride: Size, rows: Count, width: Size,
    KIND: constexpr, BY_ROW: constexpr,
) -> None:  # fmt: skip
    row, column, inside = tile(rows, width)
    y = tl.load(x + row * x_stride + column, inside)
    if gate is None:
        z = y
    elif BY_ROW:
        z = tl.load(gate + row * gate_stride, row < rows)
    else:
        z = tl.load(gate + row * gate_stride + column, inside)
    if KIND == "sigmoid":
        z = sigmoid(z)
    elif KIND == "silu":
        z *= sigmoid(z)
    elif KIND == "gelu":
        z *= 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)
    else:
        z *= gelu_tanh_gate(z)
    tl.store(x + row * x_stride + column, z if gate is None else y * z, inside)


@Kernel
def _add(x: Values, x_stride: Size, y: Values, y_stride: Size, rows: Count, width: Size) -> None:
    row, column, inside = tile(rows, width)
    total = tl.load(x + row * x_stride + column, inside)
    total += tl.load(y + row * y_stride + column, inside)
    tl.store(x + row * x_stride + column, total, inside)


@Kernel
def _gather(
    out: Values, out_stride: Size, x: Values, x_stride: Size, sources: Indices, rows: Count,
    height: Count, width: Size,
) -> None:  # fmt: skip
    """Without sources, it copies. Without `x` either, it clears."""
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
def _rope_angles(
    out: Values, out_stride: Size, positions: Indices, frequencies: Values, rows: Count,
    pairs: Size, scale: Real,
) -> None:  # fmt: skip
    row, pair, inside = tile(rows, pairs)
    position = tl.load(positions + row, row < rows).to(tl.float32)
    angle = (position * tl.load(frequencies + pair, pair < pairs)).to(tl.float64)
    # Whole turns go in fp64, since a card's own sine may be exact only near zero.
    turn = tl.full((1, 1), 6.283185307179586, tl.float64)
    angle = (angle - tl.floor(angle / turn + 0.5) * turn).to(tl.float32)
    tl.store(out + row * out_stride + pair, tl.cos(angle) * scale, inside)
    tl.store(out + row * out_stride + pairs + pair, tl.sin(angle) * scale, inside)


@Kernel
def _rope(
    x: Values, x_stride: Size, angles: Values, angles_stride: Size, rows: Count, heads: Count,
    HEAD: constexpr, PAIRS: constexpr,
) -> None:  # fmt: skip
    row, column, inside = tile(rows, heads * PAIRS)
    first = x + row * x_stride + column // PAIRS * HEAD + column % PAIRS
    angle = angles + row * angles_stride + column % PAIRS
    a, b = tl.load(first, inside), tl.load(first + PAIRS, inside)
    cos, sin = tl.load(angle, inside), tl.load(angle + PAIRS, inside)
    tl.store(first, a * cos - b * sin, inside)
    tl.store(first + PAIRS, b * cos + a * sin, inside)


class Pointwise(DeviceOps):
    def gather(self, out: Tensor, x: Tensor, sources: Tensor) -> None:
        self._launch(_gather, tiles(*out.shape), out, x, sources, len(out), len(x), out.shape[1])

    def copy(self, out: Tensor, x: Tensor) -> None:
        rows, width = min(len(out), len(x)), x.shape[1]
        self._launch(_gather, tiles(rows, width), out, x, None, rows, 0, width)

    def add(self, x: Tensor, y: Tensor) -> None:
        self._launch(_add, tiles(*x.shape), x, y, *x.shape)

    def clear(self, x: Tensor) -> None:
        self._launch(_gather, tiles(*x.shape), x, None, None, len(x), 0, x.shape[1])

    def rms_norm(self, out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
        self.layer_norm(out, x, weight, None, eps)

    def layer_norm(
        self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float
    ) -> None:
        width, block = len(weight), whole_power(len(weight))
        runs, together = x.numel() // width, cdiv(TILE, block)
        self._launch(
            _normalise, (cdiv(runs, together),), out, x, weight, bias, runs, x.shape[1] // width,
            eps, WIDTH=width, BLOCK=block, RUNS=together, warps=8 if block > TILE else 4,
        )  # fmt: skip

    def activate(self, x: Tensor, kind: Activation, gate: Tensor | None = None) -> None:
        by_row = gate is not None and gate.shape[1] == 1
        self._launch(_activate, tiles(*x.shape), x, gate, *x.shape, KIND=kind, BY_ROW=by_row)

    def rope_angles(
        self, out: Tensor, positions: Tensor, frequencies: Tensor, scale: float
    ) -> None:
        shape = len(out), len(frequencies)
        self._launch(_rope_angles, tiles(*shape), out, positions, frequencies, *shape, scale)

    def rope(self, x: Tensor, angles: Tensor, head_dim: int) -> None:
        heads, pairs = x.shape[1] // head_dim, angles.shape[1] // 2
        grid = tiles(len(x), heads * pairs)
        self._launch(_rope, grid, x, angles, len(x), heads, HEAD=head_dim, PAIRS=pairs)
