"""Puts weights on the GPU. It stacks the experts' parts, and uploads their rows still quantised."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from stoker.ops.layouts import BLOCK_SIDE, RUN, SPAN, Layout, MatrixShape, padded
from stoker.ops.rows import Floats, Levels, Part, Trellis
from stoker.ops.torch import fit_levels
from stoker.ops.triton.devices.base import Device

REPACKED = 1 << 22  # the most weights that are quantised or rearranged at a time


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
    scales: Tensor | None  # [member, group, row]; EXL3 has one group
    zeros: Tensor | None  # zero points, in the same shape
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
    scales = zeros = order = input_scales = members = None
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
        data = device.empty((count, height, width * layout.bits // 8), torch.uint8).zero_()
        groups = count, -(-width // layout.group), height
        scales = device.empty(groups, getattr(torch, layout.scale_dtype)).zero_()
        zeros = device.empty(groups, torch.uint8).zero_() if layout.zeros else None
    else:
        data = device.empty((count, height, width), getattr(torch, layout.kind)).zero_()
    if part.order is not None:
        order = _to_device(device, np.stack([np.asarray(each.order) for each in parts.values()]))
    if count < shape.experts:
        table = np.full(shape.experts, -1, np.int32)
        table[list(parts)] = np.arange(count)
        members = _to_device(device, table)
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
        scales=scales,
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
    values = _to_device(device, rows.data).view(getattr(torch, rows.dtype))
    if bank.scales is None:
        bank.data[member, first_row : first_row + len(values), : values.shape[1]] = values
        return
    for run in torch.split(values, max(1, REPACKED // bank.width)):
        levels, scales = fit_levels(run.float(), bank.layout.bits)
        _store_levels(bank, member, first_row, levels.flatten(1) + (1 << (bank.layout.bits - 1)))
        bank.scales[member, :, first_row : first_row + len(run)] = scales[..., 0].T
        first_row += len(run)


def _fill_levels(device: Device, bank: Bank, member: int, first_row: int, rows: Levels) -> None:
    """Uploads quantised rows, and repacks them on the device unless they are in order already."""
    bits = bank.layout.bits
    inputs = len(rows.input_bits)
    for stack, values in ((bank.scales, rows.scales), (bank.zeros, rows.zeros)):
        if stack is not None and values is not None:
            stack[member, : values.shape[1], first_row : first_row + rows.rows] = _to_device(
                device, values
            ).T
    stored = _contiguous_levels(rows, bits)
    if stored is not None:
        out = bank.data[member, first_row : first_row + rows.rows, : stored.shape[1]]
        device.upload(out, stored)
        if rows.signed:
            out ^= 128
        return
    data = _to_device(device, rows.data)
    row_bits = _to_device(device, rows.row_bits)
    input_bits = _to_device(device, rows.input_bits)
    for run in torch.split(row_bits, max(1, REPACKED // inputs)):
        places = run[:, None] + input_bits
        levels = (data[places >> 3] >> (places & 7)) & ((1 << bits) - 1)
        _store_levels(bank, member, first_row, levels ^ 128 if rows.signed else levels)
        first_row += len(run)


def _contiguous_levels(rows: Levels, bits: int) -> NDArray[np.uint8] | None:
    """Returns a view of [rows, bytes] if the levels are stored row by row and in order."""
    first = int(rows.row_bits[0] + rows.input_bits[0])
    size = len(rows.input_bits) * bits
    pitch = int(rows.row_bits[1] - rows.row_bits[0]) if rows.rows > 1 else 0
    regular = (np.diff(rows.input_bits) == bits).all() and (np.diff(rows.row_bits) == pitch).all()
    if not regular or first % 8 or pitch % 8:
        return None
    return as_strided(rows.data[first // 8 :], (rows.rows, -(-size // 8)), (pitch // 8, 1))


def _store_levels(bank: Bank, member: int, first_row: int, levels: Tensor) -> None:
    levels = pad(levels.to(torch.uint8), (0, bank.width - levels.shape[1]))
    packed = levels[:, ::2] | levels[:, 1::2] << 4 if bank.layout.bits == 4 else levels
    bank.data[member, first_row : first_row + len(levels)] = packed


def _to_device(device: Device, values: NDArray[Any]) -> Tensor:
    out = device.empty(values.shape, getattr(torch, values.dtype.name))
    device.upload(out, values)
    return out
