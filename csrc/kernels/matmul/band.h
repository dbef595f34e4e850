// One thread's work in a GEMM: a band of rows times a run of strips, for any decoder.
// layouts/matrix.h defines those words.
#pragma once

#include <tuple>
#include <utility>

#include "kernels/matmul/epilogue.h"

namespace STOKER_MODULE {

// Returns a row of activations as the stored blocks expect it: reordered or padded.
inline std::span<const float> stored_inputs(const Matrix& matrix, const float* x) {
  const int width = matrix.padded_inputs();
  if (!matrix.order && width < matrix.inputs + kSide) {
    return {x, size_t(matrix.inputs)};
  }
  thread_local Scratch scratch;
  float* row = scratch.reserve<float>(width);
  std::fill(row + matrix.inputs, row + width, 0.f);
  if (matrix.order) {
    for (int at = 0; at < matrix.inputs; ++at) {
      row[at] = x[matrix.order[at]];
    }
  } else {
    std::copy_n(x, matrix.inputs, row);
  }
  return {row, size_t(width)};
}

// Returns the activations of one of a product's rows.
inline const float* input_row(const Product& product, int row) {
  return product.x[product.sources ? product.sources[row] : row];
}

// Converts the rows of one tile, in `operands` that hold a whole band, tile after tile.
template <class Decoder>
void convert_tile(typename Decoder::Operand* operands, const Decoder& decoder,
                  const Product& product, int tile) {
  const int first = decoder.tiling.first(tile);
  const int height = decoder.tiling.height(tile);
  for (int row = 0; row < height; ++row) {
    auto inputs = stored_inputs(decoder.matrix, input_row(product, first + row));
    decoder.put(operands + first * decoder.row_size(), height, row, inputs.data(),
                int(inputs.size()));
  }
}

// Names a band's operands. Bands of one job that have the same `index` have the same operands.
struct Operands {
  uint64_t job;
  int index;
  const void* converted;  // null unless they were converted for all the threads
};

// Returns the band's operands. A thread converts them to its own scratch memory if it has to, once
// for all its consecutive tasks that have the same ones.
template <class Decoder>
const auto* band_operands(const Decoder& decoder, const Product& product, const Operands& wanted) {
  using Operand = typename Decoder::Operand;
  if (wanted.converted) {
    return static_cast<const Operand*>(wanted.converted);
  }
  thread_local struct {
    Scratch scratch;
    std::tuple<uint64_t, int, int> name;
  } held;
  Operand* operands = held.scratch.template reserve<Operand>(product.rows * decoder.row_size());
  const std::tuple name{wanted.job, wanted.index, Pool::pretended_thread};
  if (std::exchange(held.name, name) != name) {
    for (int tile = 0; tile < decoder.tiling.tiles; ++tile) {
      convert_tile(operands, decoder, product, tile);
    }
  }
  return static_cast<const Operand*>(operands);
}

// Multiplies a band's operands by panels [begin, end), and runs the epilogue on each tile.
template <class Decoder>
STOKER_INLINE void multiply_strips(Decoder& decoder, const Product& shared,
                                   const typename Decoder::Operand* operands, int begin, int end) {
  const Matrix& matrix = shared.part->matrix;
  const Product product = shared;  // a copy, which no store to an output can alias
  const bool expands = bool(product.lora);
  alignas(64) float sums[std::max(kMaxPanels * kTileRows, 64) * kSide];
  for (int panel = begin, next; panel < end; panel = next) {
    next = std::min(end, round_up(panel + 1, decoder.width));  // `begin` may be within a strip.
    const Strip strip = matrix.strip(panel, next - panel);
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
      finish_tile(product, sums, first, height, strip);
    }
  }
}

// A kernel that streams weights prefetches a few KiB ahead of its reads, and so never its first
// bytes. This fetches those, which then arrive while the operands are converted.
inline void prefetch_start(const Matrix& matrix, int begin, int end) {
  constexpr int kBytes = 6144;
  const Strip strip = matrix.strip(begin, std::min(end, round_up(begin + 1, kMaxPanels)) - begin);
  const int streams = strip.stride == matrix.panel_bytes() ? 1 : strip.panels;
  for (int at = 0; at < kBytes / streams; at += 64) {
    for (int stream = 0; stream < streams; ++stream) {
      __builtin_prefetch(strip.data + stream * strip.stride + at);
    }
  }
  compiler_barrier();  // Otherwise GCC may drop a call that does nothing but prefetch.
}

// Multiplies one band by panels [begin, end).
template <class Decoder>
void multiply_band(const Product& shared, const Operands& source, int begin, int end) {
  Decoder decoder(shared.part->matrix, shared.rows);
  if (begin < end && decoder.tiling.tiles == 1) {
    prefetch_start(shared.part->matrix, begin, end);
  }
  const auto* operands = band_operands(decoder, shared, source);
  if constexpr (requires { &Decoder::multiply_runs; }) {
    decoder.multiply_runs(shared, operands, begin, end);
  } else {
    multiply_strips(decoder, shared, operands, begin, end);
  }
}

}  // namespace STOKER_MODULE
