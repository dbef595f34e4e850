// A decoder adapts one weight layout to the loop in gemm.h. layouts/matrix.h defines band, strip,
// panel and tile. A decoder is made for one band of rows, and has these members:
//
//   Operand, row_size, put   convert a row of activations to the form that this layout multiplies
//   tiling, width            say how the band is cut into tiles, and how many panels make a strip
//   open                     prepares a strip, once for all the tiles
//   multiply                 computes sums[panel][height][16] of one tile and the open strip
#pragma once

#include "kernels/layouts/trellis.h"
#include "kernels/matmul/integer.h"
#include "kernels/matmul/squeezed.h"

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

// Dequantises a block of any quantised layout to floats.
class Expander {
 public:
  explicit Expander(const Matrix& matrix)
      : matrix_(matrix), trellis_(matrix.trellis), step_bytes_(matrix.step_bytes()) {}

  void operator()(float* block, const ScaledPanel& panel, int step) const {
    const int group = matrix_.scaling.group;
    switch (matrix_.dtype) {
      case Dtype::kInt4:
        return expand_scaled<Dtype::kInt4>(block, panel, group, step);
      case Dtype::kInt8:
        return expand_scaled<Dtype::kInt8>(block, panel, group, step);
      case Dtype::kFloat8:
        return expand_scaled<Dtype::kFloat8>(block, panel, group, step);
      default:
        return trellis_(block, panel.levels + step * step_bytes_);
    }
  }

 private:
  const Matrix& matrix_;
  const TrellisDecoder trellis_;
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
      const ScaledPanel panel(matrix, strip.first_panel + index);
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
    const ScaledPanel first(matrix, strip.first_panel);
    multiply_tile<Float32>(sums, operands, tiling.rows, steps, strip.panels,
                           [&](int index, int step) -> BlockRef<Float32> {
                             ScaledPanel panel = first;
                             panel.advance(index * strip.stride);
                             const uint8_t* ahead = panel.levels + (step + 4) * step_bytes;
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

// Multiplies int4 or int8 weights by quantised activations. A single tile reads the weights in
// place. Several tiles unpack each strip once, to this thread's scratch memory.
template <int Bits>
struct IntegerDecoder {
  using Operand = Span<Bits>;
  using Unpacked = UnpackedLevels<Bits>;
  IntegerDecoder(const Matrix& matrix, int rows) : matrix(matrix), tiling{rows} {}

  size_t row_size() const { return spans; }
  static void put(Operand* tile, int height, int row, const float* from, int width) {
    put_spans(tile, height, row, from, width);
  }

  PackedLevels<Bits> packed(const Strip& strip, int index) const {
    PackedLevels<Bits> levels = first;
    levels.panel.advance(strip.data - matrix.data + index * strip.stride);
    return levels;
  }

  void open(const Strip& strip) {
    if (tiling.tiles == 1) {
      return;
    }
    thread_local Scratch scratch;
    records = scratch.reserve<typename Unpacked::Record>(width * spans);
    for (int at = 0; at < strip.panels; ++at) {
      Unpacked::unpack(records + at * spans, packed(strip, at), spans);
    }
  }

  void multiply(float* sums, const Operand* operands, int tile, const Strip& strip) const {
    const int height = tiling.height(tile);
    if (!records) {
      return multiply_packed(sums, operands, height, spans, packed(strip, 0), strip);
    }
    for (int at = 0; at < strip.panels; ++at, sums += height * kSide) {
      // Each tile prefetches a part of the next strip.
      const uint8_t* ahead = strip.next + at * strip.stride + tile * prefetch_bytes_per_tile;
      const Unpacked unpacked{records + at * spans, matrix.scaling.has_zeros};
      if (advance > 128) {
        multiply_unpacked<Bits + 1>(sums, operands, height, spans, unpacked, ahead, advance);
      } else {
        multiply_unpacked<2>(sums, operands, height, spans, unpacked, ahead, advance);
      }
    }
  }

  const Matrix& matrix;
  const Tiling tiling;
  const PackedLevels<Bits> first{{matrix, 0}, matrix.scaling.group / kSpan};
  const size_t prefetch_bytes_per_tile = matrix.panel_bytes() / tiling.tiles;
  const int spans = matrix.steps() / 2;
  const int advance = ceil_div(int(prefetch_bytes_per_tile), spans);
  const int width = tiling.tiles == 1 ? kMaxPanels : 1 + matrix.gated;
  typename Unpacked::Record* records = nullptr;
};

// Calls `work` with the type of decoder that the matrix needs.
template <class Work>
auto with_decoder(const Matrix& matrix, Work work) {
  using std::type_identity;
  if (matrix.squeeze) {
    return work(type_identity<SqueezedDecoder>{});
  }
  if (is_plain(matrix.dtype)) {
    return with_format(matrix.dtype, [&]<class Format>(Format) {
      return work(type_identity<PlainDecoder<Format>>{});
    });
  }
  if constexpr (kHasIntegerDot) {
    if (matrix.scaling.integer && matrix.scaling.group % kSpan == 0) {
      if (matrix.dtype == Dtype::kInt4) {
        return work(type_identity<IntegerDecoder<4>>{});
      }
      if (matrix.dtype == Dtype::kInt8) {
        return work(type_identity<IntegerDecoder<8>>{});
      }
    }
  }
  return work(type_identity<ExpandingDecoder>{});
}

}  // namespace STOKER_MODULE
