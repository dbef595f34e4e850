// Sampling and log-probabilities. One thread handles a whole row of logits.
#pragma once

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

// Returns the largest logit, or NaN if the row holds one.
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

// Returns the sum of exp((logit - top) / temperature), and stores the terms unless `terms` is null.
inline double exponentiate(float* terms, const float* logits, int width, float top,
                           float temperature) {
  constexpr int kChunk = 64 * kLanes;  // short enough that float sums lose nothing that matters
  double total = 0;
  for (int chunk = 0; chunk < width; chunk += kChunk) {
    Vec sums = {};
    for (int at = chunk; at < std::min(width, chunk + kChunk); at += kLanes) {
      Vec term =
          exp2((load_first(logits + at, width - at, -kInfinity) - top) * (kLog2E / temperature));
      if (terms) {
        store_first(terms + at, term, width - at);
      }
      sums += term;
    }
    total += sum_of(sums);
  }
  return total;
}

// Returns the `count` largest values, best first.
inline std::vector<Candidate> top_candidates(const float* values, int width, int count) {
  std::vector<Candidate> heap;  // the worst kept candidate is in front
  for (int token = 0; token < count; ++token) {
    heap.push_back({values[token], token});
  }
  std::make_heap(heap.begin(), heap.end());
  for (int token = count; count && token < width; ++token) {
    if (values[token] > heap.front().value) [[unlikely]] {
      std::pop_heap(heap.begin(), heap.end());
      heap.back() = {values[token], token};
      std::push_heap(heap.begin(), heap.end());
    }
  }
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
};

inline int32_t draw_token(const float* logits, int width, const Draw& draw) {
  float top = max_logit(logits, width);
  if (!std::isfinite(top)) {
    return -1;
  }
  if (draw.temperature == 0) {
    return int32_t(std::find(logits, logits + width, top) - logits);
  }

  thread_local Scratch scratch;
  float* weights = scratch.reserve<float>(width);
  double mass = exponentiate(weights, logits, width, top, float(draw.temperature));

  // Every filter keeps the candidates down to some cutoff. The best one has a weight of exactly 1.
  Candidate cutoff{std::max(float(draw.min_p), std::numeric_limits<float>::min()), width};
  if (draw.top_k > 0 && draw.top_k < width) {
    cutoff = std::min(cutoff, top_candidates(weights, width, int(draw.top_k)).back());
  }
  bool only_top_p = draw.min_p == 0 && cutoff.token == width;
  // Tokens below this weight cannot together fill the tail that top-p cuts off, so they are dropped
  // without being collected.
  if (only_top_p) {
    cutoff.value = std::max(cutoff.value, std::min(1.f, float((1 - draw.top_p) * mass / width)));
  }

  thread_local std::vector<Candidate> kept;
  kept.clear();
  for (int token = 0; token < width; ++token) {
    if (weights[token] >= cutoff.value && !(cutoff < Candidate{weights[token], token})) {
      kept.push_back({weights[token], token});
    }
  }
  if (draw.top_p < 1) {
    cutoff = top_p_cutoff(kept, draw.top_p * (only_top_p ? mass : mass_of(kept)));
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

// Draws a token for each row, or -1 if the row holds NaN or its largest logit is not finite.
inline void sample(Pool& pool, int rows, int32_t* tokens, Rows<const float> logits,
                   const Draw* draws) {
  pool.for_each(rows,
                [&](int row) { tokens[row] = draw_token(logits[row], logits.width, draws[row]); });
}

// Column 0 of `tokens` names the token to score, and the other columns receive the best tokens.
// `logprobs` has the same shape. `ranks` receives the scored token's rank, counted from 1.
inline void score(Pool& pool, int rows, Rows<int32_t> tokens, Rows<float> logprobs, int32_t* ranks,
                  Rows<const float> logits) {
  pool.for_each(rows, [&](int row) {
    const float* values = logits[row];
    float top = max_logit(values, logits.width);
    float own = values[tokens[row][0]];
    float log_sum = float(std::log(exponentiate(nullptr, values, logits.width, top, 1)));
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
