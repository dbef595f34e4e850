// Fills packed matrices from a checkpoint's rows. matrix.h defines block, panel and level.
#pragma once

#include "kernels/layouts/scaled.h"
#include "simd/transpose.h"

namespace STOKER_MODULE {

// Converts `count` consecutive inputs of one row, and stores them as output `lane` of a block.
template <class To, class From>
STOKER_INLINE void pack_line(typename To::Stored* block, int lane,
                             const typename From::Stored* line, int count) {
  if constexpr (std::is_same_v<To, Bfloat16> && std::is_same_v<From, Bfloat16>) {
    if (count == kSide) {  // the usual case moves whole pairs, which halves the stores
      UNROLLED_FOR (int input = 0; input < kSide; input += 2) {
        store(block + To::index(input, lane), load<uint32_t>(line + input));
      }
      return;
    }
  }
  for (int input = 0; input < count; ++input) {
    auto value = load<typename From::Stored>(line + input);  // files do not promise alignment
    if constexpr (std::is_same_v<To, From>) {
      block[To::index(input, lane)] = value;
    } else {
      block[To::index(input, lane)] = To::encode(From::decode(value));
    }
  }
}

// The source rows that fall in one panel. A lane is one of the panel's 16 outputs.
struct PanelRows {
  int panel, first_lane, end_lane;
  int row;  // the source row at lane 0; negative if the source begins inside the panel
};

// Calls work(PanelRows) for `rows` rows of the matrix from `first_row` on. In a gated matrix the up
// projection's rows follow the gate's, and one call covers rows of only one of the two.
template <class Work>
void for_panels(Pool& pool, const Matrix& matrix, int first_row, int rows, const Work& work) {
  int half = first_row / matrix.outputs;
  int first = first_row % matrix.outputs;
  pool.for_ranges(ceil_div(first + rows, kSide) - first / kSide, [&](int begin, int end) {
    for (int panel = first / kSide + begin; panel < first / kSide + end; ++panel) {
      int row = panel * kSide - first;
      work(PanelRows{(panel << matrix.gated) + half, std::max(0, -row), std::min(kSide, rows - row),
                     row});
    }
  });
}

// Packs one panel from `source`, which is contiguous [rows, inputs] of `dtype`.
template <class To>
void pack_panel(typename To::Stored* blocks, const PanelRows& at, const void* source, Dtype dtype,
                int inputs) {
  with_format(dtype, [&]<class From>(From) {
    const typename From::Stored* lines[kSide] = {};
    for (int lane = at.first_lane; lane < at.end_lane; ++lane) {
      lines[lane] =
          static_cast<const typename From::Stored*>(source) + int64_t(at.row + lane) * inputs;
    }
    int input = 0;
    if constexpr (std::is_same_v<To, From>) {
      if (at.end_lane - at.first_lane == kSide) {
        transpose_lines<To>(blocks, lines, inputs / kSide);
        input = inputs / kSide * kSide;
      }
    }
    for (; input < inputs; input += kSide) {
      for (int lane = at.first_lane; lane < at.end_lane; ++lane) {
        pack_line<To, From>(blocks + input * kSide, lane, lines[lane] + input,
                            std::min(kSide, inputs - input));
      }
    }
  });
}

inline void pack_plain(Pool& pool, const Matrix& matrix, int first_row, int rows,
                       const void* source, Dtype dtype) {
  with_format(matrix.dtype, [&]<class To>(To) {
    for_panels(pool, matrix, first_row, rows, [&](const PanelRows& at) {
      pack_panel<To>(matrix.panel<typename To::Stored>(at.panel), at, source, dtype, matrix.inputs);
    });
  });
}

// Quantised rows in any of the formats that checkpoints use. The formats differ only in where they
// put a level, which is at bit row_bits[row] + input_bits[input], low bits first.
struct Levels {
  const uint8_t* data;
  const int64_t *row_bits, *input_bits;
  uint8_t flip;               // 0x80 turns two's complement into an unsigned level
  Rows<const float> scales;   // [row, group]
  Rows<const uint8_t> zeros;  // [row, group], if the matrix has zero points
};

inline void store_scale(const ScaledPanel& panel, int at, float scale) {
  with_format(panel.scale_dtype, [&]<class Format>(Format) {
    reinterpret_cast<typename Format::Stored*>(panel.scales)[at] = Format::encode(scale);
  });
}

template <Dtype Type>
void pack_levels(Pool& pool, const Matrix& matrix, int first_row, int rows, const Levels& source) {
  constexpr int kPerByte = Type == Dtype::kInt4 ? 2 : 1;
  const int64_t* bits = source.input_bits;
  const int inputs = matrix.inputs;
  const int bytes = ceil_div(inputs, kPerByte);
  bool whole_bytes = inputs % kPerByte == 0;
  for (int input = 0; kPerByte == 2 && whole_bytes && input < inputs; input += 2) {
    whole_bytes = bits[input] % 8 == 0 && bits[input + 1] == bits[input] + 4;
  }

  for_panels(pool, matrix, first_row, rows, [&](const PanelRows& at) {
    const ScaledPanel panel(matrix, at.panel);
    const int64_t* starts = source.row_bits + at.row;
    const uint8_t* const data = source.data;
    const uint8_t flip = source.flip;
    auto nibble = [&](int64_t bit) { return data[bit >> 3] >> (bit & 7) & 15; };
    // Lanes are the inner loop, since a transposed source has them side by side.
    for (int byte = 0; byte < bytes; ++byte) {
      uint8_t* to = panel.levels + level_place<Type>(byte, 0);
      const int64_t low = bits[byte * kPerByte];
      const int64_t high = bits[std::min(inputs, (byte + 1) * kPerByte) - 1];
      for (int lane = at.first_lane, end = at.end_lane; lane < end; ++lane) {
        to[level_place<Type>(0, lane)] =
            whole_bytes ? data[(starts[lane] + low) >> 3] ^ flip
                        : nibble(starts[lane] + low) | nibble(starts[lane] + high) << 4;
      }
    }
    for (int lane = at.first_lane; lane < at.end_lane; ++lane) {
      for (int group = 0; group < source.scales.width; ++group) {
        store_scale(panel, group * kSide + lane, source.scales[at.row + lane][group]);
        if (panel.zeros) {
          panel.zeros[group * kSide + lane] = source.zeros[at.row + lane][group];
        }
      }
    }
  });
}

// Copies an EXL3 tensor's panels from `first_panel` on. `source` is [step][panel][eighth][word], as
// the checkpoint stores it, and has `source_panels` panels.
inline void pack_trellis(Pool& pool, const Matrix& matrix, const uint8_t* source, int source_panels,
                         int first_panel) {
  const int bits = matrix.trellis.bits;
  const int step_bytes = matrix.step_bytes();
  pool.for_ranges(matrix.panels(), [&](int begin, int end) {
    for (int step = 0; step < matrix.steps(); ++step) {
      for (int panel = begin; panel < end; ++panel) {
        const uint8_t* from =
            source + (size_t(step) * source_panels + first_panel + panel) * step_bytes;
        uint32_t* to = matrix.panel<uint32_t>(panel) + step * 8 * bits;
        for (int eighth = 0; eighth < 8; ++eighth) {
          for (int word = 0; word < bits; ++word, from += 4) {
            to[8 * word + eighth] = load<uint32_t>(from);
          }
        }
      }
    }
  });
}

}  // namespace STOKER_MODULE
