"""One GEMM for every weight layout, and for dense matrices, block-diagonal ones and MoE.

Activations are [row, choice, column]. A choice is one of the experts that the row was routed to, or
one head of a block-diagonal matrix. A dense matrix has one. A "line" is a pair of a row and a
choice, so lines are the GEMM's M dimension. `matrices.py` defines a bank.

A product takes up to three kernels:

- `_stage` prepares the activations, if they need rotating, reordering or rounding.
- `_multiply` runs once for each bank, perhaps with the inputs split among programs (split-K).
- `_finish` adds the splits and applies the epilogue, unless `_multiply` could do that itself.

With LoRA, the kernels of `adapters.py` change the sums before `_finish`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from stoker.ops.interface import SWIGLU, Adapters, Glu
from stoker.ops.layouts import RUN, MatrixShape
from stoker.ops.rows import Part
from stoker.ops.triton.base import cdiv, next_power_of_2
from stoker.ops.triton.kernel import Count, Indices, Kernel, Real, Size, Values, inline
from stoker.ops.triton.matmul.adapters import Adapting
from stoker.ops.triton.matmul.decoders import decode_rows, decode_trellis
from stoker.ops.triton.matmul.matrices import Bank, Matrix, pack
from stoker.ops.triton.numbers import (
    clamp,
    compensated_dot,
    gelu_gate,
    gelu_tanh_gate,
    hadamard,
    round_weights,
    sigmoid,
)
from stoker.ops.triton.pointwise import TILE_COLUMNS, tile, tiles

FEW = 16  # lines; a product of no more is bound by reading its weights
STAGED_LINES = tl.constexpr(16)  # lines for each program of `_stage`
SUMMED = tl.constexpr(16)  # lines times parts, in a tile of partial sums


class Routing(NamedTuple):
    """The lines of an MoE layer, sorted by expert and cut into blocks for `_multiply`."""

    experts: Tensor  # [row, choice]
    first: int  # the id of this rank's first expert
    lines: Tensor  # sorted by expert
    # [block, 3]: an expert, a start in `lines`, and how many of that expert's lines remain from
    # there. An unused block has a count of 0 or less.
    blocks: Tensor
    block_lines: int  # the most lines in a block


class Epilogue(NamedTuple):
    """What is applied to a product's sums. The fields are arguments of `_apply_epilogue`."""

    bias: Tensor | None = None  # if the lines are routed, one expert's after another's
    scale: float = 1.0
    accumulate: int = 0
    glu: Glu = SWIGLU


@inline
def _apply_epilogue(
    out: tensor,
    inside: tensor,
    y: tensor,
    up: tensor,
    column: tensor,
    outputs: tensor,
    limit: tensor,
    slope: tensor,
    up_offset: tensor,
    bias: tensor,
    scale: tensor,
    accumulate: tensor,
    GATED: constexpr,
    ACTIVATION: constexpr,
) -> None:
    """Adds the bias, activates, scales, and stores or accumulates. If GATED, `y` is the gate."""
    if bias is not None:
        y += tl.load(bias + column, column < outputs)
        if GATED:
            up += tl.load(bias + outputs + column, column < outputs)
    if GATED:
        y = tl.where(y > limit, limit, y)
        if ACTIVATION == "silu":
            factor = sigmoid(slope * y)
        else:
            factor = gelu_gate(y) if ACTIVATION == "gelu" else gelu_tanh_gate(y)
        y *= factor * (clamp(up, limit) + up_offset)
    elif ACTIVATION == "relu2":
        y = tl.where(y < 0, 0.0, y * y)
    elif ACTIVATION == "plain_gelu":
        y *= gelu_gate(y)
    elif ACTIVATION == "plain_gelu_tanh":
        y *= gelu_tanh_gate(y)
    y = y * scale + tl.load(out, inside & (accumulate != 0), other=0.0).to(tl.float32)
    tl.store(out, y.to(out.dtype.element_ty), inside)


