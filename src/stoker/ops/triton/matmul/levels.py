"""Rearranges quantised rows on the device, from their order in a file to the GEMM's.

The host only copies bytes. Picking out a few bits for each weight is left to the GPU.
"""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

from stoker.ops.layouts import Layout, ScaleDtype
from stoker.ops.rows import Levels
from stoker.ops.triton.devices.base import Device

REPACKED = 1 << 22  # the most weights that are quantised or rearranged at a time


def scale_type(dtype: ScaleDtype) -> torch.dtype:
    """Returns the type of a tensor of scales. The kernels decode 8-bit floats from their bytes."""
    return torch.uint8 if dtype in ("e4m3", "e8m0") else getattr(torch, dtype)


def encode_scales(values: Tensor, dtype: ScaleDtype) -> Tensor:
    """Returns fp32 values that `dtype` holds exactly, as a tensor of its `scale_type`."""
    if dtype == "e4m3":
        return values.to(torch.float8_e4m3fn).view(torch.uint8)
    if dtype == "e8m0":  # It is the exponent field of an fp32.
        return (values.view(torch.int32) >> 23).to(torch.uint8)
    return values.to(scale_type(dtype))


def pack_bits(levels: Tensor, bits: int) -> Tensor:
    """Packs the lowest bits of each byte of [rows, inputs] side by side, low bit first."""
    if bits == 8:
        return levels
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=levels.device)
    by_byte = (levels & ((1 << bits) - 1)).view(len(levels), -1, len(shifts))
    return (by_byte << shifts).sum(-1, dtype=torch.uint8)


def bytes_in_order(rows: Levels, layout: Layout) -> NDArray[np.uint8] | None:
    """Returns [rows, bytes] if the file holds the levels as the GEMM reads them."""
    is_in_order = rows.high_bits is None and (np.diff(rows.input_bits) == layout.bits).all()
    starts = rows.row_bits + rows.input_bits[0]
    if not is_in_order or (starts % 8).any():
        return None
    return _row_bytes(rows.data, starts // 8, -(-len(rows.input_bits) * layout.bits // 8))


def unpacked_levels(device: Device, rows: Levels, layout: Layout) -> Iterator[Tensor]:
    """Yields runs of the rows as [rows, inputs] on the device, one unsigned level in each byte."""
    tables = [rows.input_bits] if rows.high_bits is None else [rows.input_bits, rows.high_bits]
    read = _read_by_rows if _lies_by_rows(rows, tables) else _read_anywhere
    run_rows = max(1, REPACKED // len(rows.input_bits))
    for parts in read(device, rows, np.stack(tables), run_rows):
        levels = parts[:, 0] & ((1 << layout.low_bits) - 1)
        if rows.high_bits is not None:
            levels |= (
                parts[:, 1] & ((1 << (layout.bits - layout.low_bits)) - 1)
            ) << layout.low_bits
        yield levels ^ 128 if rows.signed else levels


def _lies_by_rows(rows: Levels, tables: list[NDArray[np.int64]]) -> bool:
    """Whether each row has bytes of its own, as in GGUF. AWQ and GPTQ interleave their rows."""
    span = int(np.ptp(tables)) // 8
    return not (rows.row_bits % 8).any() and rows.rows * span <= len(rows.data)


def _read_by_rows(
    device: Device, rows: Levels, tables: NDArray[np.int64], run_rows: int
) -> Iterator[Tensor]:
    """Yields [rows, part, inputs]: bytes whose lowest bits are a part of a level.

    It uploads only the bytes that the rows span, so a rank skips the other ranks' inputs.
    """
    first = int(tables.min()) // 8
    size = int(tables.max()) // 8 + 1 - first
    places = device.uploaded(tables.reshape(-1) - 8 * first)
    offsets = places >> 3
    shifts = (places & 7).to(torch.uint8)
    for start in range(0, rows.rows, run_rows):
        starts = rows.row_bits[start : start + run_rows] // 8 + first
        stored = device.uploaded(_row_bytes(rows.data, starts, size))
        yield (stored.index_select(1, offsets) >> shifts).view(len(stored), *tables.shape)


def _read_anywhere(
    device: Device, rows: Levels, tables: NDArray[np.int64], run_rows: int
) -> Iterator[Tensor]:
    """Does what `_read_by_rows` does, but uploads all the data and finds each level by itself."""
    data = device.uploaded(rows.data)
    offsets = device.uploaded(tables)
    for starts in torch.split(device.uploaded(rows.row_bits), run_rows):
        places = starts[:, None, None] + offsets
        yield data[places >> 3] >> (places & 7).to(torch.uint8)


def _row_bytes(data: NDArray[np.uint8], starts: NDArray[np.int64], size: int) -> NDArray[np.uint8]:
    """Returns `size` bytes from each start. It copies nothing if the starts are evenly spaced."""
    windows = sliding_window_view(data, size)
    pitches = np.diff(starts)
    if len(pitches) and pitches[0] > 0 and (pitches == pitches[0]).all():
        return windows[starts[0] : starts[-1] + 1 : pitches[0]]
    return windows[starts]
