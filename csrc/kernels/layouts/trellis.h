// EXL3 weights: trellis-coded blocks between two Hadamard transforms.
//
// A block is a circular buffer of 256 * bits bits. A weight's state is the 16 bits that end at its
// place, and the weight is a hash of that state. Each sixteenth of the buffer (a "strand") is
// `bits` words of 16 bits, and has 16 places. A block is stored as [word][strand], so that the
// strands decode side by side with the same shifts.
//
// Strands 2c and 2c + 1 hold outputs c and c + 8. At any place, their two weights belong to one
// output, and to inputs that are 4 apart. That is the shape which a 16-bit dot product takes.
#pragma once

#include "kernels/layouts/matrix.h"

namespace STOKER_MODULE {

constexpr int kStrands = 16;
constexpr int kStrandPlaces = kBlockSize / kStrands;

// Returns the input of an even strand's weight at this place.
constexpr int input_at(int place) { return place % 2 + place / 8 * 2 + place / 2 % 2 * 8; }
// Returns 0 if the weights at this place belong to outputs 0 to 7, and 1 if to outputs 8 to 15.
constexpr int side_at(int place) { return place / 4 % 2; }

// A state's hash is state * multiplier + addend, in 32 bits.
constexpr uint32_t hash_multiplier(Codebook codebook) {
  return codebook == Codebook::kMcg    ? 0xCBAC1FED
         : codebook == Codebook::kMul1 ? 0x83DCD12D
                                       : 89226354;
}
constexpr uint32_t hash_addend(Codebook codebook) {
  return codebook == Codebook::k3inst ? 64248484 : 0;
}

// The "mul1" codebook's weight is the sum of the hash's bytes, times this step, plus this offset.
constexpr float kMul1Step = 0.00676727294921875f;
constexpr float kMul1Offset = 1024 * kMul1Step - 10.3828125f;

// Stores a checkpoint's block. Its buffer is words of 32 bits, whose upper halves come first.
template <int Bits>
void pack_trellis_block(uint8_t* __restrict to, const uint8_t* __restrict from) {
  UNROLLED_FOR (int word = 0; word < Bits; ++word) {
    UNROLLED_FOR (int strand = 0; strand < kStrands; ++strand) {
      const int source = (strand * Bits + word) ^ 1;
      store(to + 2 * (word * kStrands + strand), load<uint16_t>(from + 2 * source));
    }
  }
}

// Returns each strand's state at one place. `words` are the last word of the strand before it, and
// then its own.
template <int Bits, class Strands>
STOKER_INLINE Strands states_at(const Strands (&words)[1 + Bits], int place) {
  const int end = (place + 1) * Bits;
  const int word = ceil_div(end, 16);
  const int shift = 16 * word - end;
  return shift ? words[word] >> shift | words[word - 1] << (16 - shift) : words[word];
}

// Returns the result of `choose`, which is called with the bit width as a type.
template <int Bits = 1, class Choose>
auto with_trellis_bits(int bits, const Choose& choose) {
  if constexpr (Bits < 8) {
    if (bits > Bits) {
      return with_trellis_bits<Bits + 1>(bits, choose);
    }
  }
  return choose(std::integral_constant<int, Bits>{});
}

// The rest of this file expands blocks to floats, exactly. matmul/trellis.h is the faster way.
constexpr int kTrellisLanes = std::min(kLanes, 8);
using TrellisShorts = uint16_t __attribute__((vector_size(4 * kTrellisLanes)));
using TrellisWords = uint32_t __attribute__((vector_size(4 * kTrellisLanes)));
using TrellisInts = int32_t __attribute__((vector_size(4 * kTrellisLanes)));
using TrellisVec = float __attribute__((vector_size(4 * kTrellisLanes)));

// Returns, as fp32, the float16 in the upper half of (bits & 0x8FFF0000) ^ 0x3B600000. The mask
// clears the top of the exponent, so the same xor can also rebias it.
STOKER_INLINE TrellisVec masked_half(TrellisWords bits) {
  return TrellisVec((TrellisWords(TrellisInts(bits) >> 3) & 0x81FFE000) ^ 0x3F6C0000);
}

// Turns a hash into a weight. The "mul1" codebook sums the hash's bytes, and the other two sum its
// halves as float16.
template <bool SumsBytes>
STOKER_INLINE TrellisVec code_value(TrellisWords hash) {
  TrellisVec value;
  if constexpr (SumsBytes) {
    TrellisWords pairs = (hash & 0x00FF00FF) + (hash >> 8 & 0x00FF00FF);
    TrellisInts sum = TrellisInts((pairs + (pairs << 16)) >> 16);
    value = __builtin_convertvector(sum, TrellisVec) * kMul1Step + kMul1Offset;
  } else {
    value = masked_half(hash) + masked_half(hash << 16);
  }
  TrellisVec spread = value * 8193;  // Veltkamp's split, which rounds to float16's 11 bits
  return spread - (spread - value);
}

template <int Bits, bool SumsBytes>
void expand_trellis(float* __restrict block, const uint32_t* __restrict pairs, uint32_t multiplier,
                    uint32_t addend) {
  // Each 32 bits of `pairs` hold a word of two strands.
  const uint32_t* last = pairs + 8 * (Bits - 1);
  uint32_t earlier[8];
  UNROLLED_FOR (int lane = 0; lane < 8; ++lane) {
    earlier[lane] = last[(lane + 7) % 8];
  }
  for (int lane = 0; lane < 8; lane += kTrellisLanes) {
    TrellisShorts words[1 + Bits];
    words[0] = TrellisShorts(load<TrellisWords>(earlier + lane) >> 16 |
                             load<TrellisWords>(last + lane) << 16);
    UNROLLED_FOR (int word = 0; word < Bits; ++word) {
      words[1 + word] = load<TrellisShorts>(pairs + 8 * word + lane);
    }
    UNROLLED_FOR (int place = 0; place < kStrandPlaces; ++place) {
      const auto states = TrellisWords(states_at<Bits>(words, place));
      float* to = block + input_at(place) * kSide + 8 * side_at(place) + lane;
      store(to, code_value<SumsBytes>((states & 0xFFFF) * multiplier + addend));
      store(to + 4 * kSide, code_value<SumsBytes>((states >> 16) * multiplier + addend));
    }
  }
}

// Expands one block of a matrix to floats.
class TrellisExpander {
 public:
  explicit TrellisExpander(const Trellis& trellis)
      : expand_(with_trellis_bits(trellis.bits,
                                  [&](auto bits) -> Expand {
                                    return trellis.codebook == Codebook::kMul1
                                               ? expand_trellis<bits(), true>
                                               : expand_trellis<bits(), false>;
                                  })),
        multiplier_(hash_multiplier(trellis.codebook)),
        addend_(hash_addend(trellis.codebook)) {}

  void operator()(float* block, const uint8_t* stored) const {
    expand_(block, reinterpret_cast<const uint32_t*>(stored), multiplier_, addend_);
  }

 private:
  using Expand = void (*)(float*, const uint32_t*, uint32_t, uint32_t);

  Expand expand_;
  uint32_t multiplier_, addend_;
};

}  // namespace STOKER_MODULE