@Kernel
def _stage(
    out: Values,
    x: Values,
    x_stride: Size,
    x_step: Size,
    chosen: Indices,
    chosen_stride: Count,
    first: Count,
    experts: Count,
    members: Indices,
    order: Indices,
    scales: Values,
    lines: Count,
    choices: Count,
    inputs: Size,
    width: Size,
) -> None:
    """Sets out[line] to the line's activations as its expert's weights expect them.

    They are reordered by `order`, or scaled and rotated for EXL3, then padded to `width` and
    converted to the dtype of `out`. `chosen` is each line's expert, if the lines are routed.
    """
    line = tl.program_id(0).to(tl.int64) * STAGED_LINES + tl.arange(0, STAGED_LINES)[:, None]
    column = tl.program_id(1) * 128 + tl.arange(0, 128)[None, :]
    row = line // choices
    choice = line % choices
    wanted = line < lines
    member = choice
    if chosen is not None:
        member = tl.load(chosen + row * chosen_stride + choice, wanted).to(tl.int64) - first
        wanted &= (member >= 0) & (member < experts)
    if members is not None:
        member = tl.load(members + member, wanted, other=-1).to(tl.int64)
        wanted &= member >= 0
    source = column
    present = wanted & (column < inputs)
    if order is not None:
        source = tl.load(order + member * inputs + column, present, other=0)
    y = tl.load(x + row * x_stride + choice * x_step + source, present, other=0.0).to(tl.float32)
    if scales is not None:
        y = hadamard(y * tl.load(scales + member * width + column, wanted, other=0.0))
    tl.store(out + line * width + column, y.to(out.dtype.element_ty), wanted & (column < width))


