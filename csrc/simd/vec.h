// The SIMD layer. `Vec` is one register of `kLanes` floats, with the compiler's vector operators.
// This file adds the operations that those operators do not cover.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define STOKER_INLINE inline __attribute__((always_inline))
#define STOKER_INLINE_LAMBDA __attribute__((always_inline))
#define UNROLLED_FOR _Pragma("GCC unroll 32") for
#define ROLLED_FOR _Pragma("GCC unroll 1") for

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
using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));

// A vector of any size.
template <class T, int Count>
struct VectorOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * Count)));
};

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
template <class V, class Combine>
STOKER_INLINE float reduce(V value, Combine combine) {
  if constexpr (sizeof(V) == 4 * sizeof(float)) {
    value = combine(value, V{value[2], value[3], value[2], value[3]});
    return combine(value, V{value[1], value[1], value[1], value[1]})[0];
  } else {
    typename VectorOf<float, sizeof(V) / sizeof(float) / 2>::Type halves[2];
    std::memcpy(halves, &value, sizeof value);
    return reduce(combine(halves[0], halves[1]), combine);
  }
}
STOKER_INLINE float sum_of(Vec value) {
  return reduce(value, [](auto a, auto b) { return a + b; });
}
STOKER_INLINE float max_of(Vec value) {
  return reduce(value, [](auto a, auto b) { return a > b ? a : b; });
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

// Reads an integer of one or two bytes for each lane. GCC 12's own conversion takes many steps.
template <class T>
STOKER_INLINE Ints widened(const void* from) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<T, uint16_t>) {
    return Ints(_mm512_maskz_cvtepu16_epi32(0xFFFF, load<__m256i>(from)));
  }
  return Ints(std::is_signed_v<T> ? _mm512_maskz_cvtepi8_epi32(0xFFFF, load<__m128i>(from))
                                  : _mm512_maskz_cvtepu8_epi32(0xFFFF, load<__m128i>(from)));
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<T, uint16_t>) {
    return Ints(_mm256_cvtepu16_epi32(load<__m128i>(from)));
  }
  const __m128i bytes = _mm_cvtsi64_si128(load<int64_t>(from));
  return Ints(std::is_signed_v<T> ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#else
  return __builtin_convertvector(load<typename VectorOf<T, kLanes>::Type>(from), Ints);
#endif
}

// Writes the low one or two bytes of each lane.
template <class T>
STOKER_INLINE void store_narrowed(void* to, Ints values) {
#if defined(__AVX512F__) && defined(__AVX2__)  // GCC 12's own conversion goes lane by lane.
  if constexpr (sizeof(T) == 2) {
    store(to, _mm512_maskz_cvtepi32_epi16(0xFFFF, __m512i(values)));
  } else {
    store(to, _mm512_maskz_cvtepi32_epi8(0xFFFF, __m512i(values)));
  }
#elif defined(__AVX2__)
  const __m256i low = __m256i(values & ((1 << 8 * sizeof(T)) - 1));
  const __m128i halves =
      _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1));
  if constexpr (sizeof(T) == 2) {
    store(to, halves);
  } else {
    store(to, _mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)));
  }
#else
  store(to, __builtin_convertvector(values, typename VectorOf<T, kLanes>::Type));
#endif
}

// Returns table[index] for each byte. The table has 16 entries, in every 16 bytes of its register.
STOKER_INLINE Bytes look_up(Bytes table, Bytes indices) {
#if defined(__AVX512F__)
  return Bytes(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
#elif defined(__AVX2__)
  return Bytes(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
#elif defined(__aarch64__)
  return vqtbl1q_u8(table, indices);
#else
  for (size_t at = 0; at < sizeof indices; ++at) {
    indices[at] = table[indices[at]];
  }
  return indices;
#endif
}

}  // namespace STOKER_MODULE
