// Chooses each token's top-k experts, and their weights.
#pragma once

#include <span>

#include "kernels/rows.h"

namespace STOKER_MODULE {

// Does what `pick_best` does by an insertion sort, which yields valid indices even from NaN.
inline void insert_best(int32_t* best, int count, const float* score, int candidates) {
  for (int candidate = 0; candidate < candidates; ++candidate) {
    int at = std::min(candidate, count);
    for (; at > 0 && score[candidate] > score[best[at - 1]]; --at) {
      if (at < count) {
        best[at] = best[at - 1];
      }
    }
    if (at < count) {
      best[at] = candidate;
    }
  }
}

// Fills `best` with the indices of the `count` largest scores, best first. A tie goes to the lower
// index.
//
// A sort's branches cannot be predicted, and a decode waits for them on one thread. So the scores
// are dealt out to groups. The `count`-th largest of the groups' maxima is a bound that few scores
// reach, and each of those finds its place by counting the better ones.
inline void pick_best(int32_t* best, int count, const float* score, int candidates) {
  constexpr int kGroups = 32;
  constexpr int kVecs = kGroups / kLanes;
  if (2 * count > kGroups || candidates < kGroups) {
    return insert_best(best, count, score, candidates);
  }
  alignas(64) float maxima[kGroups];
  for (int first = 0; first < kGroups; first += kLanes) {
    Vec top = splat(-kInfinity);
    for (int at = first; at < candidates; at += kGroups) {
      top = max(load_first(score + at, candidates - at, -kInfinity), top);
    }
    store(maxima + first, top);
  }
  float bound = -kInfinity;
  for (int first = 0; first < kGroups; first += kLanes) {
    const Vec own = load(maxima + first);
    Ints at_least = {};
    for (float other : maxima) {
      at_least -= splat(other) >= own;
    }
    bound = std::max(bound, max_of(at_least >= count ? own : splat(-kInfinity)));
  }

  int32_t groups[kGroups];
  int num_groups = 0;
  for (int group = 0; group < kGroups; ++group) {
    groups[num_groups] = group;
    num_groups += maxima[group] >= bound;
  }
  // The last entry takes whatever does not fit.
  alignas(64) int32_t indices[kGroups + 1] = {};
  int num_kept = 0;
  for (int group : std::span(groups, num_groups)) {
    for (int at = group; at < candidates; at += kGroups) {
      indices[std::min(kGroups, num_kept)] = at;
      num_kept += score[at] >= bound;
    }
  }
  if (num_kept < count || num_kept > kGroups) {  // There are NaNs, or many ties.
    return insert_best(best, count, score, candidates);
  }

  alignas(64) float values[kGroups] = {};
  for (int at = 0; at < num_kept; ++at) {
    values[at] = score[indices[at]];
  }
  Ints places[kVecs] = {};
  for (int vec = 0; vec * kLanes < num_kept; ++vec) {
    const Vec own = load(values + vec * kLanes);
    const Ints own_indices = load<Ints>(indices + vec * kLanes);
    for (int at = 0; at < num_kept; ++at) {
      const Vec other = splat(values[at]);
      places[vec] -= (other > own) | ((other == own) & (indices[at] < own_indices));
    }
  }
  int32_t sorted[kGroups];
  for (int at = 0; at < num_kept; ++at) {
    sorted[places[at / kLanes][at % kLanes]] = indices[at];
  }
  std::copy_n(sorted, count, best);
}

struct Route {
  Rows<int32_t> experts;
  Rows<float> weights;
  Rows<const float> logits;
  bool renormalise;
  const float* scales;  // if not null, a last factor on each expert's weight

  // The rest is for routing by sigmoid. stoker/ops/interface.py says what it means.
  const float* bias;
  int num_groups, top_groups;
  float eps, soft_cap;
};

inline void scale_weights(const Route& args, int row) {
  for (int at = 0; args.scales && at < args.experts.width; ++at) {
    args.weights[row][at] *= args.scales[args.experts[row][at]];
  }
}

// Routes by softmax, taken over the chosen experts if `renormalise`, and otherwise over all.
inline void route_softmax(Pool& pool, int rows, const Route& args) {
  const int top_k = args.experts.width;
  const int num_experts = args.logits.width;
  for_rows(pool, rows, 16 * num_experts, [&](int row) {
    const float* score = args.logits[row];
    int32_t* best = args.experts[row];
    pick_best(best, top_k, score, num_experts);
    auto exp_logit = [&](int expert) { return std::exp(score[expert] - score[best[0]]); };
    float total = 0;
    for (int at = 0; at < (args.renormalise ? top_k : num_experts); ++at) {
      total += exp_logit(args.renormalise ? best[at] : at);
    }
    for (int at = 0; at < top_k; ++at) {
      args.weights[row][at] = exp_logit(best[at]) / total;
    }
    scale_weights(args, row);
  });
}

// Sets the scores outside the best groups to -infinity. A group ranks by the sum of its best two.
inline void keep_best_groups(float* score, int num_experts, int num_groups, int top_groups) {
  thread_local Scratch sum_scratch, ranking_scratch;
  float* sums = sum_scratch.reserve<float>(num_groups);
  int32_t* ranking = ranking_scratch.reserve<int32_t>(num_groups);
  const int size = num_experts / num_groups;
  for (int group = 0; group < num_groups; ++group) {
    const float* members = score + group * size;
    int32_t best[2] = {};
    pick_best(best, 2, members, size);
    sums[group] = members[best[0]] + members[best[1]];
  }
  pick_best(ranking, num_groups, sums, num_groups);
  for (int place = top_groups; place < num_groups; ++place) {
    std::fill_n(score + ranking[place] * size, size, -kInfinity);
  }
}

// Routes by sigmoid. The bias affects which experts are chosen, but not their weights.
inline void route_sigmoid(Pool& pool, int rows, const Route& args) {
  const int top_k = args.experts.width;
  const int num_experts = args.logits.width;
  const float cap = args.soft_cap;
  for_rows(pool, rows, 16 * num_experts, [&](int row) {
    thread_local Scratch scratch;
    float* score = scratch.reserve<float>(num_experts);
    auto weight_of = [&](int expert) {
      const float logit = args.logits[row][expert];
      return sigmoid(cap ? cap * std::tanh(logit / cap) : logit);
    };
    for (int at = 0; cap && at < num_experts; ++at) {
      score[at] = weight_of(at) + args.bias[at];
    }
    for (int at = 0; !cap && at < num_experts; at += kLanes) {
      const int left = num_experts - at;
      const Vec weights = sigmoid(load_first(args.logits[row] + at, left));
      store_first(score + at, weights + load_first(args.bias + at, left), left);
    }
    if (args.top_groups < args.num_groups) {
      keep_best_groups(score, num_experts, args.num_groups, args.top_groups);
    }
    pick_best(args.experts[row], top_k, score, num_experts);
    float* weights = args.weights[row];
    float total = args.eps;
    for (int at = 0; at < top_k; ++at) {
      weights[at] = weight_of(args.experts[row][at]);
      total += weights[at];
    }
    for (int at = 0; args.renormalise && at < top_k; ++at) {
      weights[at] /= total;
    }
    scale_weights(args, row);
  });
}

}  // namespace STOKER_MODULE
