// Integer dot products: in each 32-bit lane, four unsigned bytes times four signed ones.
//
//   Sums, add_products, total   a running sum over one span of 32 inputs
//   kSignedLevels               whether 8-bit levels are multiplied with their middle taken off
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
  static constexpr bool kSignedLevels = false;
  static STOKER_INLINE Sums add_products(Sums sums, Words levels, Words operands) {
    return Sums(_mm512_dpbusd_epi32(__m512i(sums), __m512i(levels), __m512i(operands)));
  }
  static STOKER_INLINE Ints total(Sums sums) { return sums; }
};
#elif defined(__AVX2__) || defined(__AVX512F__)
using Shorts = int16_t __attribute__((vector_size(sizeof(Vec))));
using Chars = int8_t __attribute__((vector_size(sizeof(Vec))));

#if defined(__AVX512F__)
STOKER_INLINE Shorts byte_products(Words levels, Words operands) {
  return Shorts(_mm512_maddubs_epi16(__m512i(levels), __m512i(operands)));
}
STOKER_INLINE Ints pair_sums(Shorts values) {
  return Ints(_mm512_madd_epi16(__m512i(values), __m512i(Shorts{} + 1)));
}
STOKER_INLINE Chars with_signs(Chars values, Chars signs) { return signs < 0 ? -values : values; }
#else
STOKER_INLINE Shorts byte_products(Words levels, Words operands) {
  return Shorts(_mm256_maddubs_epi16(__m256i(levels), __m256i(operands)));
}
STOKER_INLINE Ints pair_sums(Shorts values) {
  return Ints(_mm256_madd_epi16(__m256i(values), __m256i(Shorts{} + 1)));
}
STOKER_INLINE Chars with_signs(Chars values, Chars signs) {
  return Chars(_mm256_sign_epi8(__m256i(values), __m256i(signs)));
}
#endif

// A span's 16 products of 15 * 127 just fit 16 bits, so they are widened only once.
template <>
struct Dot<4> {
  using Sums = Shorts;
  static constexpr bool kSignedLevels = false;
  static STOKER_INLINE Sums add_products(Sums sums, Words levels, Words operands) {
    return sums + byte_products(levels, operands);
  }
  static STOKER_INLINE Ints total(Sums sums) { return pair_sums(sums); }
};

// Two products of 255 * 127 would saturate. Two of 128 * 127 do not, so signs move to the operands.
template <>
struct Dot<8> {
  using Sums = Ints;
  static constexpr bool kSignedLevels = true;
  static STOKER_INLINE Sums add_products(Sums sums, Words levels, Words operands) {
    Chars centred = Chars(levels ^ 0x80808080);
    return sums + pair_sums(byte_products(Words(with_signs(centred, centred)),
                                          Words(with_signs(Chars(operands), centred))));
  }
  static STOKER_INLINE Ints total(Sums sums) { return sums; }
};
#endif

}  // namespace STOKER_MODULE