@Kernel
def _multiply(
    out: Values,
    out_stride: Size,
    out_step: Size,
    x: Values,
    x_stride: Size,
    x_step: Size,
    sorted_lines: Indices,
    blocks: Indices,
    members: Indices,
    data: Values,
    data_stride: Size,
    high: Values,
    high_stride: Size,
    scales: Values,
    scales_stride: Size,
    super_scales: Values,
    super_scales_stride: Size,
    zeros: Values,
    rows: Count,
    choices: Count,
    inputs: Size,
    width: Size,
    height: Size,
    group: Count,
    super_group: Count,
    skipped: Size,
    outputs: Size,
    all_outputs: Size,
    split_width: Size,
    limit: Real,
    slope: Real,
    up_offset: Real,
    bias: Values,
    scale: Real,
    accumulate: Count,
    KIND: constexpr,
    BITS: constexpr,
    SCALES: constexpr,
    MINIMUMS: constexpr,
    SHARED: constexpr,
    SUPER_SHARED: constexpr,
    TRELLIS: constexpr,
    OPERAND: constexpr,
    BY_HAND: constexpr,
    GATED: constexpr,
    ACTIVATION: constexpr,
    FINISH: constexpr,
    LINES: constexpr,
    COLUMNS: constexpr,
    DEPTH: constexpr,
) -> None:
    """Computes LINES lines of one expert by COLUMNS outputs, over one split of the inputs.

    The grid is (tiles of lines times tiles of outputs, heads, splits). The loop takes DEPTH inputs
    at a time. With FINISH it applies the epilogue, and otherwise it stores sums for `_finish`. The
    weights are the left operand, which tensor cores can take straight from registers. With
    TRELLIS, KIND is the codebook.
    """
    place = tl.arange(0, LINES)[None, :]
    if blocks is None:  # dense: neighbouring programs share weights, and the rows stay in L2
        row_tiles = (rows + LINES - 1) // LINES
        first_column = tl.program_id(0) // row_tiles * COLUMNS
        member = tl.program_id(1)
        row = tl.program_id(0) % row_tiles * LINES + place
        choice = member
        wanted = row < rows
        has_work = True
    else:  # routed: neighbouring programs share lines
        column_tiles = (skipped + outputs + COLUMNS - 1) // COLUMNS
        first_column = tl.program_id(0) % column_tiles * COLUMNS
        block = blocks + tl.program_id(0) // column_tiles * 3
        member = tl.load(block)
        count = tl.load(block + 2)
        wanted = place < count
        has_work = count > 0
        line = tl.load(sorted_lines + tl.load(block + 1) + place, wanted, other=0)
        row = line // choices
        choice = line % choices
        if bias is not None:
            bias += member * split_width  # an expert has a bias for each of its sums
    if members is not None:
        member = tl.load(members + member, has_work, other=-1)
        has_work &= member >= 0
    if not has_work:
        return
    member = member.to(tl.int64)
    row = row.to(tl.int64)
    choice = choice.to(tl.int64)
    x += row * x_stride + choice * x_step
    data += member * data_stride
    if high is not None:
        high += member * high_stride
    if scales is not None:
        scales += member * scales_stride
    if super_scales is not None:
        super_scales += member * super_scales_stride
    if zeros is not None:
        zeros += member * scales_stride
    stored_row = first_column.to(tl.int64) + tl.arange(0, COLUMNS)[:, None]
    column = stored_row - skipped
    present = (column >= 0) & (column < outputs)
    inputs_per_split = (
        (width + DEPTH * tl.num_programs(2) - 1) // (DEPTH * tl.num_programs(2)) * DEPTH
    )
    begin = tl.program_id(2) * inputs_per_split
    # ptxas serialises the wgmmas of a loop that might not run. So a split that lies past the end
    # takes the first tile, whose weights exist, with an operand of zeros.
    is_empty = begin >= width
    end = tl.where(is_empty, DEPTH, tl.minimum(begin + inputs_per_split, width))
    begin = tl.where(is_empty, 0, begin)
    tl.assume(begin < end)
    has_inputs = wanted & (is_empty == 0)
    y = tl.full((COLUMNS, LINES), 0, tl.float32)
    up = y
    for first_input in range(begin, end, DEPTH):
        depth = first_input + tl.arange(0, DEPTH)[:, None]
        operand = tl.load(x + depth, has_inputs & (depth < inputs), other=0.0)
        if TRELLIS:
            weights = decode_trellis(
                data=data,
                first_row=first_column,
                first_input=first_input,
                height=height,
                CODEBOOK=KIND,
                BITS=BITS,
                ROWS=COLUMNS,
                DEPTH=DEPTH,
            )
        else:
            weights = decode_rows(
                data=data,
                high=high,
                scales=scales,
                super_scales=super_scales,
                zeros=zeros,
                row=stored_row,
                wanted=present,
                first_input=first_input,
                height=height,
                width=width,
                group=group,
                super_group=super_group,
                KIND=KIND,
                BITS=BITS,
                SCALES=SCALES,
                MINIMUMS=MINIMUMS,
                SHARED=SHARED,
                SUPER_SHARED=SUPER_SHARED,
                DEPTH=DEPTH,
            )
        y = compensated_dot(round_weights(weights, OPERAND, BY_HAND), operand, y, OPERAND)
        if GATED:
            weights = decode_rows(
                data=data,
                high=high,
                scales=scales,
                super_scales=super_scales,
                zeros=zeros,
                row=outputs + stored_row,
                wanted=present,
                first_input=first_input,
                height=height,
                width=width,
                group=group,
                super_group=super_group,
                KIND=KIND,
                BITS=BITS,
                SCALES=SCALES,
                MINIMUMS=MINIMUMS,
                SHARED=SHARED,
                SUPER_SHARED=SUPER_SHARED,
                DEPTH=DEPTH,
            )
            up = compensated_dot(round_weights(weights, OPERAND, BY_HAND), operand, up, OPERAND)
    if TRELLIS:  # the Hadamard transform is linear, so each split can apply it to its own sums
        y = tl.trans(hadamard(tl.trans(y))) * tl.load(scales + stored_row)
    out += row * out_stride + choice * out_step + column
    if FINISH:
        _apply_epilogue(
            out=out,
            inside=present & wanted,
            y=y,
            up=up,
            column=column,
            outputs=outputs,
            limit=limit,
            slope=slope,
            up_offset=up_offset,
            bias=bias,
            scale=scale,
            accumulate=accumulate,
            GATED=GATED,
            ACTIVATION=ACTIVATION,
        )
    else:
        out += tl.program_id(2) * split_width
        tl.store(out, y, present & wanted)
        if GATED:
            tl.store(out + all_outputs, up, present & wanted)


@inline
def summing_tile(PARTS: constexpr) -> tuple[tensor, tensor, tensor]:
    """Returns this program's indices as [line, part, column], on the grid of `summing_tiles`.

    A part is one of the partial sums of a line. With few lines, loading many parts at once hides
    the latency of each load.
    """
    LINES: constexpr = SUMMED // PARTS
    line = tl.program_id(0).to(tl.int64) * LINES + tl.arange(0, LINES)[:, None, None]
    column = tl.program_id(1) * 128 + tl.arange(0, 128)[None, None, :]
    return line, tl.arange(0, PARTS)[None, :, None], column


