"""Weights on the card: stacking the experts' parts, and streaming their rows in, still packed."""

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

REPACKED = 1 << 22  # weights that are rounded or rearranged at a time


class Bank(NamedTuple):
    """The same part of every expert that has it in this layout. Those are its members.

    `data` is [member, row, inputs] of floats or of bytes of unsigned levels, or a trellis's
    [member, inputs / 16, rows / 16 * the words of a block]. Up rows follow gate rows.
    """

    layout: Layout
    outputs: int
    column: int  # of its first output, among the matrix's gates and then its ups
    halves: int  # 2 if it has both
    skipped: int  # a trellis's rows before its first output
    height: int  # stored rows
    width: int  # stored inputs
    members: Tensor | None  # each expert's member or -1; None if all are members
    data: Tensor
    scales: Tensor | None  # [member, group, row]; a trellis has one group
    zeros: Tensor | None  # the same
    order: Tensor | None  # [member, inputs]: the input behind each stored column
    input_scales: Tensor | None  # a trellis's [member, inputs]


class Matrix(NamedTuple):
    shape: MatrixShape
    banks: list[Bank]


def pack(device: Device, shape: MatrixShape, experts: Iterable[Iterable[Part]]) -> Matrix:
    alike: dict[tuple[Any, ...], dict[int, Part]] = {}
    for expert, parts in enumerate(experts):
        for part in parts:
            kind = part.layout, part.outputs, part.column, part.role, part.order is None
            alike.setdefault(kind, {})[expert] = part
    return Matrix(shape, [_bank(device, shape, parts) for parts in alike.values()])


def _bank(device: Device, shape: MatrixShape, parts: dict[int, Part]) -> Bank:
    count, part = len(parts), next(iter(parts.values()))
    layout, halves = part.layout, 1 + (shape.gated and part.role == "whole")
    height, width, skipped = halves * part.outputs, padded(shape.inputs, SPAN), 0
    scales = zeros = order = input_scales = members = None
    if layout.kind == "trellis":
        # Where it starts in its first run of rows is known only from the rows themselves.
        (first,) = part.rows
        assert isinstance(first, Trellis)
        parts[next(iter(parts))], skipped = part._replace(rows=[first]), first.first % RUN
        height, width = padded(skipped + part.outputs, RUN), padded(shape.inputs, RUN)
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
        order = _send(device, np.stack([np.asarray(each.order) for each in parts.values()]))
    if count < shape.experts:
        table = np.full(shape.experts, -1, np.int32)
        table[list(parts)] = np.arange(count)
        members = _send(device, table)
    column = part.column + shape.outputs * (part.role == "up")
    sizes = part.outputs, column, halves, skipped, height, width
    bank = Bank(layout, *sizes, members, data, scales, zeros, order, input_scales)
    if not data.is_meta:  # a rehearsal reads no weights
        for member, each in enumerate(parts.values()):
            _fill(device, bank, member, each)
    return bank


def _fill(device: Device, bank: Bank, member: int, part: Part) -> None:
    top = 0
    for rows in part.rows:
        if isinstance(rows, Trellis):
            _fill_trellis(device, bank, member, rows)
        elif isinstance(rows, Levels):
            _fill_levels(device, bank, member, top, rows)
        else:
            _fill_floats(device, bank, member, top, rows)
        top += rows.rows


def _fill_trellis(device: Device, bank: Bank, member: int, rows: Trellis) -> None:
    assert bank.scales is not None and bank.input_scales is not None
    assert rows.first % RUN == bank.skipped
    low, words = rows.first - bank.skipped, bank.data.shape[2]
    stored = rows.data.view(np.int32)[:, low * bank.layout.bits // 2 :]
    device.upload(bank.data[member], stored[:, :words])
    device.upload(bank.scales[member, 0], rows.output_scales[low : low + bank.height])
    device.upload(bank.input_scales[member], rows.input_scales)


def _fill_floats(device: Device, bank: Bank, member: int, top: int, rows: Floats) -> None:
    values = _send(device, rows.data).view(getattr(torch, rows.dtype))
    if bank.scales is None:
        bank.data[member, top : top + len(values), : values.shape[1]] = values
        return
    for run in torch.split(values, max(1, REPACKED // bank.width)):
        levels, scales = fit_levels(run.float(), bank.layout.bits)
        _store_levels(bank, member, top, levels.flatten(1) + (1 << bank.layout.bits - 1))
        bank.scales[member, :, top : top + len(run)] = scales[..., 0].T
        top += len(run)


def _fill_levels(device: Device, bank: Bank, member: int, top: int, rows: Levels) -> None:
    bits, inputs = bank.layout.bits, len(rows.input_bits)
    for stack, values in ((bank.scales, rows.scales), (bank.zeros, rows.zeros)):
        if stack is not None and values is not None:
            stack[member, : values.shape[1], top : top + rows.rows] = _send(device, values).T
    if (stored := _as_they_are(rows, bits)) is not None:
        out = bank.data[member, top : top + rows.rows, : stored.shape[1]]
        device.upload(out, stored)
        if rows.signed:
            out ^= 128
        return
    data, row_bits, input_bits = (_send(device, each) for each in rows[:3])
    for run in torch.split(row_bits, max(1, REPACKED // inputs)):
        places = run[:, None] + input_bits
        levels = data[places >> 3] >> (places & 7) & (1 << bits) - 1
        _store_levels(bank, member, top, levels ^ 128 * rows.signed)
        top += len(run)


def _as_they_are(rows: Levels, bits: int) -> NDArray[np.uint8] | None:
    """[rows, bytes], if the levels are stored row by row and in order."""
    first, size = int(rows.row_bits[0] + rows.input_bits[0]), len(rows.input_bits) * bits
    pitch = int(rows.row_bits[1] - rows.row_bits[0]) if rows.rows > 1 else 0
    regular = (np.diff(rows.input_bits) == bits).all() and (np.diff(rows.row_bits) == pitch).all()
    if not regular or first % 8 or pitch % 8:
        return None
    return as_strided(rows.data[first // 8 :], (rows.rows, -(-size // 8)), (pitch // 8, 1))


def _store_levels(bank: Bank, member: int, top: int, levels: Tensor) -> None:
    levels = pad(levels.to(torch.uint8), (0, bank.width - levels.shape[1]))
    packed = levels[:, ::2] | levels[:, 1::2] << 4 if bank.layout.bits == 4 else levels
    bank.data[member, top : top + len(levels)] = packed


def _send(device: Device, values: NDArray[Any]) -> Tensor:
    out = device.empty(values.shape, getattr(torch, values.dtype.name))
    device.upload(out, values)
    return out
