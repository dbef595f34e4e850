// Multiplies EXL3's blocks by one or two rows, with AVX-512's bfloat16 dot product.
//
// A hash's two float16s become a pair of bfloat16s in two instructions, and the dot product adds
// them. That takes two thirds of the instructions of trellis.h, but twice its products for each
// row. The levels and the activations are the same whole numbers as there, and no sum of floats
// grows past 2^24. So nothing is rounded, and the two files give the same bits.
#pragma once

#include "kernels/matmul/trellis.h"

namespace STOKER_MODULE {

constexpr int kPairedRows = 2;
// Each lane of a chain sums two places of every step. Rounding adds less than 13 to the limit.
constexpr int kPairedChains = 4;  // for each side
static_assert(2 * (kRotatedSizeLimit + 13) * kLargestTrellisLevel <= 1 << 24);

// A run of activations, each as a pair of equal bfloat16s.
struct PairedRun {
  uint64_t turns[kRunTurns];
  float scale;
};

// The activations are divided by 4, since the pairs of `paired_levels` are 4 times too large.
STOKER_INLINE void pair_up(PairedRun& to, const RotatedRun& from) {
  for (int turn = 0; turn < kRunTurns; turn += kLanes / 2) {
    const Words quarters = Words(to_floats(widened<uint16_t>(from.turns + turn) << 16) * 0x1p-18f);
    store(to.turns + turn, quarters | quarters >> 16);
  }
  to.scale = from.scale;
}

// Returns one word of each of a block's strands, below the 16 bits that come before it.
template <int Bits>
STOKER_INLINE Words read_windows(const uint8_t* block, int word) {
  constexpr int kWordBytes = 2 * kStrands;
  Shorts sources = {};
  UNROLLED_FOR (int strand = 0; strand < kStrands; ++strand) {
    sources[2 * strand] = kStrands + strand;
    sources[2 * strand + 1] = word ? strand : (strand + kStrands - 1) % kStrands;
  }
  const Shorts words = word ? load<Shorts>(block + (word - 1) * kWordBytes)
                            : load_pieces(block + (Bits - 1) * kWordBytes, block);
  return Words(_mm512_permutexvar_epi16(__m512i(sources), __m512i(words)));
}

// Returns the 16 bits from bit `shift` on. Two states that are a byte apart share their shift.
STOKER_INLINE Words states_in(Words windows, int shift) {
  windows >>= shift % 8;
  if (shift < 8) {
    return windows & 0xFFFF;
  }
  const Words middle_bytes = Words{0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12} * 0x0101;
  return Words(look_up(Bytes(windows), Bytes(middle_bytes + 0x80800201)));
}

// Applies one stage to several registers before the next stage begins. Then no instruction waits
// long for its input, which matters where two hardware threads share a core's queues.
template <int Count, class Stage>
STOKER_INLINE void update_each(Words (&values)[Count], const Stage& stage) {
  UNROLLED_FOR (Words& value : values) {
    value = in_order(stage(value));
  }
}

// Turns states into the two terms that `sum_of_float16s` adds, times 4.
template <Codebook Book, int Count>
STOKER_INLINE void to_paired_levels(Words (&values)[Count]) {
  using Signed = int16_t __attribute__((vector_size(4 * kLanes)));
  update_each(values,
              [](Words state) { return state * hash_multiplier(Book) + hash_addend(Book); });
  update_each(values, [](Words hash) { return Words(Signed(hash) >> 3); });
  update_each(values, [](Words shifted) { return masked_xor(shifted, 0x81FF81FF, 0x456C456C); });
}

// Adds the products of one run of one panel to totals[row].
template <int Bits, Codebook Book, int Height>
STOKER_INLINE void multiply_paired_run(Vec (&totals)[Height], const PairedRun* operands,
                                       const uint8_t* block) {
  constexpr int kStepBytes = Bits * 2 * kStrands;
  Vec sums[Height][2][kPairedChains] = {};
  _Pragma("GCC unroll 1") for (int step = 0; step < kRunPanels; ++step, block += kStepBytes) {
    UNROLLED_FOR (int line = 0; line < kStepBytes; line += 64) {
      __builtin_prefetch(block + kTrellisPrefetchBytes + line);
    }
    constexpr int kAtOnce = 8 / Height;
    UNROLLED_FOR (int first = 0; first < kStrandPlaces; first += kAtOnce) {
      Words values[kAtOnce];
      UNROLLED_FOR (int at = 0; at < kAtOnce; ++at) {
        const int end = (first + at + 1) * Bits, word = (end - 1) / 16;
        values[at] = in_order(states_in(read_windows<Bits>(block, word), 16 * (word + 1) - end));
      }
      to_paired_levels<Book>(values);
      UNROLLED_FOR (int place = first; place < first + kAtOnce; ++place) {
        UNROLLED_FOR (int row = 0; row < Height; ++row) {
          const uint64_t inputs = operands[row].turns[step * kSide / 2 + turn_at(place)];
          Vec& sum = sums[row][side_at(place)][place % kPairedChains];
          sum = Bfloat16::madd(Words(_mm512_set1_epi64(inputs)), values[place - first], sum);
        }
      }
    }
  }
  UNROLLED_FOR (int row = 0; row < Height; ++row) {
    __m512i sides[2] = {};
    UNROLLED_FOR (int side = 0; side < 2; ++side) {
      UNROLLED_FOR (Vec sum : sums[row][side]) {
        sides[side] = __m512i(Ints(sides[side]) + __builtin_convertvector(sum, Ints));
      }
    }
    // Neighbouring strands hold the same output.
    const Ints even = {0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30};
    const Ints total = Ints(_mm512_permutex2var_epi32(sides[0], __m512i(even), sides[1])) +
                       Ints(_mm512_permutex2var_epi32(sides[0], __m512i(even + 1), sides[1]));
    totals[row] = fma(to_floats(total), splat(operands[row].scale), totals[row]);
  }
}

// Sets a panel's 16 outputs in each row of out[Height][128]. `operands` are [run][Height].
template <int Bits, Codebook Book, int Height>
void multiply_paired_panel(float* out, const PairedRun* operands, int runs, const uint8_t* panel) {
  constexpr int kRunBytes = kRunPanels * Bits * 2 * kStrands;
  Vec totals[Height] = {};
  for (int run = 0; run < runs; ++run, operands += Height, panel += kRunBytes) {
    multiply_paired_run<Bits, Book>(totals, operands, panel);
  }
  UNROLLED_FOR (int row = 0; row < Height; ++row) {
    store(out + row * kHadamardSize, totals[row]);
  }
}

using PairedKernel = void (*)(float*, const PairedRun*, int, const uint8_t*);

// The codebook must not be "mul1", which has no float16s.
inline PairedKernel paired_kernel(const Trellis& trellis, int height) {
  return with_trellis_bits(trellis.bits, [&](auto bits) {
    constexpr PairedKernel kKernels[2][kPairedRows] = {
        {multiply_paired_panel<bits(), Codebook::k3inst, 1>,
         multiply_paired_panel<bits(), Codebook::k3inst, 2>},
        {multiply_paired_panel<bits(), Codebook::kMcg, 1>,
         multiply_paired_panel<bits(), Codebook::kMcg, 2>}};
    return kKernels[trellis.codebook == Codebook::kMcg][height - 1];
  });
}

}  // namespace STOKER_MODULE
