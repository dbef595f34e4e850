// Makes squeezed matrices, and multiplies by them. simd/squeeze.h describes that 12-bit form of
// bfloat16, and layouts/matrix.h defines panel, strip and tile.
#pragma once

#include <memory>

#include "kernels/layouts/matrix.h"
#include "kernels/matmul/tile.h"

namespace STOKER_MODULE {

inline int count_outliers(const uint16_t* values, int blocks, uint8_t base) {
  int count = 0;
  for (int block = 0; block < blocks; ++block, values += kBlockSize) {
    uint16_t found = 0;  // narrow, so that the loop vectorises at full width
    for (int at = 0; at < kBlockSize; ++at) {
      found += is_outlier(values[at], base);
    }
    count += found;
  }
  return count;
}

// Returns the base of a panel's window, and the number of outliers that it leaves. The search
// starts with the window that just holds the largest value, and lowers it while that helps.
inline std::pair<uint8_t, int> best_window(const uint16_t* values, int blocks) {
  int16_t largest = 0;
  for (int at = 0; at < blocks * kBlockSize; ++at) {
    largest = std::max<int16_t>(largest, values[at] & 0x7FFF);
  }
  int base = std::max(0, (largest >> 8) + 1 - kWindow);
  int count = count_outliers(values, blocks, base);
  while (base > 0 && count > 0) {
    const int lower = count_outliers(values, blocks, base - 1);
    if (lower >= count) {
      break;
    }
    --base;
    count = lower;
  }
  return {base, count};
}

// Squeezes a plain bfloat16 matrix into `blocks`, three quarters of its size. Returns null, and
// writes nothing, if so many values are outliers that the plain matrix is the faster.
inline std::shared_ptr<Squeeze> squeeze(Pool& pool, uint8_t* blocks, const Matrix& plain,
                                        bool is_one_stream) {
  constexpr size_t kMinValuesPerOutlier = 2 * kBlockSize;
  const int panels = plain.panels();
  const int steps = plain.steps();
  auto result = std::make_shared<Squeeze>();
  result->is_one_stream = is_one_stream;
  auto& windows = result->windows;
  windows.resize(panels);
  pool.for_ranges(panels, [&](int begin, int end) {
    for (int panel = begin; panel < end; ++panel) {
      std::tie(windows[panel].base, windows[panel].count) =
          best_window(plain.panel<uint16_t>(panel), steps);
    }
  });
  size_t total = 0;
  for (Window& window : windows) {
    window.first = uint32_t(total);
    total += window.count;
  }
  if (total > plain.bytes() / 2 / kMinValuesPerOutlier) {
    return nullptr;
  }

  result->outliers.resize(total);
  pool.for_ranges(panels, [&](int begin, int end) {
    for (int panel = begin; panel < end; ++panel) {
      const uint8_t base = windows[panel].base;
      Outlier* next = result->outliers.data() + windows[panel].first;
      const uint16_t* values = plain.panel<uint16_t>(panel);
      const size_t place = is_one_stream ? panel : plain.place_of(panel);
      uint8_t* to = blocks + place * steps * kSqueezedBytes;
      for (int step = 0; step < steps; ++step, values += kBlockSize) {
        squeeze_block(to + step * kSqueezedBytes, values, base);
        if (!count_outliers(values, 1, base)) {
          continue;
        }
        for (int input = 0; input < kSide; ++input) {
          for (int output = 0; output < kSide; ++output) {
            if (uint16_t value = values[Bfloat16::index(input, output)]; is_outlier(value, base)) {
              *next++ = {uint32_t(step * kSide + input), uint16_t(output), value};
            }
          }
        }
      }
    }
  });
  return result;
}

// Corrects a panel's sums[height][16], which were computed with placeholders for its outliers.
STOKER_INLINE void add_outliers(float* sums, const Bfloat16::Operand* operands, int height,
                                const Squeeze& squeeze, int panel) {
  float placeholder = Bfloat16::decode(squeeze.windows[panel].base << 8);
  for (const Outlier& outlier : squeeze.outliers_of(panel)) {
    float missing = Bfloat16::decode(outlier.value) - placeholder;
    const auto* column = operands + outlier.input / kSide * height * kSide + outlier.input % kSide;
    for (int row = 0; row < height; ++row) {
      sums[row * kSide + outlier.output] += Bfloat16::operand_value(column[row * kSide]) * missing;
    }
  }
}

// Tiles up to this height leave enough registers to restore weights without storing them.
constexpr int kSqueezedSums = kRegisters / 2;
constexpr int kSqueezedRows = std::min(kTileRows, kSqueezedSums / kSideVecs);

// Does for squeezed blocks what `multiply_panels` does, with the same multiply-adds in the same
// order. `Locality` is that of the prefetches, from 0 (non-temporal) to 3.
template <int Height, int Panels, int Locality>
STOKER_INLINE void multiply_squeezed_panels(float* out, const Bfloat16::Operand* operands,
                                            int steps, const uint8_t* blocks, size_t stride,
                                            const uint8_t* next, const Window* windows) {
  constexpr int kTurnsPerPair = 2 * Bfloat16::kTurns / kSide;
  constexpr int kLines = kSqueezedBytes / 64;
  // A unit's two registers lie side by side, unless one register holds all 16 outputs. Then both
  // feed one sum, and the second must wait for all the turns of the first.
  constexpr int kSideBySide = std::min(2, kSideVecs);
  Bytes tables[Panels];
  UNROLLED_FOR (int panel = 0; panel < Panels; ++panel) {
    tables[panel] = high_bytes(windows[panel].base);
  }
  Vec sums[Height][Panels * kSideVecs] = {};
  // Prefetches run a little way down each panel, and from its end on into the next strip.
  const int prefetch_steps = std::min(steps, Locality ? 8 / Panels : 16);
  for (int step = 0; step < steps; ++step, blocks += kSqueezedBytes, operands += Height * kSide) {
    const uint8_t* ahead = step + prefetch_steps < steps
                               ? blocks + prefetch_steps * kSqueezedBytes
                               : next + (step + prefetch_steps - steps) * kSqueezedBytes;
    UNROLLED_FOR (int unit = 0; unit < kUnits; ++unit) {
      UNROLLED_FOR (int panel = 0; panel < Panels; ++panel) {
        UNROLLED_FOR (int line = unit * kLines / kUnits; line < (unit + 1) * kLines / kUnits;
                      ++line) {
          __builtin_prefetch(ahead + panel * stride + 64 * line, 0, Locality);
        }
        Unit restored = restore_unit(blocks + panel * stride, unit, tables[panel]);
        UNROLLED_FOR (int part = 0; part < 2 / kSideBySide * kTurnsPerPair; ++part) {
          UNROLLED_FOR (int side = 0; side < kSideBySide; ++side) {
            int half = part / kTurnsPerPair + side;
            int place = 2 * unit + half;
            int vec = panel * kSideVecs + place % kSideVecs;
            int turn = place / kSideVecs * kTurnsPerPair + part % kTurnsPerPair;
            UNROLLED_FOR (int row = 0; row < Height; ++row) {
              sums[row][vec] =
                  Bfloat16::madd(Bfloat16::operand(operands + row * kSide, turn),
                                 Bfloat16::widen(restored.pairs[half], turn), sums[row][vec]);
            }
          }
        }
      }
      compiler_barrier();
    }
  }
  store_sums(out, sums);
}

// Sets out[panel][height][16] for a strip, with placeholders in place of the outliers. It reads up
// to `Widest` panels side by side.
template <int Widest, int Locality, int Height = 1, int Panels = Widest>
void multiply_squeezed(float* out, const Bfloat16::Operand* operands, int height, int steps,
                       Strip strip, const Window* windows) {
  if constexpr (Height < kSqueezedRows && Panels == Widest) {
    if (height > Height) {
      return multiply_squeezed<Widest, Locality, Height + 1>(out, operands, height, steps, strip,
                                                             windows);
    }
  }
  if constexpr (Height * Panels * kSideVecs <= kSqueezedSums) {
    for (; strip.panels >= Panels; strip.panels -= Panels) {
      const uint8_t* next = strip.panels > Panels ? strip.data + Panels * strip.stride : strip.next;
      multiply_squeezed_panels<Height, Panels, Locality>(out, operands, steps, strip.data,
                                                         strip.stride, next, windows);
      out += Panels * Height * kSide;
      windows += Panels;
      strip.data = next;
    }
  }
  if constexpr (Panels > 1) {
    if (strip.panels) {
      multiply_squeezed<Widest, Locality, Height, Panels / 2>(out, operands, height, steps, strip,
                                                              windows);
    }
  }
}

// Multiplies by a strip in the order of reading that suits the matrix's layout. No bit depends on
// that order.
STOKER_INLINE void multiply_squeezed_strip(float* out, const Bfloat16::Operand* operands,
                                           int height, const Matrix& matrix, const Strip& strip) {
  const Window* windows = &matrix.squeeze->windows[strip.first_panel];
#if defined(__AVX512BF16__)
  if (matrix.squeeze->is_one_stream) {
    return multiply_squeezed<1, 0>(out, operands, height, matrix.steps(), strip, windows);
  }
#endif
  multiply_squeezed<kMaxPanels, 3>(out, operands, height, matrix.steps(), strip, windows);
}

}  // namespace STOKER_MODULE
