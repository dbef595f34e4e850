// Manifold-constrained hyper-connections (mHC). The residual is several streams side by side. Each
// sublayer reads a weighted sum of them, and its output is added back to a mixture of them.
#pragma once

#include "kernels/columns.h"

namespace STOKER_MODULE {

constexpr int kMaxStreams = 16;

// Calls work(count) with a constant if it is the usual 4, so that loops over the streams unroll and
// their values stay in registers.
template <class Work>
STOKER_INLINE void with_count(int count, const Work& work) {
  if (count == 4) {
    work(std::integral_constant<int, 4>{});
  } else {
    work(count);
  }
}

struct StreamMixing {
  const float* base;    // a bias for each coefficient
  const float* scales;  // three: for reading, writing and mixing
  float norm_eps, eps;
  int rounds;  // of Sinkhorn's iteration
};

// Turns a square matrix of logits into one whose rows and columns each sum to nearly 1.
inline void sinkhorn(float* logits, auto side, const StreamMixing& args) {
  float square[kMaxStreams * kMaxStreams];
  auto normalise = [&](int stride, int line_stride, float eps) STOKER_INLINE_LAMBDA {
    for (int line = 0; line < side; ++line) {
      float* values = square + line * line_stride;
      float sum = values[0];
      for (int at = 1; at < side; ++at) {
        sum += values[at * stride];
      }
      const float inverse = 1 / (sum + eps);
      for (int at = 0; at < side; ++at) {
        values[at * stride] *= inverse;
      }
    }
  };
  for (int first = 0; first < side * side; first += side) {
    const float top = *std::max_element(logits + first, logits + first + side);
    for (int at = first; at < first + side; ++at) {
      square[at] = std::exp(logits[at] - top);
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
  std::copy_n(square, side * side, logits);
}

// Returns the mean square of `width` values. Several sums hide the multiply's latency.
inline float mean_square(const float* x, int width) {
  constexpr int kVecs = 4;
  Vec squares[kVecs] = {};
  for (int at = 0; at < width; at += kVecs * kLanes) {
    UNROLLED_FOR (int vec = 0; vec < kVecs; ++vec) {
      const Vec value = load_first(x + at + vec * kLanes, width - at - vec * kLanes);
      squares[vec] = fma(value, value, squares[vec]);
    }
  }
  return sum_of((squares[0] + squares[1]) + (squares[2] + squares[3])) / width;
}

// Turns a row's projection of the unnormalised streams into coefficients. They are then `count` for
// reading, `count` for writing, and a square matrix that mixes the streams.
inline void weigh_row(float* coefficients, const float* streams, int width, int count,
                      const StreamMixing& args) {
  const float norm = 1 / std::sqrt(mean_square(streams, width) + args.norm_eps);
  for (int at = 0; at < count * (count + 2); ++at) {
    coefficients[at] =
        coefficients[at] * norm * args.scales[std::min(2, at / count)] + args.base[at];
  }
  for (int at = 0; at < count; ++at) {
    coefficients[at] = sigmoid(coefficients[at]) + args.eps;
    coefficients[count + at] = 2 * sigmoid(coefficients[count + at]);
  }
  with_count(count, [&](auto side) { sinkhorn(coefficients + 2 * count, side, args); });
}

// Sets `out` to the sum of a row's streams by `coefficients`, or to their mean if that is null.
inline void read_row(float* out, const float* streams, int width, int num_streams,
                     const float* coefficients) {
  with_count(num_streams, [=](auto count) {
    const float even = 1.f / count;
    for (int at = 0; at < width; at += kLanes) {
      Vec sum = {};
      for (int stream = 0; stream < count; ++stream) {
        sum = fma(load_first(streams + stream * width + at, width - at),
                  splat(coefficients ? coefficients[stream] : even), sum);
      }
      store_first(out + at, sum, width - at);
    }
  });
}

inline void weigh_streams(Pool& pool, int rows, Rows<float> mix, Rows<const float> streams,
                          int count, const StreamMixing& args) {
  for_rows(pool, rows, streams.width,
           [&](int row) { weigh_row(mix[row], streams[row], streams.width, count, args); });
}

// `mix` may be null.
inline void read_streams(Pool& pool, int rows, Rows<float> out, Rows<const float> streams,
                         Rows<const float> mix) {
  for_rows(pool, rows, streams.width, [&](int row) {
    read_row(out[row], streams[row], out.width, streams.width / out.width,
             mix.data ? mix[row] : nullptr);
  });
}

// Weighs and reads each row while it is in the cache, and clears `zeros`.
inline void enter_streams(Pool& pool, int rows, Rows<float> out, Rows<float> zeros, Rows<float> mix,
                          Rows<const float> streams, const StreamMixing& args) {
  const int count = streams.width / out.width;
  for_rows(pool, rows, streams.width, [&](int row) {
    weigh_row(mix[row], streams[row], streams.width, count, args);
    read_row(out[row], streams[row], out.width, count, mix[row]);
    std::fill_n(zeros[row], zeros.width, 0.f);
  });
}

// Stream j becomes write[j] * y plus the sum of square[i, j] * stream i.
inline void write_streams(Pool& pool, int rows, Rows<float> streams, Rows<const float> y,
                          Rows<const float> mix) {
  with_count(streams.width / y.width, [&](auto count) {
    for_columns(pool, rows, y.width, count * count, [&](int row, int begin, int end) {
      float write[kMaxStreams * (kMaxStreams + 1)];  // a copy, which no store can alias
      std::copy_n(mix[row] + count, count * (count + 1), write);
      const float* square = write + count;
      const Rows<float> own{streams[row], y.width, y.width};
      const float* added = y[row];
      auto mix_at = [&](int at, int left) STOKER_INLINE_LAMBDA {
        Vec old[kMaxStreams];
        const Vec value = load_first(added + at, left);
        for (int i = 0; i < count; ++i) {
          old[i] = load_first(own[i] + at, left);
        }
        for (int j = 0; j < count; ++j) {
          Vec sum = value * write[j];
          for (int i = 0; i < count; ++i) {
            sum = fma(old[i], splat(square[i * count + j]), sum);
          }
          store_first(own[j] + at, sum, left);
        }
      };
      int at = begin;
      for (; at + kLanes <= end; at += kLanes) {
        mix_at(at, kLanes);
      }
      if (at < end) {
        mix_at(at, end - at);
      }
    });
  });
}

}  // namespace STOKER_MODULE
