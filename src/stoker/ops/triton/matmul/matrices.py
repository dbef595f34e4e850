"""Puts weights on the GPU. It stacks the experts' parts, and uploads their rows still quantised."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from stoker.ops.layouts import BLOCK_SIDE, RUN, SPAN, Layout, MatrixShape, ScaleDtype, padded
from stoker.ops.rounding import quantise
from stoker.ops.rows import Floats, Levels, Part, Trellis
from stoker.ops.triton.devices.base import Device
from stoker.ops.triton.matmul.levels import (
    REPACKED,
    bytes_in_order,
    encode_scales,
    pack_bits,
    scale_type,
    unpacked_levels,
)


class Bank(NamedTuple):
    """One stacked tensor of weights, which one GEMM launch multiplies.

    It holds the same `Part` of every expert that has that part in this layout. Those experts are
    its members. A matrix has several banks only if its parts or its experts differ in layout.

    `data` is [member, row, inputs] of floats, or of bytes of unsigned levels. For EXL3 it is
    [member, inputs / 16, rows / 16 * the words of a block]. Up rows follow gate rows.
    """

    layout: Layout
    outputs: int
    column: int  # of its first output, counting the matrix's gate outputs and then its up outputs
    halves: int  # 2 if it has both gate rows and up rows, and otherwise 1
    skipped: int  # for EXL3, the stored rows before its first output
    height: int  # stored rows
    width: int  # stored inputs
    members: Tensor | None  # each expert's index in `data` or -1; None if all are members
    data: Tensor
    # The upper parts of levels that have 3, 5 or 6 bits, in int32 words, as [member, word, row].
    # A tile needs only a few bytes of each row, and this way those of its rows are neighbours.
    high: Tensor | None
    # [member, group, row]; EXL3 has one group. With minimums, each scale is followed by its own.
    scales: Tensor | None
    super_scales: Tensor | None  # likewise, for each super-group
    zeros: Tensor | None  # zero points, as [member, group, row]
    order: Tensor | None  # [member, inputs]: the input behind each stored column
    input_scales: Tensor | None  # for EXL3, [member, inputs]


class Matrix(NamedTuple):
    shape: MatrixShape
    banks: list[Bank]


def pack(device: Device, shape: MatrixShape, experts: Iterable[Iterable[Part]]) -> Matrix:
    """Groups the experts' parts into banks, and uploads them."""
    alike: dict[tuple[Any, ...], dict[int, Part]] = {}
    for expert, parts in enumerate(experts):
        for part in parts:
            kind = part.layout, part.outputs, part.column, part.role, part.order is None
            alike.setdefault(kind, {})[expert] = part
    return Matrix(shape, [_bank(device, shape, parts) for parts in alike.values()])


