// How the levels of an integer or table type lie in memory. matrix.h defines span and level.
//
// A span of levels is [bits][16 outputs] words of 32 bits. A turn is one dot-product instruction's
// share of a span: for each output, a word of 4 consecutive levels in slots of a byte, or of 2 in
// slots of 16 bits. Narrower levels share their slot with those of the next turns, so a shift and
// a mask unpack them. Levels of 3, 5 and 6 bits are two such planes, the lower bits first.
#pragma once

#include <array>

#include "kernels/layouts/matrix.h"
#include "simd/dot.h"

namespace STOKER_MODULE {

// Returns the zero point of symmetric quantisation.
constexpr int middle_level(int bits) { return 1 << (bits - 1); }

// E2M1's values are doubled, which makes them whole numbers.
constexpr std::array kFp4Table = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
constexpr std::array kIq4Table = {-127, -104, -83, -65, -49, -35, -22, -10,
                                  1,    13,   25,  38,  53,  69,  89,  113};

// One span's levels before they are packed, as [input][output].
using SpanLevels = uint32_t[kSpan][kSide];

template <Dtype Type>
struct LevelFormat {
  static constexpr int kBits = level_bits(Type);
  static constexpr int kLowBits = std::bit_floor(unsigned(kBits));
  static constexpr int kHighBits = kBits - kLowBits;
  static constexpr int kBytes = kBits * kSide * 4;  // of a span
  static constexpr bool kHasTable = Type == Dtype::kFp4 || Type == Dtype::kIq4;
  static constexpr auto kTable = Type == Dtype::kFp4 ? kFp4Table : kIq4Table;
  static constexpr float kGain = Type == Dtype::kFp4 ? 0.5f : 1;  // undoes the table's doubling

  // The level that stands for zero. Most dot products take unsigned levels, so tables are raised.
  static constexpr int kMiddle = !kHasTable      ? middle_level(kBits)
                                 : kSignedLevels ? 0
                                                 : -std::ranges::min(kTable);
  static constexpr int kLargest = kHasTable ? std::ranges::max(kTable) + kMiddle : (1 << kBits) - 1;

  // Activations are as wide as a slot. Weights of 8 bits get 16-bit ones for accuracy, and others
  // if their products would overflow.
  static constexpr int kSlotBits = kBits == 8 || kLargest > largest_byte_level(kSpan / 2) ? 16 : 8;
  static constexpr int kSlots = 32 / kSlotBits;
  static constexpr int kTurns = kSpan / kSlots;
  // Whether a span is always multiplied in two halves. That suits groups of 16, in which these
  // widths come, and keeps sums of byte products from overflowing.
  static constexpr bool kAlwaysHalved = kBits == 2 || kBits == 3 || kBits == 6 ||
                                        (kSlotBits == 8 && kLargest > largest_byte_level(kSpan));

  // Returns one turn's levels for the outputs of register `vec`, after any table.
  static STOKER_INLINE Words levels(const uint8_t* span, int turn, int vec) {
    Words levels = read_plane<kLowBits>(span, turn, vec, 0);
    if constexpr (kHighBits) {
      levels |= read_plane<kHighBits>(span + kLowBits * kSide * 4, turn, vec, kLowBits);
    }
    if constexpr (kHasTable) {
      levels = Words(look_up(load<Bytes>(kTableBytes.data()), Bytes(levels)));
      levels &= in_each_slot(0xFF);
    }
    return levels;
  }

  // Packs a span's levels, which are indices if there is a table, for outputs [first, end).
  static void pack(uint8_t* span, const SpanLevels& levels, int first, int end) {
    uint32_t words[kBits][kSide] = {};
    auto write_plane = [&](int first_word, int bits, int skipped_bits) STOKER_INLINE_LAMBDA {
      const int turns_per_word = kSlotBits / bits;
      UNROLLED_FOR (int input = 0; input < kSpan; ++input) {
        const int turn = input / kSlots;
        const int shift = input % kSlots * kSlotBits + turn % turns_per_word * bits;
        UNROLLED_FOR (int lane = 0; lane < kSide; lane += kLanes) {
          uint32_t* to = words[first_word + turn / turns_per_word] + lane;
          const Words field = load<Words>(levels[input] + lane) >> skipped_bits & ((1 << bits) - 1);
          store(to, load<Words>(to) | field << shift);
        }
      }
    };
    write_plane(0, kLowBits, 0);
    if constexpr (kHighBits) {
      write_plane(kLowBits, kHighBits, kLowBits);
    }
    if (end - first == kSide) {
      std::memcpy(span, words, sizeof words);
      return;
    }
    for (int word = 0; word < kBits; ++word) {
      std::memcpy(span + (word * kSide + first) * 4, words[word] + first, (end - first) * 4);
    }
  }

 private:
  // The table, in every 16 bytes of a register.
  static constexpr auto kTableBytes = [] {
    std::array<uint8_t, sizeof(Bytes)> bytes;
    for (size_t at = 0; at < bytes.size(); ++at) {
      bytes[at] = uint8_t(kTable[at % 16] + kMiddle);
    }
    return bytes;
  }();

  static constexpr uint32_t in_each_slot(uint32_t value) {
    return value * (kSlotBits == 8 ? 0x01010101 : 0x00010001);
  }

  // Returns a plane's bits for one turn, moved to bit `place` of each slot.
  template <int Bits>
  static STOKER_INLINE Words read_plane(const uint8_t* plane, int turn, int vec, int place) {
    constexpr int kTurnsPerWord = kSlotBits / Bits;
    const Words words = load<Words>(plane + (turn / kTurnsPerWord * kSide + vec * kLanes) * 4);
    const int shift = turn % kTurnsPerWord * Bits - place;
    return (shift < 0 ? words << -shift : words >> shift) &
           in_each_slot(((1 << Bits) - 1) << place);
  }
};

// Calls `work` with a value of the format of an integer or table type.
template <class Work>
STOKER_INLINE auto with_level_format(Dtype dtype, Work work) {
  switch (dtype) {
    case Dtype::kInt2:
      return work(LevelFormat<Dtype::kInt2>{});
    case Dtype::kInt3:
      return work(LevelFormat<Dtype::kInt3>{});
    case Dtype::kInt4:
      return work(LevelFormat<Dtype::kInt4>{});
    case Dtype::kInt5:
      return work(LevelFormat<Dtype::kInt5>{});
    case Dtype::kInt6:
      return work(LevelFormat<Dtype::kInt6>{});
    case Dtype::kFp4:
      return work(LevelFormat<Dtype::kFp4>{});
    case Dtype::kIq4:
      return work(LevelFormat<Dtype::kIq4>{});
    default:
      return work(LevelFormat<Dtype::kInt8>{});
  }
}

}  // namespace STOKER_MODULE
