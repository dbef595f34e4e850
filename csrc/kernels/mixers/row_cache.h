// A paged cache of plain vectors ("rows"): MLA's latents, or the indexer's pooled keys. Sparse
// attention picks rows one by one, so each is stored contiguously, and rows are transposed into
// blocks only when they are gathered (gathered_rows.h).
#pragma once

#include "kernels/mixers/batch.h"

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
      for (int at = first; at < first + count; at += kLanes) {
        const Vec values = Float8::read(stored + at) * scale;
        if constexpr (std::is_same_v<Format, Bfloat16>) {  // exact, so it can truncate
          store_narrowed<uint16_t>(line + at, Ints(values) >> 16);
        } else {
          for (int lane = 0; lane < kLanes; ++lane) {
            line[at + lane] = Format::encode(values[lane]);
          }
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

}  // namespace STOKER_MODULE
