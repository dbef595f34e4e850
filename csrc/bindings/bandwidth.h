// Measures how fast a pool's threads can read memory, which is the step profile's limit. It reads
// in the ways that benchmarks/roofline.cpp finds best, and does no arithmetic that could hide them.
#pragma once

#include <chrono>

#include "bindings/arrays.h"

namespace STOKER_MODULE {

constexpr size_t kLineWords = 8;  // in a cache line
constexpr size_t kMostLinesAhead = 64;

// Reads one word of each cache line, in `Streams` runs side by side. Returns the words' XOR.
template <int Streams, int LinesAhead, int Locality>
uint64_t read_lines(const uint64_t* words, size_t words_per_stream) {
  static_assert(LinesAhead <= kMostLinesAhead);
  uint64_t sum = 0;
  for (size_t at = 0; at < words_per_stream; at += kLineWords) {
    UNROLLED_FOR (int stream = 0; stream < Streams; ++stream) {
      const uint64_t* word = words + stream * words_per_stream + at;
      __builtin_prefetch(word + LinesAhead * kLineWords, 0, Locality);
      sum ^= *word;
    }
  }
  return sum;
}

// Returns the best bytes per second of a few readings of `memory`, which it first fills.
inline double read_bandwidth(Pool& pool, List<uint64_t> memory) {
  constexpr int kRounds = 3;
  const size_t share = memory.size() / pool.threads();
  require(share >= 1024 * kLineWords, "too little memory for so many threads");
  // Each thread fills its own share, which the system then places on that thread's node.
  pool.for_each(pool.threads(),
                [&](int task) { std::fill_n(memory.data() + task * share, share, 1); });
  double best = 0;
  std::atomic<uint64_t> sink = 0;
  auto time = [&](int streams, uint64_t (*read)(const uint64_t*, size_t)) {
    // An odd number of lines keeps the streams out of one another's cache sets.
    const size_t words = ((share / kLineWords - 2 * kMostLinesAhead) / streams | 1) * kLineWords;
    const auto began = std::chrono::steady_clock::now();
    pool.for_each(pool.threads(),
                  [&](int task) { sink ^= read(memory.data() + task * share, words); });
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - began;
    best = std::max(best, sizeof(uint64_t) * words * streams * pool.threads() / seconds.count());
  };
  for (int round = 0; round < kRounds; ++round) {
    time(1, read_lines<1, 64, 0>);
    time(2, read_lines<2, 32, 0>);
    time(2, read_lines<2, 32, 2>);
    time(4, read_lines<4, 16, 2>);
    time(8, read_lines<8, 16, 2>);
  }
  return best;
}

}  // namespace STOKER_MODULE
