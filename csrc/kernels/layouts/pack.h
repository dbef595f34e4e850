// Fills packed matrices from a checkpoint's rows. matrix.h defines block, panel and level.
#pragma once

#include "kernels/layouts/scaled.h"
#include "kernels/layouts/trellis.h"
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
// put a level, which is at bit row_bits[row] + input_bits[input], low bits first. `high_bits`
// places the upper part of a level of 3, 5 or 6 bits likewise.
struct Levels {
  std::span<const uint8_t> data;
  const int64_t *row_bits, *input_bits, *high_bits;
  uint8_t flip;  // 0x80 turns two's complement into an unsigned level
  // These are [row, group] or [row, super-group]. Those that the matrix lacks have no width.
  Rows<const float> scales, minimums, super_scales, super_minimums;
  Rows<const uint8_t> zeros;
};

// Reads a few bits from the same place in each of a panel's rows. It keeps the last 32 bits that it
// fetched from each, since neighbouring inputs mostly share them.
class BitReader {
 public:
  BitReader(const Levels& source, const PanelRows& at)
      : data_(source.data), starts_(source.row_bits + at.row), at_(at) {}

  STOKER_INLINE Words read(int64_t bit, int bits, int lane) {
    if (bit >> 5 != word_) {
      fetch(bit >> 5);
    }
    return load<Words>(words_ + lane) >> int(bit & 31) & ((1 << bits) - 1);
  }

 private:
  void fetch(int64_t word) {
    word_ = word;
    for (int lane = at_.first_lane; lane < at_.end_lane; ++lane) {
      const size_t byte = (starts_[lane] >> 3) + 4 * word;
      uint64_t bytes = 0;
      if (byte + sizeof bytes <= data_.size()) [[likely]] {
        bytes = load<uint64_t>(data_.data() + byte);
      } else {
        std::memcpy(&bytes, data_.data() + byte, data_.size() - byte);
      }
      words_[lane] = uint32_t(bytes >> (starts_[lane] & 7));
    }
  }

  const std::span<const uint8_t> data_;
  const int64_t* const starts_;
  const PanelRows at_;
  int64_t word_ = -1;
  alignas(64) uint32_t words_[kSide] = {};
};

// Stores a panel's levels. `to` is where they begin.
template <class Format>
void pack_spans(uint8_t* to, int inputs, const Levels& source, const PanelRows& at) {
  BitReader lower(source, at), upper(source, at);
  for (int first = 0; first < inputs; first += kSpan, to += Format::kBytes) {
    alignas(64) SpanLevels levels;
    for (int offset = 0; offset < kSpan; ++offset) {
      const int input = std::min(first + offset, inputs - 1);  // Padding meets only zeros.
      UNROLLED_FOR (int lane = 0; lane < kSide; lane += kLanes) {
        Words level = lower.read(source.input_bits[input], Format::kLowBits, lane) ^ source.flip;
        if constexpr (Format::kHighBits) {
          level |= upper.read(source.high_bits[input], Format::kHighBits, lane) << Format::kLowBits;
        }
        store(levels[offset] + lane, level);
      }
    }
    Format::pack(to, levels, at.first_lane, at.end_lane);
  }
}

inline void pack_float8(uint8_t* to, int inputs, const Levels& source, const PanelRows& at) {
  const uint8_t* const data = source.data.data();
  const int64_t* const starts = source.row_bits + at.row;
  // Lanes are the inner loop, since a transposed source has them side by side.
  for (int input = 0; input < inputs; ++input, to += kSide) {
    const int64_t bit = source.input_bits[input];
    for (int lane = at.first_lane, end = at.end_lane; lane < end; ++lane) {
      to[lane] = data[(starts[lane] + bit) >> 3];
    }
  }
}

inline void pack_header(uint8_t* panel, const Matrix& matrix, const Levels& source,
                        const PanelRows& at) {
  const Header header = matrix.header();
  for (int lane = at.first_lane; lane < at.end_lane; ++lane) {
    auto write = [&](int section, ScaleDtype dtype, Rows<const float> numbers) {
      for (int group = 0; group < numbers.width; ++group) {
        write_number(panel + section, dtype, group, lane, numbers[at.row + lane][group]);
      }
    };
    write(0, matrix.scaling.dtype, source.scales);
    write(header.minimums, matrix.scaling.dtype, source.minimums);
    write(header.super_scales, matrix.scaling.super_dtype, source.super_scales);
    write(header.super_minimums, matrix.scaling.super_dtype, source.super_minimums);
    for (int group = 0; group < source.zeros.width; ++group) {
      panel[header.zeros + group * kSide + lane] = source.zeros[at.row + lane][group];
    }
  }
}

inline void pack_levels(Pool& pool, const Matrix& matrix, int first_row, int rows,
                        const Levels& source) {
  for_panels(pool, matrix, first_row, rows, [&](const PanelRows& at) {
    uint8_t* panel = matrix.panel(at.panel);
    pack_header(panel, matrix, source, at);
    uint8_t* levels = panel + matrix.header().bytes;
    if (matrix.dtype == Dtype::kFloat8) {
      return pack_float8(levels, matrix.inputs, source, at);
    }
    with_level_format(matrix.dtype, [&]<class Format>(Format) {
      pack_spans<Format>(levels, matrix.inputs, source, at);
    });
  });
}

// Copies an EXL3 tensor's panels from `first_panel` on. `source` is [step][panel][block], as the
// checkpoint stores it, and has `source_panels` panels.
inline void pack_trellis(Pool& pool, const Matrix& matrix, const uint8_t* source, int source_panels,
                         int first_panel) {
  const int step_bytes = matrix.step_bytes();
  const auto pack_block = with_trellis_bits(
      matrix.trellis.bits, [](auto bits) { return &pack_trellis_block<decltype(bits)::value>; });
  pool.for_ranges(matrix.panels(), [&](int begin, int end) {
    // A few panels at a time keep both the reads and the writes in long runs.
    constexpr int kPanelsAtOnce = 8;
    for (int first = begin; first < end; first += kPanelsAtOnce) {
      const int count = std::min(kPanelsAtOnce, end - first);
      uint8_t* panels[kPanelsAtOnce];
      for (int at = 0; at < count; ++at) {
        panels[at] = matrix.panel(first + at);
      }
      for (int step = 0, steps = matrix.steps(); step < steps; ++step) {
        const size_t block = size_t(step) * source_panels + first_panel + first;
        for (int at = 0; at < count; ++at) {
          pack_block(panels[at] + step * step_bytes, source + (block + at) * step_bytes);
        }
      }
    }
  });
}

}  // namespace STOKER_MODULE