def summing_tiles(lines: int, width: int, parts: int) -> tuple[int, int]:
    return cdiv(lines, SUMMED.value // parts), cdiv(width, 128)


@Kernel
def _finish(
    out: Values,
    out_stride: Size,
    out_step: Size,
    sums: Values,
    chosen: Indices,
    chosen_stride: Count,
    first: Count,
    experts: Count,
    lines: Count,
    choices: Count,
    outputs: Size,
    splits: Count,
    limit: Real,
    slope: Real,
    up_offset: Real,
    bias: Values,
    scale: Real,
    accumulate: Count,
    GATED: constexpr,
    ACTIVATION: constexpr,
    PARTS: constexpr,
) -> None:
    """Adds up each line's splits in `sums`, and applies the epilogue.

    `chosen` is each line's expert, if the lines are routed and have a bias.
    """
    line, part, column = summing_tile(PARTS)
    inside = (line < lines) & (column < outputs)
    width = 2 * outputs if GATED else outputs
    y = tl.full((line.shape[0], PARTS, column.shape[2]), 0, tl.float32)
    up = y
    for first_part in range(0, splits, PARTS):
        at = sums + (line * splits + first_part + part) * width + column
        present = first_part + part < splits
        y += tl.load(at, inside & present, other=0.0)
        if GATED:
            up += tl.load(at + outputs, inside & present, other=0.0)
    y = tl.sum(y, 1, keep_dims=True)
    up = tl.sum(up, 1, keep_dims=True)
    if chosen is not None:
        place = chosen + line // choices * chosen_stride + line % choices
        expert = tl.load(place, line < lines, other=0) - first
        # Nothing reads the line of another rank's expert, so any bias will do for it.
        bias += tl.where((expert >= 0) & (expert < experts), expert, 0) * width
    out += line // choices * out_stride + line % choices * out_step + column
    _apply_epilogue(
        out=out,
        inside=inside,
        y=y,
        up=up,
        column=column,
        outputs=outputs,
        limit=limit,
        slope=slope,
        up_offset=up_offset,
        bias=bias,
        scale=scale,
        accumulate=accumulate,
        GATED=GATED,
        ACTIVATION=ACTIVATION,
    )


@Kernel
def _embed(
    out: Values,
    out_stride: Size,
    tokens: Indices,
    data: Values,
    high: Values,
    scales: Values,
    super_scales: Values,
    zeros: Values,
    rows: Count,
    first: Count,
    inputs: Size,
    width: Size,
    height: Size,
    group: Count,
    super_group: Count,
    scale: Real,
    KIND: constexpr,
    BITS: constexpr,
    SCALES: constexpr,
    MINIMUMS: constexpr,
    SHARED: constexpr,
    SUPER_SHARED: constexpr,
) -> None:
    row, column, inside = tile(rows, inputs)
    token = tl.load(tokens + row, row < rows, other=-1).to(tl.int64) - first
    first_input = tl.program_id(1) * column.shape[1]
    known = (token >= 0) & (token < height)
    values = decode_rows(
        data=data,
        high=high,
        scales=scales,
        super_scales=super_scales,
        zeros=zeros,
        row=token,
        wanted=known,
        first_input=first_input,
        height=height,
        width=width,
        group=group,
        super_group=super_group,
        KIND=KIND,
        BITS=BITS,
        SCALES=SCALES,
        MINIMUMS=MINIMUMS,
        SHARED=SHARED,
        SUPER_SHARED=SUPER_SHARED,
        DEPTH=column.shape[1],
    )
    tl.store(out + row * out_stride + column, values.to(tl.float32) * scale, inside)


def block_lines(lines: int, dtype: torch.dtype) -> int:
    """Returns how many lines a program takes, for an expert that has about this many."""
    if lines <= FEW:
        return FEW
    return 64 if lines <= 256 or dtype == torch.float32 else 128


def _decoding(bank: Bank, depth: int) -> dict[str, Any]:
    """Returns the arguments with which a kernel decodes `depth` inputs of the bank at a time."""
    layout = bank.layout
    shared = math.gcd(layout.group, depth)
    has_one_super_scale = layout.super_group % depth == 0 or layout.super_group >= bank.width
    return {
        "data": bank.data,
        "high": bank.high,
        "scales": bank.scales,
        "super_scales": bank.super_scales,
        "zeros": bank.zeros,
        "width": bank.width,
        "height": bank.height,
        "group": layout.group,
        "super_group": layout.super_group,
        "KIND": layout.codebook if layout.kind == "trellis" else layout.kind,
        "BITS": layout.bits,
        "SCALES": layout.scale_dtype,
        "MINIMUMS": layout.minimums,
        "SHARED": shared,
        "SUPER_SHARED": depth if has_one_super_scale else shared,
    }


class Products(Adapting):
    def matrix(self, shape: MatrixShape, experts: Iterable[Iterable[Part]]) -> Any:
        return pack(self.device, shape, experts)

    def embed(
        self,
        out: Tensor,
        tokens: Tensor,
        table: Any,
        scale: float,
        first: int = 0,
        adapters: Adapters | None = None,
    ) -> None:
        (bank,) = table.banks
        self._launch(
            _embed,
            tiles(*out.shape),
            out=out,
            tokens=tokens,
            rows=len(out),
            first=first,
            inputs=out.shape[1],
            scale=scale,
            **_decoding(bank, TILE_COLUMNS.value),
        )
        if adapters:
            self._adapt_embeddings(out, tokens, adapters, scale, first)

    def linear(
        self,
        out: Tensor,
        x: Tensor,
        matrix: Any,
        bias: Tensor | None = None,
        scale: float = 1.0,
        accumulate: bool = False,
        glu: Glu = SWIGLU,
        adapters: Adapters | None = None,
    ) -> None:
        if len(x):
            heads = (matrix.shape.experts, -1)
            self._product(
                self.device.scratch(),
                out=torch.unflatten(out, 1, heads),
                x=torch.unflatten(x, 1, heads),
                matrix=matrix,
                epilogue=Epilogue(bias=bias, scale=scale, accumulate=int(accumulate), glu=glu),
                adapters=adapters,
            )

    def _product(
        self,
        allocate: Callable[..., Tensor],
        out: Tensor | None,
        x: Tensor,
        matrix: Matrix,
        routing: Routing | None = None,
        epilogue: Epilogue = Epilogue(),  # noqa: B008
        adapters: Adapters | None = None,
    ) -> Tensor:
        """Multiplies `x` by the matrix into `out`.

        If `out` is None, it returns the sums without an epilogue, as [row, choice, split, column].
        """
        rows, choices, inputs = x.shape
        shape = matrix.shape
        banks = matrix.banks
        halves = 2 if shape.gated else 1
        # Launch parameters follow from the rows rounded up, so that a few sizes of step reach every
        # variant.
        rounded_rows = next_power_of_2(rows)
        # Activations of unquantised weights can stay in fp32, at twice the arithmetic. They do so
        # where reading the weights hides that cost. In float16, which is chosen for accuracy, they
        # also do so in every product outside the experts.
        has_plain_bank = any(bank.scales is None for bank in banks)
        prefers_fp32 = self.dtype == "float16" and not routing and has_plain_bank
        if routing:
            lines = routing.block_lines
            row_tiles = choices * rounded_rows
        else:
            lines = block_lines(rounded_rows, torch.float32 if prefers_fp32 else self._stored)
            row_tiles = choices * cdiv(rounded_rows, lines)
        column_tiles = cdiv(shape.outputs, self._tile(banks[0], lines)[0])
        splits = self._splits(row_tiles * column_tiles, inputs // 256)

        can_fuse = all(bank.layout.kind != "trellis" and bank.halves == halves for bank in banks)
        fuses_epilogue = out is not None and can_fuse and splits == 1 and not adapters
        width = shape.outputs * halves
        sums = out if out is not None and fuses_epilogue else allocate(rows, choices, splits, width)

        hardware = self.device.hardware
        for bank in banks:
            columns, depth, operand = self._tile(bank, lines)
            keeps_dtype = bank.scales is None and (prefers_fp32 or lines == FEW)
            staged = self._staged(
                allocate,
                x,
                bank,
                dtype=x.dtype if keeps_dtype else operand,
                routing=routing,
                experts=shape.experts,
            )
            blocks = len(routing.blocks) if routing else cdiv(rows, lines)
            heads = 1 if routing else choices
            bias = None
            if fuses_epilogue and epilogue.bias is not None:
                bias = epilogue.bias[bank.column :]
            self._launch(
                _multiply,
                (blocks * cdiv(bank.skipped + bank.outputs, columns), heads, splits),
                out=sums[..., bank.column :],
                x=staged,
                sorted_lines=routing.lines if routing else None,
                blocks=routing.blocks if routing else None,
                members=bank.members,
                rows=rows,
                choices=choices,
                inputs=staged.shape[2],
                skipped=bank.skipped,
                outputs=bank.outputs,
                all_outputs=shape.outputs,
                split_width=width,
                limit=epilogue.glu.limit,
                slope=epilogue.glu.slope,
                up_offset=epilogue.glu.up_offset,
                bias=bias,
                scale=epilogue.scale,
                accumulate=epilogue.accumulate,
                TRELLIS=bank.layout.kind == "trellis",
                OPERAND=getattr(tl, str(operand).removeprefix("torch.")),
                GATED=bank.halves == 2,
                BY_HAND=operand == torch.bfloat16 and hardware.target.backend == "hip",
                ACTIVATION=epilogue.glu.activation,
                FINISH=fuses_epilogue,
                LINES=lines,
                COLUMNS=columns,
                DEPTH=depth,
                warps=4 if lines == FEW else 8,
                stages=hardware.stages,
                **_decoding(bank, depth),
            )
        if adapters and routing:
            self._adapt(allocate, sums, x, adapters, routing.experts, routing.first)
        elif adapters:
            self._adapt(allocate, sums, x, adapters)
        if out is not None and not fuses_epilogue:
            parts = SUMMED.value if splits > 3 else 1
            self._launch(
                _finish,
                summing_tiles(rows * choices, shape.outputs, parts),
                out=out,
                sums=sums,
                chosen=routing.experts if routing and epilogue.bias is not None else None,
                first=routing.first if routing else 0,
                experts=shape.experts,
                lines=rows * choices,
                choices=choices,
                outputs=shape.outputs,
                splits=splits,
                limit=epilogue.glu.limit,
                slope=epilogue.glu.slope,
                up_offset=epilogue.glu.up_offset,
                bias=epilogue.bias,
                scale=epilogue.scale,
                accumulate=epilogue.accumulate,
                GATED=shape.gated,
                ACTIVATION=epilogue.glu.activation,
                PARTS=parts,
            )
        return sums

    def _tile(self, bank: Bank, lines: int) -> tuple[int, int, torch.dtype]:
        """Returns a program's outputs, the inputs that it takes at once, and its operand dtype.

        Each pipeline stage of the loop holds at most 32 KiB, so that it fits every GPU.
        """
        operand = bank.data.dtype if bank.scales is None else self._stored
        tile_scale = self.device.hardware.tile_scale
        depth = 128 * tile_scale // operand.itemsize
        # EXL3's values are float16, and a tile must span a whole Hadamard transform.
        if bank.layout.kind == "trellis":
            return RUN, min(RUN, depth), torch.float16 if operand == torch.bfloat16 else operand
        columns = 128 * tile_scale // bank.halves
        if lines == FEW:
            columns = 64 * tile_scale
            depth = 2 * depth // (bank.halves if bank.scales is None else 1)
        return columns, min(depth, next_power_of_2(bank.width)), operand

    def _staged(
        self,
        allocate: Callable[..., Tensor],
        x: Tensor,
        bank: Bank,
        dtype: torch.dtype,
        routing: Routing | None,
        experts: int,
    ) -> Tensor:
        """Returns `x` as the bank expects it, so that not every program has to convert it."""
        rows, choices, inputs = x.shape
        differs_by_expert = bank.order is not None or bank.input_scales is not None
        if not differs_by_expert and x.dtype == dtype:
            return x
        # With a stride of 0, all of a row's choices have the same activations.
        staged_choices = choices if differs_by_expert or x.stride(1) else 1
        staged = allocate(rows, staged_choices, bank.width, dtype=dtype)
        chosen = None
        first = 0
        if routing and differs_by_expert:
            chosen = routing.experts
            first = routing.first
        self._launch(
            _stage,
            (cdiv(rows * staged_choices, STAGED_LINES.value), cdiv(bank.width, RUN)),
            out=staged,
            x=x,
            chosen=chosen,
            first=first,
            experts=experts,
            members=bank.members if differs_by_expert else None,
            order=bank.order,
            scales=bank.input_scales,
            lines=rows * staged_choices,
            choices=staged_choices,
            inputs=inputs,
            width=bank.width,
        )
        return staged.expand(rows, choices, -1)
