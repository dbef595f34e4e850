// A paged cache of plain rows: MLA's latents, or the indexer's pooled keys. Rows are picked one by
// one, so they are stored whole, and laid out as blocks only when they are gathered.
#pragma once

#include "kernels/batch.h"
#include "simd/transpose.h"

namespace STOKER_MODULE {

// A row is padded to 16 with zeros. An FP8 row then has an fp32 scale for each 128 values.
struct RowCache {
  static constexpr int kScaled = 128;
  uint8_t* data;
  Dtype dtype;  // of the gathered blocks, and of the rows unless they are FP8
  bool fp8;
  int width, page_rows;

  int padded() const { return round_up(width, kSide); }
  size_t row_bytes() const {
    return fp8 ? padded() + 4 * ceil_div(width, kScaled) : padded() * element_bytes(dtype);
  }
  uint8_t* row(const int32_t* pages, int index) const {
    int64_t page = pages[index >> std::countr_zero(unsigned(page_rows))];
    return data + (page * page_rows + (index & (page_rows - 1))) * row_bytes();
  }

  void write(uint8_t* to, const float* values) const {
    std::fill_n(to, row_bytes(), 0);
    if (!fp8)
      return with_format(dtype, [&]<class Format>(Format) {
        auto* line = reinterpret_cast<typename Format::Stored*>(to);
        for (int at = 0; at < width; ++at) line[at] = Format::encode(values[at]);
      });
    for (int first = 0; first < width; first += kScaled) {
      const int end = std::min(width, first + kScaled);
      float largest = 1e-4f, poison = 0;
      for (int at = first; at < end; ++at)
        largest = std::max(largest, std::fabs(values[at])), poison += values[at] * 0;
      // A power of two costs a floating-point format no precision, and multiplies exactly.
      uint32_t bits = std::bit_cast<uint32_t>(largest / Float8::kLargest);
      float scale = std::bit_cast<float>((bits + 0x7FFFFF) & 0xFF800000), inverse = 1 / scale;
      for (int at = first; at < end; ++at) to[at] = Float8::encode(values[at] * inverse);
      store(to + padded() + first / kScaled * 4, scale + poison);
    }
  }

  template <class Format>
  void widen(typename Format::Stored* __restrict line, const uint8_t* __restrict stored) const {
    const int size = padded();
    for (int first = 0; first < size; first += kScaled) {
      const int count = std::min(kScaled, size - first);
      const float scale = load<float>(stored + size + first / kScaled * 4) * Float8::kGain;
      alignas(64) float values[kScaled];
      for (int at = 0; at < count; at += kLanes)
        store(values + at, Float8::read(stored + first + at) * scale);
      for (int at = 0; at < count; ++at)
        if constexpr (std::is_same_v<Format, Bfloat16>)  // nothing is left to round
          line[first + at] = std::bit_cast<uint32_t>(values[at]) >> 16;
        else
          line[first + at] = Format::encode(values[at]);
    }
  }
};

inline void write_rows(Pool& pool, int rows, const RowCache& cache, Rows<const float> x,
                       const int32_t* slots) {
  pool.for_ranges(ceil_div(rows, 8), [&](int begin, int end) {
    for (int row = 8 * begin; row < std::min(rows, 8 * end); ++row)
      if (slots[row] >= 0) cache.write(cache.data + slots[row] * cache.row_bytes(), x[row]);
  });
}

// Lays rows index_of(0) to index_of(15) out as one page of keys and, unless `values` is null, of
// values. Only `count` rows exist: the places past them hold zeros, and the next 16 are prefetched.
template <class Format, class Indices>
void gather_page(typename Format::Stored* keys, typename Format::Stored* __restrict values,
                 const RowCache& cache, const int32_t* pages, int count, const Indices& index_of) {
  using Stored = typename Format::Stored;
  thread_local Scratch scratch;
  const int size = cache.padded(), row_bytes = int(cache.row_bytes());
  Stored* own = scratch.reserve<Stored>(kPageTokens * size);
  const Stored* lines[kPageTokens];
  for (int at = 0; at < kPageTokens; ++at, own += size) {
    lines[at] = own;
    if (at >= count)
      std::fill_n(own, size, 0);
    else if (cache.fp8)
      cache.widen<Format>(own, cache.row(pages, index_of(at)));
    else
      lines[at] = reinterpret_cast<const Stored*>(cache.row(pages, index_of(at)));
    if (at + kPageTokens >= count) continue;
    const uint8_t* next = cache.row(pages, index_of(at + kPageTokens));
    for (int byte = 0; byte < row_bytes; byte += 64) __builtin_prefetch(next + byte, 0, 2);
  }
  transpose_lines<Format>(keys, lines, size / kSide);
  for (int first = 0; values && first < size; first += kSide, values += kBlockSize)
    for (int token = 0; token < kPageTokens; token += 2) {
      const Stored *even = lines[token] + first, *odd = lines[token + 1] + first;
      Stored pair[2 * kSide];
      for (int dim = 0; dim < kSide; ++dim)
        pair[Format::index(0, dim)] = even[dim], pair[Format::index(1, dim)] = odd[dim];
      std::memcpy(values + token * kSide, pair, sizeof pair);
    }
}

}  // namespace STOKER_MODULE
