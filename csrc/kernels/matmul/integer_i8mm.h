// The integer product of many rows with Arm's i8mm. spans.h defines run.
//
// One instruction multiplies 2 outputs by 2 rows over 8 inputs (an "octet"), which is twice a dot
// product's work. The sums are exact, and are scaled as integer.h does. So a row has the same bits
// here as among the few rows that dot products multiply.
#pragma once

#include "kernels/matmul/integer.h"

namespace STOKER_MODULE {

constexpr int kOctets = kSpan / 8;  // in a span

// These take the even or the odd bytes of `a` and then of `b`: the low or high halves of 16 bits.
STOKER_INLINE Bytes even_bytes(Bytes a, Bytes b) {
  return __builtin_shufflevector(a, b, 0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
}
STOKER_INLINE Bytes odd_bytes(Bytes a, Bytes b) {
  return __builtin_shufflevector(a, b, 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31);
}

// Returns the first or the second 8 bytes of `a`, and then the same of `b`.
STOKER_INLINE Words same_halves(Words a, Words b, int half) {
  return half ? __builtin_shufflevector(a, b, 2, 3, 6, 7)
              : __builtin_shufflevector(a, b, 0, 1, 4, 5);
}

// Rearranges unpacked levels in place. Then levels[2 * octet + pair][vec] has a byte for each of an
// octet's levels, for the first or the second pair of that register's four outputs.
template <int Bits>
void arrange_levels(UnpackedSpan<Bits>* spans, int count) {
  for (auto& [levels] : std::span(spans, count)) {
    UNROLLED_FOR (int octet = 0; octet < kOctets; ++octet) {
      UNROLLED_FOR (int vec = 0; vec < kSideVecs; ++vec) {
        Words pairs[Bits / 8][2];  // For each two turns, their words side by side.
        UNROLLED_FOR (int part = 0; part < Bits / 8; ++part) {
          const int turn = 2 * (octet * Bits / 8 + part);
          const Words a = levels[turn][vec], b = levels[turn + 1][vec];
          pairs[part][0] = __builtin_shufflevector(a, b, 0, 4, 1, 5);
          pairs[part][1] = __builtin_shufflevector(a, b, 2, 6, 3, 7);
        }
        UNROLLED_FOR (int pair = 0; pair < 2; ++pair) {
          Words bytes = pairs[0][pair];
          if constexpr (Bits == 16) {
            bytes = Words(even_bytes(Bytes(same_halves(bytes, pairs[1][pair], 0)),
                                     Bytes(same_halves(bytes, pairs[1][pair], 1))));
          }
          levels[2 * octet + pair][vec] = bytes;
        }
      }
    }
  }
}

// One run of the operands of two neighbouring rows, as [octet][2 rows][8 inputs]. Operands of 16
// bits are split into their low and their high bytes.
template <int Runs, int Bits>
struct RowPair {
  static constexpr int kCount = kOctets / Runs;
  Bytes octets[kCount][Bits / 8];

  STOKER_INLINE void read(const Span<Bits>* rows, int run) {
    UNROLLED_FOR (int at = 0; at < kCount; ++at) {
      const int word = (run * kCount + at) * Bits / 16 * kLanes;
      const Words a = load<Words>(rows[0].words + word), b = load<Words>(rows[1].words + word);
      if constexpr (Bits == 8) {
        octets[at][0] = Bytes(same_halves(a, b, at % 2));
      } else {
        octets[at][0] = even_bytes(Bytes(a), Bytes(b));
        octets[at][1] = odd_bytes(Bytes(a), Bytes(b));
      }
    }
  }

  // Returns the run's sums, as [2 outputs][2 rows]. Levels of 8 bits are unsigned.
  STOKER_INLINE Ints times(const Words (&levels)[kCount]) const {
    Ints high = {};
    Words low = {};
    UNROLLED_FOR (int at = 0; at < kCount; ++at) {
      if constexpr (Bits == 8) {
        high = vmmlaq_s32(high, int8x16_t(levels[at]), int8x16_t(octets[at][0]));
      } else {
        low = vmmlaq_u32(low, Bytes(levels[at]), octets[at][0]);
        high = vusmmlaq_s32(high, Bytes(levels[at]), int8x16_t(octets[at][1]));
      }
    }
    return Bits == 8 ? high : (high << 8) + Ints(low);
  }
};

// Sets out[rows][16] for `Pairs` pairs of rows, the last of which may lack its second. That one is
// read all the same, and its sums are dropped.
template <bool Corrects, int Pairs, int Runs, int Bits>
void multiply_row_pairs(float* __restrict out, const Span<Bits>* operands, int rows, int height,
                        int spans, const UnpackedSpan<Bits>* weights, const Factors* factors,
                        Ahead ahead) {
  using Pair = RowPair<Runs, Bits>;
  Vec sums[2 * Pairs][kSideVecs] = {};
  for (; spans; --spans, ++weights, operands += height) {
    ahead.prefetch_span(1);
    UNROLLED_FOR (int run = 0; run < Runs; ++run, ++factors) {
      Pair pairs[Pairs];
      UNROLLED_FOR (int pair = 0; pair < Pairs; ++pair) {
        pairs[pair].read(operands + 2 * pair, run);
      }
      UNROLLED_FOR (int vec = 0; vec < kSideVecs; ++vec) {
        Ints totals[Pairs][2];
        UNROLLED_FOR (int outputs = 0; outputs < 2; ++outputs) {
          Words levels[Pair::kCount];
          UNROLLED_FOR (int at = 0; at < Pair::kCount; ++at) {
            levels[at] = weights->levels[2 * (run * Pair::kCount + at) + outputs][vec];
          }
          UNROLLED_FOR (int pair = 0; pair < Pairs; ++pair) {
            totals[pair][outputs] = pairs[pair].times(levels);
          }
        }
        UNROLLED_FOR (int row = 0; row < 2 * Pairs; ++row) {
          const auto& [first, second] = totals[row / 2];
          const Ints total = row % 2 ? __builtin_shufflevector(first, second, 1, 3, 5, 7)
                                     : __builtin_shufflevector(first, second, 0, 2, 4, 6);
          sums[row][vec] = add_scaled(sums[row][vec], total, splat(operands[row].scale),
                                      splat(operands[row].offsets[run]), factors->scales[vec],
                                      Corrects ? factors->corrections[vec] : Vec{}, Corrects);
        }
        compiler_barrier();
      }
    }
  }
  UNROLLED_FOR (int row = 0; row < 2 * Pairs; ++row) {
    UNROLLED_FOR (int vec = 0; vec < kSideVecs; ++vec) {
      if (row < rows) {
        store(out + row * kSide + vec * kLanes, sums[row][vec]);
      }
    }
  }
}

// Does what `multiply_unpacked` does, on arranged levels.
template <int Runs, int Bits>
void multiply_arranged(float* out, const Span<Bits>* operands, int height, int spans,
                       const UnpackedSpan<Bits>* weights, const Factors* factors,
                       bool has_corrections, Ahead ahead) {
  static_assert(kIntegerPanels == 1);
  constexpr int kMostPairs = 16 / Bits;  // Their operands take 8 registers.
  for (int row = 0; row < height; row += 2 * kMostPairs, ahead.advance = 0) {
    auto multiply = [&]<int Pairs>() {
      const auto kernel = has_corrections ? multiply_row_pairs<true, Pairs, Runs, Bits>
                                          : multiply_row_pairs<false, Pairs, Runs, Bits>;
      kernel(out + row * kSide, operands + row, height - row, height, spans, weights, factors,
             ahead);
    };
    height - row > 2 ? multiply.template operator()<kMostPairs>()
                     : multiply.template operator()<1>();
  }
}

}  // namespace STOKER_MODULE
