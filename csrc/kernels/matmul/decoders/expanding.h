// The decoder that dequantises weights to floats. decoders.h says what a decoder is.
#pragma once

#include "kernels/layouts/scaled.h"
#include "kernels/layouts/trellis.h"
#include "kernels/matmul/decoders/plain.h"

namespace STOKER_MODULE {

// Dequantises a block of any quantised layout to floats.
class Expander {
 public:
  explicit Expander(const Matrix& matrix)
      : dtype_(matrix.dtype),
        reader_(matrix),
        trellis_(matrix.trellis),
        step_bytes_(matrix.step_bytes()) {}

  const uint8_t* levels(const uint8_t* panel, int step) const {
    return panel + reader_.header.bytes + step * step_bytes_;
  }

  __attribute__((noinline)) void operator()(float* block, const uint8_t* panel, int step) const {
    if (dtype_ == Dtype::kTrellis) {
      return trellis_(block, levels(panel, step));
    }
    if (dtype_ == Dtype::kFloat8) {
      return expand_float8(block, reader_, panel, step);
    }
    expand_levels(block, dtype_, reader_, panel, step);
  }

 private:
  const Dtype dtype_;
  const HeaderReader reader_;
  const TrellisExpander trellis_;
  const size_t step_bytes_;
};

// Multiplies dequantised weights by fp32 activations. A single tile dequantises a few blocks at a
// time, which stay in the L1 cache. Several tiles share a whole dequantised strip. The sums are the
// same either way.
struct ExpandingDecoder : FloatDecoder<Float32> {
  ExpandingDecoder(const Matrix& matrix, int rows) : FloatDecoder(matrix, rows) {
    if (tiling.tiles > 1) {
      width = std::max(panels_for(kTileRows), 1 + matrix.gated);
    }
  }

  void open(const Strip& strip) {
    if (tiling.tiles == 1) {
      return;
    }
    thread_local Scratch scratch;
    blocks = scratch.reserve<float>(size_t(strip.panels) * steps * kBlockSize);
    for (int index = 0; index < strip.panels; ++index) {
      const uint8_t* panel = strip.data + index * strip.stride;
      for (int step = 0; step < steps; ++step) {
        expand(blocks + size_t(index * steps + step) * kBlockSize, panel, step);
      }
    }
  }

  void multiply(float* sums, const float* operands, int tile, const Strip& strip) const {
    if (blocks) {
      return multiply_blocks(sums, operands, tile, strip, blocks);
    }
    alignas(64) float expanded[kMaxPanels][kBlockSize];
    multiply_tile<Float32>(sums, operands, tiling.rows, steps, strip.panels,
                           [&](int index, int step) -> BlockRef<Float32> {
                             const uint8_t* panel = strip.data + index * strip.stride;
                             const uint8_t* ahead = expand.levels(panel, step + 4);
                             for (size_t at = 0; at < step_bytes; at += 64) {
                               __builtin_prefetch(ahead + at);
                             }
                             expand(expanded[index], panel, step);
                             return {expanded[index], expanded[index]};
                           });
  }

  const Expander expand{matrix};
  float* blocks = nullptr;
};

}  // namespace STOKER_MODULE
