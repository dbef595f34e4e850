// The SIMD layer. `Vec` is one register of `kLanes` floats, with the compiler's vector operators.
// This file adds the operations that those operators do not cover.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define STOKER_INLINE inline __attribute__((always_inline))
#define STOKER_INLINE_LAMBDA __attribute__((always_inline))
#define UNROLLED_FOR _Pragma("GCC unroll 32") for

// Each module's types get their own names, so that several modules can live in one process.
namespace STOKER_MODULE {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
constexpr int kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
constexpr int kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4;
constexpr int kRegisters = 32;
#else
constexpr int kLanes = 4;
constexpr int kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kLog2E = 1.44269504088896341f;
constexpr float kLn2 = 0.693147180559945309f;

constexpr int ceil_div(int count, int size) { return (count + size - 1) / size; }
constexpr int round_up(int count, int size) { return ceil_div(count, size) * size; }

template <class V = Vec>
STOKER_INLINE V load(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
STOKER_INLINE void store(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

// Broadcasts a value to every lane.
STOKER_INLINE Vec splat(float value) { return value - Vec{}; }

// Reads at most `count` floats, which may be none or negative. Other lanes hold `fill`.
STOKER_INLINE Vec load_first(const float* from, int count, float fill = 0) {
  if (count >= kLanes) [[likely]] {
    return load(from);
  }
  float lanes[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) {
    lanes[lane] = lane < count ? from[lane] : fill;
  }
  return load(lanes);
}

// Writes at most `count` floats.
STOKER_INLINE void store_first(float* to, Vec value, int count) {
  if (count >= kLanes) [[likely]] {
    return store(to, value);
  }
  float lanes[kLanes];
  store(lanes, value);
  for (int lane = 0; lane < count; ++lane) {
    to[lane] = lanes[lane];
  }
}

// Returns a * b + c, with a single rounding where the processor has the instruction.
STOKER_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// `max` and `min` return `b` when either side is NaN.
STOKER_INLINE Vec max(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xFFFF, a, b);  // the unmasked form draws a false warning from GCC 12
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}
STOKER_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }

// Combines the lanes as a fixed tree, so the result depends on the values alone.
template <class Combine>
STOKER_INLINE float reduce(Vec value, Combine combine) {
  float lanes[kLanes];
  store(lanes, value);
  UNROLLED_FOR (int half = kLanes / 2; half; half /= 2) {
    UNROLLED_FOR (int lane = 0; lane < half; ++lane) {
      lanes[lane] = combine(lanes[lane], lanes[lane + half]);
    }
  }
  return lanes[0];
}
STOKER_INLINE float sum_of(Vec value) {
  return reduce(value, [](float a, float b) { return a + b; });
}
STOKER_INLINE float max_of(Vec value) {
  return reduce(value, [](float a, float b) { return a > b ? a : b; });
}

// Returns 2^x for x < 127, to about one unit in the last place. NaN stays NaN. From -127 down the
// result is exactly zero, so masked keys add nothing to an attention sum.
STOKER_INLINE Vec exp2(Vec x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // adding it leaves round(x) + 127 in the low bits
  x = max(splat(-127), x);
  Vec shifted = x + kRounder;
  Vec fraction = x - (shifted - kRounder);  // within [-0.5, 0.5]
  constexpr float c1 = kLn2;
  constexpr float c2 = c1 * kLn2 / 2;
  constexpr float c3 = c2 * kLn2 / 3;
  constexpr float c4 = c3 * kLn2 / 4;
  constexpr float c5 = c4 * kLn2 / 5;
  constexpr float c6 = c5 * kLn2 / 6;
  Vec series = splat(c6);
  UNROLLED_FOR (float term : {c5, c4, c3, c2, c1, 1.f}) {
    series = fma(series, fraction, splat(term));
  }
  return series * Vec(Words(shifted) << 23);
}

STOKER_INLINE Vec one_plus_exp(Vec x) { return 1 + exp2(min(splat(126), x * kLog2E)); }
STOKER_INLINE Vec sigmoid(Vec x) { return 1 / one_plus_exp(-x); }
STOKER_INLINE Vec silu(Vec x) { return x / one_plus_exp(-x); }
inline float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// Rounds to the nearest whole number, for |x| under 2^22.
STOKER_INLINE Vec rounded(Vec x) { return x + 0x1.8p23f - 0x1.8p23f; }
STOKER_INLINE Vec to_floats(Ints values) { return __builtin_convertvector(values, Vec); }

}  // namespace STOKER_MODULE
