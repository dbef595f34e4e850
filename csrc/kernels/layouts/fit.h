// Searches for the scale and the minimum that round one span of weights best (--quantization
// int4). Each lane is another output. `fit_with_minimums` in stoker/ops/rounding.py is the
// reference. Nothing here is fused, and every sum has a fixed order, so each instruction set and
// each backend finds the same levels.
#pragma once

#include "kernels/layouts/matrix.h"

namespace STOKER_MODULE {

// Scales and minimums are whole numbers up to this, which a row's two super-scales multiply.
constexpr float kLargestFactor = 127;

// How far a span's least or greatest weight is tried beyond the last level, in levels.
constexpr float kOverhangs[] = {-0.375f, 0.125f, 0.625f};

STOKER_INLINE Vec inverse_or_zero(Vec scale) {
  return Vec(Words(scale) & 0x7FFFFFFF) < 1e-37f ? Vec{} : 1 / scale;
}

// Returns the nearest whole number from `least` to `most`. NaN gives `least`.
STOKER_INLINE Vec nearest(Vec value, float least, float most) {
  return rounded(min(max(value, splat(least)), splat(most)));
}

// Sums term(input) over a span as a fixed tree, in the order that the reference uses.
template <int Stride = 1, class Term>
STOKER_INLINE auto sum_of_span(const Term& term, int first = 0) {
  if constexpr (Stride == kSpan) {
    return term(first);
  } else {
    const auto lower = sum_of_span<2 * Stride>(term, first);
    return lower + sum_of_span<2 * Stride>(term, first + Stride);
  }
}

// A weight is level * scale + minimum.
struct Grid {
  Vec scale, minimum;
};

class SpanFitter {
 public:
  // `weights` is [32 inputs][16 outputs], and `inverse_unit` turns them into multiples of the
  // super-minimum. An input's `importance` weighs its squared error.
  SpanFitter(const float* weights, Vec inverse_unit, const float* importance, int bits)
      : importance_(importance), top_(float((1 << bits) - 1)) {
    for (int input = 0; input < kSpan; ++input) {
      values_[input] = load(weights + input * kSide) * inverse_unit;
    }
    total_ = sum_of_span([&](int input) { return importance_[input]; });
    mean_ = sum_of_span([&](int input) { return values_[input] * importance_[input]; }) / total_;
  }

  // Returns the best grid whose minimum is a whole number, and whose scale is a multiple of `step`.
  Grid best_grid(float step) const {
    const Line line = best_line();
    Grid best = {splat(step), Vec{}};
    Vec least_error = splat(INFINITY);
#pragma GCC unroll 1
    for (int corner = 0; corner < 4; ++corner) {
      Grid grid;
      grid.scale = nearest(line.slope / step + (corner / 2 - 0.5f), 1, kLargestFactor) * step;
      grid.minimum = nearest(mean_ - line.mean_level * grid.scale + (corner % 2 - 0.5f),
                             -kLargestFactor, kLargestFactor);
      const Vec inverse_scale = 1 / grid.scale;
      const Vec error = sum_of_span([&](int input) STOKER_INLINE_LAMBDA {
        const Vec above = values_[input] - grid.minimum;
        const Vec miss = nearest(above * inverse_scale, 0, top_) * grid.scale - above;
        return miss * miss * importance_[input];
      });
      const auto is_better = error < least_error;
      best = {is_better ? grid.scale : best.scale, is_better ? grid.minimum : best.minimum};
      least_error = is_better ? error : least_error;
    }
    return best;
  }

  // Stores the nearest levels at levels[input * 16].
  void store_levels(uint32_t* levels, const Grid& grid) const {
    const Vec inverse_scale = 1 / grid.scale;
    for (int input = 0; input < kSpan; ++input) {
      const Vec level = nearest((values_[input] - grid.minimum) * inverse_scale, 0, top_);
      store(levels + input * kSide, __builtin_convertvector(level, Ints));
    }
  }

 private:
  // The least-squares line from levels to values. It passes through the means of both.
  struct Line {
    Vec slope, mean_level;
  };

  // Sums over a span, in which each term is weighed by its importance.
  struct Moments {
    Vec levels, squares, products;
    STOKER_INLINE Moments operator+(const Moments& other) const {
      return {levels + other.levels, squares + other.squares, products + other.products};
    }
  };

  // Tries each pair of overhangs, and fits a line to the levels that it gives.
  Line best_line() const {
    Vec low = values_[0];
    Vec high = values_[0];
    for (const Vec value : values_) {
      low = min(value, low);
      high = max(value, high);
    }
    const Vec inverse_range = inverse_or_zero(high - low);
    Vec places[kSpan];  // from 0 for the least value to 1 for the greatest
    Vec deviations[kSpan];
    for (int input = 0; input < kSpan; ++input) {
      places[input] = (values_[input] - low) * inverse_range;
      deviations[input] = (values_[input] - mean_) * importance_[input];
    }

    Line best = {};
    Vec most_explained = {};
#pragma GCC unroll 1
    for (int pair = 0; pair < 9; ++pair) {
      const float below = kOverhangs[pair / 3];
      const float range = top_ + below + kOverhangs[pair % 3];
      const Moments sums = sum_of_span([&](int input) STOKER_INLINE_LAMBDA {
        const Vec level = nearest(places[input] * range - below, 0, top_);
        const Vec weighed = level * importance_[input];
        return Moments{weighed, weighed * level, deviations[input] * level};
      });
      const Vec mean_level = sums.levels / total_;
      // The variance is 0, and so are the products, if all the levels are the same.
      const Vec slope = sums.products / max(sums.squares - sums.levels * mean_level, splat(0.5f));
      const Vec explained = slope * sums.products;
      const auto is_better = explained > most_explained;
      best = {is_better ? slope : best.slope, is_better ? mean_level : best.mean_level};
      most_explained = is_better ? explained : most_explained;
    }
    return best;
  }

  Vec values_[kSpan];
  const float* importance_;
  float top_;  // the highest level
  float total_;
  Vec mean_;
};

}  // namespace STOKER_MODULE
