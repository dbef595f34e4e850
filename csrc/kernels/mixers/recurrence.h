// Linear attention: the causal convolution and the gated delta rule. Both advance token by token on
// fp32 state, so prefill and decode do the same arithmetic and a prefill chunk may end anywhere.
#pragma once

#include "kernels/mixers/batch.h"

namespace STOKER_MODULE {

// Sets x = silu(a causal depthwise convolution of x, plus `bias`). The bias may be null, and the
// SiLU is optional. `taps` is [length, channels], oldest first. A slot of `history` holds the last
// `length` rows of inputs, as a ring indexed by position.
inline void convolve(Pool& pool, int rows, Rows<float> x, Rows<const float> taps, int length,
                     Rows<float> history, const Batch& batch, const float* bias, bool with_silu) {
  constexpr int kColumns = 512;  // per task, so that their taps and history stay in the L1 cache
  const int column_groups = ceil_div(x.width, kColumns);
  pool.for_ranges(batch.sequences(rows) * column_groups, [&](int begin, int end) {
    for (int task = begin; task < end; ++task) {
      const int sequence = task / column_groups;
      const int first = task % column_groups * kColumns;
      const int last = std::min(x.width, first + kColumns);
      const Rows<float> ring{history[batch.state_slots[sequence]], x.width, x.width};
      for (int row = batch.starts[sequence]; row < batch.starts[sequence + 1]; ++row) {
        const int newest = batch.positions[row] % length;
        std::copy(x[row] + first, x[row] + last, ring[newest] + first);
        for (int at = first; at < last; at += kLanes) {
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
  size_t state_size() const { return size_t(key_dim) * round_up(value_dim(), kStatePadding); }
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
  const int key_head = head / (args.heads() / (args.keys.width / width));
  l2_normalise(token.query, args.queries[row] + key_head * width, width,
               1 / std::sqrt(float(width)));
  l2_normalise(token.key, args.keys[row] + key_head * width, width, 1);
  const int channels = args.decays.width / args.heads();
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
inline void update_slice(float* state, const DeltaRule& args, float* tokens, int first_row,
                         int rows, int head, int column) {
  const int keys = args.key_dim;
  const int size = round_up(keys, kLanes);
  const int left = args.value_dim() - column;
  Vec predicted[kSliceVecs] = {};
  const float* first_key = DeltaToken(tokens, size).decayed_key;
  for (int key = 0; key < keys; ++key) {
    UNROLLED_FOR (int vec = 0; vec < kSliceVecs; ++vec) {
      predicted[vec] = fma(load(state + key * kSliceColumns + vec * kLanes), splat(first_key[key]),
                           predicted[vec]);
    }
  }

  for (int row = first_row; row < first_row + rows; ++row, tokens += 4 * size) {
    const DeltaToken token(tokens, size);
    const float* next_key = token.decayed_key + (row + 1 < first_row + rows ? 4 * size : 0);
    const float strength = sigmoid(args.strengths[row][head]);
    const int offset = head * args.value_dim() + column;
    Vec change[kSliceVecs];
    Vec out[kSliceVecs] = {};
    UNROLLED_FOR (int vec = 0; vec < kSliceVecs; ++vec) {
      Vec value = load_first(args.values[row] + offset + vec * kLanes, left - vec * kLanes);
      change[vec] = (value - std::exchange(predicted[vec], Vec{})) * strength;
    }
    for (int key = 0; key < keys; ++key) {
      float* line = state + key * kSliceColumns;
      __builtin_prefetch(line + keys * kSliceColumns, 1, 2);  // the next slice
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
    UNROLLED_FOR (int vec = 0; vec < kSliceVecs; ++vec) {
      store_first(args.out[row] + offset + vec * kLanes, out[vec], left - vec * kLanes);
    }
  }
}

inline void delta_rule(Pool& pool, int rows, const DeltaRule& args) {
  constexpr int kTokens = 32;  // tokens that are prepared at a time
  const Batch& batch = args.batch;
  const int size = round_up(args.key_dim, kLanes);
  const int heads = args.heads();
  pool.for_each(batch.sequences(rows) * heads, [&](int task) {
    thread_local Scratch scratch;
    float* tokens = scratch.reserve<float>(kTokens * 4 * size);
    const int sequence = task / heads;
    const int head = task % heads;
    const int end = batch.starts[sequence + 1];
    float* state = args.states[batch.state_slots[sequence]] + head * args.state_size();
    for (int row = batch.starts[sequence]; row < end; row += kTokens) {
      const int count = std::min(kTokens, end - row);
      for (int at = 0; at < count; ++at) {
        prepare_token(DeltaToken(tokens + at * 4 * size, size), args, row + at, head);
      }
      for (int column = 0; column < args.value_dim(); column += kSliceColumns) {
        update_slice(state + column * args.key_dim, args, tokens, row, count, head, column);
      }
    }
  });
}

}  // namespace STOKER_MODULE
