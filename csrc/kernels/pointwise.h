// Norms, activations, RoPE and copies: the kernels that treat each row (token) on its own.
#pragma once

#include "kernels/rows.h"

namespace STOKER_MODULE {

// Applies RMSNorm to `width` values.
inline void normalise_row(float* out, const float* x, const float* weight, int width, float eps) {
  Vec squares = {};
  for (int at = 0; at < width; at += kLanes) {
    Vec value = load_first(x + at, width - at);
    squares = fma(value, value, squares);
  }
  float scale = 1 / std::sqrt(sum_of(squares) / width + eps);
  for (int at = 0; at < width; at += kLanes) {
    int left = width - at;
    store_first(out + at, load_first(x + at, left) * scale * load_first(weight + at, left), left);
  }
}

// Normalises each run of `width` values: a whole row, or each head of it. `out` may be `x`.
inline void rms_norm(Pool& pool, int rows, Rows<float> out, Rows<const float> x,
                     const float* weight, int width, float eps) {
  for_rows(pool, rows, x.width, [&](int row) {
    for (int at = 0; at < x.width; at += width) {
      normalise_row(out[row] + at, x[row] + at, weight, width, eps);
    }
  });
}

inline void layer_norm(Pool& pool, int rows, Rows<float> out, Rows<const float> x,
                       const float* weight, const float* bias, float eps) {
  for_rows(pool, rows, x.width, [&](int row) {
    const float* from = x[row];
    float* to = out[row];
    const int width = x.width;
    Vec sums = {};
    for (int at = 0; at < width; at += kLanes) {
      sums += load_first(from + at, width - at);
    }
    const float mean = sum_of(sums) / width;
    Vec squares = {};
    for (int at = 0; at < width; at += kLanes) {
      const Vec centred = load_first(from + at, width - at, mean) - mean;
      squares = fma(centred, centred, squares);
    }
    const float scale = 1 / std::sqrt(sum_of(squares) / width + eps);
    for (int at = 0; at < width; at += kLanes) {
      const int left = width - at;
      const Vec normed = (load_first(from + at, left) - mean) * scale;
      store_first(to + at, normed * load_first(weight + at, left) + load_first(bias + at, left),
                  left);
    }
  });
}

enum class Activation { kSigmoid, kSilu, kGelu, kGeluTanh, kSoftplus };

// The tanh form of GELU, computed through the identity (1 + tanh y) / 2 = sigmoid(2 y).
STOKER_INLINE Vec gelu_tanh(Vec x) {
  return x * sigmoid(x * fma(x * x, splat(0.0713548163f), splat(1.59576912f)));
}

// The exact GELU, to within 4e-7 plus a rounding. It is max(x, 0) - |x| * P(Z > |x|) for a standard
// normal Z. The polynomial is a minimax fit to the base-2 logarithm of that probability, up to the
// point where the product is under 1e-8.
STOKER_INLINE Vec gelu(Vec x) {
  const Vec size = min(Vec(Words(x) & 0x7FFFFFFF), splat(6));
  Vec logarithm = splat(2.65809046e-5f);
  UNROLLED_FOR (float term : {-7.1107413e-4f, 7.88586198e-3f, -5.31054692e-2f, -0.459001677f,
                              -1.15112771f, -1.f}) {
    logarithm = fma(logarithm, size, splat(term));
  }
  return fma(-size, exp2(logarithm), max(Vec{}, x));
}

STOKER_INLINE Vec activated(Vec x, Activation kind) {
  if (kind == Activation::kSigmoid) {
    return sigmoid(x);
  }
  if (kind == Activation::kSilu) {
    return silu(x);
  }
  if (kind == Activation::kGeluTanh) {
    return gelu_tanh(x);
  }
  if (kind == Activation::kSoftplus) {
    for (int lane = 0; lane < kLanes; ++lane) {
      x[lane] = x[lane] > 20 ? x[lane] : std::log1p(std::exp(x[lane]));
    }
    return x;
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    x[lane] *= std::erfc(x[lane] * -0.707106781f) / 2;
  }
  return x;
}

// Multiplies `width` values by one factor.
STOKER_INLINE void multiply_row(float* x, int width, float factor) {
  for (int at = 0; at < width; at += kLanes) {
    store_first(x + at, load_first(x + at, width - at) * factor, width - at);
  }
}

// Sets x = f(x), or x *= f(gate) if there is a gate. A narrower gate has one column for each equal
// run of columns.
inline void activate(Pool& pool, int rows, Rows<float> x, Activation kind, Rows<const float> gate) {
  const int run = gate.data ? x.width / gate.width : 1;
  const int num_runs = x.width / run;
  for_rows(pool, rows, x.width, [&](int row) {
    const float* inputs = gate.data ? gate[row] : x[row];
    for (int at = 0; at < num_runs; at += kLanes) {
      int left = num_runs - at;
      Vec value = activated(load_first(inputs + at, left), kind);
      if (run > 1) {
        for (int lane = 0; lane < std::min(kLanes, left); ++lane) {
          multiply_row(x[row] + (at + lane) * run, run, value[lane]);
        }
      } else {
        store_first(x[row] + at, gate.data ? load_first(x[row] + at, left) * value : value, left);
      }
    }
  });
}

// Sets `width` values to cap * tanh(x / cap), through the identity tanh y = 1 - 2 / (1 + e^2y).
inline void soft_cap_row(float* x, int width, float cap) {
  for (int at = 0; at < width; at += kLanes) {
    Vec value = load_first(x + at, width - at);
    store_first(x + at, cap - 2 * cap / one_plus_exp(value * (2 / cap)), width - at);
  }
}

// Its rows are logits, and a step may have only one. So threads share the columns too.
inline void soft_cap(Pool& pool, int rows, Rows<float> x, float cap) {
  constexpr int kColumns = 8192;
  const int parts = ceil_div(x.width, kColumns);
  for_rows(pool, rows * parts, std::min(kColumns, x.width), [&](int task) {
    const int first = task % parts * kColumns;
    soft_cap_row(x[task / parts] + first, std::min(kColumns, x.width - first), cap);
  });
}

inline void scale_by_position(Pool& pool, int rows, Rows<float> x, const int32_t* positions,
                              float beta, int period) {
  for_rows(pool, rows, x.width, [&](int row) {
    multiply_row(x[row], x.width, 1 + beta * std::log(float(1 + positions[row] / period)));
  });
}

inline void add(Pool& pool, int rows, Rows<float> x, Rows<const float> y) {
  for_rows(pool, rows, x.width, [&](int row) {
    for (int at = 0; at < x.width; ++at) {
      x[row][at] += y[row][at];
    }
  });
}

// Sets x = (x - centres) * scales, or x *= scales if `centres` is null. Both hold `count` values,
// which is one for each column or one for all.
inline void rescale(Pool& pool, int rows, Rows<float> x, const float* scales, const float* centres,
                    int count) {
  for_rows(pool, rows, x.width, [&](int row) {
    for (int at = 0; at < x.width; at += kLanes) {
      int left = x.width - at;
      auto of_columns = [&](const float* values) {
        return count == 1 ? splat(values[0]) : load_first(values + at, left);
      };
      Vec value = load_first(x[row] + at, left);
      if (centres) {
        value -= of_columns(centres);
      }
      store_first(x[row] + at, value * of_columns(scales), left);
    }
  });
}

// `bounds` holds the lowest value and the highest. `out` may be `x`, and a NaN stays one.
inline void clamp(Pool& pool, int rows, Rows<float> out, Rows<const float> x, const float* bounds) {
  const Vec lowest = splat(bounds[0]);
  const Vec highest = splat(bounds[1]);
  for_rows(pool, rows, x.width, [&](int row) {
    for (int at = 0; at < x.width; at += kLanes) {
      int left = x.width - at;
      Vec value = load_first(x[row] + at, left);
      value = value < lowest ? lowest : value;
      store_first(out[row] + at, value > highest ? highest : value, left);
    }
  });
}

inline void multiply(Pool& pool, int rows, Rows<float> x, Rows<const float> y) {
  for_rows(pool, rows, x.width, [&](int row) {
    for (int at = 0; at < x.width; at += kLanes) {
      const int left = x.width - at;
      store_first(x[row] + at, load_first(x[row] + at, left) * load_first(y[row] + at, left), left);
    }
  });
}

inline void clear(Pool& pool, int rows, Rows<float> x) {
  for_rows(pool, rows, x.width, [&](int row) { std::fill_n(x[row], x.width, 0.f); });
}

inline void gather(Pool& pool, int rows, Rows<float> out, Rows<const float> x,
                   const int32_t* sources) {
  for_rows(pool, rows, x.width, [&](int row) { std::copy_n(x[sources[row]], x.width, out[row]); });
}

// Each row of `out` becomes the mean of a span of the rows of `x`, which are summed in order.
inline void mean_rows(Pool& pool, int rows, Rows<float> out, Rows<const float> x,
                      Rows<const int32_t> spans) {
  pool.for_each(rows, [&](int row) {
    const int begin = spans[row][0];
    const int end = spans[row][1];
    float* to = out[row];
    std::fill_n(to, x.width, 0.f);
    for (int source = begin; source < end; ++source) {
      for (int at = 0; at < x.width; at += kLanes) {
        const int left = x.width - at;
        store_first(to + at, load_first(to + at, left) + load_first(x[source] + at, left), left);
      }
    }
    multiply_row(to, x.width, 1.f / std::max(1, end - begin));
  });
}

// Each row of `out` becomes its position's cosines, then its sines.
inline void rope_angles(Pool& pool, int rows, Rows<float> out, const int32_t* positions,
                        const float* frequencies, float scale) {
  int half = out.width / 2;
  for_rows(pool, rows, 16 * out.width, [&](int row) {
    for (int pair = 0; pair < half; ++pair) {
      float angle = float(positions[row]) * frequencies[pair];
      out[row][pair] = std::cos(angle) * scale;
      out[row][half + pair] = std::sin(angle) * scale;
    }
  });
}

// Turns each of a head's first `half` columns together with the one `half` after it.
inline void rotate_head(float* head, const float* angles, int half) {
  for (int at = 0; at < half; at += kLanes) {
    int left = half - at;
    Vec cos = load_first(angles + at, left);
    Vec sin = load_first(angles + half + at, left);
    Vec a = load_first(head + at, left);
    Vec b = load_first(head + half + at, left);
    store_first(head + at, a * cos - b * sin, left);
    store_first(head + half + at, b * cos + a * sin, left);
  }
}

// Applies NeoX-style RoPE in place to the first `angles.width` values of every head.
inline void rope(Pool& pool, int rows, Rows<float> x, Rows<const float> angles, int head_dim) {
  for_rows(pool, rows, x.width, [&](int row) {
    for (float* head = x[row]; head < x[row] + x.width; head += head_dim) {
      rotate_head(head, angles[row], angles.width / 2);
    }
  });
}

// Does what `rope` does in GPT-J's style, where a pair is two neighbouring values.
inline void interleaved_rope(Pool& pool, int rows, Rows<float> x, Rows<const float> angles,
                             int head_dim) {
  using Pairs = uint64_t __attribute__((vector_size(sizeof(Vec))));
  const int half = angles.width / 2;
  for_rows(pool, rows, x.width, [&](int row) {
    for (int at = 0; at < angles.width; at += kLanes) {
      const int left = angles.width - at;
      Vec cos = {};
      Vec sin = {};
      for (int lane = 0; lane < std::min(kLanes, left); ++lane) {
        const float* angle = angles[row] + (at + lane) / 2;
        cos[lane] = angle[0];
        sin[lane] = lane % 2 ? angle[half] : -angle[half];
      }
      for (float* head = x[row]; head < x[row] + x.width; head += head_dim) {
        const Vec own = load_first(head + at, left);
        const Vec partners = Vec(Pairs(own) << 32 | Pairs(own) >> 32);
        store_first(head + at, own * cos + partners * sin, left);
      }
    }
  });
}

}  // namespace STOKER_MODULE
