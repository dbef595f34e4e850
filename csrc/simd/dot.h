// Integer dot products over one span, which is 32 consecutive inputs. Activations ("operands") are
// signed integers of 8 or 16 bits. Quantised weights ("levels") lie in slots of the same width.
//
// Each instruction set defines `Dot<Bits>` with these members:
//
//   Sums         the accumulator
//   first, add   start or continue a sum with 4 (int8) or 2 (int16) products in each 32-bit lane
//   total        reduces the accumulator to one int32 for each lane
#pragma once

#include "simd/vec.h"

namespace STOKER_MODULE {

#if defined(__AVX2__) || defined(__AVX512F__) || defined(__ARM_FEATURE_DOTPROD)
constexpr bool kHasIntegerDot = true;
#else
constexpr bool kHasIntegerDot = false;
#endif

// Whether levels in bytes are read as signed.
#if defined(__ARM_FEATURE_DOTPROD)
constexpr bool kSignedLevels = true;
#else
constexpr bool kSignedLevels = false;
#endif

// Returns the largest level in a byte whose products with so many inputs cannot overflow a sum.
constexpr int largest_byte_level([[maybe_unused]] int inputs) {
#if defined(__AVX2__) && !defined(__AVX512VNNI__) && !defined(__AVXVNNI__)
  return INT16_MAX / (inputs / 2 * INT8_MAX);
#else
  return UINT8_MAX;
#endif
}

template <int Bits>
struct Dot;

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
template <int Bits>
struct Dot {
  using Sums = Ints;
  static STOKER_INLINE Sums first(Words levels, Words operands) {
    return add(Sums{}, levels, operands);
  }
  static STOKER_INLINE Sums add(Sums sums, Words levels, Words operands) {
#if defined(__AVX512VNNI__)
    const __m512i to = __m512i(sums), a = __m512i(levels), b = __m512i(operands);
    sums = Sums(Bits == 8 ? _mm512_dpbusd_epi32(to, a, b) : _mm512_dpwssd_epi32(to, a, b));
#else
    const __m256i to = __m256i(sums), a = __m256i(levels), b = __m256i(operands);
    sums = Sums(Bits == 8 ? _mm256_dpbusd_avx_epi32(to, a, b) : _mm256_dpwssd_avx_epi32(to, a, b));
#endif
#if defined(__AVX2__)
    asm volatile("" : "+v"(sums));  // prevents a reordering that spills registers
#endif
    return sums;
  }
  static STOKER_INLINE Ints total(Sums sums) { return sums; }
};
#elif defined(__AVX2__) || defined(__AVX512F__)
#if defined(__AVX512F__)
STOKER_INLINE Ints byte_products(Words levels, Words operands) {
  return Ints(_mm512_maddubs_epi16(__m512i(levels), __m512i(operands)));
}
STOKER_INLINE Ints short_products(Words a, Words b) {
  return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}
#else
STOKER_INLINE Ints byte_products(Words levels, Words operands) {
  return Ints(_mm256_maddubs_epi16(__m256i(levels), __m256i(operands)));
}
STOKER_INLINE Ints short_products(Words a, Words b) {
  return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}
#endif

// Products of bytes are summed in 16 bits, and widened only once.
template <int Bits>
struct Dot {
  using Sums = Ints;
  static STOKER_INLINE Sums first(Words levels, Words operands) {
    return Bits == 8 ? byte_products(levels, operands) : short_products(levels, operands);
  }
  // Given plain additions, the compiler computes every product first and then spills them.
  static STOKER_INLINE Sums add(Sums sums, Words levels, Words operands) {
    if constexpr (Bits == 8) {
      asm volatile("vpaddw %1, %0, %0" : "+v"(sums) : "v"(first(levels, operands)));
    } else {
      asm volatile("vpaddd %1, %0, %0" : "+v"(sums) : "v"(first(levels, operands)));
    }
    return sums;
  }
  static STOKER_INLINE Ints total(Sums sums) {
    return Bits == 8 ? short_products(Words(sums), Words{} + 0x10001) : sums;
  }
};
#elif defined(__ARM_FEATURE_DOTPROD)
template <>
struct Dot<8> {
  using Sums = Ints;
  static STOKER_INLINE Sums first(Words levels, Words operands) {
    return add(Sums{}, levels, operands);
  }
  static STOKER_INLINE Sums add(Sums sums, Words levels, Words operands) {
    sums = vdotq_s32(sums, int8x16_t(levels), int8x16_t(operands));
    asm volatile("" : "+w"(sums));
    return sums;
  }
  static STOKER_INLINE Ints total(Sums sums) { return sums; }
};

// No instruction adds neighbouring 16-bit products, so they stay apart until the span ends.
template <>
struct Dot<16> {
  struct Sums {
    int32x4_t low, high;
  };
  static STOKER_INLINE Sums first(Words levels, Words operands) {
    return add({Ints{}, Ints{}}, levels, operands);
  }
  static STOKER_INLINE Sums add(Sums sums, Words levels, Words operands) {
    const int16x8_t a = int16x8_t(levels), b = int16x8_t(operands);
    int32x4_t low = vmlal_s16(sums.low, vget_low_s16(a), vget_low_s16(b));
    int32x4_t high = vmlal_high_s16(sums.high, a, b);
    asm volatile("" : "+w"(low), "+w"(high));
    return {low, high};
  }
  static STOKER_INLINE Ints total(Sums sums) { return vpaddq_s32(sums.low, sums.high); }
};
#endif

}  // namespace STOKER_MODULE
