"""Where each of GGUF's quantised types keeps its levels and scales within a block.

Levels stay where they are, in the mapped file. Only the scales, a few for each block, are decoded.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.ops.layouts import SPAN, Layout, padded
from stoker.ops.rows import Levels, fp8_values
from stoker.weights.gguf.types import BY_NAME

Blocks = NDArray[np.uint8]  # [rows, blocks, bytes]
Bits = NDArray[np.int64]  # a bit offset in the block for each of its weights
Numbers = NDArray[np.generic]  # [rows, blocks, values]


class Scales(NamedTuple):
    """These are the fields of `Levels` that have the same names."""

    scales: Numbers
    minimums: Numbers | None = None
    super_scales: Numbers | None = None
    super_minimums: Numbers | None = None


class BlockFormat(NamedTuple):
    layout: Layout
    read_scales: Callable[[Blocks], Scales]
    low_bits: Bits
    high_bits: Bits | None = None


def _striped(first_byte: int, bits: int, stripe: int, count: int) -> Bits:
    """Places `count` fields as ggml does for its vector instructions.

    The first `stripe` fields take the lowest bits of as many bytes. The next ones take the
    following bits of the same bytes, and so on. When those bytes are full, the next ones begin.
    """
    run, byte = np.divmod(np.arange(count), stripe)
    filled_stripes, field = np.divmod(run, 8 // bits)
    places: Bits = 8 * (first_byte + filled_stripes * stripe + byte) + field * bits
    return places


def _fields(blocks: Blocks, places: Bits, bits: int) -> NDArray[np.uint8]:
    shifts = (places & 7).astype(np.uint8)
    return np.asarray(blocks[..., places >> 3] >> shifts & (1 << bits) - 1, np.uint8)


def _half(blocks: Blocks, byte: int) -> NDArray[np.float16]:
    return blocks[..., byte : byte + 2].view(np.float16)


def _signed_six_bits(blocks: Blocks, low: Bits, high: Bits) -> NDArray[np.int8]:
    unsigned = _fields(blocks, low, 4) | _fields(blocks, high, 2) << 4
    return np.asarray(unsigned, np.int8) - 32


def _one_scale(blocks: Blocks) -> Scales:
    return Scales(_half(blocks, 0))


def _scale_and_minimum(blocks: Blocks) -> Scales:
    return Scales(_half(blocks, 0), _half(blocks, 2))


def _q2_k_scales(blocks: Blocks) -> Scales:
    pairs = blocks[..., :16]
    return Scales(pairs & 15, pairs >> 4, _half(blocks, 80), -_half(blocks, 82))


def _q3_k_scales(blocks: Blocks) -> Scales:
    scales = _signed_six_bits(blocks, _striped(96, 4, 8, 16), _striped(104, 2, 4, 16))
    return Scales(scales, super_scales=_half(blocks, 108))


def _q4_k_scales(blocks: Blocks) -> Scales:
    """Twelve bytes hold eight scales and eight minimums of six bits.

    The first four of each have a byte of their own. The others have a nibble, and the two bits that
    those bytes have left.
    """
    words = np.ascontiguousarray(blocks[..., 4:16]).view(np.uint32)  # four bytes at a time

    def six_bits(own: NDArray[np.integer], nibbles: NDArray[np.integer]) -> NDArray[np.uint8]:
        later = nibbles & 0x0F0F0F0F | own >> 2 & 0x30303030
        return np.stack([own & 0x3F3F3F3F, later], axis=-1).view(np.uint8)

    scales = six_bits(words[..., 0], words[..., 2])
    minimums = six_bits(words[..., 1], words[..., 2] >> 4)
    return Scales(scales, minimums, _half(blocks, 0), -_half(blocks, 2))


def _q6_k_scales(blocks: Blocks) -> Scales:
    return Scales(blocks[..., 192:208].view(np.int8), super_scales=_half(blocks, 208))


def _iq4_xs_scales(blocks: Blocks) -> Scales:
    scales = _signed_six_bits(blocks, _striped(4, 4, 1, 8), _striped(2, 2, 1, 8))
    return Scales(scales, super_scales=_half(blocks, 0))


def _mxfp4_scales(blocks: Blocks) -> Scales:
    """An exponent of 255 stands for no number, so it is taken for the largest that does."""
    exponents = np.minimum(blocks[..., :1], 254).astype(np.int32) - 127
    return Scales(np.ldexp(np.float32(1), exponents))


def _nvfp4_scales(blocks: Blocks) -> Scales:
    """They have no sign, and ggml takes the code for no number as zero."""
    codes = blocks[..., :4] & 127
    return Scales(fp8_values(np.where(codes == 127, 0, codes)))


_INT4 = Layout("int4", 4, 32, "float16")
_INT5 = Layout("int5", 5, 32, "float16")
_Q4_K = Layout("int4", 4, 32, "int8", minimums=True, super_group=256)

_FORMATS = {
    "Q8_0": BlockFormat(Layout("int8", 8, 32, "float16"), _one_scale, _striped(2, 8, 1, 32)),
    "Q4_0": BlockFormat(_INT4, _one_scale, _striped(2, 4, 16, 32)),
    "Q4_1": BlockFormat(_INT4._replace(minimums=True), _scale_and_minimum, _striped(4, 4, 16, 32)),
    "Q5_0": BlockFormat(_INT5, _one_scale, _striped(6, 4, 16, 32), _striped(2, 1, 1, 32)),
    "Q5_1": BlockFormat(
        _INT5._replace(minimums=True),
        _scale_and_minimum,
        _striped(8, 4, 16, 32),
        _striped(4, 1, 1, 32),
    ),
    "Q2_K": BlockFormat(
        _Q4_K._replace(kind="int2", bits=2, group=16), _q2_k_scales, _striped(16, 2, 32, 256)
    ),
    "Q3_K": BlockFormat(
        Layout("int3", 3, 16, "int8", super_group=256),
        _q3_k_scales,
        _striped(32, 2, 32, 256),
        _striped(0, 1, 32, 256),
    ),
    "Q4_K": BlockFormat(_Q4_K, _q4_k_scales, _striped(16, 4, 32, 256)),
    "Q5_K": BlockFormat(
        _Q4_K._replace(kind="int5", bits=5),
        _q4_k_scales,
        _striped(48, 4, 32, 256),
        _striped(16, 1, 32, 256),
    ),
    "Q6_K": BlockFormat(
        Layout("int6", 6, 16, "int8", super_group=256),
        _q6_k_scales,
        _striped(0, 4, 64, 256),
        _striped(128, 2, 32, 256),
    ),
    "IQ4_NL": BlockFormat(Layout("iq4", 4, 32, "float16"), _one_scale, _striped(2, 4, 16, 32)),
    "IQ4_XS": BlockFormat(
        Layout("iq4", 4, 32, "int8", super_group=256), _iq4_xs_scales, _striped(8, 4, 16, 256)
    ),
    "MXFP4": BlockFormat(Layout("fp4", 4, 32, "e8m0"), _mxfp4_scales, _striped(1, 4, 16, 32)),
    "NVFP4": BlockFormat(
        Layout("fp4", 4, 16, "e4m3", super_dtype="float32"), _nvfp4_scales, _striped(4, 4, 8, 64)
    ),
}


def layout_of(type_name: str, inputs: int) -> Layout:
    """Returns the layout of rows of this width. A global scale covers all of a row."""
    if type_name == "F8_E4M3":
        return Layout("float8", 8, padded(inputs, SPAN))
    layout = _FORMATS[type_name].layout
    return layout._replace(super_group=inputs) if type_name == "NVFP4" else layout


def as_levels(
    type_name: str,
    data: NDArray[np.uint8],
    rows: NDArray[np.int64],
    global_scales: NDArray[np.float32],
) -> Levels:
    """Describes these rows of `data`, which is [rows, bytes]. Each has a global scale."""
    row_bits = rows * 8 * data.shape[1]
    if type_name == "F8_E4M3":
        input_bits = 8 * np.arange(data.shape[1])
        return Levels(data.reshape(-1), row_bits, input_bits, False, global_scales[:, None], None)
    block_format = _FORMATS[type_name]
    blocks = data.reshape(len(data), -1, BY_NAME[type_name].block_bytes)
    block_starts = 8 * blocks.shape[2] * np.arange(blocks.shape[1])[:, None]
    is_every_row = np.array_equal(rows, np.arange(len(data)))

    def of_rows(numbers: Numbers) -> NDArray[np.float32]:
        taken = numbers if is_every_row else numbers[rows]
        return taken.astype(np.float32, order="C").reshape(len(rows), -1)

    fields = block_format.read_scales(blocks)._asdict()
    numbers = {name: of_rows(each) for name, each in fields.items() if each is not None}
    if type_name == "NVFP4":
        numbers["super_scales"] = global_scales[:, None]
    high_bits = block_format.high_bits
    return Levels(
        data.reshape(-1),
        row_bits,
        input_bits=(block_starts + block_format.low_bits).reshape(-1),
        high_bits=None if high_bits is None else (block_starts + high_bits).reshape(-1),
        signed=type_name == "Q8_0",
        zeros=None,
        **numbers,
    )
