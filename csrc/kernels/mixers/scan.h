// Mamba-2's selective scan, and the gated norm that follows it. The scan advances token by token on
// fp32 state, so prefill and decode do the same arithmetic and a prefill chunk may end anywhere.
//
// A head's state S is [line][column]. It has a line for each element of B, and a column for each
// element of the head's x. Both sides are padded with zeros to a multiple of `kSide`.
#pragma once

#include <numeric>

#include "kernels/mixers/batch.h"

namespace STOKER_MODULE {

struct SelectiveScan {
  Rows<float> out;
  Rows<const float> x;
  Rows<const float> b, c;               // `state_size` values for each group of heads
  Rows<const float> steps;              // logits, one per head
  const float *rates, *biases, *skips;  // per head
  float min_step, max_step;
  int state_size;
  Rows<float> states;
  Batch batch;

  int heads() const { return steps.width; }
  int head_dim() const { return x.width / heads(); }
  int lines() const { return round_up(state_size, kSide); }
  int columns() const { return round_up(head_dim(), kSide); }
};

// Returns log(1 + e^x). With s = e^-|x|, that is max(x, 0) + 2 atanh(s / (2 + s)). The argument of
// atanh is at most 1/3, so eight terms of its series reach fp32's precision.
STOKER_INLINE Vec softplus(Vec x) {
  const Vec small = exp2(min(-x, x) * kLog2E);
  const Vec ratio = small / (2 + small);
  Vec series = {};
  UNROLLED_FOR (int power = 15; power > 0; power -= 2) {
    series = fma(series, ratio * ratio, splat(2.f / power));
  }
  return fma(series, ratio, max(Vec{}, x));
}

// One head's inputs and outputs for a few consecutive tokens, padded as its state is.
struct ScanTokens {
  static constexpr int kMost = 32;

  int count;
  float decays[kMost];
  Rows<float> b, c;
  Rows<float> updates;  // step * x
  Rows<float> sums;     // skip * x at first, and the outputs in the end

