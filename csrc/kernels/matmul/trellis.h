// Multiplies EXL3's blocks as 16-bit integers, on x86. layouts/trellis.h defines state, strand,
// place and side, and rotation.h defines run.
//
// The states are hashed in 16-bit lanes, so a register yields twice as many weights as it holds
// floats. A weight becomes a level of 13 bits, which is as close to it as its bfloat16 would be.
// Activations are rounded to whole numbers that are as close, with a scale for each run. A run's
// sum is then exact in 32 bits, so its order does not matter. The runs are added as floats, in
// order.
#pragma once

#include "kernels/layouts/trellis.h"
#include "kernels/matmul/rotation.h"
#include "kernels/matmul/tile.h"
#include "simd/dot.h"
#include "simd/shorts.h"

namespace STOKER_MODULE {

constexpr int kTrellisPanels = kLanes / 8;  // panels whose strands fill one register
constexpr int kRunTurns = kHadamardSize / 2;
constexpr int kLargestTrellisLevel = 4082;
// A run's activations are scaled so that the sizes of the eight which have the same place in their
// steps add up to this at most. trellis_pairs.h is exact only within that limit.
constexpr int kRotatedSizeLimit = 2040;
constexpr int kTrellisPrefetchBytes = 4096;  // how far ahead in its panel a block is fetched

// Returns the weight for which a level of 1 stands. Where mantissas are cut to 8 bits they lose
// 7/16 on average, and the factor that restores this with the least squared error is included.
constexpr float trellis_unit(Codebook codebook) {
  return codebook == Codebook::kMul1 ? kMul1Step / 8 : 0x1p-10f * 1.0022026f;
}

// Returns the sum of the float16s (half & 0x8FFF) ^ 0x3B60 of both halves of each hash, as levels.
// Each float16 is an unsigned byte of mantissa times a signed power of two from 1 to 8, so one
// product of bytes widens and adds them both.
STOKER_INLINE Shorts sum_of_float16s(Shorts low, Shorts high) {
  const Words fractions = Words(join_bytes(low << 5, high >> 3));
  const auto mantissas = Shorts(masked_xor(fractions, 0x7F7F7F7F, 0xECECECEC));
  // The product moves each byte's sign to bit 0, and its two bits of exponent to bits 1 and 2.
  const Shorts indices = high_products(upper_bytes(low, high) & 0x8C8C, 0x8200);
  constexpr uint64_t kPowers = 0xFE02'FF01'F808'FC04;  // 4, -4, 8, -8, 1, -1, 2, -2
  const auto table = Bytes(VectorOf<uint64_t, kLanes / 2>::Type{} + kPowers);
  return byte_pair_sums(mantissas, Shorts(look_up(table, Bytes(indices))));
}

struct Hashes {
  Shorts low, high;
};

template <Codebook Book>
STOKER_INLINE Hashes hashes_of(Shorts states) {
  constexpr uint32_t kMultiplier = hash_multiplier(Book), kAddend = hash_addend(Book);
  Shorts low = states * uint16_t(kMultiplier);
  Shorts high = high_products(states, uint16_t(kMultiplier)) + states * uint16_t(kMultiplier >> 16);
  if constexpr (kAddend != 0) {
    low += uint16_t(kAddend);
    high += uint16_t(kAddend >> 16) - Shorts(low < uint16_t(kAddend));  // True is -1: the carry.
  }
  return {in_order(low), in_order(high)};
}

template <Codebook Book>
STOKER_INLINE Words trellis_levels(Hashes hashes) {
  const auto [low, high] = hashes;
  if constexpr (Book == Codebook::kMul1) {
    constexpr auto kMiddle = uint16_t(-kMul1Offset / trellis_unit(Book) + 0.5f);
    const Shorts eights = Shorts{} + 0x0808;
    return Words(byte_pair_sums(low, eights) + byte_pair_sums(high, eights) - kMiddle);
  } else {
    return Words(sum_of_float16s(low, high));
  }
}

// A run of one row's rotated activations. A turn is the two inputs that share 32 bits.
struct RotatedRun {
  uint32_t turns[kRunTurns];
  float scale;
};

// Returns the turn, within its step, of the two weights at this place of a pair of strands.
constexpr int turn_at(int place) { return input_at(place) % 4 + input_at(place) / 8 * 4; }

// Rounds a run of activations. `unit` is a factor that the scale takes in.
STOKER_INLINE void round_run(RotatedRun& to, const Vec (&run)[kRunVecs], float unit) {
  Vec sizes[kSideVecs] = {}, peaks = splat(1e-30f);
  UNROLLED_FOR (int vec = 0; vec < kRunVecs; ++vec) {
    sizes[vec % kSideVecs] += Vec(Words(run[vec]) & 0x7FFFFFFF);
  }
  UNROLLED_FOR (Vec size : sizes) {
    peaks = max(peaks, size);
  }
  // One input that is not finite leaves none of the run finite, and so neither is the scale.
  const float peak = max_of(peaks);
  to.scale = peak * (unit / kRotatedSizeLimit);
  const float factor = kRotatedSizeLimit / peak;
  const Ints by_turn = (kLaneIndices & 8) + kLaneIndices % 8 / 2 + kLaneIndices % 2 * 4;
  UNROLLED_FOR (int vec = 0; vec < kRunVecs; ++vec) {
    const Vec value = run[vec] * factor;
    const Vec spread = value * 65537;  // Veltkamp's split, which rounds to bfloat16's 8 bits
    // Adding this number leaves the nearest integer in the low 16 bits.
    const Vec integers = spread - (spread - value) + 0x1.8p23f;
    store_narrowed<uint16_t>(to.turns + vec * kLanes / 2, Ints(permuted(integers, by_turn)));
  }
}

// One run of inputs of `kTrellisPanels` panels, where it is stored.
struct StoredRun {
  const uint8_t* blocks;
  size_t stride;  // bytes from one panel to the next
};

// Reads one word of all the strands of the panels.
STOKER_INLINE Shorts read_strands(const uint8_t* words, size_t stride) {
  return load_pieces(words, words + stride);
}

// Calls take(turn, side, levels) for all the weights of a run.
template <int Bits, Codebook Book, class Take>
STOKER_INLINE void decode_run(StoredRun run, const Take& take) {
  constexpr int kWordBytes = 2 * kStrands, kStepBytes = Bits * kWordBytes;
  _Pragma("GCC unroll 1") for (int step = 0; step < kRunPanels; ++step) {
    const uint8_t* block = run.blocks + step * kStepBytes;
    UNROLLED_FOR (int panel = 0; panel < kTrellisPanels; ++panel) {
      UNROLLED_FOR (int line = 0; line < kStepBytes; line += 64) {
        __builtin_prefetch(block + panel * run.stride + kTrellisPrefetchBytes + line);
      }
    }
    Shorts words[1 + Bits];
    words[0] = rotate_pieces(read_strands(block + (Bits - 1) * kWordBytes, run.stride));
    auto hash = [&](int place) STOKER_INLINE_LAMBDA {
      // A word is read only once a place needs it, which spares AVX2 from spilling registers.
      if (const int word = ceil_div(place * Bits, 16); (place + 1) * Bits > 16 * word) {
        compiler_barrier();
        words[1 + word] = read_strands(block + word * kWordBytes, run.stride);
      }
      return hashes_of<Book>(states_at<Bits>(words, place));
    };
    // The hashes run one place ahead, so that fewer instructions wait for their inputs.
    Hashes next = hash(0);
    UNROLLED_FOR (int place = 0; place < kStrandPlaces; ++place) {
      const Hashes hashes = next;
      if (place + 1 < kStrandPlaces) {
        next = hash(place + 1);
      }
      take(step * kSide / 2 + turn_at(place), side_at(place), trellis_levels<Book>(hashes));
    }
  }
}

// One row's sums for the panels. Each side holds 8 outputs of every panel.
struct SideSums {
  Vec sides[2];

