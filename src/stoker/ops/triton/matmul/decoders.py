"""Loads a tile of weights from each layout, and dequantises it in registers.

`height` and `width` are the stored rows and inputs of a `Bank`. A tile is [rows, DEPTH inputs].
"""

from __future__ import annotations

import triton.language as tl
from triton.language import constexpr, tensor

from stoker.ops.triton.kernel import inline
from stoker.ops.triton.numbers import from_fp8


@inline
def decode_rows(
    data: tensor,
    scales: tensor,
    zeros: tensor,
    row: tensor,
    wanted: tensor,
    first_input: tensor,
    height: tensor,
    width: tensor,
    group: tensor,
    KIND: constexpr,
    SHARED: constexpr,
    DEPTH: constexpr,
) -> tensor:
    """Returns DEPTH inputs of the plain or group-quantised rows `row`, which is [rows, 1].

    SHARED must divide `group`, so that each aligned run of SHARED inputs has one scale.
    """
    if KIND == "int4":
        pair = first_input // 2 + tl.arange(0, DEPTH // 2)[None, :]
        pairs = tl.multiple_of(width // 2, 16)
        stored = tl.load(data + row * pairs + pair, wanted & (pair < pairs), other=0).to(tl.int32)
        stored = tl.reshape(tl.join(stored & 15, stored >> 4), (row.shape[0], DEPTH))
    else:
        column = first_input + tl.arange(0, DEPTH)[None, :]
        stored = tl.load(data + row * width + column, wanted & (column < width), other=0)
    if scales is not None:
        first = first_input + tl.arange(0, DEPTH // SHARED)[None, :] * SHARED
        place = first // group * height + row
        present = wanted & (first < width)
        stored = tl.reshape(stored, (row.shape[0], DEPTH // SHARED, SHARED))
        if KIND == "float8":
            values = from_fp8(stored)
        else:
            # The float 2 ** 23 + level is one OR away, where a conversion takes several cycles.
            values = (stored.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)
            if zeros is None:
                values -= 8388608.0 + (8 if KIND == "int4" else 128)
            else:
                zero = tl.load(zeros + place, present, other=0).to(tl.float32)
                values -= (8388608.0 + zero)[:, :, None]
        values *= tl.load(scales + place, present, other=0.0).to(tl.float32)[:, :, None]
        stored = tl.reshape(values, (row.shape[0], DEPTH))
    return stored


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
