// Mixture of experts: routing, and the GEMM with a row map.
#pragma once

#include <numeric>

#include "kernels/gemm.h"
#include "kernels/pointwise.h"

namespace STOKER_MODULE {

// The indices of the largest scores, best first and the lower index on a tie. An insertion sort,
// which yields valid indices even if the scores are NaN.
inline void pick_best(int32_t* best, int count, const float* score, int candidates) {
  for (int candidate = 0; candidate < candidates; ++candidate) {
    int at = std::min(candidate, count);
    for (; at > 0 && score[candidate] > score[best[at - 1]]; --at)
      if (at < count) best[at] = best[at - 1];
    if (at < count) best[at] = candidate;
  }
}

// Softmax weights, taken over the chosen experts if `renormalise` and over all of them otherwise.
inline void route_softmax(Pool& pool, int rows, Rows<int32_t> experts, Rows<float> weights,
                          Rows<const float> logits, bool renormalise) {
  int top_k = experts.width;
  for_rows(pool, rows, 16 * logits.width, [&](int row) {
    const float* score = logits[row];
    int32_t* best = experts[row];
    pick_best(best, top_k, score, logits.width);
    auto share = [&](int expert) { return std::exp(score[expert] - score[best[0]]); };
    float total = 0;
    for (int at = 0; at < (renormalise ? top_k : logits.width); ++at)
      total += share(renormalise ? best[at] : at);
    for (int at = 0; at < top_k; ++at) weights[row][at] = share(best[at]) / total;
  });
}

// Sigmoid weights. The bias steers the choice and is no part of a weight.
inline void route_sigmoid(Pool& pool, int rows, Rows<int32_t> experts, Rows<float> weights,
                          Rows<const float> logits, bool renormalise, const float* bias) {
  int top_k = experts.width;
  for_rows(pool, rows, 16 * logits.width, [&](int row) {
    thread_local Scratch scratch;
    float *score = scratch.reserve<float>(logits.width), total = 1e-20f;
    for (int at = 0; at < logits.width; ++at) score[at] = sigmoid(logits[row][at]) + bias[at];
    pick_best(experts[row], top_k, score, logits.width);
    for (int at = 0; at < top_k; ++at)
      total += weights[row][at] = sigmoid(logits[row][experts[row][at]]);
    for (int at = 0; renormalise && at < top_k; ++at) weights[row][at] /= total;
  });
}

struct Moe {
  Rows<float> out;  // gains scale * the weighted sum of the chosen experts' outputs
  Rows<const float> x;
  Rows<const int32_t> experts;
  Rows<const float> weights;
  const Weights &gate_up, &down;
  float scale;
  float* workspace;  // rows * top_k * (gate_up.outputs + down.outputs)
  int first;         // the id of the matrices' first expert
  Glu glu;
};

inline void moe(Pool& pool, int rows, const Moe& args) {
  // A counting sort of the (row, choice) pairs by expert. Both products keep that order.
  int top_k = args.experts.width, pairs = rows * top_k;
  const unsigned held = unsigned(args.down.experts.size());  // others' experts sort after these
  std::vector<int32_t> starts(held + 2), sources(pairs), places(pairs);
  auto expert_of = [&](int pair) {
    return std::min(held, unsigned(args.experts[pair / top_k][pair % top_k] - args.first));
  };
  for (int pair = 0; pair < pairs; ++pair) places[pair] = starts[expert_of(pair) + 1]++;
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (int pair = 0; pair < pairs; ++pair)
    sources[places[pair] += starts[expert_of(pair)]] = pair / top_k;

  int inner = args.gate_up.outputs, width = args.down.outputs;
  Rows<float> hidden{args.workspace, inner, inner}, results{hidden[pairs], width, width};
  Gemm first(pool), second(pool);
  for (int expert = 0; expert < int(held); ++expert) {
    int row = starts[expert], count = starts[expert + 1] - row;
    if (!count) continue;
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
      for (int choice = 0; choice < top_k; ++choice)
        if (int place = places[row * top_k + choice]; place < starts[held])
          sum = fma(load_first(results[place] + at, left), splat(args.weights[row][choice]), sum);
      float* to = args.out[row] + at;
      store_first(to, fma(sum, splat(args.scale), load_first(to, left)), left);
    }
  });
}

}  // namespace STOKER_MODULE
