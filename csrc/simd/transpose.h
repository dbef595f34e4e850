// Transposes row-major data into blocks, in which each SIMD lane owns one row (see formats.h).
#pragma once

#include <utility>

#include "simd/formats.h"

namespace STOKER_MODULE {

// Swaps the odd runs of `Run` lanes in `a` with the even runs in `b`. Returns the new `a`, or the
// new `b` if `Second`.
template <int Run, bool Second, int... Lane>
STOKER_INLINE Words swap_runs(Words a, Words b, std::integer_sequence<int, Lane...>) {
  constexpr int kShift = Second ? Run : 0;
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (Lane + kShift + (Lane & Run ? kLanes - Run : 0))...);
#else
  return __builtin_shuffle(a, b, Words{(Lane + kShift + (Lane & Run ? kLanes - Run : 0))...});
#endif
}

template <int Run = kLanes / 2>
STOKER_INLINE void transpose(Words (&rows)[kLanes]) {
  constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>();
  UNROLLED_FOR (int row = 0; row < kLanes; ++row) {
    if (!(row & Run)) {
      Words a = rows[row];
      Words b = rows[row + Run];
      rows[row] = swap_runs<Run, false>(a, b, kEachLane);
      rows[row + Run] = swap_runs<Run, true>(a, b, kEachLane);
    }
  }
  if constexpr (Run > 1) {
    transpose<Run / 2>(rows);
  }
}

// Combines the lanes of each of `kLanes` vectors, as a fixed tree. Lane i of the result is that of
// rows[i]. This takes far fewer instructions than a `reduce` of each.
template <int Run = kLanes / 2, class Combine>
STOKER_INLINE Vec reduce_each(const Vec* rows, Combine combine) {
  constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>();
  Vec halved[Run];
  UNROLLED_FOR (int row = 0; row < Run; ++row) {
    const Words a = Words(rows[row]);
    const Words b = Words(rows[row + Run]);
    halved[row] = combine(Vec(swap_runs<Run, false>(a, b, kEachLane)),
                          Vec(swap_runs<Run, true>(a, b, kEachLane)));
  }
  if constexpr (Run > 1) {
    return reduce_each<Run / 2>(halved, combine);
  } else {
    return halved[0];
  }
}

// Writes `steps` consecutive blocks. `lines` points to 16 rows, which become the blocks' outputs.
template <class Format>
STOKER_INLINE void transpose_lines(typename Format::Stored* blocks,
                                   const typename Format::Stored* const* lines, int steps) {
  constexpr int kPerWord = 4 / sizeof(*blocks);
  constexpr int kPerVec = kLanes * kPerWord;
  int input = 0;
  // The fast path moves 32-bit words. Float16 alone stores a word's two inputs apart.
  if constexpr (!std::is_same_v<Format, Float16>) {
    for (; input + kPerVec <= steps * kSide; input += kPerVec) {
      UNROLLED_FOR (int first = 0; first < kSide; first += kLanes) {
        Words rows[kLanes];
        UNROLLED_FOR (int at = 0; at < kLanes; ++at) {
          rows[at] = load<Words>(lines[first + at] + input);
        }
        transpose(rows);
        UNROLLED_FOR (int at = 0; at < kLanes; ++at) {
          store(blocks + input * kSide + (at * kSide + first) * kPerWord, rows[at]);
        }
      }
    }
  }
  for (; input < steps * kSide; ++input) {
    for (int output = 0; output < kSide; ++output) {
      blocks[Format::index(input, output)] = load<typename Format::Stored>(lines[output] + input);
    }
  }
}

}  // namespace STOKER_MODULE
