// The decoder of bfloat16 in 12 bits. decoders.h says what a decoder is.
#pragma once

#include "kernels/matmul/decoders/plain.h"
#include "kernels/matmul/squeezed.h"

namespace STOKER_MODULE {

// Reads squeezed bfloat16. With a few rows it restores the weights in registers. With more, it
// restores each strip once, to this thread's scratch memory.
struct SqueezedDecoder : FloatDecoder<Bfloat16> {
  using FloatDecoder::FloatDecoder;

  void open(const Strip& strip) {
    matrix.squeeze->prefetch(strip.first_panel, strip.panels);
    if (tiling.rows <= kSqueezedRows) {
      return;
    }
    thread_local Scratch scratch;
    blocks = scratch.reserve<uint16_t>(size_t(strip.panels) * steps * kBlockSize);
    for (int panel = 0; panel < strip.panels; ++panel) {
      Bytes table = high_bytes(matrix.squeeze->windows[strip.first_panel + panel].base);
      const uint8_t* from = strip.data + panel * strip.stride;
      for (int step = 0; step < steps; ++step) {
        restore_block(blocks + (panel * steps + step) * kBlockSize, from + step * kSqueezedBytes,
                      table);
      }
    }
  }

  void multiply(float* sums, const Operand* operands, int tile, const Strip& strip) const {
    const int height = tiling.height(tile);
    if (blocks) {
      multiply_blocks(sums, operands, tile, strip, blocks);
    } else {
      multiply_squeezed_strip(sums, operands, height, matrix, strip);
    }
    for (int panel = 0; panel < strip.panels; ++panel) {
      add_outliers(sums + panel * height * kSide, operands, height, *matrix.squeeze,
                   strip.first_panel + panel);
    }
  }

  uint16_t* blocks = nullptr;
};

}  // namespace STOKER_MODULE
