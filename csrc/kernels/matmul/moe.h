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

// Routes by softmax, taken over the chosen experts if `renormalise`, and otherwise over all.
inline void route_softmax(Pool& pool, int rows, Rows<int32_t> experts, Rows<float> weights,
                          Rows<const float> logits, bool renormalise) {
  int top_k = experts.width;
  for_rows(pool, rows, 16 * logits.width, [&](int row) {
    const float* score = logits[row];
    int32_t* best = experts[row];
    pick_best(best, top_k, score, logits.width);
    auto exp_logit = [&](int expert) { return std::exp(score[expert] - score[best[0]]); };
    float total = 0;
    for (int at = 0; at < (renormalise ? top_k : logits.width); ++at) {
      total += exp_logit(renormalise ? best[at] : at);
    }
    for (int at = 0; at < top_k; ++at) {
      weights[row][at] = exp_logit(best[at]) / total;
    }
  });
}

// Routes by sigmoid. The bias affects which experts are chosen, but not their weights.
inline void route_sigmoid(Pool& pool, int rows, Rows<int32_t> experts, Rows<float> weights,
                          Rows<const float> logits, bool renormalise, const float* bias) {
  int top_k = experts.width;
  for_rows(pool, rows, 16 * logits.width, [&](int row) {
    thread_local Scratch scratch;
    float* score = scratch.reserve<float>(logits.width);
    float total = 1e-20f;
    for (int at = 0; at < logits.width; ++at) {
      score[at] = sigmoid(logits[row][at]) + bias[at];
    }
    pick_best(experts[row], top_k, score, logits.width);
    for (int at = 0; at < top_k; ++at) {
      const float weight = sigmoid(logits[row][experts[row][at]]);
      weights[row][at] = weight;
      total += weight;
    }
    for (int at = 0; renormalise && at < top_k; ++at) {
      weights[row][at] /= total;
    }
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
};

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
               .glu = args.glu});
    second.add(args.down, expert, {.out = results.from(row), .x = hidden.from(row), .rows = count});
  }
  first.run();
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
