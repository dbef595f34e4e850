"""Arithmetic that several kernels share."""

from __future__ import annotations

import triton.language as tl
from triton.language import constexpr, tensor

from stoker.ops.triton.kernel import inline

INFINITY = tl.constexpr(float("inf"))


@inline
def dot(a: tensor, b: tensor, total: tensor | None = None) -> tensor:
    """Returns total + a @ b, summed in fp32. It never rounds fp32 operands to TF32."""
    return tl.dot(a, b, total, input_precision="ieee")


@inline
def compensated_dot(a: tensor, b: tensor, total: tensor | None, OPERAND: constexpr) -> tensor:
    """Returns total + a @ b, multiplied in OPERAND but with about twice its precision.

    An operand of a wider type is multiplied twice: once rounded, and once as the rounding error.
    """
    coarse_a = a.to(OPERAND)
    coarse_b = b.to(OPERAND)
    if a.dtype != OPERAND:
        total = dot((a - coarse_a.to(a.dtype)).to(OPERAND), coarse_b, total)
    if b.dtype != OPERAND:
        total = dot(coarse_a, (b - coarse_b.to(b.dtype)).to(OPERAND), total)
    return dot(coarse_a, coarse_b, total)


@inline
def sigmoid(x: tensor) -> tensor:
    return 1 / (1 + tl.exp(-x))


@inline
def soft_capped(x: tensor, cap: tensor) -> tensor:
    """Returns cap * tanh(x / cap)."""
    return cap * (2 * sigmoid(2 * x / cap) - 1)


@inline
def softplus(x: tensor) -> tensor:
    small = tl.exp(-tl.abs(x))
    # A GPU's log(1 + x) loses a small x, which a large rate of decay would make matter.
    series = small * (1 - small * (0.5 - small * (0.33333334 - small * 0.25)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.03, series, tl.log(1 + small))


@inline
def gelu_gate(x: tensor) -> tensor:
    """Returns the factor by which the exact GELU multiplies `x`."""
    return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)


@inline
def gelu_tanh_gate(x: tensor) -> tensor:
    """Returns the factor by which the tanh form of GELU multiplies `x`."""
    return sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))


@inline
def clamp(x: tensor, limit: tensor) -> tensor:
    """Clamps to [-limit, limit]. It keeps NaN, which `tl.minimum` would drop."""
    return tl.where(x > limit, limit, tl.where(x < -limit, -limit, x))


@inline
def round_weights(x: tensor, OPERAND: constexpr, BY_HAND: constexpr) -> tensor:
    """Converts weights to OPERAND. With BY_HAND, it rounds to bfloat16 by adding and shifting.

    That takes two instructions where AMD's GPUs take five. It ignores NaN and rounds ties up.
    """
    if BY_HAND and x.dtype == tl.float32:
        x = ((x.to(tl.int32, bitcast=True) + 0x8000) >> 16).to(tl.int16).to(OPERAND, bitcast=True)
    return x.to(OPERAND)


@inline
def rank_key(scores: tensor, order: tensor, valid: tensor) -> tensor:
    """Returns distinct 63-bit integers that sort by score, or -1 where not `valid`.

    Of two equal scores, the one with the lower `order` gets the larger key.
    """
    bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))  # -0.0 equals 0.0
    bits = tl.where(scores == scores, bits, 0x7FFFFFFF)  # NaN ranks first, as in torch
    rising = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.int64) + 0x80000000
    return tl.where(valid, (rising << 31) + (0x7FFFFFFF - order), -1)


@inline
def lowest_kept(keys: tensor, budget: tensor) -> tensor:
    """Returns a bound that the `budget` largest keys reach, or all of them if they are fewer.

    It is a radix selection, which fixes the bound's bits from the highest down.
    """
    count = tl.sum((keys >= 0).to(tl.int32))
    bound = tl.full((), 0, tl.int64)
    bit = tl.full((), 1 << 62, tl.int64)
    while (count > budget) & (bit > 0):
        num_reaching = tl.sum((keys >= bound + bit).to(tl.int32))
        bound = tl.where(num_reaching >= budget, bound + bit, bound)
        count = tl.where(num_reaching >= budget, num_reaching, count)
        bit >>= 1
    return bound


# FP8 (e4m3) is converted by hand: GPUs before Ada cannot, and the interpreter rounds it wrongly.


@inline
def from_fp8(stored: tensor) -> tensor:
    """Converts FP8 bytes to fp32. NaN reads as 480.

    A byte's fields, moved into a float16, stand for 1/256 of its value.
    """
    bits = (stored.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4001
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * 256


@inline
def to_fp8(x: tensor) -> tensor:
    """Converts to FP8 bytes. It rounds to nearest, with ties to even, and saturates."""
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15  # the sum's last bit is 2 ** -9
    code = tl.where(x != x, 0x7F, tl.where(size < 0.015625, subnormal, normal))
    return (code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@inline
def hadamard(x: tensor) -> tensor:
    """Returns the orthonormal Hadamard transform of each row of [rows, 128]."""
    ROWS: tl.constexpr = x.shape[0]
    for _ in tl.static_range(7):
        even, odd = tl.split(tl.reshape(x, (ROWS, 64, 2)))
        x = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (ROWS, 128))
    return x * 0.08838834764831845
