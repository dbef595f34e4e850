// Quantises float weights while they load (--quantization), in groups of one span. The references
// are in stoker/ops/rounding.py.
#pragma once

#include "kernels/layouts/fit.h"
#include "kernels/layouts/pack.h"

namespace STOKER_MODULE {

// Holds the fields of `Floats` in stoker/ops/rows.py. Either of the last two may be null.
struct FloatRows {
  const void* data;
  Dtype dtype;
  const float* importance;  // [inputs]
  const float* peaks;       // [rows]
};

STOKER_INLINE Vec as_bfloat16(Vec value) {
  Words bits = Words(value);
  return Vec((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000);
}

// Returns each lane's largest magnitude among `count` inputs of [input][16 outputs]. Comparing the
// bits as integers lets a NaN win.
STOKER_INLINE Vec peak_of(const float* weights, int count) {
  Ints peak = {};
  for (int input = 0; input < count; ++input) {
    const Ints size = load<Ints>(weights + input * kSide) & 0x7FFFFFFF;
    peak = size > peak ? size : peak;
  }
  return Vec(peak);
}

// Returns NaN if `value` is not finite, and otherwise 0. Adding that to a scale keeps a broken
// weight from being rounded to a sound one.
STOKER_INLINE Vec nan_if_not_finite(Vec value) { return value * 0; }

// Stores the rows that a call of `for_panels` covers, in a panel that other rows may share.
struct PanelWriter {
  const Matrix& matrix;
  const PanelRows& at;
  uint8_t* panel = matrix.panel(at.panel);
  Header header = matrix.header();

  void write_levels(int span, const SpanLevels& levels) const {
    with_level_format(matrix.dtype, [&]<class Format>(Format) {
      Format::pack(panel + header.bytes + span * Format::kBytes, levels, at.first_lane,
                   at.end_lane);
    });
  }

  // `section` is an offset in the header, and `numbers` has one for each output.
  STOKER_INLINE void write_numbers(int section, ScaleDtype dtype, int group,
                                   const float* numbers) const {
    for (int lane = at.first_lane; lane < at.end_lane; ++lane) {
      write_number(panel + section, dtype, group, lane, numbers[lane]);
    }
  }
};

// Rounds `weights`, which are [input][16 outputs], to (level - the middle level) * scale.
inline void round_symmetrically(const PanelWriter& out, const float* weights) {
  const float middle = float(middle_level(level_bits(out.matrix.dtype)));
  for (int span = 0; span < out.matrix.groups(); ++span, weights += kSpan * kSide) {
    alignas(64) SpanLevels levels;
    float scales[kSide];
    for (int lane = 0; lane < kSide; lane += kLanes) {
      Vec low = {};
      Vec high = {};
      for (int input = 0; input < kSpan; ++input) {
        low = min(load(weights + input * kSide + lane), low);
        high = max(load(weights + input * kSide + lane), high);
      }
      // The value of largest magnitude maps to the negative side, which has one more level.
      const Vec scale = as_bfloat16((high > -low ? high : low) / (0.5f - middle));
      const Vec inverse = inverse_or_zero(scale);
      for (int input = 0; input < kSpan; ++input) {
        const Vec value = load(weights + input * kSide + lane) * inverse;
        const Vec level = nearest(value, -middle, middle - 1) + middle;
        store(levels[input] + lane, __builtin_convertvector(level, Ints));
      }
      store(scales + lane, scale + nan_if_not_finite(peak_of(weights + lane, kSpan)));
    }
    out.write_levels(span, levels);
    out.write_numbers(0, ScaleDtype::kBfloat16, span, scales);
  }
}

// A row's largest weight is this many super-minimums. That lets the largest scale's levels reach
// from that weight to its negative.
constexpr float kUnitsInPeak = 118;

// Rounds `weights` to level * scale + minimum, under a row's one super-scale and super-minimum.
inline void round_with_minimums(const PanelWriter& out, const float* weights,
                                const FloatRows& source) {
  const Matrix& matrix = out.matrix;
  const int bits = level_bits(matrix.dtype);
  const float step = 1.f / float(middle_level(bits));  // the super-scale, in super-minimums
  float peaks[kSide] = {};
  for (int lane = out.at.first_lane; source.peaks && lane < out.at.end_lane; ++lane) {
    peaks[lane] = source.peaks[out.at.row + lane];
  }
  float super_scales[kSide], super_minimums[kSide], inverse_units[kSide];
  for (int lane = 0; lane < kSide; lane += kLanes) {
    const Vec peak = source.peaks ? load(peaks + lane) : peak_of(weights + lane, matrix.inputs);
    const Vec unit = as_bfloat16(peak * (1 / kUnitsInPeak)) + nan_if_not_finite(peak);
    store(super_minimums + lane, unit);
    store(super_scales + lane, as_bfloat16(unit * step) + nan_if_not_finite(peak));
    store(inverse_units + lane, inverse_or_zero(unit));
  }
  out.write_numbers(out.header.super_scales, ScaleDtype::kBfloat16, 0, super_scales);
  out.write_numbers(out.header.super_minimums, ScaleDtype::kBfloat16, 0, super_minimums);

  for (int span = 0; span < matrix.groups(); ++span, weights += kSpan * kSide) {
    float importance[kSpan] = {};  // Padding has none.
    for (int input = span * kSpan; input < std::min(matrix.inputs, (span + 1) * kSpan); ++input) {
      importance[input % kSpan] = source.importance ? source.importance[input] : 1;
    }
    alignas(64) SpanLevels levels;
    float scales[kSide], minimums[kSide];
    for (int lane = 0; lane < kSide; lane += kLanes) {
      const SpanFitter fitter(weights + lane, load(inverse_units + lane), importance, bits);
      const Grid grid = fitter.best_grid(step);
      fitter.store_levels(levels[0] + lane, grid);
      store(scales + lane, grid.scale / step);
      store(minimums + lane, grid.minimum);
    }
    out.write_levels(span, levels);
    out.write_numbers(0, ScaleDtype::kInt8, span, scales);
    out.write_numbers(out.header.minimums, ScaleDtype::kInt8, span, minimums);
  }
}

// Whether the matrix has one of the two forms of layout that floats can be rounded to.
inline bool can_round_to(const Matrix& matrix) {
  const Scaling& scaling = matrix.scaling;
  const Dtype dtype = matrix.dtype;
  const bool is_narrow = dtype == Dtype::kInt4 || dtype == Dtype::kInt5 || dtype == Dtype::kInt6;
  if (scaling.group != kSpan || scaling.has_zeros || !(is_narrow || dtype == Dtype::kInt8)) {
    return false;
  }
  if (!scaling.has_minimums) {
    return scaling.dtype == ScaleDtype::kBfloat16 && !scaling.super_group;
  }
  return is_narrow && scaling.dtype == ScaleDtype::kInt8 && scaling.super_group >= matrix.inputs &&
         scaling.super_dtype == ScaleDtype::kBfloat16;
}

inline void quantise(Pool& pool, const Matrix& matrix, int first_row, int rows,
                     const FloatRows& source) {
  const size_t size = size_t(matrix.padded_inputs()) * kSide;
  for_panels(pool, matrix, first_row, rows, [&](const PanelRows& at) {
    thread_local Scratch scratch;
    float* weights = scratch.reserve<float>(size);
    std::fill_n(weights, size, 0.f);
    pack_panel<Float32>(weights, at, source.data, source.dtype, matrix.inputs);
    const PanelWriter out{matrix, at};
    if (matrix.scaling.has_minimums) {
      round_with_minimums(out, weights, source);
    } else {
      round_symmetrically(out, weights);
    }
  });
}

}  // namespace STOKER_MODULE
