// A paged cache of plain vectors ("rows"): MLA's latents, or the indexer's pooled keys. Sparse
// attention picks rows one by one, so each is stored contiguously, and rows are transposed into
// blocks only when they are gathered.
#pragma once

#include "kernels/mixers/batch.h"
#include "simd/transpose.h"

namespace STOKER_MODULE {

// A row is padded to 16 with zeros. An FP8 row then has an fp32 scale for each 128 values.
struct RowCache {
  static constexpr int kScaleGroup = 128;
  uint8_t* data;
  Dtype dtype;  // of the gathered blocks, and of the rows unless they are FP8
  bool fp8;
  int width, page_rows;

  int padded() const { return round_up(width, kSide); }
  size_t row_bytes() const {
    return fp8 ? padded() + 4 * ceil_div(width, kScaleGroup) : padded() * element_bytes(dtype);
  }
  // Returns row `index` of the sequence whose page table is `pages`.
  uint8_t* row(const int32_t* pages, int index) const {
    int64_t page = pages[index >> std::countr_zero(unsigned(page_rows))];
    return data + (page * page_rows + (index & (page_rows - 1))) * row_bytes();
  }

  void write(uint8_t* to, const float* values) const {
    std::fill_n(to, row_bytes(), 0);
    if (!fp8) {
      return with_format(dtype, [&]<class Format>(Format) {
        auto* line = reinterpret_cast<typename Format::Stored*>(to);
        for (int at = 0; at < width; ++at) {
          line[at] = Format::encode(values[at]);
        }
      });
    }
    for (int first = 0; first < width; first += kScaleGroup) {
      const int end = std::min(width, first + kScaleGroup);
      float largest = 1e-4f;
      float nan_if_not_finite = 0;
      for (int at = first; at < end; ++at) {
        largest = std::max(largest, std::fabs(values[at]));
        nan_if_not_finite += values[at] * 0;
      }
      // A power of two costs a floating-point format no precision, and multiplies exactly.
      uint32_t bits = std::bit_cast<uint32_t>(largest / Float8::kLargest);
      float scale = std::bit_cast<float>((bits + 0x7FFFFF) & 0xFF800000);
      float inverse = 1 / scale;
      for (int at = first; at < end; ++at) {
        to[at] = Float8::encode(values[at] * inverse);
      }
      store(to + padded() + first / kScaleGroup * 4, scale + nan_if_not_finite);
    }
  }

  // Dequantises an FP8 row to `Format`.
  template <class Format>
  void widen(typename Format::Stored* __restrict line, const uint8_t* __restrict stored) const {
    const int size = padded();
    for (int first = 0; first < size; first += kScaleGroup) {
      const int count = std::min(kScaleGroup, size - first);
      const float scale = load<float>(stored + size + first / kScaleGroup * 4) * Float8::kGain;
      alignas(64) float values[kScaleGroup];
      for (int at = 0; at < count; at += kLanes) {
        store(values + at, Float8::read(stored + first + at) * scale);
      }
      for (int at = 0; at < count; ++at) {
        if constexpr (std::is_same_v<Format, Bfloat16>) {  // exact, so it can truncate
          line[first + at] = std::bit_cast<uint32_t>(values[at]) >> 16;
        } else {
          line[first + at] = Format::encode(values[at]);
        }
      }
    }
  }
};

inline void write_rows(Pool& pool, int rows, const RowCache& cache, Rows<const float> x,
                       const int32_t* slots) {
  pool.for_ranges(ceil_div(rows, 8), [&](int begin, int end) {
    for (int row = 8 * begin; row < std::min(rows, 8 * end); ++row) {
      if (slots[row] >= 0) {
        cache.write(cache.data + slots[row] * cache.row_bytes(), x[row]);
      }
    }
  });
}

// Gathers rows index_of(0) to index_of(15) into one page in the layout of `KvCache`: as keys and,
// unless `values` is null, also as values. Places from `count` on are filled with zeros. The next
// 16 rows are prefetched.
template <class Format, class Indices>
void gather_page(typename Format::Stored* keys, typename Format::Stored* __restrict values,
                 const RowCache& cache, const int32_t* pages, int count, const Indices& index_of) {
  using Stored = typename Format::Stored;
  thread_local Scratch scratch;
  const int size = cache.padded();
  const int row_bytes = int(cache.row_bytes());
  Stored* converted = scratch.reserve<Stored>(kPageTokens * size);
  const Stored* lines[kPageTokens];
  for (int at = 0; at < kPageTokens; ++at, converted += size) {
    lines[at] = converted;
    if (at >= count) {
      std::fill_n(converted, size, 0);
    } else if (cache.fp8) {
      cache.widen<Format>(converted, cache.row(pages, index_of(at)));
    } else {
      lines[at] = reinterpret_cast<const Stored*>(cache.row(pages, index_of(at)));
    }
    if (at + kPageTokens >= count) {
      continue;
    }
    const uint8_t* next = cache.row(pages, index_of(at + kPageTokens));
    for (int byte = 0; byte < row_bytes; byte += 64) {
      __builtin_prefetch(next + byte, 0, 2);
    }
  }
  transpose_lines<Format>(keys, lines, size / kSide);
  for (int first = 0; values && first < size; first += kSide, values += kBlockSize) {
    for (int token = 0; token < kPageTokens; token += 2) {
      const Stored* even = lines[token] + first;
      const Stored* odd = lines[token + 1] + first;
      Stored pair[2 * kSide];
      for (int dim = 0; dim < kSide; ++dim) {
        pair[Format::index(0, dim)] = even[dim];
        pair[Format::index(1, dim)] = odd[dim];
      }
      std::memcpy(values + token * kSide, pair, sizeof pair);
    }
  }
}

}  // namespace STOKER_MODULE