def _bank(device: Device, shape: MatrixShape, parts: dict[int, Part]) -> Bank:
    """Allocates and fills the bank of these parts, which are keyed by expert."""
    count = len(parts)
    part = next(iter(parts.values()))
    layout = part.layout
    halves = 2 if shape.gated and part.role == "whole" else 1
    height = halves * part.outputs
    width = padded(shape.inputs, SPAN)
    skipped = 0

    def zeroed(dtype: torch.dtype, *sides: int) -> Tensor:
        return device.empty((count, *sides), dtype).zero_()

    def scales_for(group: int, dtype: ScaleDtype) -> Tensor:
        return zeroed(scale_type(dtype), -(-width // group), height * (1 + layout.minimums))

    high = scales = super_scales = zeros = order = input_scales = members = None
    if layout.kind == "trellis":
        # Only the rows themselves say where the part starts within a Hadamard transform. They can
        # be iterated once, so they are put back as a list.
        (first,) = part.rows
        assert isinstance(first, Trellis)
        parts[next(iter(parts))] = part._replace(rows=[first])
        skipped = first.first % RUN
        height = padded(skipped + part.outputs, RUN)
        width = padded(shape.inputs, RUN)
        data = device.empty((count, width // BLOCK_SIDE, height * layout.bits // 2), torch.int32)
        scales = device.empty((count, 1, height), torch.float32)
        input_scales = device.empty((count, width), torch.float32)
    elif layout.group:
        data = zeroed(torch.uint8, height, width * layout.low_bits // 8)
        scales = scales_for(layout.group, layout.scale_dtype)
        if layout.bits > layout.low_bits:
            high = zeroed(torch.int32, width * (layout.bits - layout.low_bits) // 32, height)
        if layout.super_group:
            super_scales = scales_for(layout.super_group, layout.super_dtype)
        if layout.zeros:
            zeros = zeroed(torch.uint8, -(-width // layout.group), height)
    else:
        data = zeroed(getattr(torch, layout.kind), height, width)
    if part.order is not None:
        order = device.uploaded(np.stack([np.asarray(each.order) for each in parts.values()]))
    if count < shape.experts:
        table = np.full(shape.experts, -1, np.int32)
        table[list(parts)] = np.arange(count)
        members = device.uploaded(table)
    bank = Bank(
        layout=layout,
        outputs=part.outputs,
        column=part.column + (shape.outputs if part.role == "up" else 0),
        halves=halves,
        skipped=skipped,
        height=height,
        width=width,
        members=members,
        data=data,
        high=high,
        scales=scales,
        super_scales=super_scales,
        zeros=zeros,
        order=order,
        input_scales=input_scales,
    )
    if not data.is_meta:  # a dry run reads no weights
        for member, each in enumerate(parts.values()):
            _fill(device, bank, member, each)
    return bank


def _fill(device: Device, bank: Bank, member: int, part: Part) -> None:
    first_row = 0
    for rows in part.rows:
        if isinstance(rows, Trellis):
            _fill_trellis(device, bank, member, rows)
        elif isinstance(rows, Levels):
            _fill_levels(device, bank, member, first_row, rows)
        else:
            _fill_floats(device, bank, member, first_row, rows)
        first_row += rows.rows


def _fill_trellis(device: Device, bank: Bank, member: int, rows: Trellis) -> None:
    assert bank.scales is not None and bank.input_scales is not None
    assert rows.first % RUN == bank.skipped
    low = rows.first - bank.skipped
    words = bank.data.shape[2]
    stored = rows.data.view(np.int32)[:, low * bank.layout.bits // 2 :]
    device.upload(bank.data[member], stored[:, :words])
    device.upload(bank.scales[member, 0], rows.output_scales[low : low + bank.height])
    device.upload(bank.input_scales[member], rows.input_scales)


def _fill_floats(device: Device, bank: Bank, member: int, first_row: int, rows: Floats) -> None:
    """Uploads rows of floats, and quantises them on the device if the bank holds integers."""
    values = device.uploaded(rows.data).view(getattr(torch, rows.dtype))
    if bank.scales is None:
        bank.data[member, first_row : first_row + len(values), : values.shape[1]] = values
        return
    layout = bank.layout
    importance = None if rows.importance is None else device.uploaded(rows.importance)
    peaks = None if rows.peaks is None else device.uploaded(rows.peaks)
    rows_per_run = max(1, REPACKED // bank.width)
    for first in range(0, rows.rows, rows_per_run):
        run = slice(first, first + rows_per_run)
        own_peaks = None if peaks is None else peaks[run]
        rounded = quantise(values[run].float(), layout, importance, own_peaks)
        _store_levels(bank, member, first_row + first, rounded.levels.flatten(1))
        numbers = rounded.scales, rounded.minimums, rounded.super_scales, rounded.super_minimums
        _store_scales(bank, member, first_row + first, numbers)


def _fill_levels(device: Device, bank: Bank, member: int, first_row: int, rows: Levels) -> None:
    """Uploads quantised rows, and repacks them on the device unless they are in order already."""
    layout = bank.layout
    numbers = rows.scales, rows.minimums, rows.super_scales, rows.super_minimums
    uploaded = [None if each is None else device.uploaded(each) for each in numbers]
    _store_scales(bank, member, first_row, uploaded)
    if bank.zeros is not None and rows.zeros is not None:
        zeros = device.uploaded(rows.zeros).T
        bank.zeros[member, : len(zeros), first_row : first_row + rows.rows] = zeros
    stored = bytes_in_order(rows, layout)
    if stored is not None:
        out = bank.data[member, first_row : first_row + rows.rows, : stored.shape[1]]
        device.upload(out, stored)
        if rows.signed:
            out ^= 128
        return
    for levels in unpacked_levels(device, rows, layout):
        _store_levels(bank, member, first_row, levels)
        first_row += len(levels)


def _store_scales(
    bank: Bank, member: int, first_row: int, numbers: Sequence[Tensor | None]
) -> None:
    """Stores fp32 scales, minimums, super-scales and super-minimums, each [rows, groups]."""
    for stack, dtype, pair in (
        (bank.scales, bank.layout.scale_dtype, numbers[:2]),
        (bank.super_scales, bank.layout.super_dtype, numbers[2:]),
    ):
        if stack is not None:
            values = [each.T for each in pair if each is not None]
            by_group = encode_scales(torch.stack(values, -1), dtype).flatten(1)
            first = first_row * len(values)
            stack[member, : len(by_group), first : first + by_group.shape[1]] = by_group


def _store_levels(bank: Bank, member: int, first_row: int, levels: Tensor) -> None:
    """Stores unsigned levels, which are [rows, inputs]."""
    levels = pad(levels.to(torch.uint8), (0, bank.width - levels.shape[1]))
    rows = slice(first_row, first_row + len(levels))
    low_bits = bank.layout.low_bits
    bank.data[member, rows] = pack_bits(levels, low_bits)
    if bank.high is not None:
        upper = pack_bits(levels >> low_bits, bank.layout.bits - low_bits)
        bank.high[member, :, rows] = upper.view(torch.int32).T
