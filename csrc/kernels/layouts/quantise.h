// Quantises float weights to int8 or int4 while they load (--quantization). The quantisation is
// symmetric, with a bfloat16 scale for each 32 inputs. `fit_levels` in stoker/ops/torch.py is its
// reference.
#pragma once

#include "kernels/layouts/pack.h"

namespace STOKER_MODULE {

STOKER_INLINE Vec as_bfloat16(Vec value) {
  Words bits = Words(value);
  return Vec((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000);
}

STOKER_INLINE Vec inverse_or_zero(Vec scale) {
  return Vec(Words(scale) & 0x7FFFFFFF) < 1e-37f ? Vec{} : 1 / scale;
}

// Returns the nearest level, as a signed distance from the middle level.
template <int Bits>
STOKER_INLINE Vec nearest_level(Vec value) {
  constexpr float kMiddle = middle_level(Bits);
  return rounded(min(max(value, splat(-kMiddle)), splat(kMiddle - 1)));
}

// Returns one scale for each lane's output. `values` is [32 inputs][16 outputs].
template <int Bits>
STOKER_INLINE Vec choose_scale(const float* values) {
  Vec low = {};
  Vec high = {};
  for (int at = 0; at < kSpan * kSide; at += kSide) {
    low = min(load(values + at), low);
    high = max(load(values + at), high);
  }
  // The value of largest magnitude maps to the negative side, which has one more level.
  const Vec extreme = high > -low ? high : low;
  if (Bits == 8) {
    return as_bfloat16(extreme / -127.5f);
  }

  // With 16 levels it pays to try several roundings, and to fit each one's scale by least squares.
  Vec best = {};
  Vec best_fit = {};
  for (float extreme_level : {8.f, 7.f, 7.5f, 8.5f, 9.f}) {
    const Vec inverse = inverse_or_zero(extreme / -extreme_level);
    Vec products = {};
    Vec squares = splat(1e-20f);
    for (int at = 0; at < kSpan * kSide; at += kSide) {
      Vec value = load(values + at);
      Vec level = nearest_level<Bits>(value * inverse);
      products = fma(value, level, products);
      squares = fma(level, level, squares);
    }
    const Vec scale = products / squares;
    const Vec fit = scale * products;
    best = fit > best_fit ? scale : best;
    best_fit = max(fit, best_fit);
  }
  return as_bfloat16(best);
}

template <int Bits>
void quantise(Pool& pool, const Matrix& matrix, int first_row, int rows, const void* source,
              Dtype dtype) {
  using Format = LevelFormat<Bits == 4 ? Dtype::kInt4 : Dtype::kInt8>;
  const size_t size = size_t(matrix.padded_inputs()) * kSide;
  for_panels(pool, matrix, first_row, rows, [&](const PanelRows& at) {
    thread_local Scratch scratch;
    float* values = scratch.reserve<float>(size);
    std::fill_n(values, size, 0.f);
    pack_panel<Float32>(values, at, source, dtype, matrix.inputs);
    uint8_t* panel = matrix.panel(at.panel);
    uint8_t* to = panel + matrix.header().bytes;
    for (int span = 0; span < matrix.groups(); ++span, values += kSpan * kSide) {
      alignas(64) SpanLevels levels;
      float scales[kSide];
      for (int lane = 0; lane < kSide; lane += kLanes) {
        const Vec scale = choose_scale<Bits>(values + lane);
        const Vec inverse = inverse_or_zero(scale);
        // This is added to the scale, so that a weight that is not finite never becomes finite.
        Vec nan_if_not_finite = {};
        UNROLLED_FOR (int input = 0; input < kSpan; ++input) {
          Vec value = load(values + input * kSide + lane);
          Vec level = nearest_level<Bits>(value * inverse) + float(middle_level(Bits));
          store(levels[input] + lane, __builtin_convertvector(level, Ints));
          nan_if_not_finite = fma(value, Vec{}, nan_if_not_finite);
        }
        store(scales + lane, scale + nan_if_not_finite);
      }
      Format::pack(to + span * Format::kBytes, levels, at.first_lane, at.end_lane);
      for (int lane = at.first_lane; lane < at.end_lane; ++lane) {
        write_number(panel, ScaleDtype::kBfloat16, span, lane, scales[lane]);
      }
    }
  });
}

}  // namespace STOKER_MODULE
