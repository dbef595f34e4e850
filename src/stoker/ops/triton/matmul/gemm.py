"""One GEMM for every layout, for plain matrices, block-diagonal ones and routed experts.

Operands are [row, choice, column]. A *line* is one row's one choice: a head of a block-diagonal
matrix, or one of the experts that the row was routed to. A product is up to three launches:
`_stage` if the inputs need rotating, reordering or rounding; `_multiply` for each bank; and
`_finish` if the sums were split or came from banks that cannot finish alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stoker.ops.interface import SWIGLU, Glu
from stoker.ops.layouts import RUN, MatrixShape
from stoker.ops.rows import Part
from stoker.ops.triton.base import DeviceOps, cdiv, whole_power
from stoker.ops.triton.kernel import Count, Indices, Kernel, Real, Size, Values, inline
from stoker.ops.triton.matmul.decoders import decode_rows, decode_trellis
from stoker.ops.triton.matmul.matrices import Bank, Matrix, pack
from stoker.ops.triton.numbers import (
    clamp,
    fine_dot,
    gelu_tanh_gate,
    hadamard,
    round_weights,
    sigmoid,
)
from stoker.ops.triton.pointwise import tile, tiles

FEW = 16  # lines; a product of no more is bound by reading its weights
STAGED_LINES = tl.constexpr(16)
SUMMED = tl.constexpr(16)  # lines times parts, in a tile of partial sums


class Routing(NamedTuple):
    experts: Tensor  # [row, choice]
    first: int  # the id of the matrices' first expert
    lines: Tensor  # sorted by expert
    blocks: Tensor  # [block, 3]: an expert, a place in `lines`, and how many follow; perhaps none
    block_lines: int


class Ending(NamedTuple):
    """What becomes of the sums. The fields are the arguments of `_emit`."""

    bias: Tensor | None = None
    scale: float = 1.0
    accumulate: int = 0
    glu: Glu = SWIGLU


@inline
def _emit(
    out: tensor, inside: tensor, y: tensor, up: tensor, column: tensor, outputs: tensor,
    limit: tensor, bias: tensor, scale: tensor, accumulate: tensor, GATED: constexpr,
    ACTIVATION: constexpr,
) -> None:  # fmt: skip
    if bias is not None:
        y += tl.load(bias + column, column < outputs)
        if GATED:
            up += tl.load(bias + outputs + column, column < outputs)
    if GATED:
        y = tl.where(y > limit, limit, y)
        y *= (sigmoid(y) if ACTIVATION == "silu" else gelu_tanh_gate(y)) * clamp(up, limit)
    y = y * scale + tl.load(out, inside & (accumulate != 0), other=0.0).to(tl.float32)
    tl.store(out, y.to(out.dtype.element_ty), inside)


@Kernel
def _stage(
    out: Values, x: Values, x_stride: Size, x_step: Size, chosen: Indices, chosen_stride: Count,
    first: Count, experts: Count, members: Indices, order: Indices, scales: Values, lines: Count,
    choices: Count, inputs: Size, width: Size,
) -> None:  # fmt: skip
    """out[line] = the inputs as that line's expert wants them, padded to `width`."""
    line = tl.program_id(0).to(tl.int64) * STAGED_LINES + tl.arange(0, STAGED_LINES)[:, None]
    column = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
    row, choice, wanted = line // choices, line % choices, line < lines
    member = choice
    if chosen is not None:
        member = tl.load(chosen + row * chosen_stride + choice, wanted).to(tl.int64) - first
        wanted &= (member >= 0) & (member < experts)
    if members is not None:
        member = tl.load(members + member, wanted, other=-1).to(tl.int64)
        wanted &= member >= 0
    source, present = column, wanted & (column < inputs)
    if order is not None:
        source = tl.load(order + member * inputs + column, present, other=0)
    y = tl.load(x + row * x_stride + choice * x_step + source, present, other=0.0).to(tl.float32)
    if scales is not None:
        y = hadamard(y * tl.load(scales + member * width + column, wanted, other=0.0))
    tl.store(out + line * width + column, y.to(out.dtype.element_ty), wanted & (column < width))


