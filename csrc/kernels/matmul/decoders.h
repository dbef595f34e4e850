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

// Multiplies integer or table levels by activations that are quantised to `Bits` bits. A single
// tile reads the weights in place. Several tiles unpack each strip once, to this thread's scratch.
template <int Bits>
struct IntegerDecoder {
  using Operand = Span<Bits>;
  IntegerDecoder(const Matrix& matrix, int rows) : matrix(matrix), tiling{rows, kIntegerTileRows} {}

  size_t row_size() const { return spans; }
  void put(Operand* tile, int height, int row, const float* from, int width) const {
    put_spans(tile, height, row, from, width, target);
  }

  void open(const Strip& strip) {
    if (tiling.tiles == 1) {
      return;
    }
    thread_local Scratch levels_scratch, factors_scratch;
    const int panels = round_up(strip.panels, kIntegerPanels);
    levels = levels_scratch.reserve<UnpackedSpan<Bits>>(panels / kIntegerPanels * spans);
    factors = factors_scratch.reserve<Factors>(panels * runs);
    for (int at = 0; at < panels; ++at) {
      // A panel that has no partner is taken twice.
      const uint8_t* panel = strip.data + std::min(at, strip.panels - 1) * strip.stride;
      read_factors(factors + at * runs, reader, panel, 0, kSpan >> target.is_halved, runs);
      with_levels([&]<class Format>(Format) {
        unpack_levels<Format>(levels + at / kIntegerPanels * spans, at % kIntegerPanels * kSideVecs,
                              spans, panel + reader.header.bytes);
      });
    }
  }

  void multiply(float* sums, const Operand* operands, int tile, const Strip& strip) const {
    const int height = tiling.height(tile);
    if (!levels) {
      return with_levels([&]<class Format>(Format) {
        constexpr int kFewestRuns = 1 + Format::kAlwaysHalved;
        const auto multiply_strip =
            target.is_halved ? multiply_packed<Format, 2> : multiply_packed<Format, kFewestRuns>;
        multiply_strip(sums, operands, height, spans, reader, strip, matrix.reading);
      });
    }
    const auto multiply_panels =
        target.is_halved ? multiply_unpacked<2, 1, Bits> : multiply_unpacked<1, 1, Bits>;
    for (int at = 0; at < strip.panels; at += kIntegerPanels) {
      // Each tile prefetches a part of the next strip.
      const Ahead ahead{strip.next + at * strip.stride + tile * prefetch_bytes_per_tile,
                        strip.stride, prefetch_bytes_per_span};
      multiply_panels(sums + at * height * kSide, operands, height, spans,
                      levels + at / kIntegerPanels * spans, factors + at * runs,
                      matrix.scaling.has_corrections(), ahead);
    }
  }

  // Calls `work` with the matrix's format, and compiles it only for formats that this decoder
  // takes.
  template <class Work>
  void with_levels(const Work& work) const {
    with_level_format(matrix.dtype, [&]<class Format>(Format format) {
      if constexpr (Format::kSlotBits == Bits) {
        work(format);
      }
    });
  }

  const Matrix& matrix;
  const Tiling tiling;
  const HeaderReader reader{matrix};
  const SpanTarget target{matrix};
  const int spans = matrix.steps() / 2;
  const int runs = spans << target.is_halved;
  const size_t prefetch_bytes_per_tile = matrix.panel_bytes() / tiling.tiles;
  const int prefetch_bytes_per_span = ceil_div(int(prefetch_bytes_per_tile), spans);
  const int width = tiling.tiles == 1 ? kMaxPanels : std::max(kIntegerPanels, 1 + matrix.gated);
  UnpackedSpan<Bits>* levels = nullptr;
  Factors* factors = nullptr;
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
    const bool has_levels = matrix.dtype != Dtype::kFloat8 && matrix.dtype != Dtype::kTrellis;
    if (has_levels && matrix.scaling.integer && matrix.scaling.group % (kSpan / 2) == 0) {
      return with_level_format(matrix.dtype, [&]<class Format>(Format) {
        return work(type_identity<IntegerDecoder<Format::kSlotBits>>{});
      });
    }
  }
  return work(type_identity<ExpandingDecoder>{});
}

}  // namespace STOKER_MODULE
