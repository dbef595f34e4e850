// "Squeezing" is a lossless compression of bfloat16 weights to 12 bits. Decode is bound by the
// bytes that it reads, and exponents are redundant: in trained models, all but about 2 in 10,000 of
// the weights of a panel (16 outputs) lie in one window of 16 exponents.
//
// A value's low byte is kept as it is. Its high byte, which holds the sign and all but one bit of
// the exponent, becomes a nibble: the sign, and an offset from the window's base. A block is 256
// low bytes and then 128 bytes of nibbles, both in the order that the unpack instructions undo.
//
// A value outside the window is an outlier. The block holds a placeholder for it, which is the
// window's smallest value, and a list beside the matrix holds the true value.
#pragma once

#include "simd/formats.h"

namespace STOKER_MODULE {

constexpr int kSqueezedBytes = kBlockSize * 3 / 2;
constexpr int kWindow = 8;  // distinct high bytes in a window, apart from the sign

// A block is restored unit by unit. A unit has one value for each byte of a register, and so fills
// two registers once it is restored.
constexpr int kUnitSize = sizeof(Bytes), kUnits = kBlockSize / kUnitSize;

// Returns the lookup table from a nibble to its high byte, repeated in every 16 bytes of a
// register.
STOKER_INLINE Bytes high_bytes(uint8_t base) {
  Bytes offsets;
  UNROLLED_FOR (int at = 0; at < kUnitSize; ++at) {
    offsets[at] = (at & 7) | (at & 8) << 4;
  }
  return offsets + base;
}

struct Unit {
  Words pairs[2];  // consecutive registers of the plain block
};

STOKER_INLINE Unit restore_unit(const uint8_t* block, int unit, Bytes table) {
  Bytes low = load<Bytes>(block + unit * kUnitSize);
  Words both = load<Words>(block + kBlockSize + unit / 2 * kUnitSize);
  Bytes nibbles = Bytes(unit % 2 ? both >> 4 : both) & 15;
#if defined(__AVX512F__)
  __m512i high = _mm512_shuffle_epi8(__m512i(table), __m512i(nibbles));
  return {Words(_mm512_unpacklo_epi8(__m512i(low), high)),
          Words(_mm512_unpackhi_epi8(__m512i(low), high))};
#elif defined(__AVX2__)
  __m256i high = _mm256_shuffle_epi8(__m256i(table), __m256i(nibbles));
  return {Words(_mm256_unpacklo_epi8(__m256i(low), high)),
          Words(_mm256_unpackhi_epi8(__m256i(low), high))};
#elif defined(__aarch64__)
  uint8x16_t high = vqtbl1q_u8(table, nibbles);
  return {Words(vzip1q_u8(low, high)), Words(vzip2q_u8(low, high))};
#else
  Bytes high = nibbles + table[0] + (Bytes(nibbles > 7) & (0x80 - 8));
  uint8_t merged[2 * kUnitSize];
  for (int at = 0; at < kUnitSize; ++at) {
    merged[2 * at] = low[at];
    merged[2 * at + 1] = high[at];
  }
  return load<Unit>(merged);
#endif
}

// Expands a squeezed block to plain bfloat16. Outliers keep their placeholders.
STOKER_INLINE void restore_block(uint16_t* out, const uint8_t* block, Bytes table) {
  UNROLLED_FOR (int unit = 0; unit < kUnits; ++unit) {
    Unit restored = restore_unit(block, unit, table);
    store(out + unit * kUnitSize, restored.pairs[0]);
    store(out + unit * kUnitSize + kUnitSize / 2, restored.pairs[1]);
  }
}

STOKER_INLINE bool is_outlier(uint16_t value, uint8_t base) {
  return uint16_t((value & 0x7FFF) - (base << 8)) >= kWindow << 8;
}

inline void squeeze_block(uint8_t* __restrict block, const uint16_t* __restrict values,
                          uint8_t base) {
  uint8_t low[kBlockSize], nibbles[kBlockSize], ordered[kBlockSize];
  for (int at = 0; at < kBlockSize; ++at) {
    uint16_t code = is_outlier(values[at], base) ? 0 : values[at] - (base << 8);
    low[at] = uint8_t(code);
    nibbles[at] = uint8_t((code >> 8 & 7) | (code >> 12 & 8));
  }
  // The unpack instructions send 8 of every 16 bytes to one register and 8 to the other.
  UNROLLED_FOR (int at = 0; at < kBlockSize; at += 8) {
    int from = at / kUnitSize * kUnitSize + at % 16 / 8 * (kUnitSize / 2) + at % kUnitSize / 16 * 8;
    std::memcpy(block + at, low + from, 8);
    std::memcpy(ordered + at, nibbles + from, 8);
  }
  for (int at = 0; at < kBlockSize; at += 2 * kUnitSize) {
    store(block + kBlockSize + at / 2,
          load<Words>(ordered + at) | load<Words>(ordered + at + kUnitSize) << 4);
  }
}

}  // namespace STOKER_MODULE
