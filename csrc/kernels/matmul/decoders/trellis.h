// The decoders of EXL3. decoders.h says what a decoder is. These two have `multiply_runs` in place
// of `open` and `multiply`, since no output is known before the sums of its whole run are.
#pragma once

#include "kernels/matmul/decoders/expanding.h"
#include "kernels/matmul/rotation.h"

#if defined(__AVX2__) || defined(__AVX512F__)
#define STOKER_HAS_INTEGER_TRELLIS
#include "kernels/matmul/trellis.h"
#endif
#if defined(__AVX512BF16__) && defined(__AVX2__)
#define STOKER_HAS_PAIRED_TRELLIS
#include "kernels/matmul/trellis_pairs.h"
#endif

namespace STOKER_MODULE {

// Multiplies the exact weights by fp32 activations.
struct FloatTrellisDecoder {
  using Operand = float;
  FloatTrellisDecoder(const Matrix& matrix, int rows) : matrix(matrix), tiling{rows} {}

  size_t row_size() const { return matrix.padded_inputs(); }
  void put(float* tile, int height, int row, const float* from, int) const {
    for (int first = 0; first < matrix.inputs; first += kHadamardSize) {
      Vec run[kRunVecs];
      rotate_inputs(run, matrix, from, first);
      put_operands<Float32>(tile + first * height, height, row, reinterpret_cast<float*>(run),
                            kHadamardSize);
    }
  }

  void multiply_runs(const Product& product, const float* operands, int begin, int end) const {
    ExpandingDecoder blocks(matrix, tiling.rows);
    for_output_runs(product, begin, end, [&](float* run, int first_panel) {
      alignas(64) float sums[kMaxPanels * kTileRows * kSide];
      for (int at = 0; at < kRunPanels; at += blocks.width) {
        const Strip strip = matrix.strip(first_panel + at, blocks.width);
        blocks.open(strip);
        for (int tile = 0; tile < tiling.tiles; ++tile) {
          const int first = tiling.first(tile), height = tiling.height(tile);
          blocks.multiply(sums, operands + first * row_size(), tile, strip);
          for (int panel = 0; panel < strip.panels; ++panel) {
            for (int row = 0; row < height; ++row) {
              std::copy_n(sums + (panel * height + row) * kSide, kSide,
                          run + (first + row) * kHadamardSize + (at + panel) * kSide);
            }
          }
        }
      }
    });
  }

  const Matrix& matrix;
  const Tiling tiling;
  const int width = kRunPanels;
};

#if defined(STOKER_HAS_INTEGER_TRELLIS)
// Multiplies 16-bit levels by 16-bit activations. A single row takes the levels from registers.
// More rows share each run of inputs, which is unpacked to the L1 cache.
struct IntegerTrellisDecoder {
  using Operand = RotatedRun;
  // Each band decodes the weights again, so it may fill most of a small L2 cache.
  static constexpr size_t kBandBytes = kLanes == 16 ? 832 << 10 : 416 << 10;
  IntegerTrellisDecoder(const Matrix& matrix, int rows) : matrix(matrix), tiling{rows} {}

  size_t row_size() const { return runs; }
  // A tile's operands are [run][height].
  void put(Operand* tile, int height, int row, const float* from, int) const {
    for (int index = 0; index < runs; ++index) {
      Vec run[kRunVecs];
      rotate_inputs(run, matrix, from, index * kHadamardSize);
      round_run(tile[index * height + row], run, trellis_unit(matrix.trellis.codebook));
    }
  }

  void multiply_runs(const Product& product, const Operand* operands, int begin, int end) const {
#if defined(STOKER_HAS_PAIRED_TRELLIS)
    if (tiling.rows <= kPairedRows && pairs_levels(matrix.trellis.codebook)) {
      return multiply_paired(product, operands, begin, end);
    }
#endif
    thread_local Scratch scratch;
    SideSums* sums = scratch.reserve<SideSums>(tiling.rows);
    for_output_runs(product, begin, end, [&](float* run, int first_panel) {
      for (int at = 0; at < kRunPanels; at += kTrellisPanels) {
        multiply_strip(sums, operands, matrix.strip(first_panel + at, kTrellisPanels));
        for (int row = 0; row < tiling.rows; ++row) {
          sums[row].write(run + row * kHadamardSize + at * kSide);
        }
      }
    });
  }

  void multiply_strip(SideSums* sums, const Operand* operands, const Strip& strip) const {
    const TrellisKernels kernels = TrellisKernels::of(matrix.trellis);
    const size_t run_bytes = kRunPanels * matrix.step_bytes();
    std::fill_n(sums, tiling.rows, SideSums{});
    for (int index = 0; index < runs; ++index) {
      const StoredRun stored{strip.data + index * run_bytes, strip.stride};
      if (tiling.rows == 1) {
        kernels.multiply(*sums, operands[index], stored);
        continue;
      }
      UnpackedRun unpacked;
      kernels.unpack(unpacked, stored);
      for (int tile = 0, first = 0; tile < tiling.tiles; ++tile) {
        const int height = tiling.first(tile + 1) - first;
        multiply_unpacked_run(sums + first, operands + first * runs + index * height, height,
                              unpacked);
        first += height;
      }
    }
  }

#if defined(STOKER_HAS_PAIRED_TRELLIS)
  void multiply_paired(const Product& product, const Operand* operands, int begin, int end) const {
    const int rows = tiling.rows;
    thread_local Scratch scratch;
    PairedRun* paired = scratch.reserve<PairedRun>(runs * rows);
    for (int at = 0; at < runs * rows; ++at) {
      pair_up(paired[at], operands[at]);
    }
    const PairedKernel multiply = paired_kernel(matrix.trellis, rows);
    for_output_runs(product, begin, end, [&](float* run, int first_panel) {
      for (int panel = 0; panel < kRunPanels; ++panel) {
        multiply(run + panel * kSide, paired, runs, matrix.panel(first_panel + panel));
      }
    });
  }
#endif

  const Matrix& matrix;
  const Tiling tiling;
  const int runs = matrix.padded_inputs() / kHadamardSize;
  const int width = kRunPanels;
};

using FastTrellisDecoder = IntegerTrellisDecoder;
#else
using FastTrellisDecoder = FloatTrellisDecoder;
#endif

}  // namespace STOKER_MODULE