  ScanTokens(Scratch& scratch, int lines, int columns) {
    // An odd number of cache lines for each token spreads the tokens over all sets of the L1 cache.
    const int stride = 2 * lines + 2 * columns + kSide;
    float* memory = scratch.reserve<float>(size_t(kMost) * stride);
    b = {memory, stride, lines};
    c = b.from(0, lines);
    updates = {memory + 2 * lines, stride, columns};
    sums = updates.from(0, columns);
  }
};

inline void prepare_tokens(ScanTokens& tokens, const SelectiveScan& args, int first_row, int head) {
  float steps[ScanTokens::kMost] = {};
  for (int token = 0; token < tokens.count; ++token) {
    steps[token] = args.steps[first_row + token][head];
  }
  for (int token = 0; token < tokens.count; token += kLanes) {
    Vec step = softplus(load(steps + token) + args.biases[head]);
    step = min(splat(args.max_step), max(splat(args.min_step), step));
    store(steps + token, step);
    // Below e^-40 nothing of the state is left, and its subnormal remains would be slow.
    const Vec log_decay = step * -args.rates[head];
    store(tokens.decays + token, log_decay < -40 ? Vec{} : exp2(log_decay * kLog2E));
  }

  const int size = args.state_size;
  const int head_dim = args.head_dim();
  const int group = head / (args.heads() / (args.b.width / size));
  const float skip = args.skips[head];
  for (int token = 0; token < tokens.count; ++token) {
    const float* b = args.b[first_row + token] + group * size;
    const float* c = args.c[first_row + token] + group * size;
    for (int at = 0; at < tokens.b.width; at += kLanes) {
      store(tokens.b[token] + at, load_first(b + at, size - at));
      store(tokens.c[token] + at, load_first(c + at, size - at));
    }
    const float* x = args.x[first_row + token] + head * head_dim;
    for (int at = 0; at < tokens.updates.width; at += kLanes) {
      const Vec value = load_first(x + at, head_dim - at);
      store(tokens.updates[token] + at, value * steps[token]);
      store(tokens.sums[token] + at, value * skip);
    }
  }
}

// A tile of the state fills half of the registers, and stays there while the tokens pass through.
constexpr int kScanLines = 4;
constexpr int kScanVecs = kRegisters / 2 / kScanLines;

// Runs the tokens through the tile at `line` and `column`. With ' the transpose, each computes
//
//   S = decay S + B update'
//   sum += S' C
template <int kVecs>
STOKER_INLINE void scan_tile(Rows<float> state, const ScanTokens& tokens, int line, int column) {
  constexpr int kLinesAhead = 16;  // A decode is bound by the reading of its state.
  Vec cells[kScanLines][kVecs];
  UNROLLED_FOR (int at = 0; at < kScanLines; ++at) {
    UNROLLED_FOR (int vec = 0; vec < kVecs; ++vec) {
      cells[at][vec] = load(state[line + at] + column + vec * kLanes);
      if (vec * kLanes % kSide == 0) {
        __builtin_prefetch(state[line + at + kLinesAhead] + column + vec * kLanes, 1);
      }
    }
  }

  // These are copies, since the compiler must assume that a store changes `tokens`.
  const int count = tokens.count;
  const Rows<float> b = tokens.b.from(0, line);
  const Rows<float> c = tokens.c.from(0, line);
  const Rows<float> updates = tokens.updates.from(0, column);
  const Rows<float> sums = tokens.sums.from(0, column);
  for (int token = 0; token < count; ++token) {
    const Vec decay = splat(tokens.decays[token]);
    Vec update[kVecs], sum[kVecs];
    UNROLLED_FOR (int vec = 0; vec < kVecs; ++vec) {
      update[vec] = load(updates[token] + vec * kLanes);
      sum[vec] = load(sums[token] + vec * kLanes);
    }
    UNROLLED_FOR (int at = 0; at < kScanLines; ++at) {
      const Vec write = splat(b[token][at]);
      const Vec read = splat(c[token][at]);
      UNROLLED_FOR (int vec = 0; vec < kVecs; ++vec) {
        cells[at][vec] = fma(cells[at][vec], decay, write * update[vec]);
        sum[vec] = fma(cells[at][vec], read, sum[vec]);
      }
    }
    UNROLLED_FOR (int vec = 0; vec < kVecs; ++vec) {
      store(sums[token] + vec * kLanes, sum[vec]);
    }
  }

  UNROLLED_FOR (int at = 0; at < kScanLines; ++at) {
    UNROLLED_FOR (int vec = 0; vec < kVecs; ++vec) {
      store(state[line + at] + column + vec * kLanes, cells[at][vec]);
    }
  }
}

inline void scan_head(const SelectiveScan& args, int sequence, int head) {
  thread_local Scratch scratch;
  const int lines = args.lines();
  const int columns = args.columns();
  const int head_dim = args.head_dim();
  float* heads = args.states[args.batch.state_slots[sequence]];
  const Rows<float> state{heads + size_t(head) * lines * columns, columns, columns};
  ScanTokens tokens(scratch, lines, columns);
  const int end = args.batch.starts[sequence + 1];
  for (int row = args.batch.starts[sequence]; row < end; row += ScanTokens::kMost) {
    tokens.count = std::min(ScanTokens::kMost, end - row);
    prepare_tokens(tokens, args, row, head);
    for (int line = 0; line < lines; line += kScanLines) {
      // A head's rows lie far apart, so the next tokens' are fetched while these are computed.
      if (const int next = row + ScanTokens::kMost + line / kScanLines; next < end) {
        for (int at = head * head_dim; at < (head + 1) * head_dim; at += kSide) {
          __builtin_prefetch(args.x[next] + at, 0, 2);
          __builtin_prefetch(args.out[next] + at, 1, 2);
        }
      }
      int column = 0;
      for (; column + kScanVecs * kLanes <= columns; column += kScanVecs * kLanes) {
        scan_tile<kScanVecs>(state, tokens, line, column);
      }
      for (; column < columns; column += kLanes) {
        scan_tile<1>(state, tokens, line, column);
      }
    }
    for (int token = 0; token < tokens.count; ++token) {
      float* out = args.out[row + token] + head * head_dim;
      for (int at = 0; at < head_dim; at += kLanes) {
        store_first(out + at, load(tokens.sums[token] + at), head_dim - at);
      }
    }
  }
}

inline void selective_scan(Pool& pool, int rows, const SelectiveScan& args) {
  // A task takes neighbouring heads, whose states are one run of memory.
  const int heads = args.heads();
  const int sequences = args.batch.sequences(rows);
  const int heads_per_task = std::clamp(sequences * heads / (8 * pool.threads()), 1, 8);
  const int tasks = ceil_div(heads, heads_per_task);
  pool.for_each(sequences * tasks, [&](int task) {
    const int first = task % tasks * heads_per_task;
    for (int head = first; head < std::min(heads, first + heads_per_task); ++head) {
      scan_head(args, task / tasks, head);
    }
  });
}

// Returns the mean square of x * silu(gate). It stores those products in `out`, unless it is null.
inline float gate_values(float* out, const float* x, const float* gate, int width) {
  Vec squares = {};
  for (int at = 0; at < width; at += kLanes) {
    const Vec value = load_first(x + at, width - at) * silu(load_first(gate + at, width - at));
    squares = fma(value, value, squares);
    if (out) {
      store_first(out + at, value, width - at);
    }
  }
  return sum_of(squares) / width;
}

inline void gated_mean_square(Pool& pool, int rows, Rows<float> out, Rows<const float> x,
                              Rows<const float> gate) {
  for_rows(pool, rows, 4 * x.width,
           [&](int row) { out[row][0] = gate_values(nullptr, x[row], gate[row], x.width); });
}

// Sets x = weight * RMSNorm(x * silu(gate)), in each of `groups` runs. If there are `mean_squares`,
// their mean takes the place of a run's own.
inline void gated_norm(Pool& pool, int rows, Rows<float> x, Rows<const float> gate,
                       const float* weight, int groups, float eps, Rows<const float> mean_squares) {
  const int width = x.width / groups;
  for_rows(pool, rows, 4 * x.width, [&](int row) {
    for (int first = 0; first < x.width; first += width) {
      float* run = x[row] + first;
      float mean_square = gate_values(run, run, gate[row] + first, width);
      if (mean_squares.data) {
        const float* parts = mean_squares[row];
        mean_square = std::accumulate(parts, parts + mean_squares.width, 0.f) / mean_squares.width;
      }
      const float scale = 1 / std::sqrt(mean_square + eps);
      for (int at = 0; at < width; at += kLanes) {
        const int left = width - at;
        const Vec normed = load_first(run + at, left) * scale;
        store_first(run + at, normed * load_first(weight + first + at, left), left);
      }
    }
  });
}

}  // namespace STOKER_MODULE
