// Integer dot products over one span of 32 inputs. Levels are unsigned, and activations are signed
// and twice as wide: int8 for 4-bit levels, and int16 for 8-bit ones.
//
//   Sums, add_products, total   a running sum, with 4 or 2 products a turn in each 32-bit lane
#pragma once

#include "simd/vec.h"

namespace STOKER_MODULE {

#if defined(__AVX2__) || defined(__AVX512F__)
constexpr bool kHasIntegerDot = true;
#else
constexpr bool kHasIntegerDot = false;
#endif

template <int Bits>
struct Dot;

#if defined(__AVX512VNNI__)
template <int Bits>
struct Dot {
  using Sums = Ints;
  static STOKER_INLINE Sums add_products(Sums sums, Words levels, Words operands) {
    return Sums(Bits == 4 ? _mm512_dpbusd_epi32(__m512i(sums), __m512i(levels), __m512i(operands))
                          : _mm512_dpwssd_epi32(__m512i(sums), __m512i(levels), __m512i(operands)));
  }
  static STOKER_INLINE Ints total(Sums sums) { return sums; }
};
#elif defined(__AVX2__) || defined(__AVX512F__)
using Shorts = int16_t __attribute__((vector_size(sizeof(Vec))));

#if defined(__AVX512F__)
STOKER_INLINE Shorts byte_products(Words levels, Words operands) {
  return Shorts(_mm512_maddubs_epi16(__m512i(levels), __m512i(operands)));
}
STOKER_INLINE Ints short_products(Shorts a, Shorts b) {
  return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}
#else
STOKER_INLINE Shorts byte_products(Words levels, Words operands) {
  return Shorts(_mm256_maddubs_epi16(__m256i(levels), __m256i(operands)));
}
STOKER_INLINE Ints short_products(Shorts a, Shorts b) {
  return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}
#endif

// A span's 16 products of 15 * 127 just fit 16 bits, so they are widened only once.
template <>
struct Dot<4> {
  using Sums = Shorts;
  static STOKER_INLINE Sums add_products(Sums sums, Words levels, Words operands) {
    return sums + byte_products(levels, operands);
  }
  static STOKER_INLINE Ints total(Sums sums) { return short_products(sums, Shorts{} + 1); }
};

template <>
struct Dot<8> {
  using Sums = Ints;
  static STOKER_INLINE Sums add_products(Sums sums, Words levels, Words operands) {
    return sums + short_products(Shorts(levels), Shorts(operands));
  }
  static STOKER_INLINE Ints total(Sums sums) { return sums; }
};
#endif

}  // namespace STOKER_MODULE