@Kernel
def _multiply(
    out: Values, out_stride: Size, out_step: Size, x: Values, x_stride: Size, x_step: Size,
    sorted_lines: Indices, blocks: Indices, members: Indices, data: Values, data_stride: Size,
    scales: Values, scales_stride: Size, zeros: Values, rows: Count, choices: Count, inputs: Size,
    width: Size, height: Size, group: Count, skipped: Size, outputs: Size, all_outputs: Size,
    split_width: Size, limit: Real, bias: Values, scale: Real, accumulate: Count,
    KIND: constexpr, BITS: constexpr, SHARED: constexpr, OPERAND: constexpr, BY_HAND: constexpr,
    GATED: constexpr, ACTIVATION: constexpr, FINISH: constexpr, LINES: constexpr,
    COLUMNS: constexpr, DEPTH: constexpr,
) -> None:  # fmt: skip
    """LINES lines of one expert by COLUMNS outputs, over one split of the inputs.

    The weights are the left operand, which tensor cores can take straight from registers.
    """
    TRELLIS: constexpr = BITS > 0  # KIND is then the codebook
    place = tl.arange(0, LINES)[None, :]
    if blocks is None:  # neighbouring programs share weights, and all rows stay in the L2 cache
        bands = (rows + LINES - 1) // LINES
        top, member = tl.program_id(0) // bands * COLUMNS, tl.program_id(1)
        row, choice = tl.program_id(0) % bands * LINES + place, member
        wanted, busy = row < rows, True
    else:  # they share lines
        panels = (skipped + outputs + COLUMNS - 1) // COLUMNS
        top, block = tl.program_id(0) % panels * COLUMNS, blocks + tl.program_id(0) // panels * 3
        member, count = tl.load(block), tl.load(block + 2)
        wanted, busy = place < count, count > 0
        line = tl.load(sorted_lines + tl.load(block + 1) + place, wanted, other=0)
        row, choice = line // choices, line % choices
    if members is not None:
        member = tl.load(members + member, busy, other=-1)
        busy &= member >= 0
    if not busy:
        return
    member, row, choice = member.to(tl.int64), row.to(tl.int64), choice.to(tl.int64)
    x += row * x_stride + choice * x_step
    data += member * data_stride
    if scales is not None:
        scales += member * scales_stride
    if zeros is not None:
        zeros += member * scales_stride
    stored = top.to(tl.int64) + tl.arange(0, COLUMNS)[:, None]
    column = stored - skipped
    present = (column >= 0) & (column < outputs)
    share = (width + DEPTH * tl.num_programs(2) - 1) // (DEPTH * tl.num_programs(2)) * DEPTH
    begin = tl.program_id(2) * share
    # ptxas serialises the wgmmas of a loop that might not run. So a split that lies past the end
    # takes the first tile, whose weights exist, with an operand of zeros.
    is_empty = begin >= width
    end = tl.where(is_empty, DEPTH, tl.minimum(begin + share, width))
    begin = tl.where(is_empty, 0, begin)
    tl.assume(begin < end)
    has_inputs = wanted & (is_empty == 0)
    y = tl.full((COLUMNS, LINES), 0, tl.float32)
    up = y
    for low in range(begin, end, DEPTH):
        depth = low + tl.arange(0, DEPTH)[:, None]
        operand = tl.load(x + depth, has_inputs & (depth < inputs), other=0.0)
        if TRELLIS:
            weights = decode_trellis(data, top, low, height, KIND, BITS, COLUMNS, DEPTH)
        else:
            weights = decode_rows(
                data, scales, zeros, stored, present, low, height, width, group, KIND, SHARED,
                DEPTH,
            )  # fmt: skip
        y = fine_dot(round_weights(weights, OPERAND, BY_HAND), operand, y, OPERAND)
        if GATED:
            weights = decode_rows(
                data, scales, zeros, outputs + stored, present, low, height, width, group,
                KIND, SHARED, DEPTH,
            )  # fmt: skip
            up = fine_dot(round_weights(weights, OPERAND, BY_HAND), operand, up, OPERAND)
    if TRELLIS:  # the rotation is linear, so each split can undo its own
        y = tl.trans(hadamard(tl.trans(y))) * tl.load(scales + stored)
    out += row * out_stride + choice * out_step + column
    if FINISH:
        _emit(
            out, present & wanted, y, up, column, outputs, limit, bias, scale, accumulate, GATED,
            ACTIVATION,
        )  # fmt: skip
    else:
        out += tl.program_id(2) * split_width
        tl.store(out, y, present & wanted)
        if GATED:
            tl.store(out + all_outputs, up, present & wanted)


