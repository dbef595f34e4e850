// The indexer's keys in 8 bits, from which index_bounds.h bounds their scores. Each key has a scale
// of its own, and its values are whole numbers of that ("levels").
#pragma once

#include "kernels/mixers/gathered_rows.h"
#include "simd/dot.h"

namespace STOKER_MODULE {

// A strip is the keys that a tile of heads is multiplied by at once.
constexpr int kStripVecs = kRegisters / 8;
constexpr int kStripKeys = kStripVecs * kLanes;

// Without a dot-product instruction, a lane holds two sums of 16 bits: one of the first two inputs
// of every four, and one of the other two. They may wrap round on the way. They end in range
// because each of those two halves of a key or a query is scaled to a length of at most sqrt(2^15).
constexpr bool kHasShortSums = largest_byte_level(2 * kSide) < UINT8_MAX;
constexpr int kKeyOffset = kSignedLevels ? 0 : 128;
// This is added to every length, and covers whatever underflows in a square or in a product.
constexpr float kLeastLength = 0x1p-40f;

// Winograd's inner product takes one multiplication for two inputs, a and b, and two additions:
//
//   k_a q_a + k_b q_b = (k_a + q_b) (k_b + q_a) - k_a k_b - q_a q_b.
//
// The last terms are summed once for each key and query. AMD's cores add on pipes that cannot
// multiply, so they are 1.4 times as fast if three heads in five are computed in this way. Intel's
// have no such pipes. A key's level plus a query's must then fit in a byte.
#if defined(__AVX512VNNI__) && defined(__AVX2__)  // which an emulated build lacks
constexpr bool kMayUseWinograd = true;
inline bool uses_winograd() { return __builtin_cpu_is("amd"); }
#else
constexpr bool kMayUseWinograd = false;
inline bool uses_winograd() { return false; }
#endif

inline float largest_key_level() { return uses_winograd() ? 88 : 127; }

// Returns the size of one level, given the largest magnitude and the larger half's sum of squares.
STOKER_INLINE Vec level_size(Vec largest, Vec squares, float largest_level, int width) {
  Vec size = max(splat(kLeastLength), largest) / largest_level;
  if constexpr (kHasShortSums) {
    const float longest = 180.9f - std::sqrt(width / 2.f) / 2;  // Rounding can add the last term.
    for (int lane = 0; lane < kLanes; ++lane) {
      size[lane] = std::max(size[lane], std::sqrt(squares[lane]) / longest);
    }
  }
  return size;
}

STOKER_INLINE Vec magnitude(Vec values) { return Vec(Words(values) & INT32_MAX); }

STOKER_INLINE Vec lengths(Vec squares) {
  for (int lane = 0; lane < kLanes; ++lane) {
    squares[lane] = std::sqrt(squares[lane]);
  }
  return squares + kLeastLength;
}

// A sequence's keys. A strip is [word][key], where a word holds the levels of four inputs, each
// plus `kKeyOffset`. A word for each field follows.
struct RoundedKeys {
  enum Field {
    kLevelSize,
    kError,     // the length of the difference between the key and the rounded key
    kLength,    // a bound on the lengths of both
    kWinograd,  // an integer: the sum of (k_a + offset) k_b, with a in even words and b in odd ones
    kFields
  };
  Words* data;
  int words;  // of levels, in a key

  int strip_size() const { return (words + kFields) * kStripVecs; }
  Words* strip(int index) const { return data + size_t(index) * strip_size(); }

  // Rounds the keys of one strip, which are the first of the list.
  template <class Format>
  void put_strip(int index, const RowList& keys) const {
    thread_local Scratch scratch;
    auto* blocks = scratch.reserve<typename Format::Stored>(4 * words * kSide);
    for (int vec = 0; vec < kStripVecs; ++vec) {
      if (vec % kSideVecs == 0) {
        RowPrefetcher{keys.from(vec * kLanes + 2 * kSide)}.fetch(kSide);
        gather_page<Format>(blocks, keys.from(vec * kLanes));
      }
      put_lanes(strip(index) + vec, [=](int word, int byte) STOKER_INLINE_LAMBDA {
        const auto* inputs = blocks + 4 * word * kSide;
        if constexpr (std::is_same_v<Format, Bfloat16>) {
          const Words pairs = Format::pairs(inputs, byte / 2, vec % kSideVecs);
          return Vec(byte % 2 ? pairs & 0xFFFF0000 : pairs << 16);
        } else {
          return Format::weights(inputs, byte, vec % kSideVecs);
        }
      });
    }
  }

 private:
  template <class Dots = Dot<8>>
  Words winograd_term(const Words* levels) const {
    Ints sum = {};
    for (int word = 0; word < words; word += 2, levels += 2 * kStripVecs) {
      sum = Dots::add(sum, levels[0], levels[kStripVecs] ^ 0x80808080);
    }
    return Words(sum);
  }

  // Rounds one key in each lane. input(word, byte) returns their values.
  template <class Input>
  STOKER_INLINE void put_lanes(Words* to, const Input& input) const {
    Vec largest[4] = {};
    Vec squares[4] = {};
    for (int word = 0; word < words; ++word) {
      UNROLLED_FOR (int byte = 0; byte < 4; ++byte) {
        const Vec value = input(word, byte);
        largest[byte] = max(largest[byte], magnitude(value));
        squares[byte] = fma(value, value, squares[byte]);
      }
    }
    const Vec halves[2] = {squares[0] + squares[1], squares[2] + squares[3]};
    const Vec size = level_size(max(max(largest[0], largest[1]), max(largest[2], largest[3])),
                                max(halves[0], halves[1]), largest_key_level(), 4 * words);
    constexpr float kRounder = 0x1.8p23f + kKeyOffset;  // Adding it leaves the level in a low byte.
    const Vec inverse = 1 / size;
    Vec errors[4] = {};
    for (int word = 0; word < words; ++word, to += kStripVecs) {
      Words levels = {};
      UNROLLED_FOR (int byte = 0; byte < 4; ++byte) {
        const Vec value = input(word, byte);
        const Vec shifted = fma(value, inverse, splat(kRounder));
        const Vec error = fma(kRounder - shifted, size, value);
        errors[byte] = fma(error, error, errors[byte]);
        levels |= (Words(shifted) & 0xFF) << 8 * byte;
      }
      *to = levels;
    }
    if constexpr (kMayUseWinograd) {
      to[kWinograd * kStripVecs] = winograd_term(to - words * kStripVecs);
    }
    const Vec error = lengths(errors[0] + errors[1] + errors[2] + errors[3]);
    to[kLevelSize * kStripVecs] = Words(size);
    to[kError * kStripVecs] = Words(error);
    to[kLength * kStripVecs] = Words(lengths(halves[0] + halves[1]) + error);
  }
};

}  // namespace STOKER_MODULE
