// The micro-kernel behind every floating-point product: dense layers, experts, and both of
// attention's products. layouts/matrix.h defines block, step, panel and operand.
//
// It multiplies a tile, which is a few rows of activations, by a few panels. Each output is a
// single chain of multiply-adds in input order, whatever the tile's shape. That makes results
// batch-invariant: a token's bits do not depend on which other tokens share its batch.
#pragma once

#include "kernels/layouts/matrix.h"

namespace STOKER_MODULE {

// Three quarters of the registers hold sums; the rest hold weights and broadcast activations.
constexpr int kSumRegisters = kRegisters * 3 / 4;
// A tile has at most 12 rows on AVX-512, 6 on AVX2 and NEON, and 3 on SSE2. It is at least two
// registers wide, so that each broadcast feeds two multiplies.
constexpr int kTileRows = kSumRegisters / std::max(2, kSideVecs);
constexpr int kMaxPanels = kMemoryStreams;

// Returns how many panels a tile of this height takes at once. Short tiles take more, to keep
// enough independent sums to hide the multiply's latency.
constexpr int panels_for(int rows) {
  return int(std::bit_floor(unsigned(std::min(kMaxPanels, kSumRegisters / (rows * kSideVecs)))));
}

// Cuts rows into as few tiles as possible, of even height: 16 rows become 5, 5 and 6.
struct Tiling {
  int rows;
  int most_rows = kTileRows;
  int tiles = ceil_div(rows, most_rows);
  int first(int tile) const { return tile * rows / tiles; }
  int height(int tile) const { return first(tile + 1) - first(tile); }
};

// The address of one block, and of a block's worth of memory to prefetch while reading it.
template <class Format>
struct BlockRef {
  const typename Format::Stored* block;
  const void* ahead;
};

// Finds blocks that are in the processor's caches already. Every product on such blocks uses this
// one type, so that they share one instance of the micro-kernel, which is slow to compile.
template <class Format>
struct CachedBlocks {
  const typename Format::Stored* first;
  int64_t panel_stride, step_stride;  // in blocks

