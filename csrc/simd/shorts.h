// The operations on 16-bit lanes that the compiler's vector operators do not cover, for AVX2 and
// AVX-512. A piece is 256 bits of a register.
#pragma once

#include "simd/vec.h"

namespace STOKER_MODULE {

using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));

// Returns `value`, and makes the compiler compute it after those of earlier calls.
template <class V>
STOKER_INLINE V in_order(V value) {
#if defined(__AVX2__)  // which an emulated build lacks
  asm volatile("" : "+v"(value));
#endif
  return value;
}

// Returns the upper 16 bits of each unsigned product.
STOKER_INLINE Shorts high_products(Shorts a, uint16_t b) {
#if defined(__AVX512F__)
  return Shorts(_mm512_mulhi_epu16(__m512i(a), __m512i(Shorts{} + b)));
#else
  return Shorts(_mm256_mulhi_epu16(__m256i(a), __m256i(Shorts{} + b)));
#endif
}

// Multiplies unsigned bytes by signed ones, and adds each lane's two products.
STOKER_INLINE Shorts byte_pair_sums(Shorts unsigned_bytes, Shorts signed_bytes) {
#if defined(__AVX512F__)
  return Shorts(_mm512_maddubs_epi16(__m512i(unsigned_bytes), __m512i(signed_bytes)));
#else
  return Shorts(_mm256_maddubs_epi16(__m256i(unsigned_bytes), __m256i(signed_bytes)));
#endif
}

#if defined(__AVX512F__)
constexpr uint64_t kLowerBytesMask = 0x5555'5555'5555'5555;
#endif

// Returns, in each lane, the upper byte of `upper` and the lower byte of `lower`.
STOKER_INLINE Shorts join_bytes(Shorts upper, Shorts lower) {
#if defined(__AVX512F__)
  return Shorts(_mm512_mask_blend_epi8(kLowerBytesMask, __m512i(upper), __m512i(lower)));
#else
  // Only each byte's top bit counts. The EXL3 decoder has this number in a register anyway.
  return Shorts(_mm256_blendv_epi8(__m256i(lower), __m256i(upper), __m256i(Shorts{} + 0x8200)));
#endif
}

// Returns, in each lane, the upper byte of `a` above the upper byte of `b`.
STOKER_INLINE Shorts upper_bytes(Shorts a, Shorts b) {
#if defined(__AVX512F__)
  Bytes sources = {};
  _Pragma("GCC unroll 64") for (size_t at = 0; at < sizeof sources; ++at) {
    sources[at] = at % 16 | 1;
  }
  return Shorts(
      _mm512_mask_shuffle_epi8(__m512i(a), kLowerBytesMask, __m512i(b), __m512i(sources)));
#else
  return join_bytes(a, b >> 8);
#endif
}

// Returns (value & mask) ^ flips.
STOKER_INLINE Words masked_xor(Words value, uint32_t mask, uint32_t flips) {
#if defined(__AVX512F__) && defined(__AVX2__)  // which an emulated build lacks
  // GCC would overwrite a copy of a constant, and the copy takes as long to issue as the work.
  asm volatile("vpternlogd $0x6A, %2, %1, %0"
               : "+v"(value)
               : "v"(Words{} + mask), "v"(Words{} + flips));
  return value;
#else
  return (value & mask) ^ flips;
#endif
}

// Reads a piece from each address. A register of one piece leaves `second` unread.
STOKER_INLINE Shorts load_pieces(const void* first, [[maybe_unused]] const void* second) {
#if defined(__AVX512F__)
  return Shorts(_mm512_maskz_inserti64x4(0xFF, _mm512_castsi256_si512(load<__m256i>(first)),
                                         load<__m256i>(second), 1));
#else
  return load<Shorts>(first);
#endif
}

// Moves each lane up by one within its piece, and the piece's last lane to its start.
STOKER_INLINE Shorts rotate_pieces(Shorts value) {
#if defined(__AVX512F__)
  Shorts sources = {};
  UNROLLED_FOR (int lane = 0; lane < 2 * kLanes; ++lane) {
    sources[lane] = lane / 16 * 16 + (lane + 15) % 16;
  }
  return Shorts(_mm512_permutexvar_epi16(__m512i(sources), __m512i(value)));
#else
  const __m256i swapped = _mm256_permute2x128_si256(__m256i(value), __m256i(value), 1);
  return Shorts(_mm256_alignr_epi8(__m256i(value), swapped, 14));
#endif
}

}  // namespace STOKER_MODULE
