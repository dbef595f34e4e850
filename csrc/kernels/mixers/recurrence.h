// Linear attention: the causal convolution and the gated delta rule. Both advance token by token on
// fp32 state, so prefill and decode do the same arithmetic and a prefill chunk may end anywhere.
#pragma once

#include <utility>

#include "kernels/columns.h"
#include "kernels/mixers/batch.h"

namespace STOKER_MODULE {

constexpr int kRowsAhead = 2;  // how early a row is prefetched

// Starts to fetch `count` floats into the L2 cache.
STOKER_INLINE void prefetch_floats(const float* from, int count) {
  for (int at = 0; at < count; at += kLineFloats) {
    __builtin_prefetch(from + at, 0, 2);
  }
}

// Sets x = silu(a causal depthwise convolution of x, plus `bias`). The bias may be null, and the
// SiLU is optional. `taps` is [length, channels], oldest first. A slot of `history` holds the last
// `length` rows of inputs, as a ring indexed by position.
inline void convolve(Pool& pool, int rows, Rows<float> x, Rows<const float> taps, int length,
                     Rows<float> history, const Batch& batch, const float* bias, bool with_silu) {
  // A task's taps and history stay in the L1 cache. It is narrower if threads would lack work.
  int columns = 512;
  while (columns > 128 && ceil_div(x.width, columns) < 2 * pool.threads()) {
    columns /= 2;
  }
  const int sequences = batch.sequences(rows);
  // A range of tasks covers every sequence, so that one long prefill is shared by all the threads.
  pool.for_ranges(ceil_div(x.width, columns) * sequences, [&](int begin, int end) {
    for (int task = begin; task < end; ++task) {
      const int sequence = task % sequences;
      const int first = task / sequences * columns;
      const int last = std::min(x.width, first + columns);
      const Rows<float> ring{history[batch.state_slots[sequence]], x.width, x.width};
      for (int row = batch.starts[sequence]; row < batch.starts[sequence + 1]; ++row) {
        const int newest = batch.positions[row] % length;
        std::copy(x[row] + first, x[row] + last, ring[newest] + first);
        const float* ahead = x[std::min(row + kRowsAhead, rows - 1)];
        for (int at = first; at < last; at += kLanes) {
          __builtin_prefetch(ahead + at, 0, 2);
          Vec sum = bias ? load_first(bias + at, last - at) : Vec{};
          for (int tap = 0, tap_row = newest; tap < length; ++tap) {
            tap_row = tap_row + 1 == length ? 0 : tap_row + 1;
            sum = fma(load_first(ring[tap_row] + at, last - at),
                      load_first(taps[tap] + at, last - at), sum);
          }
          store_first(x[row] + at, with_silu ? silu(sum) : sum, last - at);
        }
      }
    }
  });
}

// A head's state is [slice][key][column], where a slice is a few value columns. Columns do not
// interact, so one slice at a time runs through many tokens while it stays in the L1 cache.
constexpr int kSliceVecs = std::max(2, kSideVecs);
constexpr int kSliceColumns = kSliceVecs * kLanes;
constexpr int kStatePadding = 32;  // of the value width, the same for every instruction set

struct DeltaRule {
  Rows<float> out;
  Rows<const float> queries, keys, values;
  Rows<const float> decays;     // logits, one per head or one per head and key channel
  Rows<const float> strengths;  // the logits of beta, one per head
  const float *rates, *biases;  // per head, and per column of `decays`
  float floor;                  // the lowest log-decay, or 0 for an unbounded softplus
  int key_dim;
  Rows<float> states;
  Batch batch;

