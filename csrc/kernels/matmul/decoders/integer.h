// The decoder of integer and table levels. decoders.h says what a decoder is.
#pragma once

#include "kernels/matmul/integer.h"

#if defined(__AMX_INT8__)
#include "kernels/matmul/integer_amx.h"
#elif defined(__ARM_FEATURE_MATMUL_INT8)
#include "kernels/matmul/integer_i8mm.h"
#endif

namespace STOKER_MODULE {

// Multiplies integer or table levels by activations that are quantised to `Bits` bits. A few rows
// read the weights in place. For more, each strip is unpacked once, to this thread's scratch.
template <int Bits>
struct IntegerDecoder {
  using Operand = Span<Bits>;
  IntegerDecoder(const Matrix& matrix, int rows)
      : matrix(matrix), tiling{rows, kUnpackedTileRows} {}

  // Matrix instructions read rows past a tile's last, so each tile ends with room for them.
  size_t row_size() const { return spans + kHasIntegerMatrices; }
  void put(Operand* tile, int height, int row, const float* from, int width) const {
    put_spans(tile, height, row, from, width, target);
  }

  void open(const Strip& strip) {
    if (is_in_place) {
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
    if constexpr (kHasIntegerMatrices) {
      arrange_levels(levels, panels / kIntegerPanels * spans);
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
    const auto multiply_panels = target.is_halved ? unpacked_kernel<2>() : unpacked_kernel<1>();
    for (int at = 0; at < strip.panels; at += kIntegerPanels) {
      // Each tile prefetches a part of the next strip.
      const Ahead ahead{strip.next + at * strip.stride + tile * prefetch_bytes_per_tile,
                        strip.stride, prefetch_bytes_per_span};
      multiply_panels(sums + at * height * kSide, operands, height, spans,
                      levels + at / kIntegerPanels * spans, factors + at * runs,
                      matrix.scaling.has_corrections(), ahead);
    }
  }

  template <int Runs>
  static constexpr auto unpacked_kernel() {
#if defined(__AMX_INT8__) || defined(__ARM_FEATURE_MATMUL_INT8)
    return multiply_arranged<Runs, Bits>;
#else
    return multiply_unpacked<Runs, kIntegerTileRows / 2, Bits>;
#endif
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
  const bool is_in_place = tiling.rows <= kIntegerTileRows;
  const HeaderReader reader{matrix};
  const SpanTarget target{matrix};
  const int spans = matrix.steps() / 2;
  const int runs = spans << target.is_halved;
  const size_t prefetch_bytes_per_tile = matrix.panel_bytes() / tiling.tiles;
  const int prefetch_bytes_per_span = ceil_div(int(prefetch_bytes_per_tile), spans);
  const int width = is_in_place ? kMaxPanels : std::max(kIntegerPanels, 1 + matrix.gated);
  UnpackedSpan<Bits>* levels = nullptr;
  Factors* factors = nullptr;
};

}  // namespace STOKER_MODULE
