"""Loads a tile of weights from each layout, and dequantises it in registers.

`height` and `width` are the stored rows and inputs of a `Bank`. A tile is [rows, DEPTH inputs].
"""

from __future__ import annotations

import triton.language as tl
from triton.language import constexpr, tensor

from stoker.ops.triton.kernel import inline
from stoker.ops.triton.numbers import from_fp8

# The float 2 ** 23 + level is one OR away from a level, where a conversion takes several cycles.
LEVEL_BITS = tl.constexpr(0x4B000000)
LEVEL_OFFSET = tl.constexpr(2.0**23)
WHOLE_NUMBERS = tl.constexpr(1.5 * 2.0**23)  # Adding this to a small fp32 rounds it to an integer.


@inline
def decode_rows(
    data: tensor,
    high: tensor,
    scales: tensor,
    super_scales: tensor,
    zeros: tensor,
    row: tensor,
    wanted: tensor,
    first_input: tensor,
    height: tensor,
    width: tensor,
    group: tensor,
    super_group: tensor,
    KIND: constexpr,
    BITS: constexpr,
    SCALES: constexpr,
    MINIMUMS: constexpr,
    SHARED: constexpr,
    SUPER_SHARED: constexpr,
    DEPTH: constexpr,
) -> tensor:
    """Returns DEPTH inputs of the plain or group-quantised rows `row`, which is [rows, 1].

    Each aligned run of SHARED inputs must have one scale, whose dtype SCALES names. Each run of
    SUPER_SHARED inputs, which is either SHARED or DEPTH, must have one super-scale.
    """
    ROWS: constexpr = row.shape[0]
    LOW_BITS: constexpr = 2 if BITS < 4 else 4
    if BITS < 8:
        stored = _load_lower(data, row, wanted, first_input, width, LOW_BITS, DEPTH)
    else:
        column = first_input + tl.arange(0, DEPTH)[None, :]
        stored = tl.load(data + row * width + column, wanted & (column < width), other=0)
    if high is not None:
        upper = _load_upper(high, row, wanted, first_input, height, width, BITS - LOW_BITS, DEPTH)
        stored |= upper << LOW_BITS
    if scales is not None:
        first = first_input + tl.arange(0, DEPTH // SHARED)[None, :] * SHARED
        place = first // group * height + row
        present = wanted & (first < width)
        scale, minimum = _load_scales(scales, place, present, SCALES, MINIMUMS)
        if super_scales is not None:
            start = first_input + tl.arange(0, DEPTH // SUPER_SHARED)[None, :] * SUPER_SHARED
            super_scale, super_minimum = _load_scales(
                super_scales,
                start // super_group * height + row,
                wanted & (start < width),
                "",
                MINIMUMS,
            )
            scale *= super_scale
            minimum *= super_minimum
        stored = tl.reshape(stored, (ROWS, DEPTH // SHARED, SHARED))
        if KIND == "float8":
            values = from_fp8(stored)
        elif KIND == "fp4":
            # A level's fields, moved into a float16, stand for 2 ** -14 of its value.
            fields = (((stored << 28) >> 19) & 0x8E00).to(tl.int16)
            values = fields.to(tl.float16, bitcast=True).to(tl.float32)
            scale = tl.minimum(scale * 16384, 2.0**127)  # A zero times infinity would be NaN.
        elif KIND == "iq4":
            values = _from_iq4(stored)
        else:
            values = (stored.to(tl.int32) | LEVEL_BITS).to(tl.float32, bitcast=True)
            if zeros is None:
                values -= LEVEL_OFFSET + (0 if MINIMUMS else 1 << (BITS - 1))
            else:
                zero = tl.load(zeros + place, present, other=0).to(tl.float32)
                values -= (zero + LEVEL_OFFSET)[:, :, None]
        values *= scale[:, :, None]
        if MINIMUMS:
            values += minimum[:, :, None]
        stored = tl.reshape(values, (ROWS, DEPTH))
    return stored


@inline
def _load_lower(
    data: tensor,
    row: tensor,
    wanted: tensor,
    first_input: tensor,
    width: tensor,
    BITS: constexpr,
    DEPTH: constexpr,
) -> tensor:
    """Returns [rows, DEPTH] levels, or their lower parts, which have 2 or 4 BITS each."""
    PER_BYTE: constexpr = 8 // BITS
    byte = first_input // PER_BYTE + tl.arange(0, DEPTH // PER_BYTE)[None, :]
    pitch = tl.multiple_of(width // PER_BYTE, 32 // PER_BYTE)
    stored = tl.load(data + row * pitch + byte, wanted & (byte < pitch), other=0).to(tl.int32)
    parts = tl.join(stored & 15, stored >> 4)
    if BITS == 2:
        parts = tl.join(parts & 3, parts >> 2)
    return tl.reshape(parts, (row.shape[0], DEPTH))


@inline
def _load_upper(
    words: tensor,
    row: tensor,
    wanted: tensor,
    first_input: tensor,
    height: tensor,
    width: tensor,
    BITS: constexpr,
    DEPTH: constexpr,
) -> tensor:
    """Returns [rows, DEPTH] upper parts of levels, which have 1 or 2 BITS each."""
    PER_WORD: constexpr = 32 // BITS
    word = first_input // PER_WORD + tl.arange(0, DEPTH // PER_WORD)[None, :]
    loaded = tl.load(words + word * height + row, wanted & (word * PER_WORD < width), other=0)
    parts = loaded[:, :, None] >> (tl.arange(0, PER_WORD) * BITS)[None, None, :]
    return tl.reshape(parts & ((1 << BITS) - 1), (row.shape[0], DEPTH))


@inline
def _load_scales(
    scales: tensor, place: tensor, present: tensor, DTYPE: constexpr, MINIMUMS: constexpr
) -> tuple[tensor, tensor]:
    """Returns scales and minimums in fp32. Without MINIMUMS, the second result means nothing."""
    if MINIMUMS:
        # Both are loaded as one integer. Triton would pass a tile of pairs through shared memory.
        STORED: constexpr = scales.dtype.element_ty
        SIZE: constexpr = STORED.primitive_bitwidth
        HALF: constexpr = tl.int8 if SIZE == 8 else tl.int16 if SIZE == 16 else tl.int32
        PAIR: constexpr = tl.int16 if SIZE == 8 else tl.int32 if SIZE == 16 else tl.int64
        pair = tl.load(scales.to(tl.pointer_type(PAIR)) + place, present, other=0)
        scale = _from_scale(pair.to(HALF).to(STORED, bitcast=True), DTYPE)
        minimum = _from_scale((pair >> SIZE).to(HALF).to(STORED, bitcast=True), DTYPE)
    else:
        scale = _from_scale(tl.load(scales + place, present, other=0.0), DTYPE)
        minimum = scale
    return scale, minimum


@inline
def _from_scale(stored: tensor, DTYPE: constexpr) -> tensor:
    """Converts scales to fp32. DTYPE matters only for those that are stored as bytes."""
    if DTYPE == "e4m3":
        values = from_fp8(stored)
    elif DTYPE == "e8m0":  # It is the exponent field of an fp32, but 0 stands for 2 ** -127.
        values = tl.maximum(stored.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        values = stored.to(tl.float32)
    return values


@inline
def _from_iq4(levels: tensor) -> tensor:
    """Returns the values of IQ4's table, exactly and without a look-up.

    This quartic in 16 + level is within 0.44 of each entry, so rounding it gives the entry. That
    takes four multiply-adds, which a GPU issues faster than the shifts and selects of a table.
    """
    x = ((levels << 19) | 0x41800000).to(tl.float32, bitcast=True)
    y = ((1.58586027e-3 * x - 7.04030871e-2) * x - 0.428513989) * x + 65.9732868
    return (y * x + (WHOLE_NUMBERS - 888)) - WHOLE_NUMBERS


@inline
def decode_trellis(
    data: tensor,
    first_row: tensor,
    first_input: tensor,
    height: tensor,
    CODEBOOK: constexpr,
    BITS: constexpr,
    ROWS: constexpr,
    DEPTH: constexpr,
) -> tensor:
    """Returns ROWS rows by DEPTH inputs of an EXL3 matrix, before its Hadamard transforms.

    A block of 16 by 16 weights is a circular buffer of 256 * BITS bits. Each weight is a float16
    hash of the "state", which is the 16 bits that end at its place. Place 32 c + 8 r + 4 h + 2 u +
    v is the block's row 8 h + c and its input 8 u + 2 r + v. The dimensions here are [input block,
    row block, 4 c + r, 4 h + 2 u + v].
    """
    WORDS: constexpr = 8 * BITS
    input_block = first_input // 16 + tl.arange(0, DEPTH // 16)[:, None, None, None].to(tl.int64)
    row_block = first_row // 16 + tl.arange(0, ROWS // 16)[None, :, None, None]
    block = data + (input_block * (height // 16) + row_block) * WORDS
    eight = tl.arange(0, 32)[None, None, :, None]
    end = (8 * eight + tl.arange(1, 9)[None, None, None, :]) * BITS  # where each state ends
    # A state lies in the word where it ends and the one before. At 1, 2 or 4 bits, eight
    # consecutive states end in the same word.
    word = eight * BITS // 4 if 4 % BITS == 0 else (end - 1) // 32
    later = tl.load(block + word).to(tl.uint32, bitcast=True)
    earlier = tl.load(block + (word + WORDS - 1) % WORDS).to(tl.uint32, bitcast=True)
    window = (earlier.to(tl.uint64) << 32) | later.to(tl.uint64)
    state = (window >> (-end & 31).to(tl.uint64)).to(tl.uint32) & 0xFFFF
    if CODEBOOK == "mul1":
        mixed = state * 0x83DCD12D
        mixed = (mixed & 0x00FF00FF) + ((mixed >> 8) & 0x00FF00FF)
        total = ((mixed & 0xFFFF) + (mixed >> 16) + 1024).to(tl.float32)
        values = (total * 0.00676727294921875 - 10.3828125).to(tl.float16)
    else:
        mixed = state * 0xCBAC1FED if CODEBOOK == "mcg" else state * 89226354 + 64248484
        mixed = (mixed & 0x8FFF8FFF) ^ 0x3B603B60
        values = mixed.to(tl.uint16).to(tl.float16, bitcast=True)
        values += (mixed >> 16).to(tl.uint16).to(tl.float16, bitcast=True)
    values = tl.reshape(values, (DEPTH // 16, ROWS // 16, 8, 4, 2, 2, 2))
    return tl.reshape(tl.permute(values, (1, 4, 2, 0, 5, 3, 6)), (ROWS, DEPTH))
