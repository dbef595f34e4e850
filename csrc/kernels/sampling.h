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

// Logits are searched and summed in chunks of this many. A float sum of one loses nothing that
// matters.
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

// Returns the first token with the largest logit, or -1 if that is not finite or any logit is NaN.
inline int32_t best_token(const float* logits, int width) {
  float top = -kInfinity;
  int best_chunk = 0;
  for (int chunk = 0; chunk < width; chunk += kLogitChunk) {
    const float own = max_logit(logits + chunk, std::min(kLogitChunk, width - chunk));
    if (std::isnan(own)) {
      return -1;
    }
    if (own > top) {
      top = own;
      best_chunk = chunk;
    }
  }
  const float* found = std::find(logits + best_chunk, logits + width, top);
  return std::isfinite(top) ? int32_t(found - logits) : -1;
}

// Returns the sum of exp((logit - top) / temperature). Unless they are null, `terms` receives the
// terms, and `chunk_sums` the sum of each chunk.
inline double exponentiate(float* terms, float* chunk_sums, const float* logits, int width,
                           float top, float temperature) {
  double total = 0;
  for (int chunk = 0; chunk < width; chunk += kLogitChunk) {
    Vec sums = {};
    for (int at = chunk; at < std::min(width, chunk + kLogitChunk); at += kLanes) {
      Vec term =
          exp2((load_first(logits + at, width - at, -kInfinity) - top) * (kLog2E / temperature));
      if (terms) {
        store_first(terms + at, term, width - at);
      }
      sums += term;
    }
    total += sum_of(sums);
    if (chunk_sums) {
      chunk_sums[chunk / kLogitChunk] = sum_of(sums);
    }
  }
  return total;
}

// Calls visit(token), in order, for at least every token from `first` on whose value reaches
// `floor`. Few do, so runs of tokens are ruled out by their maximum. `visit` may raise `floor`.
template <class Visit>
void for_tokens_reaching(const float& floor, const float* values, int first, int width,
                         const Visit& visit) {
  constexpr int kRun = 32;
  for (int run = first; run < width; run += kRun) {
    Vec tops = splat(-kInfinity);
    UNROLLED_FOR (int lane = 0; lane < kRun; lane += kLanes) {
      tops = max(load_first(values + run + lane, width - run - lane, -kInfinity), tops);
    }
    if (max_of(tops) >= floor) {
      for (int token = run; token < std::min(width, run + kRun); ++token) {
        visit(token);
      }
    }
  }
}

// Returns the `count` largest values, best first.
inline std::vector<Candidate> top_candidates(const float* values, int width, int count) {
  std::vector<Candidate> heap;  // the worst kept candidate is in front
  for (int token = 0; token < count; ++token) {
    heap.push_back({values[token], token});
  }
  std::make_heap(heap.begin(), heap.end());
  if (count == 0) {
    return heap;
  }
  for_tokens_reaching(heap.front().value, values, count, width, [&](int token) {
    if (values[token] > heap.front().value) {
      std::pop_heap(heap.begin(), heap.end());
      heap.back() = {values[token], token};
      std::push_heap(heap.begin(), heap.end());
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
};

// Returns the index of the weight at which their running sum passes `left`, and takes the earlier
// ones off `left`. If rounding keeps it from passing, this is the last weight above zero.
inline int locate(const float* weights, int count, double& left) {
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

inline int32_t draw_token(const float* logits, int width, const Draw& draw) {
  const int32_t best = best_token(logits, width);
  if (best < 0 || draw.temperature == 0) {
    return best;
  }

  const int chunks = ceil_div(width, kLogitChunk);
  thread_local Scratch scratch;
  float* weights = scratch.reserve<float>(width + chunks);
  float* chunk_sums = weights + width;
  const double mass =
      exponentiate(weights, chunk_sums, logits, width, logits[best], float(draw.temperature));
  const bool has_top_k = draw.top_k > 0 && draw.top_k < width;
  if (!has_top_k && draw.top_p >= 1 && draw.min_p == 0) {
    double left = draw.uniform * mass;
    const int first = locate(chunk_sums, chunks, left) * kLogitChunk;
    return first + locate(weights + first, std::min(kLogitChunk, width - first), left);
  }

  // Every filter keeps the candidates down to some cutoff. The best one has a weight of exactly 1.
  Candidate cutoff{std::max(float(draw.min_p), std::numeric_limits<float>::min()), width};
  if (has_top_k) {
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
  for_tokens_reaching(cutoff.value, weights, 0, width, [&](int token) {
    if (weights[token] >= cutoff.value && !(cutoff < Candidate{weights[token], token})) {
      kept.push_back({weights[token], token});
    }
  });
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
    float log_sum = float(std::log(exponentiate(nullptr, nullptr, values, logits.width, top, 1)));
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
