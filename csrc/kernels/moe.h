// Mixture of experts: routing, and the GEMM with a row map.
#pragma once

#include <numeric>

#include "kernels/gemm.h"
#include "kernels/pointwise.h"

namespace STOKER_MODULE {

// Picks each row's best experts, best first and the lower index on a tie, with softmax weights
// taken over the chosen experts if `renormalise` and over all of them otherwise.
inline void route(Pool& pool, int rows, Rows<int32_t> experts, Rows<float> weights,
                  Rows<const float> logits, bool renormalise) {
  int top_k = experts.width;
  for_rows(pool, rows, 16 * logits.width, [&](int row) {
    const float* score = logits[row];
    int32_t* best = experts[row];
    // An insertion sort, which yields valid experts even if the scores are NaN.
    for (int expert = 0; expert < logits.width; ++expert) {
      int at = std::min(expert, top_k);
      for (; at > 0 && score[expert] > score[best[at - 1]]; --at)
        if (at < top_k) best[at] = best[at - 1];
      if (at < top_k) best[at] = expert;
    }
    auto share = [&](int expert) { return std::exp(score[expert] - score[best[0]]); };
    float total = 0;
    for (int at = 0; at < (renormalise ? top_k : logits.width); ++at)
      total += share(renormalise ? best[at] : at);
    for (int at = 0; at < top_k; ++at) weights[row][at] = share(best[at]) / total;
  });
}

struct Moe {
  Rows<float> out;  // gains scale * the weighted sum of the chosen experts' outputs
  Rows<const float> x;
  Rows<const int32_t> experts;
  Rows<const float> weights;
  const Matrix &gate_up, &down;
  float scale;
  float* workspace;  // rows * top_k * (gate_up.outputs + down.outputs)
};

inline void moe(Pool& pool, int rows, const Moe& args) {
  // A counting sort of the (row, choice) pairs by expert. Both products keep that order.
  int top_k = args.experts.width, pairs = rows * top_k;
  std::vector<int32_t> starts(args.down.experts + 1), sources(pairs), places(pairs);
  auto expert_of = [&](int pair) { return args.experts[pair / top_k][pair % top_k]; };
  for (int pair = 0; pair < pairs; ++pair) places[pair] = starts[expert_of(pair) + 1]++;
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (int pair = 0; pair < pairs; ++pair)
    sources[places[pair] += starts[expert_of(pair)]] = pair / top_k;

  auto multiply = [&](const Gemm& gemm) {
    std::vector<Band> bands;
    for (int expert = 0; expert < gemm.matrix.experts; ++expert)
      add_bands(bands, gemm.matrix, expert, starts[expert], starts[expert + 1] - starts[expert]);
    multiply_bands(pool, gemm, bands);
  };
  int inner = args.gate_up.outputs, width = args.down.outputs;
  Rows<float> hidden{args.workspace, inner, inner}, results{hidden[pairs], width, width};
  multiply({.out = hidden, .x = args.x, .matrix = args.gate_up, .sources = sources.data()});
  multiply({.out = results, .x = hidden, .matrix = args.down});

  // Summing in top-k order, not in the order that experts finish, keeps the bits repeatable.
  for_rows(pool, rows, top_k * width, [&](int row) {
    for (int at = 0; at < width; at += kLanes) {
      int left = width - at;
      Vec sum = {};
      for (int choice = 0; choice < top_k; ++choice)
        sum = fma(load_first(results[places[row * top_k + choice]] + at, left),
                  splat(args.weights[row][choice]), sum);
      float* to = args.out[row] + at;
      store_first(to, fma(sum, splat(args.scale), load_first(to, left)), left);
    }
  });
}

}  // namespace STOKER_MODULE
