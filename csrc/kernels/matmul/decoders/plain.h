// The decoders of plain floats. decoders.h says what a decoder is.
#pragma once

#include "kernels/matmul/tile.h"

namespace STOKER_MODULE {

// The base of the decoders that multiply in floating point.
template <class Format>
struct FloatDecoder {
  using Operand = typename Format::Operand;
  FloatDecoder(const Matrix& matrix, int rows) : matrix(matrix), tiling{rows} {}

  size_t row_size() const { return size_t(steps) * kSide; }
  static void put(Operand* tile, int height, int row, const float* from, int width) {
    put_operands<Format>(tile, height, row, from, width);
  }

  // Multiplies a tile by plain blocks, [panel][step][block], and prefetches what is needed next.
  void multiply_blocks(float* sums, const Operand* operands, int tile, const Strip& strip,
                       const void* blocks) const {
    multiply_steps(sums, operands, tile, strip, blocks, 0, steps);
  }

  // Does the same for only `count` steps from `begin` on.
  void multiply_steps(float* sums, const Operand* operands, int tile, const Strip& strip,
                      const void* blocks, int begin, int count) const {
    using Stored = typename Format::Stored;
    const bool in_place = blocks == strip.data;
    // Each tile prefetches a part of the next strip, so that memory stays busy throughout.
    const uint8_t* ahead = strip.next + tile * panel_bytes / tiling.tiles;
    // A single tile that reads the weights in place is bound by memory, so it prefetches only a
    // short way ahead.
    if (tiling.tiles == 1 && in_place) {
      ahead = strip.data + ceil_div(4, strip.panels) * step_bytes;
    }
    const int height = tiling.height(tile);
    const size_t advance = step_bytes / tiling.tiles;
    multiply_tile<Format>(
        sums, operands + begin * height * kSide, height, count, strip.panels,
        [first = static_cast<const Stored*>(blocks) + begin * kBlockSize,
         panel_stride = in_place ? strip.stride / sizeof(Stored) : steps * kBlockSize,
         ahead = ahead + begin * advance, stride = strip.stride,
         advance](size_t panel, size_t step) {
          return BlockRef<Format>{first + panel * panel_stride + step * kBlockSize,
                                  ahead + panel * stride + step * advance};
        });
  }

  const Matrix& matrix;
  const Tiling tiling;
  const int steps = matrix.steps();
  const size_t step_bytes = matrix.step_bytes();
  const size_t panel_bytes = matrix.panel_bytes();
  int width = std::max(panels_for(tiling.height(tiling.tiles - 1)), 1 + matrix.gated);
};

// Reads bfloat16 or float16 weights in place.
template <class Format>
struct PlainDecoder : FloatDecoder<Format> {
  using FloatDecoder<Format>::FloatDecoder;
  void open(const Strip&) {}
  void multiply(float* sums, const typename Format::Operand* operands, int tile,
                const Strip& strip) const {
    this->multiply_blocks(sums, operands, tile, strip, strip.data);
  }
};

// Reads fp32 weights in place. They are used for accuracy, which one chain over thousands of inputs
// loses once its sum is large. So each 128 inputs are a chain, and the chains are added in order.
template <>
struct PlainDecoder<Float32> : FloatDecoder<Float32> {
  static constexpr int kChainSteps = 128 / kSide;
  using FloatDecoder::FloatDecoder;
  void open(const Strip&) {}
  void multiply(float* sums, const float* operands, int tile, const Strip& strip) const {
    const int size = strip.panels * tiling.height(tile) * kSide;
    alignas(64) float chains[kMaxPanels * kTileRows * kSide];
    for (int begin = 0; begin < steps; begin += kChainSteps) {
      const int count = std::min(kChainSteps, steps - begin);
      multiply_steps(begin ? chains : sums, operands, tile, strip, strip.data, begin, count);
      for (int at = 0; begin && at < size; at += kLanes) {
        store(sums + at, load(sums + at) + load(chains + at));
      }
    }
  }
};

}  // namespace STOKER_MODULE