  int heads() const { return strengths.width; }
  int value_dim() const { return values.width / heads(); }
  int key_head(int head) const { return head / (heads() / (keys.width / key_dim)); }
  int decays_per_head() const { return decays.width / heads(); }
  size_t state_size() const { return size_t(key_dim) * round_up(value_dim(), kStatePadding); }
  float* state(int sequence, int head) const {
    return states[batch.state_slots[sequence]] + head * state_size();
  }
};

// One token's inputs to one head. Each array has `key_dim` values, padded to whole registers.
struct DeltaToken {
  float *query, *key, *decay, *decayed_key;
  DeltaToken(float* memory, int size)
      : query(memory), key(query + size), decay(key + size), decayed_key(decay + size) {}
};

inline void l2_normalise(float* out, const float* x, int width, float scale) {
  Vec squares = {};
  for (int at = 0; at < width; at += kLanes) {
    Vec value = load_first(x + at, width - at);
    squares = fma(value, value, squares);
  }
  scale /= std::sqrt(sum_of(squares) + 1e-6f);
  for (int at = 0; at < width; at += kLanes) {
    store(out + at, load_first(x + at, width - at) * scale);
  }
}

inline void prepare_token(const DeltaToken& token, const DeltaRule& args, int row, int head) {
  const int width = args.key_dim;
  const int key_head = args.key_head(head);
  l2_normalise(token.query, args.queries[row] + key_head * width, width,
               1 / std::sqrt(float(width)));
  l2_normalise(token.key, args.keys[row] + key_head * width, width, 1);
  const int channels = args.decays_per_head();
  const float* logits = args.decays[row] + head * channels;
  const float* biases = args.biases + head * channels;
  Vec decay = {};
  for (int at = 0; at < width; at += kLanes) {
    if (at < channels) {
      Vec x = load_first(logits + at, channels - at) + load_first(biases + at, channels - at);
      if (args.floor) {
        x = args.floor * sigmoid(x * args.rates[head]);
      } else {
        for (int lane = 0; lane < std::min(kLanes, channels - at); ++lane) {
          x[lane] = -args.rates[head] * (x[lane] > 20 ? x[lane] : std::log1p(std::exp(x[lane])));
        }
      }
      // Below e^-40 nothing of the state is left, and its subnormal remains would be slow.
      decay = x < -40 ? Vec{} : exp2(x * kLog2E);
      if (channels == 1) {
        decay = splat(decay[0]);
      }
    }
    store(token.decay + at, decay);
    store(token.decayed_key + at, load(token.key + at) * decay);
  }
}

// Runs `rows` tokens through one slice. With S the state, d the decay, b the strength (beta) and '
// the transpose, each token computes
//
//   S = d S + k (b (v - S' (d k)))'
//   out = S' q
//
// One sweep over the slice updates it, and also computes the next token's S' (d k) in `predicted`.
// The first two sweeps each fetch half of the slice at `ahead`. Each token ends with between(row).
template <class Between>
void update_slice(float* state, const float* ahead, const DeltaRule& args, float* tokens,
                  const float* strengths, int first_row, int rows, int head, int column,
                  const Between& between) {
  const int keys = args.key_dim;
  const int size = round_up(keys, kLanes);
  const int left = args.value_dim() - column;
  const int offset = head * args.value_dim() + column;
  for (int row = first_row; row < first_row + std::min(rows, kRowsAhead); ++row) {
    prefetch_floats(args.out[row] + offset, kSliceColumns);
  }
  Vec predicted[kSliceVecs] = {};
  const float* first_key = DeltaToken(tokens, size).decayed_key;
  for (int key = 0; key < keys; ++key, ahead += kSliceColumns / 2) {
    __builtin_prefetch(ahead, 1, 2);
    UNROLLED_FOR (int vec = 0; vec < kSliceVecs; ++vec) {
      predicted[vec] = fma(load(state + key * kSliceColumns + vec * kLanes), splat(first_key[key]),
                           predicted[vec]);
    }
  }

  for (int row = first_row; row < first_row + rows; ++row, tokens += 4 * size) {
    const DeltaToken token(tokens, size);
    const float* next_key = token.decayed_key + (row + 1 < first_row + rows ? 4 * size : 0);
    const float strength = strengths[row - first_row];
    // Stores finish in order, so one that missed the cache would hold up the next sweep's.
    prefetch_floats(args.out[std::min(row + kRowsAhead, first_row + rows - 1)] + offset,
                    kSliceColumns);
    Vec change[kSliceVecs];
    Vec out[kSliceVecs] = {};
    UNROLLED_FOR (int vec = 0; vec < kSliceVecs; ++vec) {
      Vec value = load_first(args.values[row] + offset + vec * kLanes, left - vec * kLanes);
      change[vec] = (value - std::exchange(predicted[vec], Vec{})) * strength;
    }
    auto sweep = [&](bool fetches) STOKER_INLINE_LAMBDA {
      for (int key = 0; key < keys; ++key) {
        float* line = state + key * kSliceColumns;
        if (fetches) {
          __builtin_prefetch(ahead + key * kSliceColumns / 2, 1, 2);
        }
        const Vec decay = splat(token.decay[key]);
        const Vec key_element = splat(token.key[key]);
        const Vec query = splat(token.query[key]);
        const Vec next = splat(next_key[key]);
        UNROLLED_FOR (int vec = 0; vec < kSliceVecs; ++vec) {
          Vec cell = fma(key_element, change[vec], load(line + vec * kLanes) * decay);
          store(line + vec * kLanes, cell);
          out[vec] = fma(cell, query, out[vec]);
          predicted[vec] = fma(cell, next, predicted[vec]);
        }
      }
    };
    row == first_row ? sweep(true) : sweep(false);
    UNROLLED_FOR (int vec = 0; vec < kSliceVecs; ++vec) {
      store_first(args.out[row] + offset + vec * kLanes, out[vec], left - vec * kLanes);
    }
    between(row);
  }
}

// Runs a sequence through one head's value columns [begin, end). `ahead` is the state that this
// thread is likely to need next.
inline void update_columns(const DeltaRule& args, int sequence, int head, int begin, int end,
                           const float* ahead) {
  constexpr int kTokens = 32;  // tokens that are prepared at a time
  const int keys = args.key_dim;
  const int size = round_up(keys, kLanes);
  thread_local Scratch scratch;
  float* tokens = scratch.reserve<float>(kTokens * 4 * size);
  const int last_row = args.batch.starts[sequence + 1];
  const int first_key = args.key_head(head) * keys;
  const int first_value = head * args.value_dim() + begin;
  const int channels = args.decays_per_head();
  for (int row = args.batch.starts[sequence]; row < last_row; row += kTokens) {
    const int count = std::min(kTokens, last_row - row);
    float strengths[kTokens];
    for (int at = 0; at < count; ++at) {
      strengths[at] = sigmoid(args.strengths[row + at][head]);
      prepare_token(DeltaToken(tokens + at * 4 * size, size), args, row + at, head);
    }
    for (int column = begin; column < end; column += kSliceColumns) {
      // A head's inputs are too far apart, from row to row, for the processor to fetch them itself.
      auto fetch_later_token = [&](int done) {
        if (const int later = done + kTokens; later < last_row && column == begin) {
          prefetch_floats(args.queries[later] + first_key, keys);
          prefetch_floats(args.strengths[later] + head, 1);
          prefetch_floats(args.keys[later] + first_key, keys);
          prefetch_floats(args.decays[later] + head * channels, channels);
          prefetch_floats(args.values[later] + first_value, end - begin);
        }
      };
      float* slice = args.state(sequence, head) + column * keys;
      const float* next = column + kSliceColumns < end ? slice + kSliceColumns * keys : ahead;
      update_slice(slice, next ? next : slice, args, tokens, strengths, row, count, head, column,
                   fetch_later_token);
    }
  }
}

// A task is one head of one sequence. If threads would then lack work, it is a part of the head's
// value columns, at the price that each part prepares the tokens again.
inline void delta_rule(Pool& pool, int rows, const DeltaRule& args) {
  const Batch& batch = args.batch;
  const int sequences = batch.sequences(rows);
  const int heads = args.heads();
  int longest = 1;
  for (int sequence = 0; sequence < sequences; ++sequence) {
    longest = std::max(longest, batch.starts[sequence + 1] - batch.starts[sequence]);
  }
  int slices = ceil_div(args.value_dim(), kSliceColumns);  // in a task
  int parts = 1;
  auto is_uneven = [&](int tasks) { return 8 * round_up(tasks, pool.threads()) > 9 * tasks; };
  for (; slices % 2 == 0 && is_uneven(rows / longest * heads * parts); slices /= 2) {
    parts *= 2;
  }
  const int columns = slices * kSliceColumns;
  auto run = [&](int task, bool has_next) {
    auto start = [&](int each) {
      return args.state(each / parts / heads, each / parts % heads) +
             each % parts * columns * args.key_dim;
    };
    const int begin = task % parts * columns;
    update_columns(args, task / parts / heads, task / parts % heads, begin,
                   std::min(args.value_dim(), begin + columns),
                   has_next ? start(task + 1) : nullptr);
  };
  const int tasks = sequences * heads * parts;
  if (sequences * longest > rows) {
    return pool.for_each(tasks, [&](int task) { run(task, false); });
  }
  pool.for_ranges(tasks, [&](int begin, int end) {
    for (int task = begin; task < end; ++task) {
      run(task, task + 1 < end);
    }
  });
}

}  // namespace STOKER_MODULE
