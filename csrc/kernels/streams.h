// Manifold-constrained hyper-connections (mHC). The residual is several streams side by side. Each
// sublayer reads a weighted sum of them, and its output is added back to a mixture of them.
#pragma once

#include "kernels/pointwise.h"

namespace STOKER_MODULE {

constexpr int kMaxStreams = 16;

struct StreamMixing {
  const float* base;    // a bias for each coefficient
  const float* scales;  // three: for reading, writing and mixing
  float norm_eps, eps;
  int rounds;  // of Sinkhorn's iteration
};

// Turns a square matrix of logits into one whose rows and columns each sum to nearly 1.
inline void sinkhorn(float* square, int side, const StreamMixing& args) {
  auto normalise = [&](int stride, int line_stride, float eps) {
    for (float* line = square; line < square + side * line_stride; line += line_stride) {
      float sum = 0;
      for (int at = 0; at < side; ++at) {
        sum += line[at * stride];
      }
      const float inverse = 1 / (sum + eps);
      for (int at = 0; at < side; ++at) {
        line[at * stride] *= inverse;
      }
    }
  };
  for (float* row = square; row < square + side * side; row += side) {
    const float top = *std::max_element(row, row + side);
    for (int at = 0; at < side; ++at) {
      row[at] = std::exp(row[at] - top);
    }
  }
  normalise(1, side, 0);
  for (int at = 0; at < side * side; ++at) {
    square[at] += args.eps;
  }
  normalise(side, 1, args.eps);
  for (int round = 1; round < args.rounds; ++round) {
    normalise(1, side, args.eps);
    normalise(side, 1, args.eps);
  }
}

// Turns `mix`, a projection of the unnormalised streams, into coefficients. Each row then holds
// `count` for reading, `count` for writing, and a square matrix that mixes the streams.
inline void weigh_streams(Pool& pool, int rows, Rows<float> mix, Rows<const float> streams,
                          int count, const StreamMixing& args) {
  for_rows(pool, rows, streams.width, [&](int row) {
    Vec squares = {};
    for (int at = 0; at < streams.width; at += kLanes) {
      Vec value = load_first(streams[row] + at, streams.width - at);
      squares = fma(value, value, squares);
    }
    const float norm = 1 / std::sqrt(sum_of(squares) / streams.width + args.norm_eps);
    float* coefficients = mix[row];
    for (int at = 0; at < mix.width; ++at) {
      coefficients[at] =
          coefficients[at] * norm * args.scales[std::min(2, at / count)] + args.base[at];
    }
    for (int at = 0; at < count; ++at) {
      coefficients[at] = sigmoid(coefficients[at]) + args.eps;
      coefficients[count + at] = 2 * sigmoid(coefficients[count + at]);
    }
    sinkhorn(coefficients + 2 * count, count, args);
  });
}

// Sets `out` to the streams' sum by their reading coefficients, or to their mean if `mix` is null.
inline void read_streams(Pool& pool, int rows, Rows<float> out, Rows<const float> streams,
                         Rows<const float> mix) {
  const int width = out.width;
  const int count = streams.width / width;
  for_rows(pool, rows, streams.width, [&](int row) {
    for (int at = 0; at < width; at += kLanes) {
      Vec sum = {};
      for (int stream = 0; stream < count; ++stream) {
        sum = fma(load_first(streams[row] + stream * width + at, width - at),
                  splat(mix.data ? mix[row][stream] : 1.f / count), sum);
      }
      store_first(out[row] + at, sum, width - at);
    }
  });
}

// Stream j becomes write[j] * y plus the sum of square[i, j] * stream i.
inline void write_streams(Pool& pool, int rows, Rows<float> streams, Rows<const float> y,
                          Rows<const float> mix) {
  const int width = y.width;
  const int count = streams.width / width;
  for_rows(pool, rows, count * streams.width, [&](int row) {
    const float* write = mix[row] + count;
    const float* square = write + count;
    for (int at = 0; at < width; at += kLanes) {
      Vec old[kMaxStreams];
      Vec added = load_first(y[row] + at, width - at);
      for (int i = 0; i < count; ++i) {
        old[i] = load_first(streams[row] + i * width + at, width - at);
      }
      for (int j = 0; j < count; ++j) {
        Vec sum = added * write[j];
        for (int i = 0; i < count; ++i) {
          sum = fma(old[i], splat(square[i * count + j]), sum);
        }
        store_first(streams[row] + j * width + at, sum, width - at);
      }
    }
  });
}

}  // namespace STOKER_MODULE
