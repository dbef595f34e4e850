"""Arithmetic that several kernels share."""

from __future__ import annotations

import triton.language as tl
from triton.language import constexpr, tensor

from stoker.ops.triton.kernel import inline

INFINITY = tl.constexpr(float("inf"))


@inline
def dot(a: tensor, b: tensor, total: tensor | None = None) -> tensor:
    """Sums in fp32, and never rounds fp32 operands to TF32."""
    return tl.dot(a, b, total, input_precision="ieee")


@inline
def fine_dot(a: tensor, b: tensor, total: tensor | None, OPERAND: constexpr) -> tensor:
    """A product in OPERAND. A wider operand goes in twice: rounded, and as what that lost."""
    coarse_a, coarse_b = a.to(OPERAND), b.to(OPERAND)
    if a.dtype != OPERAND:
        total = dot((a - coarse_a.to(a.dtype)).to(OPERAND), coarse_b, total)
    if b.dtype != OPERAND:
        total = dot(coarse_a, (b - coarse_b.to(b.dtype)).to(OPERAND), total)
    return dot(coarse_a, coarse_b, total)


@inline
def sigmoid(x: tensor) -> tensor:
    return 1 / (1 + tl.exp(-x))


@inline
def gelu_tanh_gate(x: tensor) -> tensor:
    """Returns the factor by which the tanh form of GELU multiplies `x`."""
    return sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))


@inline
def clamp(x: tensor, limit: tensor) -> tensor:
    """Keeps NaN, which `tl.minimum` would drop."""
    return tl.where(x > limit, limit, tl.where(x < -limit, -limit, x))


@inline
def round_weights(x: tensor, OPERAND: constexpr, BY_HAND: constexpr) -> tensor:
    """AMD's cards round to bfloat16 in five instructions. Without NaN and with ties up, two do."""
    if BY_HAND and x.dtype == tl.float32:
        x = ((x.to(tl.int32, bitcast=True) + 0x8000) >> 16).to(tl.int16).to(OPERAND, bitcast=True)
    return x.to(OPERAND)


@inline
def merit_of(scores: tensor, order: tensor, valid: tensor) -> tensor:
    """Distinct integers of 63 bits that rank by score, and then the earlier first; or else -1."""
    bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))  # -0.0 equals 0.0
    bits = tl.where(scores == scores, bits, 0x7FFFFFFF)  # NaN ranks first, as in torch
    rising = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.int64) + 0x80000000
    return tl.where(valid, (rising << 31) + (0x7FFFFFFF - order), -1)


@inline
def lowest_kept(merits: tensor, budget: tensor) -> tensor:
    """A bound that `budget` merits reach, or all if they are fewer. It is found bit by bit."""
    count = tl.sum((merits >= 0).to(tl.int32))
    bound, bit = tl.full((), 0, tl.int64), tl.full((), 1 << 62, tl.int64)
    while (count > budget) & (bit > 0):
        reach = tl.sum((merits >= bound + bit).to(tl.int32))
        bound, count = (
            tl.where(reach >= budget, bound + bit, bound),
            tl.where(reach >= budget, reach, count),
        )
        bit >>= 1
    return bound


# FP8 (e4m3) is converted by hand: cards before Ada cannot, and the interpreter rounds it wrongly.


@inline
def from_fp8(stored: tensor) -> tensor:
    """A byte's fields, moved into a float16, stand for 1/256 of its value. NaN reads as 480."""
    bits = (stored.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4001
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * 256


@inline
def to_fp8(x: tensor) -> tensor:
    """Rounds to nearest, ties to even, and saturates."""
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15  # the sum's last bit is 2 ** -9
    code = tl.where(x != x, 0x7F, tl.where(size < 0.015625, subnormal, normal))
    return (code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@inline
def hadamard(x: tensor) -> tensor:
    """The orthonormal transform of each row of [rows, 128]."""
    ROWS: tl.constexpr = x.shape[0]
    for _ in tl.static_range(7):
        even, odd = tl.split(tl.reshape(x, (ROWS, 64, 2)))
        x = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (ROWS, 128))
    return x * 0.08838834764831845