  STOKER_INLINE void add(int side, Dot<16>::Sums run, float scale) {
    sides[side] = fma(to_floats(Dot<16>::total(run)), splat(scale), sides[side]);
  }

  // Writes them in the order of their outputs.
  STOKER_INLINE void write(float* to) const {
    UNROLLED_FOR (int eighth = 0; eighth < 2 * kTrellisPanels; ++eighth) {
      const auto* side = reinterpret_cast<const float*>(&sides[eighth % 2]);
      std::copy_n(side + eighth / 2 * 8, 8, to + eighth * 8);
    }
  }
};

// Adds a run's products with a single row. The levels never leave the registers.
template <int Bits, Codebook Book>
void multiply_stored_run(SideSums& sums, const RotatedRun& operands, StoredRun run) {
  Dot<16>::Sums dots[2] = {};
  decode_run<Bits, Book>(run, [&](int turn, int side, Words levels) STOKER_INLINE_LAMBDA {
    dots[side] = Dot<16>::add(dots[side], levels, Words{} + operands.turns[turn]);
  });
  sums.add(0, dots[0], operands.scale);
  sums.add(1, dots[1], operands.scale);
}

// The levels of a run, which several rows share from the L1 cache.
struct UnpackedRun {
  Words levels[kRunTurns][2];
};

template <int Bits, Codebook Book>
void unpack_run(UnpackedRun& to, StoredRun run) {
  decode_run<Bits, Book>(run, [&](int turn, int side, Words levels) STOKER_INLINE_LAMBDA {
    to.levels[turn][side] = levels;
    compiler_barrier();
  });
}

// Adds a run's products with a tile's rows. The recursion turns `height` into a template argument.
template <int Height = 1>
void multiply_unpacked_run(SideSums* sums, const RotatedRun* operands, int height,
                           const UnpackedRun& run) {
  if constexpr (Height < kTileRows) {
    if (height > Height) {
      return multiply_unpacked_run<Height + 1>(sums, operands, height, run);
    }
  }
  // A short tile has too few sums to hide the multiply's latency, so its turns alternate.
  constexpr int kChains = Height <= kTileRows / 3 ? 2 : 1;
  Dot<16>::Sums dots[kChains][Height][2] = {};
  _Pragma("GCC unroll 2") for (int first = 0; first < kRunTurns; first += kChains) {
    UNROLLED_FOR (int chain = 0; chain < kChains; ++chain) {
      const Words levels[2] = {run.levels[first + chain][0], run.levels[first + chain][1]};
      UNROLLED_FOR (int row = 0; row < Height; ++row) {
        const Words inputs = Words{} + operands[row].turns[first + chain];
        UNROLLED_FOR (int side = 0; side < 2; ++side) {
          dots[chain][row][side] = Dot<16>::add(dots[chain][row][side], levels[side], inputs);
        }
      }
    }
  }
  UNROLLED_FOR (int row = 0; row < Height; ++row) {
    UNROLLED_FOR (int side = 0; side < 2; ++side) {
      const auto dot =
          kChains == 1 ? dots[0][row][side] : dots[0][row][side] + dots[kChains - 1][row][side];
      sums[row].add(side, dot, operands[row].scale);
    }
  }
}

// Returns whether trellis_pairs.h takes the products of a few rows with this codebook.
constexpr bool pairs_levels([[maybe_unused]] Codebook codebook) {
#if defined(__AVX512BF16__) && defined(__AVX2__)  // which an emulated build lacks
  return codebook != Codebook::kMul1;
#else
  return false;
#endif
}

// The two functions that decode one bit width and codebook.
struct TrellisKernels {
  void (*multiply)(SideSums&, const RotatedRun&, StoredRun);
  void (*unpack)(UnpackedRun&, StoredRun);

  template <int Bits, Codebook Book>
  static TrellisKernels of() {
    if constexpr (pairs_levels(Book)) {
      return {nullptr, unpack_run<Bits, Book>};
    } else {
      return {multiply_stored_run<Bits, Book>, unpack_run<Bits, Book>};
    }
  }

  static TrellisKernels of(const Trellis& trellis) {
    return with_trellis_bits(trellis.bits, [&](auto bits) {
      return trellis.codebook == Codebook::kMcg    ? of<bits(), Codebook::kMcg>()
             : trellis.codebook == Codebook::kMul1 ? of<bits(), Codebook::kMul1>()
                                                   : of<bits(), Codebook::k3inst>();
    });
  }
};

}  // namespace STOKER_MODULE
