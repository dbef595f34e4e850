// Sampling and log-probabilities.
#pragma once

#include <cstring>
#include <numeric>
#include <span>

#include "kernels/rows.h"

namespace STOKER_MODULE {

struct Candidate {
  float value;
  int32_t token;
  // Better candidates sort first. A tie goes to the lower token id.
  bool operator<(const Candidate& other) const {
    return value > other.value || (value == other.value && token < other.token);
  }
};

// Logits are searched and summed in chunks of this many. The chunks' sums are added in order, as
// doubles, whichever threads computed them.
constexpr int kLogitChunk = 64 * kLanes;

// Returns the largest logit, or NaN if they include one.
inline float max_logit(const float* logits, int width) {
  Vec tops = splat(-kInfinity);
  Words is_nan = {};
  for (int at = 0; at < width; at += kLanes) {
    Vec value = load_first(logits + at, width - at, -kInfinity);
    tops = max(value, tops);
    is_nan |= Words(value != value);
  }
  return max_of(tops) + sum_of(Vec(is_nan));  // a lane of set bits reads as NaN
}

// A token's weight is exp((logit - top) / temperature), so the best token's is exactly 1.
struct Softmax {
  float top, temperature;

  Vec weights(Vec logits) const { return exp2((logits - top) * (kLog2E / temperature)); }

  // Returns the sum of the weights of at most a chunk, and stores them unless `out` is null.
  float weigh(float* out, const float* logits, int count) const {
    Vec sums = {};
    for (int at = 0; at < count; at += kLanes) {
      const Vec own = weights(load_first(logits + at, count - at, -kInfinity));
      if (out) {
        store_first(out + at, own, count - at);
      }
      sums += own;
    }
    return sum_of(sums);
  }

  // Returns the sum of a chunk's weights in double precision. A draw that walks through the chunks'
  // sums needs this, since a float's rounding is more than an unlikely token weighs.
  double precise_mass(const float* logits, int count) const {
    using Doubles = double __attribute__((vector_size(4 * kLanes)));
    using HalfVec = float __attribute__((vector_size(2 * kLanes)));
    Doubles sums[2] = {};
    for (int at = 0; at < count; at += kLanes) {
      const Vec own = weights(load_first(logits + at, count - at, -kInfinity));
      HalfVec halves[2];
      std::memcpy(halves, &own, sizeof own);
      sums[0] += __builtin_convertvector(halves[0], Doubles);
      sums[1] += __builtin_convertvector(halves[1], Doubles);
    }
    double mass = 0;
    for (int lane = 0; lane < kLanes / 2; ++lane) {
      mass += sums[0][lane] + sums[1][lane];
    }
    return mass;
  }

  // Returns a logit under which no token has this weight. It leaves a margin for rounding.
  float floor_of(float weight) const {
    return std::nextafter(float(top + temperature * (std::log(double(weight)) - 1e-3)), -kInfinity);
  }
};

constexpr int kLogitRun = 32;

// Calls visit(begin, end), in order, for the runs of tokens from `first` on in which some logit
// reaches `floor`. That is few of them. `visit` may raise `floor`.
template <class Visit>
void for_runs_reaching(const float& floor, const float* logits, int first, int width,
                       const Visit& visit) {
  for (int run = first; run < width; run += kLogitRun) {
    Vec tops = splat(-kInfinity);
    UNROLLED_FOR (int lane = 0; lane < kLogitRun; lane += kLanes) {
      tops = max(load_first(logits + run + lane, width - run - lane, -kInfinity), tops);
    }
    if (max_of(tops) >= floor) {
      visit(run, std::min(width, run + kLogitRun));
    }
  }
}

// Returns the `count` largest logits, best first.
inline std::vector<Candidate> top_candidates(const float* logits, int width, int count) {
  std::vector<Candidate> heap;  // the worst kept candidate is in front
  for (int token = 0; token < count; ++token) {
    heap.push_back({logits[token], token});
  }
  if (count == 0) {
    return heap;
  }
  std::make_heap(heap.begin(), heap.end());
  for_runs_reaching(heap.front().value, logits, count, width, [&](int begin, int end) {
    for (int token = begin; token < end; ++token) {
      if (logits[token] > heap.front().value) {
        std::pop_heap(heap.begin(), heap.end());
        heap.back() = {logits[token], token};
        std::push_heap(heap.begin(), heap.end());
      }
    }
  });
  std::sort_heap(heap.begin(), heap.end());
  return heap;
}

inline double mass_of(std::span<const Candidate> candidates) {
  double mass = 0;
  for (const Candidate& candidate : candidates) {
    mass += candidate.value;
  }
  return mass;
}

// Returns the worst candidate that top-p keeps, when the kept ones must sum to `mass`. Halving the
// range finds it in linear time. Sorting a flat distribution would take longer than the model.
inline Candidate top_p_cutoff(std::vector<Candidate> candidates, double mass) {
  auto low = candidates.begin(), high = candidates.end();
  while (high - low > 1) {
    auto middle = low + (high - low) / 2;
    std::nth_element(low, middle, high);
    double better = mass_of({low, middle});
    if (better >= mass) {
      high = middle;
    } else {
      low = middle;
      mass -= better;
    }
  }
  return *low;
}

// One row's sampling parameters, in the order of `stoker.ops.backend.Draw`.
struct Draw {
  double temperature, top_k, top_p, min_p, uniform;

