"""The forms in which the loader hands rows of weights to a backend.

A row is one output's weights. A "level" is a quantised weight, before its zero point and scale are
applied. `decode` is the reference for what each layout means.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.contract.settings import Dtype
from stoker.ops.layouts import BLOCK_SIDE, RUN, Codebook, Kind, Layout, padded

MUL1_STEP = 0.00676727294921875  # between the values of EXL3's "mul1" codebook

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
# The value of each level, for the kinds that have a table.
TABLES: dict[Kind, tuple[float, ...]] = {
    "fp4": (*_E2M1, *(-size for size in _E2M1)),
    "iq4": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
}


class Floats(NamedTuple):
    """Unquantised rows. The backend converts them, or quantises them, to the part's layout."""

    data: NDArray[np.uint8]  # [rows, bytes]
    dtype: Dtype
    # Rounding to a layout with minimums uses these two. The first weighs each input's squared
    # error, and is at least 1. The second has the largest magnitude of each whole row, if other
    # ranks hold a part of it.
    importance: NDArray[np.float32] | None = None
    peaks: NDArray[np.float32] | None = None

    @property
    def rows(self) -> int:
        return len(self.data)


class Levels(NamedTuple):
    """Quantised rows. A level is at bit row_bits[row] + input_bits[input] of `data`, low bit first.

    The formats that checkpoints use differ only in those two tables. A level of 3, 5 or 6 bits is
    in two parts, and `high_bits` does for its upper part what `input_bits` does for its lower one.
    No part crosses a byte. Scales and minimums are exact in the dtypes that the layout names.
    """

    data: NDArray[np.uint8]
    row_bits: NDArray[np.int64]
    input_bits: NDArray[np.int64]
    signed: bool  # whether levels are two's complement bytes, counted from the middle level
    scales: NDArray[np.float32]  # [rows, groups]
    zeros: NDArray[np.uint8] | None  # [rows, groups] zero points; None if symmetric
    high_bits: NDArray[np.int64] | None = None
    minimums: NDArray[np.float32] | None = None  # [rows, groups]
    super_scales: NDArray[np.float32] | None = None  # [rows, super-groups]
    super_minimums: NDArray[np.float32] | None = None  # [rows, super-groups]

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
    """A matrix's outputs from `column` on that share a layout.

    A fused matrix, such as QKV, has several parts if its modules are stored differently. Each EXL3
    tensor is a part of its own.
    """

    layout: Layout
    outputs: int
    rows: Iterable[Rows]  # consecutive runs of rows; none spans both a gate and an up half
    column: int = 0
    role: Literal["whole", "gate", "up"] = "whole"  # "gate" or "up" if the halves are separate
    order: NDArray[np.int32] | None = None  # for act-order, each stored column's input


def as_floats(data: NDArray[np.uint8], dtype: Dtype) -> NDArray[np.float32]:
    """Decodes the bytes of an array of `dtype`."""
    if dtype == "bfloat16":
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return data.view(dtype).astype(np.float32)


