// The one inner loop behind every matrix product: weights, experts, attention scores and values.
//
// A tile multiplies a few rows of activations by a few panels of blocks. Each output is a single
// chain of multiply-adds in input order, whatever the tile's shape. That is why a token's bits do
// not depend on which other tokens share its step.
#pragma once

#include "kernels/matrix.h"

namespace STOKER_MODULE {

// Three quarters of the registers hold sums; the rest hold weights and broadcast activations.
constexpr int kSumRegisters = kRegisters * 3 / 4;
// 12 rows on AVX-512, 6 on AVX2 and NEON, 3 on SSE2. A tile is at least two registers wide, so
// that each broadcast feeds two multiplies.
constexpr int kTileRows = kSumRegisters / std::max(2, kSideVecs);
constexpr int kMostPanels = kStreams;

// Short tiles take more panels, to keep enough independent sums to hide the multiply's latency.
constexpr int panels_for(int rows) {
  return int(std::bit_floor(unsigned(std::min(kMostPanels, kSumRegisters / (rows * kSideVecs)))));
}

// Cuts rows into as few tiles as possible, of even height: 16 rows become 5, 5 and 6.
struct Tiling {
  int rows, tiles = ceil_div(rows, kTileRows);
  int first(int tile) const { return tile * rows / tiles; }
  int height(int tile) const { return first(tile + 1) - first(tile); }
};

// Where a tile finds one block, and a block's worth of memory to prefetch while reading it.
template <class Format>
struct Stop {
  const typename Format::Stored* block;
  const void* ahead;
};

// Writes `width` floats as one row of a tile's operands, which are laid out [step][height][16].
template <class Format>
STOKER_INLINE void put_operands(typename Format::Operand* tile, int height, int row,
                                const float* from, int width, float scale = 1) {
  for (int step = 0; step < ceil_div(width, kSide); ++step)
    UNROLLED_FOR (int lane = 0; lane < kSide; lane += kLanes) {
      int at = step * kSide + lane;
      Format::store_operand(tile + (step * height + row) * kSide + lane,
                            load_first(from + at, width - at) * scale);
    }
}

// Left to itself, the compiler hoists later turns' loads and then spills the sums.
STOKER_INLINE void keep_order() { asm volatile("" ::: "memory"); }

template <int Height, int Width>
STOKER_INLINE void store_sums(float* out, const Vec (&sums)[Height][Width]) {
  UNROLLED_FOR (int vec = 0; vec < Width; ++vec)
    UNROLLED_FOR (int row = 0; row < Height; ++row)
      store(out + (vec / kSideVecs * Height + row) * kSide + vec % kSideVecs * kLanes,
            sums[row][vec]);
}

template <class Format, int Height, int Panels, class Route>
STOKER_INLINE void multiply_panels(float* out, const typename Format::Operand* operands, int steps,
                                   int first_panel, const Route& route) {
  constexpr int kWidth = Panels * kSideVecs;
  constexpr int kTurnsPerLine =
      Format::kTurns * 64 / (kBlockSize * sizeof(typename Format::Stored));
  Vec sums[Height][kWidth] = {};
  for (int step = 0; step < steps; ++step, operands += Height * kSide) {
    Stop<Format> stops[Panels];
    UNROLLED_FOR (int panel = 0; panel < Panels; ++panel)
      stops[panel] = route(first_panel + panel, step);
    UNROLLED_FOR (int turn = 0; turn < Format::kTurns; ++turn) {
      if (turn % kTurnsPerLine == 0)
        UNROLLED_FOR (auto& stop : stops)
          __builtin_prefetch(static_cast<const char*>(stop.ahead) + turn / kTurnsPerLine * 64, 0,
                             2);
      auto multiply = [&](int row, int vec) STOKER_INLINE_LAMBDA {
        sums[row][vec] = Format::madd(
            Format::operand(operands + row * kSide, turn),
            Format::weights(stops[vec / kSideVecs].block, turn, vec % kSideVecs), sums[row][vec]);
      };
      // The shorter side goes in the inner loop, as its values stay in registers meanwhile.
      if constexpr (Height < kWidth) {
        UNROLLED_FOR (int vec = 0; vec < kWidth; ++vec)
          UNROLLED_FOR (int row = 0; row < Height; ++row) multiply(row, vec);
      } else {
        UNROLLED_FOR (int row = 0; row < Height; ++row)
          UNROLLED_FOR (int vec = 0; vec < kWidth; ++vec) multiply(row, vec);
      }
      keep_order();
    }
  }
  store_sums(out + first_panel * Height * kSide, sums);
}

template <class Format, int Height, int Panels, class Route>
__attribute__((noinline)) void multiply_from(float* out, const typename Format::Operand* operands,
                                             int steps, int panel, int panels,
                                             const Route& shared) {
  const Route route = shared;  // a copy that can live in registers
  for (; panel + Panels <= panels; panel += Panels)
    multiply_panels<Format, Height, Panels>(out, operands, steps, panel, route);
  if constexpr (Panels > 1)
    if (panel < panels)
      multiply_from<Format, Height, Panels / 2>(out, operands, steps, panel, panels, shared);
}

// out[panel][height][16] = operands[step][height][16] times the blocks at route(panel, step).
template <class Format, int Height = 1, class Route>
STOKER_INLINE void multiply_tile(float* out, const typename Format::Operand* operands, int height,
                                 int steps, int panels, const Route& route) {
  if constexpr (Height < kTileRows)
    if (height > Height)
      return multiply_tile<Format, Height + 1>(out, operands, height, steps, panels, route);
  multiply_from<Format, Height, panels_for(Height)>(out, operands, steps, 0, panels, route);
}

}  // namespace STOKER_MODULE