  STOKER_INLINE BlockRef<Format> operator()(int panel, int step) const {
    const auto* block = first + (panel * panel_stride + step * step_stride) * kBlockSize;
    return {block, block};
  }
};

// Writes `width` floats as one row of a tile's operands, which are laid out [step][height][16].
template <class Format>
STOKER_INLINE void put_operands(typename Format::Operand* tile, int height, int row,
                                const float* from, int width, float scale = 1) {
  for (int step = 0; step < ceil_div(width, kSide); ++step) {
    UNROLLED_FOR (int lane = 0; lane < kSide; lane += kLanes) {
      int at = step * kSide + lane;
      Format::store_operand(tile + (step * height + row) * kSide + lane,
                            load_first(from + at, width - at) * scale);
    }
  }
}

// Stops the compiler from hoisting later loads, which would make it spill the sums.
STOKER_INLINE void compiler_barrier() { asm volatile("" ::: "memory"); }

template <int Height, int Width>
STOKER_INLINE void store_sums(float* out, const Vec (&sums)[Height][Width]) {
  UNROLLED_FOR (int vec = 0; vec < Width; ++vec) {
    UNROLLED_FOR (int row = 0; row < Height; ++row) {
      store(out + (vec / kSideVecs * Height + row) * kSide + vec % kSideVecs * kLanes,
            sums[row][vec]);
    }
  }
}

#if defined(__AVX512BF16__) && defined(__AVX2__)  // which an emulated build lacks
// Runs one turn of a tall tile in as few instructions as the load ports allow, which matters when
// two hardware threads share a core. Every other row is broadcast by the dot product itself.
// Compilers do not choose that form, and they also copy sums from register to register.
template <int Height>
  requires(Height > kTileRows / 2)
STOKER_INLINE void multiply_tall_turn(Vec (&sums)[Height][2], const uint16_t* operands,
                                      const BlockRef<Bfloat16> (&refs)[2], int turn) {
  const Words weights[2] = {Bfloat16::weights(refs[0].block, turn, 0),
                            Bfloat16::weights(refs[1].block, turn, 0)};
  UNROLLED_FOR (int row = 0; row < Height; ++row) {
    const auto& pair = *reinterpret_cast<const char (*)[4]>(operands + row * kSide + 2 * turn);
    UNROLLED_FOR (int vec = 0; vec < 2; ++vec) {
      if (row % 2) {
        asm volatile("vdpbf16ps %1%{1to16%}, %2, %0"
                     : "+v"(sums[row][vec])
                     : "m"(pair), "v"(weights[vec]));
      } else {
        asm volatile("vdpbf16ps %1, %2, %0"
                     : "+v"(sums[row][vec])
                     : "v"(Bfloat16::operand(operands + row * kSide, turn)), "v"(weights[vec]));
      }
    }
  }
}
#endif

// Computes the sums of `Height` rows and `Panels` panels, all in registers.
template <class Format, int Height, int Panels, class Locate>
STOKER_INLINE void multiply_panels(float* out, const typename Format::Operand* operands, int steps,
                                   int first_panel, const Locate& locate) {
  constexpr int kWidth = Panels * kSideVecs;
  constexpr int kTurnsPerLine =
      Format::kTurns * 64 / (kBlockSize * sizeof(typename Format::Stored));
  Vec sums[Height][kWidth] = {};
  for (int step = 0; step < steps; ++step, operands += Height * kSide) {
    BlockRef<Format> refs[Panels];
    UNROLLED_FOR (int panel = 0; panel < Panels; ++panel) {
      refs[panel] = locate(first_panel + panel, step);
    }
    UNROLLED_FOR (int turn = 0; turn < Format::kTurns; ++turn) {
      if (turn % kTurnsPerLine == 0) {
        UNROLLED_FOR (auto& ref : refs) {
          __builtin_prefetch(static_cast<const char*>(ref.ahead) + turn / kTurnsPerLine * 64, 0, 2);
        }
      }
      auto multiply = [&](int row, int vec) STOKER_INLINE_LAMBDA {
        sums[row][vec] = Format::madd(
            Format::operand(operands + row * kSide, turn),
            Format::weights(refs[vec / kSideVecs].block, turn, vec % kSideVecs), sums[row][vec]);
      };
      if constexpr (requires { multiply_tall_turn(sums, operands, refs, turn); }) {
        multiply_tall_turn(sums, operands, refs, turn);
      } else if constexpr (Height < kWidth) {
        // The shorter side goes in the inner loop, as its values stay in registers meanwhile.
        UNROLLED_FOR (int vec = 0; vec < kWidth; ++vec) {
          UNROLLED_FOR (int row = 0; row < Height; ++row) {
            multiply(row, vec);
          }
        }
      } else {
        UNROLLED_FOR (int row = 0; row < Height; ++row) {
          UNROLLED_FOR (int vec = 0; vec < kWidth; ++vec) {
            multiply(row, vec);
          }
        }
      }
      compiler_barrier();
    }
  }
  store_sums(out + first_panel * Height * kSide, sums);
}

// Computes the panels from `panel` on: `Panels` at a time, and the remainder by halves.
template <class Format, int Height, int Panels, class Locate>
__attribute__((noinline)) void multiply_from(float* out, const typename Format::Operand* operands,
                                             int steps, int panel, int panels,
                                             const Locate& callers_locate) {
  const Locate locate = callers_locate;  // a copy that can live in registers
  for (; panel + Panels <= panels; panel += Panels) {
    multiply_panels<Format, Height, Panels>(out, operands, steps, panel, locate);
  }
  if constexpr (Panels > 1) {
    if (panel < panels) {
      multiply_from<Format, Height, Panels / 2>(out, operands, steps, panel, panels,
                                                callers_locate);
    }
  }
}

// Sets out[panel][height][16] to operands[step][height][16] times the blocks at locate(panel,
// step). The recursion turns `height` into a template argument.
template <class Format, int Height = 1, class Locate>
STOKER_INLINE void multiply_tile(float* out, const typename Format::Operand* operands, int height,
                                 int steps, int panels, const Locate& locate) {
  if constexpr (Height < kTileRows) {
    if (height > Height) {
      return multiply_tile<Format, Height + 1>(out, operands, height, steps, panels, locate);
    }
  }
  multiply_from<Format, Height, panels_for(Height)>(out, operands, steps, 0, panels, locate);
}

}  // namespace STOKER_MODULE