  bool has_top_k(int width) const { return top_k > 0 && top_k < width; }
  // Top-p refers to what the other filters keep. Without those, it needs the whole row's mass.
  bool needs_mass(int width) const { return temperature != 0 && !has_top_k(width) && min_p == 0; }
  bool is_unfiltered(int width) const { return needs_mass(width) && top_p >= 1; }
};

// Returns the index of the weight at which their running sum passes `left`, and takes the earlier
// ones off `left`. If rounding keeps it from passing, this is the last weight above zero.
template <class Weight>
int locate(const Weight* weights, int count, double& left) {
  int last = 0;
  for (int at = 0; at < count; ++at) {
    if (left < weights[at]) {
      return at;
    }
    left -= weights[at];
    last = weights[at] > 0 ? at : last;
  }
  left = weights[last];
  return last;
}

// One row of logits, with what `sample` has found out about its chunks.
struct LogitRow {
  const float* logits;
  int width;
  float top;
  const float* chunk_tops;
  const double* chunk_masses;  // only if the draw needs them

  int chunks() const { return ceil_div(width, kLogitChunk); }
  double mass() const { return std::accumulate(chunk_masses, chunk_masses + chunks(), 0.0); }
};

inline int32_t best_token(const LogitRow& row) {
  const auto chunk = std::find(row.chunk_tops, row.chunk_tops + row.chunks(), row.top);
  const float* first = row.logits + (chunk - row.chunk_tops) * kLogitChunk;
  return int32_t(std::find(first, row.logits + row.width, row.top) - row.logits);
}

inline int32_t draw_unfiltered(const LogitRow& row, const Softmax& softmax, double uniform) {
  double left = uniform * row.mass();
  const int first = locate(row.chunk_masses, row.chunks(), left) * kLogitChunk;
  const int count = std::min(kLogitChunk, row.width - first);
  float weights[kLogitChunk];
  softmax.weigh(weights, row.logits + first, count);
  return first + locate(weights, count, left);
}

// Sets `kept` to the tokens whose weight is at least `least`, in the order of their ids.
inline void collect(std::vector<Candidate>& kept, const LogitRow& row, const Softmax& softmax,
                    float least) {
  kept.clear();
  for_runs_reaching(softmax.floor_of(least), row.logits, 0, row.width, [&](int begin, int end) {
    float weights[kLogitRun];
    softmax.weigh(weights, row.logits + begin, end - begin);
    Candidate found[kLogitRun];
    int count = 0;
    for (int token = begin; token < end; ++token) {  // A branch here could not be predicted.
      found[count] = {weights[token - begin], token};
      count += weights[token - begin] >= least;
    }
    kept.insert(kept.end(), found, found + count);
  });
}

inline int32_t draw_filtered(const LogitRow& row, const Softmax& softmax, const Draw& draw) {
  const float least = std::max(float(draw.min_p), std::numeric_limits<float>::min());
  const bool only_top_p = draw.needs_mass(row.width);
  thread_local std::vector<Candidate> kept;  // with their weights, in the order of their ids
  if (draw.has_top_k(row.width)) {
    kept = top_candidates(row.logits, row.width, int(draw.top_k));
    for (Candidate& candidate : kept) {
      candidate.value = softmax.weights(splat(candidate.value))[0];
    }
    std::erase_if(kept, [&](const Candidate& candidate) { return candidate.value < least; });
    std::sort(kept.begin(), kept.end(), [](auto a, auto b) { return a.token < b.token; });
  } else if (only_top_p) {
    // A few likely tokens usually hold all the mass that top-p keeps. Failing that, the tokens
    // under `tail` can be left out, since together they cannot fill what it cuts off.
    constexpr float kLikely = 1e-3f;
    const float tail = std::clamp(float((1 - draw.top_p) * row.mass() / row.width), least, 1.f);
    collect(kept, row, softmax, std::max(tail, kLikely));
    if (tail < kLikely && mass_of(kept) < draw.top_p * row.mass()) {
      collect(kept, row, softmax, tail);
    }
  } else {
    collect(kept, row, softmax, least);
  }
  if (draw.top_p < 1) {
    const double mass = only_top_p ? row.mass() : mass_of(kept);
    const Candidate cutoff = top_p_cutoff(kept, draw.top_p * mass);
    std::erase_if(kept, [&](const Candidate& candidate) { return cutoff < candidate; });
  }
  double left = draw.uniform * mass_of(kept);
  for (const Candidate& candidate : kept) {
    if ((left -= candidate.value) < 0) {
      return candidate.token;
    }
  }
  return kept.back().token;
}

inline int32_t draw_token(const LogitRow& row, const Draw& draw) {
  if (!std::isfinite(row.top)) {
    return -1;
  }
  if (draw.temperature == 0) {
    return best_token(row);
  }
  const Softmax softmax{row.top, float(draw.temperature)};
  return draw.is_unfiltered(row.width) ? draw_unfiltered(row, softmax, draw.uniform)
                                       : draw_filtered(row, softmax, draw);
}

// Draws a token for each row, or -1 if the row holds NaN or its largest logit is not finite. A step
// may have only one row, so the threads share the chunks until the draw itself.
inline void sample(Pool& pool, int rows, int32_t* tokens, Rows<const float> logits,
                   const Draw* draws) {
  const int width = logits.width;
  const int chunks = ceil_div(width, kLogitChunk);
  thread_local Scratch top_scratch, mass_scratch;
  float* const chunk_tops = top_scratch.reserve<float>(rows * (chunks + 1));
  float* const tops = chunk_tops + rows * chunks;
  double* const chunk_masses = mass_scratch.reserve<double>(rows * chunks);
  auto for_chunks = [&](const auto& work) {
    pool.for_ranges(rows * chunks, [&](int begin, int end) {
      for (int task = begin; task < end; ++task) {
        const int row = task / chunks;
        const int first = task % chunks * kLogitChunk;
        work(task, row, logits[row] + first, std::min(kLogitChunk, width - first));
      }
    });
  };

  for_chunks([&](int task, int, const float* chunk, int count) {
    chunk_tops[task] = max_logit(chunk, count);
  });
  for (int row = 0; row < rows; ++row) {
    tops[row] = max_logit(chunk_tops + row * chunks, chunks);
  }
  if (std::any_of(draws, draws + rows, [&](const Draw& draw) { return draw.needs_mass(width); })) {
    for_chunks([&](int task, int row, const float* chunk, int count) {
      const Softmax softmax{tops[row], float(draws[row].temperature)};
      if (draws[row].is_unfiltered(width)) {
        chunk_masses[task] = softmax.precise_mass(chunk, count);
      } else if (draws[row].needs_mass(width)) {
        chunk_masses[task] = softmax.weigh(nullptr, chunk, count);
      }
    });
  }
  pool.for_each(rows, [&](int row) {
    const int at = row * chunks;
    tokens[row] =
        draw_token({logits[row], width, tops[row], chunk_tops + at, chunk_masses + at}, draws[row]);
  });
}

// Column 0 of `tokens` names the token to score, and the other columns receive the best tokens.
// `logprobs` has the same shape. `ranks` receives the scored token's rank, counted from 1.
inline void score(Pool& pool, int rows, Rows<int32_t> tokens, Rows<float> logprobs, int32_t* ranks,
                  Rows<const float> logits) {
  pool.for_each(rows, [&](int row) {
    const float* values = logits[row];
    float top = max_logit(values, logits.width);
    float own = values[tokens[row][0]];
    double mass = 0;
    for (int first = 0; first < logits.width; first += kLogitChunk) {
      const int count = std::min(kLogitChunk, logits.width - first);
      mass += Softmax{top, 1}.weigh(nullptr, values + first, count);
    }
    float log_sum = float(std::log(mass));
    int column = 1;
    for (const Candidate& best : top_candidates(values, logits.width, tokens.width - 1)) {
      tokens[row][column++] = best.token;
    }
    for (column = 0; column < tokens.width; ++column) {
      logprobs[row][column] = values[tokens[row][column]] - top - log_sum;
    }
    const float* split = values + tokens[row][0];
    const float* end = values + logits.width;
    ranks[row] =
        int32_t(1 + std::count_if(values, split, [&](float value) { return value >= own; }) +
                std::count_if(split, end, [&](float value) { return value > own; }));
  });
}

}  // namespace STOKER_MODULE
