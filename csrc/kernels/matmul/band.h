// One thread's work in a GEMM: a band of rows times a run of strips, for any decoder.
// layouts/matrix.h defines those words.
#pragma once

#include "kernels/matmul/epilogue.h"

namespace STOKER_MODULE {

// Returns a row of activations as the stored blocks expect it: reordered, rotated or padded.
inline std::span<const float> stored_inputs(const Matrix& matrix, const float* x) {
  const float* scales = matrix.trellis.input_scales;
  const int width = matrix.padded_inputs();
  if (!matrix.order && !scales && width < matrix.inputs + kSide) {
    return {x, size_t(matrix.inputs)};
  }
  thread_local Scratch scratch;
  float* row = scratch.reserve<float>(width);
  std::fill(row + matrix.inputs, row + width, 0.f);
  if (matrix.order) {
    for (int at = 0; at < matrix.inputs; ++at) {
      row[at] = x[matrix.order[at]];
    }
  } else if (scales) {
    for (int at = 0; at < matrix.inputs; ++at) {
      row[at] = x[at] * scales[at];
    }
    for (int at = 0; at < width; at += kHadamardSize) {
      hadamard(row + at);
    }
  } else {
    std::copy_n(x, matrix.inputs, row);
  }
  return {row, size_t(width)};
}

// Returns the band's rows as operands, tile after tile, in this thread's scratch memory. They are
// converted once for all of a thread's consecutive tasks on the same band of one `job`.
template <class Decoder>
const auto* band_operands(const Decoder& decoder, const Product& product, uint64_t job) {
  thread_local Scratch scratch;
  thread_local std::pair<uint64_t, const Product*> cached_band;
  const size_t row_size = decoder.row_size();
  auto* operands = scratch.reserve<typename Decoder::Operand>(product.rows * row_size);
  if (cached_band == std::pair{job, &product}) {
    return operands;
  }
  cached_band = {job, &product};
  for (int tile = 0; tile < decoder.tiling.tiles; ++tile) {
    int first = decoder.tiling.first(tile);
    int height = decoder.tiling.height(tile);
    for (int row = 0; row < height; ++row) {
      int source = product.sources ? product.sources[first + row] : first + row;
      auto inputs = stored_inputs(decoder.matrix, product.x[source]);
      decoder.put(operands + first * row_size, height, row, inputs.data(), int(inputs.size()));
    }
  }
  return operands;
}

// Multiplies one band by panels [begin, end).
template <class Decoder>
void multiply_band(const Product& shared, uint64_t job, int begin, int end) {
  const Matrix& matrix = shared.part->matrix;
  Decoder decoder(matrix, shared.rows);
  const auto* operands = band_operands(decoder, shared, job);
  const Product product = shared;  // a copy, which no store to an output can alias
  const bool expands = product.lora && matrix.dtype != Dtype::kTrellis;  // EXL3's sums must wait.
  alignas(64) float sums[kMaxPanels * kTileRows * kSide];
  for (int panel = begin; panel < end; panel += decoder.width) {
    const Strip strip = matrix.strip(panel, std::min(decoder.width, end - panel));
    decoder.open(strip);
    for (int tile = 0; tile < decoder.tiling.tiles; ++tile) {
      const int first = decoder.tiling.first(tile);
      const int height = decoder.tiling.height(tile);
      if (decoder.tiling.tiles > 1) {
        prefetch_outputs(product, first, height, strip);
      }
      if (expands) {
        prefetch_adapters(shared, first, height, strip);
      }
      decoder.multiply(sums, operands + first * decoder.row_size(), tile, strip);
      if (expands) {
        adapt_tile(shared, sums, first, height, strip);
      }
      if (matrix.dtype == Dtype::kTrellis) {
        finish_rotated_tile(product, sums, first, height, strip);
      } else {
        finish_tile(product, sums, first, height, strip);
      }
    }
  }
}

}  // namespace STOKER_MODULE
