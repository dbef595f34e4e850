// The NEON intrinsics that the kernels use, in plain C++, after the pseudocode of Arm's
// Architecture Reference Manual. tests/ops/native/test_arm.py compares them with QEMU's.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#define EMULATED(type, bytes) type __attribute__((vector_size(bytes)))
using float32x4_t = EMULATED(float, 16);
using int64x2_t = EMULATED(int64_t, 16);
using int32x4_t = EMULATED(int32_t, 16);
using uint32x4_t = EMULATED(uint32_t, 16);
using int16x8_t = EMULATED(int16_t, 16);
using int8x16_t = EMULATED(int8_t, 16);
using uint8x16_t = EMULATED(uint8_t, 16);
using int16x4_t = EMULATED(int16_t, 8);
using float16x4_t = EMULATED(uint16_t, 8);
using bfloat16x4_t = EMULATED(uint16_t, 8);
using bfloat16x8_t = EMULATED(uint16_t, 16);

inline float32x4_t vfmaq_f32(float32x4_t c, float32x4_t a, float32x4_t b) {
#if defined(__FMA__)
  return __builtin_ia32_vfmaddps(a, b, c);
#else
  for (int lane = 0; lane < 4; ++lane) c[lane] = std::fma(a[lane], b[lane], c[lane]);
  return c;
#endif
}

inline float32x4_t vcvt_f32_f16(float16x4_t halves) {
  float32x4_t out;
  for (int lane = 0; lane < 4; ++lane) out[lane] = std::bit_cast<_Float16>(uint16_t(halves[lane]));
  return out;
}

inline uint8x16_t vqtbl1q_u8(uint8x16_t table, uint8x16_t indices) {
  return __builtin_shuffle(table, indices) & uint8x16_t(indices < 16);
}
inline uint8x16_t vzip1q_u8(uint8x16_t a, uint8x16_t b) {
  return __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
}
inline uint8x16_t vzip2q_u8(uint8x16_t a, uint8x16_t b) {
  return __builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15,
                                 31);
}

inline int16x4_t vget_low_s16(int16x8_t a) { return __builtin_shufflevector(a, a, 0, 1, 2, 3); }
inline int32x4_t vmlal_s16(int32x4_t sums, int16x4_t a, int16x4_t b) {
  return sums + __builtin_convertvector(a, int32x4_t) * __builtin_convertvector(b, int32x4_t);
}
inline int32x4_t vmlal_high_s16(int32x4_t sums, int16x8_t a, int16x8_t b) {
  return vmlal_s16(sums, __builtin_shufflevector(a, a, 4, 5, 6, 7),
                   __builtin_shufflevector(b, b, 4, 5, 6, 7));
}
inline int32x4_t vpaddq_s32(int32x4_t a, int32x4_t b) {
  return __builtin_shufflevector(a, b, 0, 2, 4, 6) + __builtin_shufflevector(a, b, 1, 3, 5, 7);
}

// Each lane adds the products of its four bytes. `A` and `B` are the lanes' types, whose sign is
// also the bytes'.
template <class A, class B>
int32x4_t dot(int32x4_t sums, A a, B b) {
  for (int shift = 0; shift < 32; shift += 8) {
    sums += int32x4_t(a << shift >> 24) * int32x4_t(b << shift >> 24);
  }
  return sums;
}
inline int32x4_t vdotq_s32(int32x4_t sums, int8x16_t a, int8x16_t b) {
  return dot(sums, int32x4_t(a), int32x4_t(b));
}

// SMMLA, UMMLA and USMMLA: `a` and `b` are [2][8], and the sums are [row of a][row of b].
template <class A, class B>
int32x4_t matrix_product(int32x4_t sums, A a, B b) {
  sums = dot(sums, __builtin_shufflevector(a, a, 0, 0, 2, 2),
             __builtin_shufflevector(b, b, 0, 2, 0, 2));
  return dot(sums, __builtin_shufflevector(a, a, 1, 1, 3, 3),
             __builtin_shufflevector(b, b, 1, 3, 1, 3));
}
inline int32x4_t vmmlaq_s32(int32x4_t sums, int8x16_t a, int8x16_t b) {
  return matrix_product(sums, int32x4_t(a), int32x4_t(b));
}
inline uint32x4_t vmmlaq_u32(uint32x4_t sums, uint8x16_t a, uint8x16_t b) {
  return uint32x4_t(matrix_product(int32x4_t(sums), uint32x4_t(a), uint32x4_t(b)));
}
inline int32x4_t vusmmlaq_s32(int32x4_t sums, uint8x16_t a, int8x16_t b) {
  return matrix_product(sums, uint32x4_t(a), int32x4_t(b));
}

// BFCVTN rounds to nearest even, keeps subnormals, and makes a NaN quiet.
inline bfloat16x4_t vcvt_bf16_f32(float32x4_t values) {
  const uint32x4_t bits = uint32x4_t(values);
  const uint32x4_t rounded = values != values ? bits | 0x400000 : bits + 0x7FFF + (bits >> 16 & 1);
  return __builtin_convertvector(rounded >> 16, bfloat16x4_t);
}
inline bfloat16x8_t vreinterpretq_bf16_u32(uint32x4_t words) { return bfloat16x8_t(words); }

inline float32x4_t flushed(uint32x4_t bits) {
  return float32x4_t((bits & 0x7F800000) == 0 ? bits & 0x80000000 : bits);
}

// Rounds to odd: an inexact sum becomes whichever of its two neighbours has its last bit set.
inline float32x4_t add_to_odd(float32x4_t a, float32x4_t b) {
  const float32x4_t nearest = a + b;
  const float32x4_t b_kept = nearest - a;
  const float32x4_t lost = (a - (nearest - b_kept)) + (b - b_kept);  // exact, or NaN if infinite
  const int32x4_t is_inexact = (lost < 0) | (lost > 0);
  const int32x4_t was_rounded_away = is_inexact & ((int32x4_t(lost) ^ int32x4_t(nearest)) < 0);
  return flushed(uint32x4_t((int32x4_t(nearest) + was_rounded_away) | (is_inexact & 1)));
}

// BFDOT adds each lane's two products together, and then to its sum. Subnormals count as zero.
inline float32x4_t vbfdotq_f32(float32x4_t sums, bfloat16x8_t a, bfloat16x8_t b) {
  const uint32x4_t x = uint32x4_t(a), y = uint32x4_t(b);
  const float32x4_t even = flushed(uint32x4_t(flushed(x << 16) * flushed(y << 16)));
  const float32x4_t odd = flushed(uint32x4_t(flushed(x & 0xFFFF0000) * flushed(y & 0xFFFF0000)));
  return add_to_odd(flushed(uint32x4_t(sums)), add_to_odd(even, odd));
}
