// Matrices of int4, int8 or FP8 levels with a scale for each group of inputs.
//
// After a panel's header come its levels. FP8 levels are plain blocks. Integer levels are unsigned,
// in spans of 32 inputs, [turn][16 outputs][4 bytes]. Byte j of turn t is input 8 j + t, or for
// int4 the inputs 8 j + 2 t and the next. In that order, 32 rounded activations pack into bytes
// without a shuffle.
#pragma once

#include "kernels/matrix.h"
#include "kernels/tile.h"
#include "simd/dot.h"

namespace STOKER_MODULE {

constexpr int middle_level(int bits) { return 1 << (bits - 1); }

// Where a row's byte `at`, counted in input order, lies among a panel's levels.
template <Dtype Type>
constexpr size_t level_place(int at, int output) {
  if (Type == Dtype::kFloat8) return size_t(at) * kSide + output;
  constexpr int kTurns = Type == Dtype::kInt4 ? 4 : 8, kBytes = 4 * kTurns;
  return size_t(at / kBytes * kTurns + at % kTurns) * 64 + output * 4 + at % kBytes / kTurns;
}

STOKER_INLINE Words widened(Halves halves) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return Words(_mm256_cvtepu16_epi32(__m128i(halves)));  // GCC 12 would do it in two halves
#else
  return __builtin_convertvector(halves, Words);
#endif
}

struct ScaledPanel {
  uint8_t *scales, *zeros, *levels;  // `zeros` is null if the zero is the middle level
  Dtype scale_dtype;

  ScaledPanel(const Matrix& matrix, int index)
      : scales(matrix.panel(index)),
        zeros(matrix.scaling.has_zeros
                  ? scales + matrix.groups() * kSide * element_bytes(matrix.scaling.dtype)
                  : nullptr),
        levels(scales + matrix.header_bytes()),
        scale_dtype(matrix.scaling.dtype) {}

  void advance(size_t bytes) { scales += bytes, levels += bytes, zeros += zeros ? bytes : 0; }

  STOKER_INLINE Vec scale(int group, int vec) const {
    int at = group * kSide + vec * kLanes;
    if (scale_dtype == Dtype::kFloat32) return load(scales + 4 * at);
    Halves halves = load<Halves>(scales + 2 * at);
    return scale_dtype == Dtype::kFloat16 ? Float16::decode(halves) : Vec(widened(halves) << 16);
  }

  STOKER_INLINE Vec zero(int group, int vec) const {
    Ints wide;
    UNROLLED_FOR (int lane = 0; lane < kLanes; ++lane)
      wide[lane] = zeros[group * kSide + vec * kLanes + lane];
    return to_floats(wide);
  }
};

