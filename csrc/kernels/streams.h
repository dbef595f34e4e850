// Manifold-constrained hyper-connections (mHC): a residual of several streams side by side.
#pragma once

#include "kernels/pointwise.h"

namespace STOKER_MODULE {

constexpr int kMostStreams = 16;

struct StreamMixing {
  const float *base, *scales;  // per coefficient; and for reading, writing and mixing
  float norm_eps, eps;
  int rounds;
};

// Makes a square of logits nearly doubly stochastic, by Sinkhorn's iteration.
inline void balance(float* square, int side, const StreamMixing& args) {
  auto normalise = [&](int step, int across, float eps) {
    for (float* line = square; line < square + side * across; line += across) {
      float sum = 0;
      for (int at = 0; at < side; ++at) sum += line[at * step];
      const float inverse = 1 / (sum + eps);
      for (int at = 0; at < side; ++at) line[at * step] *= inverse;
    }
  };
  for (float* row = square; row < square + side * side; row += side) {
    const float top = *std::max_element(row, row + side);
    for (int at = 0; at < side; ++at) row[at] = std::exp(row[at] - top);
  }
  normalise(1, side, 0);
  for (int at = 0; at < side * side; ++at) square[at] += args.eps;
  normalise(side, 1, args.eps);
  for (int round = 1; round < args.rounds; ++round)
    normalise(1, side, args.eps), normalise(side, 1, args.eps);
}

// Turns `mix`, a projection of the unnormalised streams, into coefficients [read | write | square].
inline void weigh_streams(Pool& pool, int rows, Rows<float> mix, Rows<const float> streams,
                          int count, const StreamMixing& args) {
  for_rows(pool, rows, streams.width, [&](int row) {
    Vec squares = {};
    for (int at = 0; at < streams.width; at += kLanes) {
      Vec value = load_first(streams[row] + at, streams.width - at);
      squares = fma(value, value, squares);
    }
    const float norm = 1 / std::sqrt(sum_of(squares) / streams.width + args.norm_eps);
    float* own = mix[row];
    for (int at = 0; at < mix.width; ++at)
      own[at] = own[at] * norm * args.scales[std::min(2, at / count)] + args.base[at];
    for (int at = 0; at < count; ++at)
      own[at] = sigmoid(own[at]) + args.eps, own[count + at] = 2 * sigmoid(own[count + at]);
    balance(own + 2 * count, count, args);
  });
}

// out = the streams weighed by the first coefficients of `mix`, or their mean if there is none.
inline void read_streams(Pool& pool, int rows, Rows<float> out, Rows<const float> streams,
                         Rows<const float> mix) {
  const int width = out.width, count = streams.width / width;
  for_rows(pool, rows, streams.width, [&](int row) {
    for (int at = 0; at < width; at += kLanes) {
      Vec sum = {};
      for (int stream = 0; stream < count; ++stream)
        sum = fma(load_first(streams[row] + stream * width + at, width - at),
                  splat(mix.data ? mix[row][stream] : 1.f / count), sum);
      store_first(out[row] + at, sum, width - at);
    }
  });
}

// Stream j becomes write[j] * y plus the sum of square[i, j] * stream i.
inline void write_streams(Pool& pool, int rows, Rows<float> streams, Rows<const float> y,
                          Rows<const float> mix) {
  const int width = y.width, count = streams.width / width;
  for_rows(pool, rows, count * streams.width, [&](int row) {
    const float *write = mix[row] + count, *square = write + count;
    for (int at = 0; at < width; at += kLanes) {
      Vec old[kMostStreams], added = load_first(y[row] + at, width - at);
      for (int i = 0; i < count; ++i)
        old[i] = load_first(streams[row] + i * width + at, width - at);
      for (int j = 0; j < count; ++j) {
        Vec sum = added * write[j];
        for (int i = 0; i < count; ++i) sum = fma(old[i], splat(square[i * count + j]), sum);
        store_first(streams[row] + j * width + at, sum, width - at);
      }
    }
  });
}

}  // namespace STOKER_MODULE
