// Gathers rows of a `RowCache` into blocks that the micro-kernel multiplies.
#pragma once

#include "kernels/mixers/row_cache.h"
#include "simd/transpose.h"

namespace STOKER_MODULE {

// Some rows of one sequence: `count` of them, from place `first` on.
struct RowList {
  const RowCache* cache;
  const int32_t* pages;
  const int32_t* indices;  // the row at each place; null if that is the place itself
  int first, count;

  const uint8_t* operator[](int at) const {
    return cache->row(pages, indices ? indices[first + at] : first + at);
  }
  RowList from(int at) const { return {cache, pages, indices, first + at, count - at}; }
};

// Brings a list's rows into the L2 cache a few at a time, so that they arrive during arithmetic.
struct RowPrefetcher {
  RowList rows;
  int done = 0;

  void fetch(int count) {
    const int bytes = int(rows.cache->row_bytes());
    for (const int end = std::min(done + count, rows.count); done < end; ++done) {
      const uint8_t* row = rows[done];
      for (int byte = -int(uintptr_t(row) % 64); byte < bytes; byte += 64) {
        __builtin_prefetch(row + byte, 0, 2);
      }
    }
  }
};

// Writes one page's blocks of values, `stride` elements apart. The 16 `lines` are their inputs.
template <class Format>
STOKER_INLINE void interleave_lines(typename Format::Stored* __restrict blocks,
                                    const typename Format::Stored* const* lines, int steps,
                                    int stride) {
  for (int step = 0; step < steps; ++step, blocks += stride) {
    UNROLLED_FOR (int token = 0; token < kPageTokens; token += 2) {
      const auto* even = lines[token] + step * kSide;
      const auto* odd = lines[token + 1] + step * kSide;
      auto* to = blocks + token * kSide;
      if constexpr (std::is_same_v<Format, Bfloat16>) {
        UNROLLED_FOR (int at = 0; at < kSide; at += kLanes) {
          store(to + 2 * at, widened<uint16_t>(even + at) | widened<uint16_t>(odd + at) << 16);
        }
      } else {
        std::memcpy(to, even, kSide * sizeof *to);
        std::memcpy(to + kSide, odd, kSide * sizeof *to);
      }
    }
  }
}

// Gathers the first 16 rows of a list into blocks: as keys and, unless `values` is null, also as
// values, whose blocks lie `value_stride` elements apart. A shorter list is padded with zeros.
template <class Format>
__attribute__((noinline)) void gather_page(typename Format::Stored* keys, const RowList& rows,
                                           typename Format::Stored* values = nullptr,
                                           int value_stride = 0) {
  using Stored = typename Format::Stored;
  const RowCache cache = *rows.cache;
  const RowList list{&cache, rows.pages, rows.indices, rows.first, rows.count};
  const int size = cache.padded();
  thread_local Scratch scratch;
  const bool is_in_place = !cache.fp8 && list.count >= kPageTokens;
  Stored* converted = is_in_place ? nullptr : scratch.reserve<Stored>(kPageTokens * size);
  const Stored* lines[kPageTokens];
  for (int at = 0; at < kPageTokens; ++at) {
    if (at < list.count && !cache.fp8) {
      lines[at] = reinterpret_cast<const Stored*>(list[at]);
      continue;
    }
    Stored* line = converted + at * size;
    if (at < list.count) {
      cache.widen<Format>(line, list[at]);
    } else {
      std::fill_n(line, size, 0);
    }
    lines[at] = line;
  }
  transpose_lines<Format>(keys, lines, size / kSide);
  if (values) {
    interleave_lines<Format>(values, lines, size / kSide, value_stride);
  }
}

}  // namespace STOKER_MODULE
