// The AVX-512 intrinsics that the kernels use, in plain C++, after Intel's descriptions of them.
// With this header in front of the compiler's own, the AVX-512 kernels run on any processor.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <initializer_list>

#define EMULATED(type, bytes) type __attribute__((vector_size(bytes)))
using __m512 = EMULATED(float, 64);
using __m512i = EMULATED(long long, 64);
using __m256i = EMULATED(long long, 32);
using __m128i = EMULATED(long long, 16);
using __m512bh = EMULATED(uint16_t, 64);
using __m256bh = EMULATED(uint16_t, 32);
using Bytes512 = EMULATED(uint8_t, 64);

inline void _mm_pause() {}

inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int lane = 0; lane < 16; ++lane) c[lane] = std::fma(a[lane], b[lane], c[lane]);
  return c;
}

inline __m512 _mm512_maskz_max_ps(uint16_t mask, __m512 a, __m512 b) {
  for (int lane = 0; lane < 16; ++lane)
    b[lane] = mask >> lane & 1 ? (a[lane] > b[lane] ? a[lane] : b[lane]) : 0;
  return b;
}

inline __m512 _mm512_maskz_cvtph_ps(uint16_t mask, __m256i halves) {
  __m512 out = {};
  for (int lane = 0; lane < 16; ++lane)
    if (mask >> lane & 1) out[lane] = std::bit_cast<_Float16>(uint16_t(__m256bh(halves)[lane]));
  return out;
}

inline float flushed(float value) {
  return std::fpclassify(value) == FP_SUBNORMAL ? std::copysign(0.f, value) : value;
}

inline __m256bh _mm512_cvtneps_pbh(__m512 values) {
  __m256bh out;
  for (int lane = 0; lane < 16; ++lane) {
    uint32_t bits = std::bit_cast<uint32_t>(flushed(values[lane]));
    out[lane] =
        std::isnan(values[lane]) ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
  return out;
}

// The odd element of each pair goes first, and subnormals count as zero.
inline __m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b) {
  auto widen = [](uint16_t half) { return flushed(std::bit_cast<float>(uint32_t(half) << 16)); };
  for (int lane = 0; lane < 16; ++lane)
    for (int at : {2 * lane + 1, 2 * lane})
      sums[lane] = flushed(std::fma(widen(a[at]), widen(b[at]), sums[lane]));
  return sums;
}

inline __m512i _mm512_dpbusd_epi32(__m512i sums, __m512i unsigned_bytes, __m512i signed_bytes) {
  using Ints = EMULATED(int32_t, 64);
  Ints out = Ints(sums);
  for (int at = 0; at < 64; ++at)
    out[at / 4] += Bytes512(unsigned_bytes)[at] * int8_t(Bytes512(signed_bytes)[at]);
  return __m512i(out);
}

inline __m512i _mm512_dpwssd_epi32(__m512i sums, __m512i a, __m512i b) {
  using Ints = EMULATED(int32_t, 64);
  Ints out = Ints(sums);
  for (int at = 0; at < 32; ++at)
    out[at / 2] += int16_t(__m512bh(a)[at]) * int16_t(__m512bh(b)[at]);
  return __m512i(out);
}

inline __m256i _mm256_cvtepi8_epi16(__m128i bytes) {
  using Signed = EMULATED(int8_t, 16);
  return __m256i(__builtin_convertvector(Signed(bytes), __m256bh));
}

inline __m512i _mm512_shuffle_epi8(__m512i table, __m512i indices) {
  Bytes512 out;
  for (int at = 0; at < 64; ++at) {
    uint8_t index = Bytes512(indices)[at];
    out[at] = index & 0x80 ? 0 : Bytes512(table)[at / 16 * 16 + index % 16];
  }
  return __m512i(out);
}

inline __m512i interleaved(__m512i a, __m512i b, int first) {
  Bytes512 out;
  for (int at = 0; at < 64; ++at)
    out[at] = Bytes512(at % 2 ? b : a)[at / 16 * 16 + first + at % 16 / 2];
  return __m512i(out);
}
inline __m512i _mm512_unpacklo_epi8(__m512i a, __m512i b) { return interleaved(a, b, 0); }
inline __m512i _mm512_unpackhi_epi8(__m512i a, __m512i b) { return interleaved(a, b, 8); }
template <class T, class V> __m512i widened16(V from) {
  using Ints = EMULATED(int32_t, 64);
  Ints out;
  for (int lane = 0; lane < 16; ++lane) out[lane] = reinterpret_cast<const T*>(&from)[lane];
  return __m512i(out);
}
inline __m512i _mm512_maskz_cvtepu16_epi32(uint16_t, __m256i v) { return widened16<uint16_t>(v); }
inline __m512i _mm512_maskz_cvtepi8_epi32(uint16_t, __m128i v) { return widened16<int8_t>(v); }
inline __m512i _mm512_maskz_cvtepu8_epi32(uint16_t, __m128i v) { return widened16<uint8_t>(v); }

inline __m512i _mm512_set1_epi64(long long value) { return __m512i{} + value; }
inline __m512i _mm512_castsi256_si512(__m256i low) { return __m512i{low[0], low[1], low[2], low[3]}; }

inline __m512i _mm512_maskz_inserti64x4(uint8_t mask, __m512i whole, __m256i part, int half) {
  for (int lane = 0; lane < 8; ++lane)
    whole[lane] = mask >> lane & 1 ? (lane / 4 == half ? part[lane % 4] : whole[lane]) : 0;
  return whole;
}

inline __m512i _mm512_mulhi_epu16(__m512i a, __m512i b) {
  __m512bh out;
  for (int at = 0; at < 32; ++at) out[at] = uint32_t(__m512bh(a)[at]) * __m512bh(b)[at] >> 16;
  return __m512i(out);
}

inline __m512i _mm512_mask_blend_epi8(uint64_t mask, __m512i if_clear, __m512i if_set) {
  Bytes512 out;
  for (int at = 0; at < 64; ++at) out[at] = Bytes512(mask >> at & 1 ? if_set : if_clear)[at];
  return __m512i(out);
}

inline __m512i _mm512_mask_shuffle_epi8(__m512i kept, uint64_t mask, __m512i table,
                                        __m512i indices) {
  return _mm512_mask_blend_epi8(mask, kept, _mm512_shuffle_epi8(table, indices));
}

inline __m512i _mm512_permutexvar_epi16(__m512i indices, __m512i table) {
  return __m512i(__builtin_shuffle(__m512bh(table), __m512bh(indices)));
}

inline __m512i _mm512_permutex2var_epi32(__m512i first, __m512i indices, __m512i second) {
  using Ints = EMULATED(int32_t, 64);
  return __m512i(__builtin_shuffle(Ints(first), Ints(second), Ints(indices)));
}

inline __m512i _mm512_maddubs_epi16(__m512i unsigned_bytes, __m512i signed_bytes) {
  auto product = [&](int at) {
    return Bytes512(unsigned_bytes)[at] * int8_t(Bytes512(signed_bytes)[at]);
  };
  __m512bh out;
  for (int at = 0; at < 32; ++at) {
    const int sum = product(2 * at) + product(2 * at + 1);
    out[at] = sum < INT16_MIN ? INT16_MIN : sum > INT16_MAX ? INT16_MAX : sum;
  }
  return __m512i(out);
}
