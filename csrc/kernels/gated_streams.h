// A gated residual. As in streams.h, the residual is several streams side by side in a row. Here a
// sublayer reads them through a gate for each value, and the streams are never mixed.
#pragma once

#include "kernels/pointwise.h"

namespace STOKER_MODULE {

// Applies RMSNorm to each run of `width` values, with that run's own weights. `out` may be `x`.
inline void norm_streams(Pool& pool, int rows, Rows<float> out, Rows<const float> x,
                         const float* weight, int width, float eps) {
  for_rows(pool, rows, x.width, [&](int row) {
    for (int at = 0; at < x.width; at += width) {
      normalise_row(out[row] + at, x[row] + at, weight + at, width, eps);
    }
  });
}

// Sets `out` to the mean over the streams of stream * sigmoid(gate). It also clears `zeros`, unless
// that is null.
inline void gate_streams(Pool& pool, int rows, Rows<float> out, Rows<const float> streams,
                         Rows<const float> gates, Rows<float> zeros) {
  const int width = out.width;
  const float share = float(width) / streams.width;
  for_rows(pool, rows, 4 * streams.width, [&](int row) {
    for (int at = 0; at < width; at += kLanes) {
      const int left = width - at;
      Vec sum = {};
      for (int column = at; column < streams.width; column += width) {
        sum = fma(load_first(streams[row] + column, left),
                  sigmoid(load_first(gates[row] + column, left)), sum);
      }
      store_first(out[row] + at, sum * share, left);
    }
    if (zeros.data) {
      std::fill_n(zeros[row], width, 0.f);
    }
  });
}

// Adds 2 * sigmoid(its logit) * y to each stream.
inline void add_to_streams(Pool& pool, int rows, Rows<float> streams, Rows<const float> y,
                           Rows<const float> logits) {
  const int width = y.width;
  for_rows(pool, rows, streams.width, [&](int row) {
    for (int stream = 0; stream < logits.width; ++stream) {
      const Vec weight = splat(2 * sigmoid(logits[row][stream]));
      float* to = streams[row] + stream * width;
      for (int at = 0; at < width; at += kLanes) {
        const int left = width - at;
        const Vec sum = fma(load_first(y[row] + at, left), weight, load_first(to + at, left));
        store_first(to + at, sum, left);
      }
    }
  });
}

// Replaces each stream's query with `values`, weighed by how well the query matches that stream's
// key.
inline void match_streams(Pool& pool, int rows, Rows<float> queries, Rows<const float> keys,
                          Rows<const float> values) {
  constexpr float kSmallestScore = 1e-6f;
  const int width = values.width;
  for_rows(pool, rows, 2 * queries.width, [&](int row) {
    for (int first = 0; first < queries.width; first += width) {
      float* query = queries[row] + first;
      const float* key = keys[row] + first;
      Vec products = {};
      for (int at = 0; at < width; at += kLanes) {
        const int left = width - at;
        products = fma(load_first(query + at, left), load_first(key + at, left), products);
      }
      const float score = sum_of(products) / std::sqrt(float(width));
      const float root = std::sqrt(std::max(std::fabs(score), kSmallestScore));
      const float weight = sigmoid(score == 0 ? 0.f : std::copysign(root, score));
      for (int at = 0; at < width; at += kLanes) {
        store_first(query + at, load_first(values[row] + at, width - at) * weight, width - at);
      }
    }
  });
}

}  // namespace STOKER_MODULE