@inline
def summing_tile(PARTS: constexpr) -> tuple[tensor, tensor, tensor]:
    """[line, part, column], on the grid that `summing_tiles` gives. Where there are few lines,
    loading many parts at once hides the wait for each."""
    LINES: constexpr = SUMMED // PARTS
    line = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)[:, None, None]
    column = tl.program_id(1) * 128 + tl.arange(0, 128)[None, None, :]
    return line, tl.arange(0, PARTS)[None, :, None], column


def summing_tiles(lines: int, width: int, parts: int) -> tuple[int, int]:
    return cdiv(lines, SUMMED.value // parts), cdiv(width, 128)


@Kernel
def _finish(
    out: Values, out_stride: Size, out_step: Size, sums: Values, lines: Count, choices: Count,
    outputs: Size, splits: Count, limit: Real, bias: Values, scale: Real, accumulate: Count,
    GATED: constexpr, ACTIVATION: constexpr, PARTS: constexpr,
) -> None:  # fmt: skip
    line, part, column = summing_tile(PARTS)
    inside, width = (line < lines) & (column < outputs), 2 * outputs if GATED else outputs
    y = tl.full((line.shape[0], PARTS, column.shape[2]), 0, tl.float32)
    up = y
    for low in range(0, splits, PARTS):
        at, present = sums + (line * splits + low + part) * width + column, low + part < splits
        y += tl.load(at, inside & present, other=0.0)
        if GATED:
            up += tl.load(at + outputs, inside & present, other=0.0)
    y, up = tl.sum(y, 1, keep_dims=True), tl.sum(up, 1, keep_dims=True)
    out += line // choices * out_stride + line % choices * out_step + column
    _emit(out, inside, y, up, column, outputs, limit, bias, scale, accumulate, GATED, ACTIVATION)


@Kernel
def _embed(
    out: Values, out_stride: Size, tokens: Indices, data: Values, scales: Values, zeros: Values,
    rows: Count, first: Count, inputs: Size, width: Size, height: Size, group: Count, scale: Real,
    KIND: constexpr, SHARED: constexpr,
) -> None:  # fmt: skip
    row, column, inside = tile(rows, inputs)
    token = tl.load(tokens + row, row < rows, other=-1).to(tl.int64) - first
    low, known = tl.program_id(1) * column.shape[1], (token >= 0) & (token < height)
    values = decode_rows(
        data, scales, zeros, token, known, low, height, width, group, KIND, SHARED, column.shape[1]
    )
    tl.store(out + row * out_stride + column, values.to(tl.float32) * scale, inside)


def block_lines(lines: int, dtype: torch.dtype) -> int:
    """How many of an expert's lines a program takes."""
    return FEW if lines <= FEW else 64 if lines <= 256 or dtype == torch.float32 else 128


class Products(DeviceOps):
    def matrix(self, shape: MatrixShape, experts: Iterable[Iterable[Part]]) -> Any:
        return pack(self.device, shape, experts)

    def embed(self, out: Tensor, tokens: Tensor, table: Any, scale: float, first: int = 0) -> None:
        (bank,) = table.banks
        self._launch(
            _embed, tiles(*out.shape), out, tokens, bank.data, bank.scales, bank.zeros, len(out),
            first, out.shape[1], bank.width, bank.height, bank.layout.group, scale,
            KIND=bank.layout.kind, SHARED=math.gcd(bank.layout.group, 32),
        )  # fmt: skip

    def linear(
        self,
        out: Tensor,
        x: Tensor,
        matrix: Any,
        bias: Tensor | None = None,
        scale: float = 1.0,
        accumulate: bool = False,
        glu: Glu = SWIGLU,
    ) -> None:
        if len(x):
            x, out = (torch.unflatten(each, 1, (matrix.shape.experts, -1)) for each in (x, out))
            ending = Ending(bias, scale, int(accumulate), glu)
            self._product(self.device.scratch(), out, x, matrix, ending=ending)

    def _product(
        self,
        take: Callable[..., Tensor],
        out: Tensor | None,
        x: Tensor,
        matrix: Matrix,
        routing: Routing | None = None,
        ending: Ending = Ending(),  # noqa: B008
    ) -> Tensor:
        """Fills `out`. Without one, returns the bare sums as [row, choice, split, column]."""
        (rows, choices, inputs), shape, banks = x.shape, matrix.shape, matrix.banks
        # Every choice is made from the rows rounded up, so that a few steps meet all variants.
        most = whole_power(rows)
        # Inputs of plain weights stay unrounded, at twice the arithmetic, where reading the weights
        # hides that, and outside the experts in float16, the type that is chosen for accuracy.
        careful = self.dtype == "float16" and not routing and any(b.scales is None for b in banks)
        held = torch.float32 if careful else self._stored
        lines = routing.block_lines if routing else block_lines(most, held)
        bands = choices * (most if routing else cdiv(most, lines))
        panels = cdiv(shape.outputs, self._tile(banks[0], lines)[0])
        splits = self._splits(bands * panels, inputs // 256)
        alone = all(b.layout.kind != "trellis" and b.halves == 1 + shape.gated for b in banks)
        finish = out is not None and alone and splits == 1
        width = shape.outputs * (1 + shape.gated)
        sums = out if out is not None and finish else take(rows, choices, splits, width)
        for bank in banks:
            columns, depth, operand = self._tile(bank, lines)
            wanted = x.dtype if bank.scales is None and (careful or lines == FEW) else operand
            staged = self._staged(take, x, bank, wanted, routing, shape.experts)
            blocks, heads = (len(routing.blocks), 1) if routing else (cdiv(rows, lines), choices)
            grid = blocks * cdiv(bank.skipped + bank.outputs, columns), heads, splits
            trellis = bank.layout.kind == "trellis"
            bias = ending.bias[bank.column :] if finish and ending.bias is not None else None
            self._launch(
                _multiply, grid, sums[..., bank.column :], staged,
                *((routing.lines, routing.blocks) if routing else (None, None)), bank.members,
                bank.data, bank.scales, bank.zeros, rows, choices, staged.shape[2], bank.width,
                bank.height, bank.layout.group, bank.skipped, bank.outputs, shape.outputs, width,
                ending.glu.limit, bias, ending.scale, ending.accumulate,
                KIND=bank.layout.codebook if trellis else bank.layout.kind,
                BITS=bank.layout.bits * trellis, SHARED=math.gcd(bank.layout.group, depth),
                OPERAND=getattr(tl, str(operand).removeprefix("torch.")), GATED=bank.halves == 2,
                BY_HAND=operand == torch.bfloat16 and self.device.hardware.target.backend == "hip",
                ACTIVATION=ending.glu.activation, FINISH=finish, LINES=lines, COLUMNS=columns,
                DEPTH=depth,
                warps=4 if lines == FEW else 8, stages=self.device.hardware.stages,
            )  # fmt: skip
        if out is not None and not finish:
            parts, count = SUMMED.value if splits > 3 else 1, rows * choices
            self._launch(
                _finish, summing_tiles(count, shape.outputs, parts), out, sums, count, choices,
                shape.outputs, splits, ending.glu.limit, ending.bias, ending.scale,
                ending.accumulate, GATED=shape.gated, ACTIVATION=ending.glu.activation, PARTS=parts,
            )  # fmt: skip
        return sums

    def _tile(self, bank: Bank, lines: int) -> tuple[int, int, torch.dtype]:
        """A program's outputs, the inputs that it takes at once, and the type that it multiplies.

        Each stage of a loop holds at most 32 KiB, so that it fits on every card.
        """
        operand = bank.data.dtype if bank.scales is None else self._stored
        stretch = self.device.hardware.stretch
        depth = 128 * stretch // operand.itemsize
        if bank.layout.kind == "trellis":  # its values are float16, and its rotation spans a run
            return RUN, min(RUN, depth), torch.float16 if operand == torch.bfloat16 else operand
        columns = 128 * stretch // bank.halves
        if lines == FEW:
            columns, depth = 64 * stretch, 2 * depth // (bank.halves if bank.scales is None else 1)
        return columns, min(depth, whole_power(bank.width)), operand

    def _staged(
        self,
        take: Callable[..., Tensor],
        x: Tensor,
        bank: Bank,
        dtype: torch.dtype,
        routing: Routing | None,
        experts: int,
    ) -> Tensor:
        """`x` as the bank wants it, so that this is done once and not by every program."""
        rows, choices, inputs = x.shape
        own = bank.order is not None or bank.input_scales is not None  # to each expert
        if not own and x.dtype == dtype:
            return x
        kept = choices if own or x.stride(1) else 1
        staged = take(rows, kept, bank.width, dtype=dtype)
        chosen = (routing.experts, routing.first) if routing and own else (None, 0)
        self._launch(
            _stage, (cdiv(rows * kept, STAGED_LINES.value), cdiv(bank.width, RUN)), staged, x,
            *chosen, experts, bank.members if own else None, bank.order, bank.input_scales,
            rows * kept, kept, inputs, bank.width,
        )  # fmt: skip
        return staged.expand(rows, choices, -1)
