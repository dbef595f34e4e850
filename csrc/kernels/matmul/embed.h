// The embedding lookup. It reads rows of a packed matrix, so that a tied LM head and its embedding
// table share one copy.
#pragma once

#include "kernels/matmul/decoders.h"

namespace STOKER_MODULE {

// Reads one output's weights from the blocks of `Format` that block_at(step) returns.
template <class Format, class Blocks>
void read_row(float* out, int inputs, int output, const Blocks& block_at) {
  for (int first = 0; first < inputs; first += kSide) {
    const typename Format::Stored* block = block_at(first / kSide);
    for (int input = 0; input < std::min(kSide, inputs - first); ++input) {
      out[first + input] = Format::decode(block[Format::index(input, output)]);
    }
  }
}

inline void read_row(float* out, const Matrix& table, int row) {
  const int panel = row / kSide;
  const int output = row % kSide;
  if (table.squeeze) {
    alignas(64) uint16_t restored[kBlockSize];
    read_row<Bfloat16>(out, table.inputs, output, [&](int step) {
      restore_block(restored, table.panel(panel) + step * kSqueezedBytes,
                    high_bytes(table.squeeze->windows[panel].base));
      return restored;
    });
    for (const Outlier& outlier : table.squeeze->outliers_of(panel)) {
      if (outlier.output == output && int(outlier.input) < table.inputs) {
        out[outlier.input] = Bfloat16::decode(outlier.value);
      }
    }
  } else if (is_plain(table.dtype)) {
    with_format(table.dtype, [&]<class Format>(Format) {
      const auto* blocks = table.panel<typename Format::Stored>(panel);
      read_row<Format>(out, table.inputs, output,
                       [&](int step) { return blocks + step * kBlockSize; });
    });
  } else {
    alignas(64) float expanded[kBlockSize];
    const Expander expand(table);
    const uint8_t* scaled = table.panel(panel);
    read_row<Float32>(out, table.inputs, output, [&](int step) {
      expand(expanded, scaled, step);
      return expanded;
    });
  }
}

// `first` is the first token id in this rank's shard. A token outside the shard gives zeros.
inline void embed(Pool& pool, int rows, Rows<float> out, const int32_t* tokens, const Matrix& table,
                  float scale, int first) {
  pool.for_ranges(rows, [&](int begin, int end) {
    for (int row = begin; row < end; ++row) {
      if (int token = tokens[row] - first; token >= 0 && token < table.outputs) {
        read_row(out[row], table, token);
      } else {
        std::fill_n(out[row], table.inputs, 0.f);
      }
      for (int input = 0; input < table.inputs; ++input) {
        out[row][input] *= scale;
      }
    }
  });
}

}  // namespace STOKER_MODULE
