// The micro-kernel of attention's two products: queries by keys, and weights by values.
//
// As in matmul/tile.h, each output is one chain of multiply-adds in input order. But here the
// blocks lie in scattered pages, any few neighbouring rows can be a tile, and the sums are stored
// by rows.
#pragma once

#include "kernels/matmul/tile.h"
#include "kernels/mixers/attention/prefetcher.h"

namespace STOKER_MODULE {

// On AVX-512 a tile is 6 queries by 4 panels, which takes fewer loads than 12 by 2.
constexpr int kTileQueries = std::min(6, kTileRows);

constexpr int kOperandRun = 2 * kSide;  // inputs of one row that lie side by side

// Rows of operands, laid out as [pair of steps][row][32].
template <class Operand>
struct OperandRows {
  Operand* data;
  int rows;

  static size_t size(int rows, int steps) { return size_t(rows) * round_up(steps, 2) * kSide; }
  Operand* at(int row, unsigned input) const {
    return data + (size_t(input / kOperandRun) * rows + row) * kOperandRun + input % kOperandRun;
  }
  OperandRows from(int row) const { return {at(row, 0), rows}; }
};

// In the keys, each page is a panel and its blocks are the steps. In the values it is the reverse.
template <class Format>
struct PagedProduct {
  float* out;  // [row][panel][16]; int32 if the operands are integers
  int out_stride;
  OperandRows<typename Format::Operand> operands;
  const void* const* pages;
  int first_block;  // within a page: 0 for the keys, and their number of steps for the values
  int steps, panels;
};

// Adds one turn to `sums`. Turns count from `offset` in the blocks.
template <class Format, class Sum, int Height, int Width>
STOKER_INLINE void multiply_turn(Format, Sum (&sums)[Height][Width],
                                 const typename Format::Operand* operands,
                                 const typename Format::Stored* const* blocks, size_t offset,
                                 int turn) {
  constexpr int kShorter = std::min(Height, Width), kLonger = std::max(Height, Width);
  auto multiply = [&](int row, int vec) STOKER_INLINE_LAMBDA {
    sums[row][vec] = Format::madd(
        Format::operand(operands + row * kOperandRun, turn),
        Format::weights(blocks[vec / kSideVecs] + offset, turn, vec % kSideVecs), sums[row][vec]);
  };
  // The shorter side goes in the inner loop, as its values stay in registers meanwhile.
  UNROLLED_FOR (int outer = 0; outer < kLonger; ++outer) {
    UNROLLED_FOR (int inner = 0; inner < kShorter; ++inner) {
      Height < Width ? multiply(inner, outer) : multiply(outer, inner);
    }
  }
}

#if defined(__AVX512BF16__) && defined(__AVX2__)  // which an emulated build lacks
// As in `multiply_tall_turn`, the dot product itself broadcasts as many rows as the load ports
// allow.
STOKER_INLINE void multiply_turn(Bfloat16, Vec (&sums)[6][4], const uint16_t* operands,
                                 const uint16_t* const* blocks, size_t offset, int turn) {
  Words weights[4];
  UNROLLED_FOR (int vec = 0; vec < 4; ++vec) {
    weights[vec] = Bfloat16::weights(blocks[vec] + offset, turn, 0);
  }
  UNROLLED_FOR (int row = 0; row < 6; ++row, operands += kOperandRun) {
    const auto& pair = *reinterpret_cast<const char (*)[4]>(operands + 2 * turn);
    UNROLLED_FOR (int vec = 0; vec < 4; ++vec) {
      if (row % 3 == 1) {
        asm volatile("vdpbf16ps %1%{1to16%}, %2, %0"
                     : "+v"(sums[row][vec])
                     : "m"(pair), "v"(weights[vec]));
      } else {
        asm volatile("vdpbf16ps %1, %2, %0"
                     : "+v"(sums[row][vec])
                     : "v"(Bfloat16::operand(operands, turn)), "v"(weights[vec]));
      }
    }
  }
}
#endif

// Sets `sums` to the product of `Height` rows and the panels from `first` on.
template <class Format, class Sum, int Height, int Width>
STOKER_INLINE void sum_panels(Sum (&sums)[Height][Width], const PagedProduct<Format>& product,
                              bool is_values, int first, Prefetcher& prefetcher) {
  using Stored = typename Format::Stored;
  constexpr int kPanels = Width / kSideVecs;
  constexpr int kUnrolled = 4;  // turns; more would only slow the compiler
  constexpr int kInputs = kUnrolled * kSide / Format::kTurns;
  const void* const* pages = product.pages;
  const size_t values_offset = size_t(product.first_block + first) * kBlockSize;
  const auto* operands = product.operands.data;
  // The operands of the next step are alternately near and in the next pair of steps.
  const size_t pair_size = size_t(product.operands.rows) * kOperandRun;
  size_t jump = kSide;
  const Stored* blocks[kPanels] = {};
  UNROLLED_FOR (int panel = 0; panel < kPanels; ++panel) {
    blocks[panel] = static_cast<const Stored*>(pages[is_values ? 0 : first + panel]);
  }
  UNROLLED_FOR (int at = 0; at < Height * Width; ++at) {
    sums[at / Width][at % Width] = Sum{};
  }
  for (int steps = product.steps; steps > 0; --steps) {
    if (is_values) {
      const Stored* page = static_cast<const Stored*>(*pages++);
      UNROLLED_FOR (int panel = 0; panel < kPanels; ++panel) {
        blocks[panel] = page + values_offset + panel * kBlockSize;
      }
    }
    prefetcher.advance(kPanels * kBlockSize * sizeof(Stored));
#pragma GCC unroll 1
    for (size_t input = 0; input < kSide; input += kInputs) {
      UNROLLED_FOR (int turn = 0; turn < kUnrolled; ++turn) {
        multiply_turn(Format{}, sums, operands + input, blocks, input * kSide, turn);
        compiler_barrier();
      }
    }
    UNROLLED_FOR (auto& block : blocks) {
      block += kBlockSize;
    }
    operands += jump;
    jump = pair_size - jump;
  }
}

template <class Format, class Sum, int Height, int Width>
STOKER_INLINE void store_rows(const PagedProduct<Format>& product, int first,
                              const Sum (&sums)[Height][Width]) {
  float* out = product.out + first * kSide;
  const int64_t stride = product.out_stride;
  UNROLLED_FOR (int row = 0; row < Height; ++row, out += stride) {
    UNROLLED_FOR (int vec = 0; vec < Width; ++vec) {
      store(out + vec * kLanes, sums[row][vec]);
    }
  }
}

// Computes the panels from `first` on: `Panels` at a time, and the remainder by halves.
template <class Format, int Height, int Panels>
__attribute__((noinline)) void multiply_paged_from(const PagedProduct<Format>& product, int first,
                                                   Prefetcher& prefetcher) {
  for (; first + Panels <= product.panels; first += Panels) {
    std::conditional_t<std::is_same_v<typename Format::Operand, int16_t>, Ints, Vec>
        sums[Height][Panels * kSideVecs];
    sum_panels(sums, product, product.first_block > 0, first, prefetcher);
    store_rows(product, first, sums);
  }
  if constexpr (Panels > 1) {
    if (first < product.panels) {
      multiply_paged_from<Format, Height, Panels / 2>(product, first, prefetcher);
    }
  }
}

// The recursion turns `height` into a template argument.
template <class Format, int Height = kTileQueries>
STOKER_INLINE void multiply_paged(const PagedProduct<Format>& product, int height,
                                  Prefetcher& prefetcher) {
  if constexpr (Height > 1) {
    if (height < Height) {
      return multiply_paged<Format, Height - 1>(product, height, prefetcher);
    }
  }
  multiply_paged_from<Format, Height, panels_for(Height)>(product, 0, prefetcher);
}

}  // namespace STOKER_MODULE
