// Matrices of int4, int8 or FP8 weights with a scale for each group of inputs. matrix.h defines
// panel, span and level.
//
// A panel's levels follow its header. FP8 levels are plain blocks. Integer levels are unsigned, and
// each span of them is [turn][16 outputs][4 bytes], where a turn is one 32-bit load for each
// output. Byte j of turn t is input 8 j + t, or for int4 the inputs 8 j + 2 t and the next. In that
// order, 32 quantised activations pack into bytes without a shuffle.
#pragma once

#include "kernels/layouts/matrix.h"

namespace STOKER_MODULE {

// Returns the zero point of symmetric quantisation.
constexpr int middle_level(int bits) { return 1 << (bits - 1); }

// Returns the offset, among a panel's levels, of byte `at` of an output's row in input order.
template <Dtype Type>
constexpr size_t level_place(int at, int output) {
  if (Type == Dtype::kFloat8) {
    return size_t(at) * kSide + output;
  }
  constexpr int kTurns = Type == Dtype::kInt4 ? 4 : 8;
  constexpr int kBytes = 4 * kTurns;
  return size_t(at / kBytes * kTurns + at % kTurns) * 64 + output * 4 + at % kBytes / kTurns;
}

STOKER_INLINE Words widened(Halves halves) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return Words(_mm256_cvtepu16_epi32(__m128i(halves)));  // GCC 12 would do it in two halves
#else
  return __builtin_convertvector(halves, Words);
#endif
}

// Pointers to the three sections of one quantised panel.
struct ScaledPanel {
  uint8_t *scales, *zeros, *levels;  // `zeros` is null if quantisation is symmetric
  Dtype scale_dtype;

  ScaledPanel(const Matrix& matrix, int index)
      : scales(matrix.panel(index)),
        zeros(matrix.scaling.has_zeros
                  ? scales + matrix.groups() * kSide * element_bytes(matrix.scaling.dtype)
                  : nullptr),
        levels(scales + matrix.header_bytes()),
        scale_dtype(matrix.scaling.dtype) {}

  void advance(size_t bytes) {
    scales += bytes;
    levels += bytes;
    zeros += zeros ? bytes : 0;
  }

  STOKER_INLINE Vec scale(int group, int vec) const {
    int at = group * kSide + vec * kLanes;
    if (scale_dtype == Dtype::kFloat32) {
      return load(scales + 4 * at);
    }
    Halves halves = load<Halves>(scales + 2 * at);
    return scale_dtype == Dtype::kFloat16 ? Float16::decode(halves) : Vec(widened(halves) << 16);
  }

  STOKER_INLINE Vec zero(int group, int vec) const {
    Ints wide;
    UNROLLED_FOR (int lane = 0; lane < kLanes; ++lane) {
      wide[lane] = zeros[group * kSide + vec * kLanes + lane];
    }
    return to_floats(wide);
  }
};

// Dequantises the panel's block at `step` to floats.
template <Dtype Type>
STOKER_INLINE void expand_scaled(float* block, const ScaledPanel& panel, int group_size, int step) {
  constexpr int kBits = Type == Dtype::kInt4 ? 4 : 8;
  constexpr int kPerByte = 8 / kBits;
  UNROLLED_FOR (int half = 0; half < 2; ++half) {
    const int first = step * kSide + 8 * half;
    const int group = unsigned(first) / unsigned(group_size);
    UNROLLED_FOR (int vec = 0; vec < kSideVecs; ++vec) {
      const Vec scale = panel.scale(group, vec);
      float* to = block + 8 * half * kSide + vec * kLanes;
      if constexpr (Type == Dtype::kFloat8) {
        const uint8_t* from = panel.levels + level_place<Type>(first, vec * kLanes);
        UNROLLED_FOR (int at = 0; at < 8; ++at) {
          store(to + at * kSide, Float8::read(from + at * kSide) * (scale * Float8::kGain));
        }
      } else {
        const Vec zero = panel.zeros ? panel.zero(group, vec) : splat(middle_level(kBits));
        const uint8_t* span = panel.levels + size_t(step / 2) * kSpan * kSide / kPerByte;
        UNROLLED_FOR (int at = 0; at < 8; ++at) {
          Words words = load<Words>(span + at / kPerByte * 64 + vec * sizeof(Words));
          Words levels = words >> (first % kSpan + at % kPerByte * kBits) & ((1 << kBits) - 1);
          store(to + at * kSide, (to_floats(Ints(levels)) - zero) * scale);
        }
      }
    }
  }
}

}  // namespace STOKER_MODULE