def fp8_values(data: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Decodes e4m3 bytes, of which none may be NaN."""
    codes = np.arange(256)
    exponent = codes >> 3 & 15
    fraction = (codes & 7) / 8
    sizes = np.ldexp(fraction + (exponent > 0), np.maximum(exponent, 1) - 7)
    return np.asarray(np.where(codes & 128, -sizes, sizes), np.float32)[data]


def read_levels(data: NDArray[np.uint8], places: NDArray[np.int64], bits: int) -> NDArray[np.uint8]:
    """Returns the few bits at each of these bit offsets."""
    mask = (1 << bits) - 1
    return np.asarray((data[places >> 3] >> (places & 7)) & mask, np.uint8)


def decode(rows: Rows, layout: Layout, order: NDArray[np.int32] | None) -> NDArray[np.float32]:
    """Returns the weights as [rows, inputs]. EXL3's inputs are padded to a multiple of 128."""
    if isinstance(rows, Floats):
        return as_floats(rows.data, rows.dtype)
    if isinstance(rows, Trellis):
        return decode_trellis(rows, layout)
    weights = _decode_levels(rows, layout)
    return weights if order is None else weights[:, np.argsort(order)]


def unpack_levels(rows: Levels, layout: Layout) -> NDArray[np.uint8]:
    """Returns the unsigned levels as [rows, inputs], one in each byte."""
    starts = rows.row_bits[:, None]
    levels = read_levels(rows.data, starts + rows.input_bits, layout.low_bits)
    if rows.high_bits is not None:
        upper = read_levels(rows.data, starts + rows.high_bits, layout.bits - layout.low_bits)
        levels |= upper << layout.low_bits
    return levels ^ np.uint8(128) if rows.signed else levels


def _decode_levels(rows: Levels, layout: Layout) -> NDArray[np.float32]:
    levels = unpack_levels(rows, layout)
    inputs = np.arange(len(rows.input_bits))
    groups = inputs // layout.group

    def for_each_input(
        numbers: NDArray[np.float32], supers: NDArray[np.float32] | None
    ) -> NDArray[np.float32]:
        if supers is None:
            return numbers[:, groups]
        return numbers[:, groups] * supers[:, inputs // layout.super_group]

    scales = for_each_input(rows.scales, rows.super_scales)
    if rows.minimums is not None:
        return levels * scales + for_each_input(rows.minimums, rows.super_minimums)
    if layout.kind == "float8":
        return fp8_values(levels) * scales
    if layout.kind in TABLES:
        return np.array(TABLES[layout.kind], np.float32)[levels] * scales
    zeros = 1 << (layout.bits - 1) if rows.zeros is None else rows.zeros[:, groups]
    return np.asarray((levels.astype(np.float32) - zeros) * scales, np.float32)


def take_inputs(rows: Levels, layout: Layout, inputs: NDArray[np.int64], step: int) -> Levels:
    """Returns rows of only these inputs, whose layout is `layout.cut_at(step)`.

    `inputs` is made of runs of `step` consecutive ones, which keep each group whole.
    """

    def take(numbers: NDArray[Any] | None, size: int, new_size: int) -> Any:
        return None if numbers is None else numbers.take(inputs[::new_size] // size, axis=1)

    super_group = layout.cut_at(step).super_group
    return rows._replace(
        input_bits=rows.input_bits[inputs],
        high_bits=None if rows.high_bits is None else rows.high_bits[inputs],
        scales=take(rows.scales, layout.group, layout.group),
        zeros=take(rows.zeros, layout.group, layout.group),
        minimums=take(rows.minimums, layout.group, layout.group),
        super_scales=take(rows.super_scales, layout.super_group, super_group),
        super_minimums=take(rows.super_minimums, layout.super_group, super_group),
    )


def trellis_terms(states: NDArray[np.uint32], codebook: Codebook) -> NDArray[Any]:
    """Hashes EXL3's states to the terms that a weight sums: four bytes, or two float16s."""
    if codebook == "mul1":
        return (states * np.uint32(0x83DCD12D))[..., None].view(np.uint8)
    multiplier, addend = (0xCBAC1FED, 0) if codebook == "mcg" else (89226354, 64248484)
    hashes = (states * np.uint32(multiplier) + np.uint32(addend)) & 0x8FFF8FFF ^ 0x3B603B60
    return np.asarray(hashes, np.uint32)[..., None].view(np.float16)


def _trellis_values(states: NDArray[np.uint32], codebook: Codebook) -> NDArray[np.float16]:
    sums = trellis_terms(states, codebook).sum(-1, dtype=np.float64)
    values = (1024 + sums) * MUL1_STEP - 10.3828125 if codebook == "mul1" else sums
    return np.asarray(values, np.float16)


def decode_trellis(
    rows: Trellis,
    layout: Layout,
    values_of: Callable[[NDArray[np.uint32], Codebook], NDArray[Any]] = _trellis_values,
) -> NDArray[np.float32]:
    """Decodes EXL3, in which each block of 16 by 16 weights is a circular buffer of bits.

    A weight's state is the 16 bits that end at its place, and the codebook hashes that to a value.
    The decoded matrix is then multiplied on both sides by Hadamard transforms and by scales.
    """
    low = rows.first // RUN * RUN
    high = padded(rows.first + rows.rows, RUN)
    words = rows.data.view("<u4").reshape(len(rows.data), -1, 8 * layout.bits)
    words = words[:, low // BLOCK_SIDE : high // BLOCK_SIDE]
    ring = np.unpackbits(np.ascontiguousarray(words, ">u4").view(np.uint8), axis=-1)
    place = np.arange(256)
    states = np.zeros((*ring.shape[:2], 256), np.uint32)
    for back in range(16):
        states |= ring[..., (place + 1) * layout.bits - 1 - back].astype(np.uint32) << back

    blocks = np.empty((*ring.shape[:2], 16, 16))  # [input block, output block, input, output]
    eight = place // 8
    within = place % 8
    inputs = 2 * (eight % 4) + within % 2 + 8 * (within // 2 % 2)
    blocks[..., inputs, eight // 4 + 8 * (within // 4)] = values_of(states, layout.codebook)

    index = np.arange(RUN)
    hadamard = (1 - 2.0 * (np.bitwise_count(index[:, None] & index) % 2)) / math.sqrt(RUN)
    coded = blocks.transpose(1, 3, 0, 2).reshape(-1, RUN, len(rows.input_scales))
    mixed = ((hadamard @ coded).reshape(-1, RUN) @ hadamard).reshape(high - low, -1)
    weights = mixed * rows.input_scales * rows.output_scales[low:high, None]
    return np.asarray(weights[rows.first - low :][: rows.rows], np.float32)