// One step of the panel as a block of floats.
template <Dtype Type>
STOKER_INLINE void expand_scaled(float* block, const ScaledPanel& panel, int group_size, int step) {
  constexpr int kBits = Type == Dtype::kInt4 ? 4 : 8, kPerByte = 8 / kBits;
  UNROLLED_FOR (int half = 0; half < 2; ++half) {
    const int first = step * kSide + 8 * half, group = unsigned(first) / unsigned(group_size);
    UNROLLED_FOR (int vec = 0; vec < kSideVecs; ++vec) {
      const Vec scale = panel.scale(group, vec);
      float* to = block + 8 * half * kSide + vec * kLanes;
      if constexpr (Type == Dtype::kFloat8) {
        const uint8_t* from = panel.levels + level_place<Type>(first, vec * kLanes);
        UNROLLED_FOR (int at = 0; at < 8; ++at)
          store(to + at * kSide, Float8::read(from + at * kSide) * (scale * Float8::kGain));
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

// 32 activations of one token, rounded to int8.
struct Span {
  uint32_t turns[8];
  float scale;
  float sum;  // of the rounded activations times `scale` and the middle level, negated
};

// Writes `width` floats as one row of a tile's operands, which are laid out [span][height].
template <int Bits>
STOKER_INLINE void put_spans(Span* tile, int height, int row, const float* from, int width) {
  constexpr int kVecs = kSpan / kLanes;
  for (int first = 0; first < width; first += kSpan, tile += height) {
    Vec values[kVecs], largest = splat(1e-30f), sums = {};
    UNROLLED_FOR (int vec = 0; vec < kVecs; ++vec) {
      values[vec] = load_first(from + first + vec * kLanes, width - first - vec * kLanes);
      largest = max(Vec(Words(values[vec]) & 0x7FFFFFFF), largest);
    }
    const float top = max_of(largest), inverse = 127 / top;
    uint32_t levels[kSpan];
    UNROLLED_FOR (int vec = 0; vec < kVecs; ++vec) {
      Vec shifted = values[vec] * inverse + 0x1.8p23f;  // leaves the integer in the low bits
      sums += shifted - 0x1.8p23f;
      store(levels + vec * kLanes, Words(shifted) & 255);
    }
    using Eight = uint32_t __attribute__((vector_size(32)));
    Eight bytes[4];
    std::memcpy(bytes, levels, sizeof bytes);
    bytes[0] |= bytes[1] << 8 | bytes[2] << 16 | bytes[3] << 24;
    std::memcpy(tile[row].turns, bytes, sizeof(Eight));
    const float sum = sum_of(sums);
    tile[row].scale = top * (1.f / 127) + sum * 0;  // a NaN must not be lost in the rounding
    tile[row].sum = sum * tile[row].scale * -middle_level(Bits);
  }
}

// With more rows the sums of a span would not stay in registers.
constexpr int kIntegerRows = kRegisters == 16 ? 4 : kTileRows;

// out[height][16] = operands[span][height] times one panel. The integer sums are exact, and each
// output adds its spans in order, so a token's bits do not depend on the tile's height.
// `ahead` is prefetched as far as `advance` bytes for each span.
template <int Bits, int Height = 1>
void multiply_integers(float* out, const Span* operands, int height, int spans, int spans_per_group,
                       const ScaledPanel& shared, const uint8_t* ahead, int advance) {
  if constexpr (Height < kIntegerRows)
    if (height > Height)
      return multiply_integers<Bits, Height + 1>(out, operands, height, spans, spans_per_group,
                                                 shared, ahead, advance);
  using Products = Dot<Bits>;
  const ScaledPanel panel = shared;  // a copy that can live in registers
  const uint8_t* levels = panel.levels;
  Vec totals[Height][kSideVecs] = {};
  for (int span = 0, group = 0, left = spans_per_group; span < spans; ++span) {
    for (int at = 0; at < advance; at += 64) __builtin_prefetch(ahead + at, 0, 2);
    ahead += advance;
    typename Products::Sums sums[Height][kSideVecs] = {};
    UNROLLED_FOR (int turn = 0; turn < 8; ++turn) {
      Words weights[kSideVecs];
      UNROLLED_FOR (int vec = 0; vec < kSideVecs; ++vec) {
        weights[vec] = load<Words>(levels + turn * Bits / 8 * 64 + vec * sizeof(Words));
        if (Bits == 4) weights[vec] = weights[vec] >> turn % 2 * 4 & 0x0F0F0F0F;
      }
      UNROLLED_FOR (int row = 0; row < Height; ++row)
        UNROLLED_FOR (int vec = 0; vec < kSideVecs; ++vec) {
          sums[row][vec] = Products::add_products(sums[row][vec], weights[vec],
                                                  Words{} + operands[row].turns[turn]);
          keep_in_register(sums[row][vec]);
        }
    }
    UNROLLED_FOR (int vec = 0; vec < kSideVecs; ++vec) {
      const Vec scale = panel.scale(group, vec);
      UNROLLED_FOR (int row = 0; row < Height; ++row) {
        Vec sum = to_floats(Products::total(sums[row][vec])), unit = splat(operands[row].scale);
        sum = Products::kSignedLevels ? sum * unit : fma(sum, unit, splat(operands[row].sum));
        totals[row][vec] = fma(sum, scale, totals[row][vec]);
      }
      if (!panel.zeros) continue;
      const Vec excess = (panel.zero(group, vec) * (1.f / middle_level(Bits)) - 1) * scale;
      UNROLLED_FOR (int row = 0; row < Height; ++row)
        totals[row][vec] = fma(splat(operands[row].sum), excess, totals[row][vec]);
    }
    levels += kSpan * kSide * Bits / 8, operands += Height;
    if (!--left) ++group, left = spans_per_group;
  }
  store_sums(out, totals);
}

}  // namespace STOKER_MODULE
