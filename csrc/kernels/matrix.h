// Packed matrices: their layout, packing at load time, and reading rows back as embeddings.
#pragma once

#include <memory>
#include <span>
#include <type_traits>

#include "pool.h"
#include "simd/squeeze.h"

namespace STOKER_MODULE {

// A view of a 2-D array whose rows may be further apart than they are wide.
template <class T>
struct Rows {
  T* data;
  int64_t stride;  // elements
  int width;
  T* operator[](int64_t row) const { return data + row * stride; }
  operator Rows<const T>() const { return {data, stride, width}; }
};

struct Outlier {
  uint32_t input;
  uint16_t output, value;  // the output within its panel
};

// One panel's exponent window, and its run of outliers.
struct Window {
  uint8_t base;
  uint32_t first, count;
};

// What a squeezed matrix keeps beside its blocks. Panels are numbered through all the experts.
struct Squeeze {
  std::vector<Window> windows;
  std::vector<Outlier> outliers;

  std::span<const Outlier> outliers_of(int panel) const {
    return {outliers.data() + windows[panel].first, windows[panel].count};
  }

  // Fetches a strip's outliers, and the windows of the strips after it.
  void prefetch(int panel, int panels) const {
    __builtin_prefetch(windows.data() + panel + 2 * panels);
    __builtin_prefetch(outliers.data() + windows[panel].first);
    __builtin_prefetch(outliers.data() + windows[panel].first + 64 / sizeof(Outlier));
  }
};

// `experts` matrices of [outputs, inputs], stored [expert][panel][step][block]. A panel holds 16
// outputs and a step 16 inputs; both are padded with zeros. A gated matrix has twice the rows:
// the gate's and the up projection's panels alternate, so one tile yields both halves of a SwiGLU.
struct Matrix {
  void* data;
  Dtype dtype;
  int experts, outputs, inputs;
  bool gated;
  std::shared_ptr<const Squeeze> squeeze = nullptr;  // set if the blocks are squeezed

  int steps() const { return ceil_div(inputs, kSide); }
  int panels() const { return ceil_div(outputs, kSide) << gated; }
  size_t panel_size() const { return size_t(steps()) * kBlockSize; }  // elements
  size_t bytes() const { return size_t(experts) * panels() * steps() * block_bytes(dtype); }

  template <class Format>
  typename Format::Stored* panel(int expert, int index) const {
    return static_cast<typename Format::Stored*>(data) +
           (size_t(expert) * panels() + index) * panel_size();
  }

  const uint8_t* squeezed_panel(int expert, int index) const {
    return static_cast<uint8_t*>(data) +
           (size_t(expert) * panels() + index) * steps() * kSqueezedBytes;
  }
};

template <class To, class From>
STOKER_INLINE void pack_line(typename To::Stored* block, int lane,
                             const typename From::Stored* line, int count) {
  if constexpr (std::is_same_v<To, Bfloat16> && std::is_same_v<From, Bfloat16>) {
    if (count == kSide) {  // the usual case moves whole pairs, which halves the stores
      UNROLLED_FOR (int input = 0; input < kSide; input += 2)
        store(block + To::index(input, lane), load<uint32_t>(line + input));
      return;
    }
  }
  for (int input = 0; input < count; ++input) {
    auto value = load<typename From::Stored>(line + input);  // files do not promise alignment
    if constexpr (std::is_same_v<To, From>)
      block[To::index(input, lane)] = value;
    else
      block[To::index(input, lane)] = To::encode(From::decode(value));
  }
}

// Writes `rows` rows of a dense [rows, inputs] source into the matrix, from `first_row` on. In a
// gated matrix the up projection's rows follow the gate's, and one call writes to one of the two.
inline void pack(Pool& pool, const Matrix& matrix, int expert, int first_row, const void* source,
                 Dtype source_dtype, int rows) {
  int half = first_row / matrix.outputs, first = first_row % matrix.outputs;
  int first_panel = first / kSide, panels = ceil_div(first + rows, kSide) - first_panel;
  with_format(matrix.dtype, [&]<class To>(To) {
    with_format(source_dtype, [&]<class From>(From) {
      Rows<const typename From::Stored> from{static_cast<const typename From::Stored*>(source),
                                             matrix.inputs, matrix.inputs};
      pool.for_ranges(panels, [&](int begin, int end) {
        for (int panel = first_panel + begin; panel < first_panel + end; ++panel) {
          int low = std::max(first, panel * kSide),
              high = std::min(first + rows, (panel + 1) * kSide);
          auto* block = matrix.panel<To>(expert, (panel << matrix.gated) + half);
          for (int input = 0; input < from.width; input += kSide, block += kBlockSize)
            for (int row = low; row < high; ++row)
              pack_line<To, From>(block, row % kSide, from[row - first] + input,
                                  std::min(kSide, from.width - input));
        }
      });
    });
  });
}

template <class Format>
void read_row(float* out, const Matrix& table, int row) {
  const int panel = row / kSide, output = row % kSide;
  for (int step = 0; step < table.steps(); ++step) {
    alignas(64) typename Format::Stored restored[kBlockSize];
    const auto* block =
        table.squeeze ? restored : table.panel<Format>(0, panel) + step * kBlockSize;
    if constexpr (std::is_same_v<Format, Bfloat16>)
      if (table.squeeze)
        restore_block(restored, table.squeezed_panel(0, panel) + step * kSqueezedBytes,
                      high_bytes(table.squeeze->windows[panel].base));
    for (int input = 0; input < std::min(kSide, table.inputs - step * kSide); ++input)
      out[step * kSide + input] = Format::decode(block[Format::index(input, output)]);
  }
  if (table.squeeze)
    for (const Outlier& outlier : table.squeeze->outliers_of(panel))
      if (outlier.output == output && int(outlier.input) < table.inputs)
        out[outlier.input] = Bfloat16::decode(outlier.value);
}

// Reading embeddings out of the packed form lets a tied head and its table share one copy.
inline void embed(Pool& pool, int rows, Rows<float> out, const int32_t* tokens, const Matrix& table,
                  float scale) {
  pool.for_ranges(rows, [&](int begin, int end) {
    for (int row = begin; row < end; ++row) {
      with_format(table.dtype,
                  [&]<class Format>(Format) { read_row<Format>(out[row], table, tokens[row]); });
      for (int input = 0; input < table.inputs; ++input) out[row][input] *= scale;
    }
  });
}

}  // namespace STOKER_MODULE
