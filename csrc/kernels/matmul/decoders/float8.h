// The decoder of FP8 levels. decoders.h says what a decoder is.
#pragma once

#include "kernels/matmul/decoders/plain.h"
#include "kernels/matmul/float8.h"

namespace STOKER_MODULE {

// With a few rows it widens the levels in registers. With more, it widens each strip once, to this
// thread's scratch memory. The sums are the same either way. For bfloat16, a group must be whole
// steps.
template <class Format>
struct Float8Decoder : FloatDecoder<Format> {
  Float8Decoder(const Matrix& matrix, int rows) : FloatDecoder<Format>(matrix, rows) {
    const int panels = rows <= kFloat8Rows ? kMaxPanels : panels_for(kTileRows);
    this->width = std::max(panels, 1 + matrix.gated);
  }

  void open(const Strip& strip) {
    if (this->tiling.rows <= kFloat8Rows) {
      return;
    }
    thread_local Scratch scratch;
    const size_t panel_size = size_t(layout.inputs) * kSide;
    blocks = scratch.reserve<typename Format::Stored>(strip.panels * panel_size);
    for (int panel = 0; panel < strip.panels; ++panel) {
      widen_panel<Format>(blocks + panel * panel_size, layout, strip.data + panel * strip.stride);
    }
  }

  void multiply(float* sums, const typename Format::Operand* operands, int tile,
                const Strip& strip) const {
    const int height = this->tiling.height(tile);
    if (!blocks) {
      multiply_float8<Format>(sums, operands, height, layout, strip);
    } else if constexpr (kScalesSums<Format>) {
      alignas(64) float chains[kMaxPanels * kTileRows * kSide];
      const int group_steps = layout.group / kSide;
      for (int begin = 0, group = 0; begin < this->steps; begin += group_steps, ++group) {
        const int count = std::min(group_steps, this->steps - begin);
        this->multiply_steps(chains, operands, tile, strip, blocks, begin, count);
        add_group(sums, chains, height, layout, strip, group);
      }
    } else {
      this->multiply_blocks(sums, operands, tile, strip, blocks);
    }
  }

  const Float8Panels layout{this->matrix};
  typename Format::Stored* blocks = nullptr;
};

}  // namespace STOKER_MODULE
