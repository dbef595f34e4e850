// EXL3 weights: trellis-coded blocks between two Hadamard transforms.
//
// A block is a circular buffer of 256 * bits bits, and each weight is a hash of the 16 bits that
// end at its place. Eighth c of the buffer holds outputs c and c + 8. So a block is stored as
// [word][eighth], and eight lanes decode side by side with the same shifts.
#pragma once

#include "kernels/layouts/matrix.h"

namespace STOKER_MODULE {

constexpr int kTrellisLanes = std::min(kLanes, 8);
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
    constexpr float kStep = 0.00676727294921875f;
    constexpr float kFirst = 1024 * kStep - 10.3828125f;
    value = __builtin_convertvector(sum, TrellisVec) * kStep + kFirst;
  } else {
    value = masked_half(hash) + masked_half(hash << 16);
  }
  TrellisVec spread = value * 8193;  // Veltkamp's split, which rounds to float16's 11 bits
  return spread - (spread - value);
}

template <int Bits, bool SumsBytes>
void expand_trellis(float* __restrict block, const uint32_t* __restrict words, uint32_t multiplier,
                    uint32_t addend) {
  // An eighth's first weights reach back into the eighth before it.
  const uint32_t* last = words + 8 * (Bits - 1);
  uint32_t earlier[8];
  UNROLLED_FOR (int lane = 0; lane < 8; ++lane) {
    earlier[lane] = last[(lane + 7) % 8];
  }
  for (int lane = 0; lane < 8; lane += kTrellisLanes) {
    UNROLLED_FOR (int place = 0; place < 32; ++place) {
      const int end = (place + 1) * Bits;
      const int word = (end - 1) / 32;
      const int shift = 32 * (word + 1) - end;
      auto state = load<TrellisWords>(words + 8 * word + lane) >> shift;
      if (shift > 16) {
        state |= load<TrellisWords>((word ? words + 8 * (word - 1) : earlier) + lane)
                 << (32 - shift);
      }
      if (shift != 16) {
        state &= 0xFFFF;
      }
      const int input = 2 * (place / 8) + place % 2 + 8 * (place / 2 % 2);
      store(block + input * kSide + lane + 8 * (place / 4 % 2),
            code_value<SumsBytes>(state * multiplier + addend));
    }
  }
}

// Expands one block of a matrix to floats.
class TrellisDecoder {
 public:
  explicit TrellisDecoder(const Trellis& trellis)
      : expand_(choose(trellis)),
        multiplier_(trellis.codebook == Codebook::kMcg    ? 0xCBAC1FED
                    : trellis.codebook == Codebook::kMul1 ? 0x83DCD12D
                                                          : 89226354),
        addend_(trellis.codebook == Codebook::k3inst ? 64248484 : 0) {}

  void operator()(float* block, const uint8_t* stored) const {
    expand_(block, reinterpret_cast<const uint32_t*>(stored), multiplier_, addend_);
  }

 private:
  using Expand = void (*)(float*, const uint32_t*, uint32_t, uint32_t);

  template <int Bits = 1>
  static Expand choose(const Trellis& trellis) {
    if constexpr (Bits < 8) {
      if (trellis.bits > Bits) {
        return choose<Bits + 1>(trellis);
      }
    }
    return trellis.codebook == Codebook::kMul1 ? expand_trellis<Bits, true>
                                               : expand_trellis<Bits, false>;
  }

  Expand expand_;
  uint32_t multiplier_, addend_;
};

// Applies the orthonormal Hadamard transform to 128 values, in place.
inline void hadamard(float* run) {
  constexpr int kVecs = kHadamardSize / kLanes;
  Vec values[kVecs];
  UNROLLED_FOR (int vec = 0; vec < kVecs; ++vec) {
    Vec value = load(run + vec * kLanes) * 0.0883883476f;
    UNROLLED_FOR (int apart = 1; apart < kLanes; apart *= 2) {
      Vec partner = {}, sign = {};
      UNROLLED_FOR (int lane = 0; lane < kLanes; ++lane) {
        partner[lane] = value[lane ^ apart];
        sign[lane] = lane & apart ? -1 : 1;
      }
      value = fma(value, sign, partner);
    }
    values[vec] = value;
  }
  UNROLLED_FOR (int apart = 1; apart < kVecs; apart *= 2) {
    UNROLLED_FOR (int vec = 0; vec < kVecs; ++vec) {
      if (!(vec & apart)) {
        Vec a = values[vec];
        Vec b = values[vec + apart];
        values[vec] = a + b;
        values[vec + apart] = a - b;
      }
    }
  }
  std::memcpy(run, values, sizeof values);
}

}  // namespace STOKER_MODULE
