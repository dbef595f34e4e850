// Mixture of experts: top-k routing, and the experts' MLPs as two grouped GEMMs.
#pragma once

#include <numeric>

#include "kernels/matmul/gemm.h"
#include "kernels/pointwise.h"

namespace STOKER_MODULE {

// Fills `best` with the indices of the `count` largest scores, best first. A tie goes to the lower
// index. This is an insertion sort, which yields valid indices even if the scores are NaN.
inline void pick_best(int32_t* best, int count, const float* score, int candidates) {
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
    for (int at = 0; at < num_experts; ++at) {
      score[at] = weight_of(at) + args.bias[at];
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

struct Moe {
  Rows<float> out;  // scale * the weighted sum of the chosen experts' outputs is added to this
  Rows<const float> x;
  Rows<const int32_t> experts;
  Rows<const float> weights;
  const Weights &gate_up, &down;
  float scale;
  float* workspace;  // rows * top_k * (gate_up.outputs + down.outputs) floats
  int first;         // the id of this rank's first expert
  Glu glu;
  const float *gate_up_bias, *down_bias;  // either may be null
  Adapters gate_up_adapters, down_adapters;
};

// Returns one expert's run of `biases`, which has an entry for each row of the matrix.
inline const float* bias_of(const float* biases, const Weights& matrix, int expert) {
  return biases ? biases + size_t(expert) * (matrix.outputs << matrix.gated) : nullptr;
}

inline void moe(Pool& pool, int rows, const Moe& args) {
  // A counting sort orders the (row, choice) pairs by expert, and both GEMMs keep that order.
  // `places` maps a pair to its sorted index, and `sources` maps that index to the row of `x`.
  int top_k = args.experts.width;
  int pairs = rows * top_k;
  // The experts of other ranks all count as this index, and so sort last.
  const unsigned num_local_experts = unsigned(args.down.experts.size());
  std::vector<int32_t> starts(num_local_experts + 2), sources(pairs), places(pairs);
  auto expert_of = [&](int pair) {
    return std::min(num_local_experts,
                    unsigned(args.experts[pair / top_k][pair % top_k] - args.first));
  };
  for (int pair = 0; pair < pairs; ++pair) {
    places[pair] = starts[expert_of(pair) + 1]++;
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (int pair = 0; pair < pairs; ++pair) {
    places[pair] += starts[expert_of(pair)];
    sources[places[pair]] = pair / top_k;
  }

  int inner = args.gate_up.outputs;
  int width = args.down.outputs;
  Rows<float> hidden{args.workspace, inner, inner};
  Rows<float> results{hidden[pairs], width, width};
  Shrink first_shrink(args.gate_up_adapters, pairs), second_shrink(args.down_adapters, pairs);
  for (int expert = 0; expert < int(num_local_experts); ++expert) {
    for (int place = starts[expert]; place < starts[expert + 1]; ++place) {
      first_shrink.add(place, sources[place], expert, args.x[sources[place]]);
      second_shrink.add(place, sources[place], expert, hidden[place]);
    }
  }
  Gemm first(pool), second(pool);
  for (int expert = 0; expert < int(num_local_experts); ++expert) {
    int row = starts[expert];
    int count = starts[expert + 1] - row;
    if (!count) {
      continue;
    }
    first.add(args.gate_up, expert,
              {.out = hidden.from(row),
               .x = args.x,
               .rows = count,
               .sources = &sources[row],
               .bias = bias_of(args.gate_up_bias, args.gate_up, expert),
               .glu = args.glu,
               .lora = first_shrink.expansion().from(row)});
    second.add(args.down, expert,
               {.out = results.from(row),
                .x = hidden.from(row),
                .rows = count,
                .bias = bias_of(args.down_bias, args.down, expert),
                .lora = second_shrink.expansion().from(row)});
  }
  first_shrink.run(pool);
  first.run();
  second_shrink.run(pool);
  second.run();

  // Summing in top-k order, not in the order that experts finish, keeps the bits repeatable.
  for_rows(pool, rows, top_k * width, [&](int row) {
    for (int at = 0; at < width; at += kLanes) {
      int left = width - at;
      Vec sum = {};
      for (int choice = 0; choice < top_k; ++choice) {
        if (int place = places[row * top_k + choice]; place < starts[num_local_experts]) {
          sum = fma(load_first(results[place] + at, left), splat(args.weights[row][choice]), sum);
        }
      }
      float* to = args.out[row] + at;
      store_first(to, fma(sum, splat(args.scale), load_first(to, left)), left);
    }
  });
}

}  // namespace STOKER_MODULE
