"""Rows of weights on their way into a backend. `decode` states plainly what each layout means."""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.contract.settings import Dtype
from stoker.ops.layouts import BLOCK_SIDE, RUN, Layout, padded


class Floats(NamedTuple):
    """Rows for a plain layout, or to be rounded to an integer one."""

    data: NDArray[np.uint8]  # [rows, bytes]
    dtype: Dtype

    @property
    def rows(self) -> int:
        return len(self.data)


class Levels(NamedTuple):
    """Quantised rows. A level is at bit row_bits[row] + input_bits[input] of `data`, low bit first.

    The formats that checkpoints use differ only in those two tables.
    """

    data: NDArray[np.uint8]
    row_bits: NDArray[np.int64]
    input_bits: NDArray[np.int64]
    signed: bool  # two's complement bytes, which count from the middle level
    scales: NDArray[np.float32]  # [rows, groups]
    zeros: NDArray[np.uint8] | None  # the same

    @property
    def rows(self) -> int:
        return len(self.row_bits)


class Trellis(NamedTuple):
    """`rows` rows, from `first` on, of an EXL3 tensor."""

    data: NDArray[np.uint8]  # [inputs / 16, outputs / 16 * the bytes of a block]
    input_scales: NDArray[np.float32]
    output_scales: NDArray[np.float32]
    first: int
    rows: int


Rows = Floats | Levels | Trellis


class Part(NamedTuple):
    """The outputs from `column` on that share a layout. A trellis is a part of its own."""

    layout: Layout
    outputs: int
    rows: Iterable[Rows]  # one under another; none spans a gate and an up half
    column: int = 0
    role: Literal["whole", "gate", "up"] = "whole"  # a gated matrix's halves may stand apart
    order: NDArray[np.int32] | None = None  # the input behind each of the rows' columns


def as_floats(data: NDArray[np.uint8], dtype: Dtype) -> NDArray[np.float32]:
    if dtype == "bfloat16":
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return data.view(dtype).astype(np.float32)


def fp8_values(data: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Decodes e4m3 bytes, of which none may be NaN."""
    codes = np.arange(256)
    exponent, fraction = codes >> 3 & 15, (codes & 7) / 8
    sizes = np.ldexp(fraction + (exponent > 0), np.maximum(exponent, 1) - 7)
    return np.asarray(np.where(codes & 128, -sizes, sizes), np.float32)[data]


def read_levels(data: NDArray[np.uint8], places: NDArray[np.int64], bits: int) -> NDArray[np.uint8]:
    """The 4 or 8 bits at each of these bit places."""
    return np.asarray(data[places >> 3] >> (places & 7) & (1 << bits) - 1, np.uint8)


def decode(rows: Rows, layout: Layout, order: NDArray[np.int32] | None) -> NDArray[np.float32]:
    """The weights, [rows, inputs]. A trellis's inputs are padded."""
    if isinstance(rows, Floats):
        return as_floats(rows.data, rows.dtype)
    if isinstance(rows, Trellis):
        return _decode_trellis(rows, layout)
    levels = read_levels(rows.data, rows.row_bits[:, None] + rows.input_bits, layout.bits)
    groups = np.arange(len(rows.input_bits)) // layout.group
    if layout.kind == "float8":
        values = fp8_values(levels)
    else:
        zeros = 1 << layout.bits - 1 if rows.zeros is None else rows.zeros[:, groups]
        values = (levels ^ 128 * rows.signed).astype(np.float32) - zeros
    weights = values * rows.scales[:, groups]
    return np.asarray(weights if order is None else weights[:, np.argsort(order)], np.float32)


def _decode_trellis(rows: Trellis, layout: Layout) -> NDArray[np.float32]:
    low, high = rows.first // RUN * RUN, padded(rows.first + rows.rows, RUN)
    words = rows.data.view("<u4").reshape(len(rows.data), -1, 8 * layout.bits)
    words = words[:, low // BLOCK_SIDE : high // BLOCK_SIDE]
    ring = np.unpackbits(np.ascontiguousarray(words, ">u4").view(np.uint8), axis=-1)
    place = np.arange(256)
    states = np.zeros((*ring.shape[:2], 256), np.uint32)
    for back in range(16):
        states |= ring[..., (place + 1) * layout.bits - 1 - back].astype(np.uint32) << back

    if layout.codebook == "mul1":
        sums = (states * np.uint32(0x83DCD12D))[..., None].view(np.uint8).sum(-1)
        values = (1024.0 + sums) * 0.00676727294921875 - 10.3828125
    else:
        multiplier, addend = (0xCBAC1FED, 0) if layout.codebook == "mcg" else (89226354, 64248484)
        hashes = (states * np.uint32(multiplier) + np.uint32(addend)) & 0x8FFF8FFF ^ 0x3B603B60
        values = hashes[..., None].view(np.float16).astype(np.float64).sum(-1)
    blocks = np.empty((*ring.shape[:2], 16, 16))  # [step, panel, input, output]
    eight, within = place // 8, place % 8
    inputs = 2 * (eight % 4) + within % 2 + 8 * (within // 2 % 2)
    blocks[..., inputs, eight // 4 + 8 * (within // 4)] = values.astype(np.float16)

    index = np.arange(RUN)
    hadamard = (1 - 2.0 * (np.bitwise_count(index[:, None] & index) % 2)) / math.sqrt(RUN)
    coded = blocks.transpose(1, 3, 0, 2).reshape(-1, RUN, len(rows.input_scales))
    mixed = ((hadamard @ coded).reshape(-1, RUN) @ hadamard).reshape(high - low, -1)
    weights = mixed * rows.input_scales * rows.output_scales[low:high, None]
    return np.asarray(weights[rows.first - low :][: rows.rows], np.float32)
