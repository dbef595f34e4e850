// The ops that turn logits into tokens and log-probabilities.
#pragma once

#include "bindings/define.h"
#include "kernels/sampling.h"

namespace STOKER_MODULE::ops {

Launch sample(List<int32_t> tokens, In logits, DenseTable<const double> draws) {
  require(width(draws) * sizeof(double) == sizeof(Draw));
  return {min_rows(tokens, logits, draws), [=](Pool& pool, int rows) {
            sample(pool, rows, tokens.data(), view(logits),
                   reinterpret_cast<const Draw*>(draws.data()));
          }};
}

Launch score(Table<int32_t> tokens, Out logprobs, List<int32_t> ranks, In logits) {
  require(width(tokens) == width(logprobs) && width(tokens) - 1 <= width(logits));
  return {min_rows(tokens, logprobs, ranks, logits), [=](Pool& pool, int rows) {
            score(pool, rows, view(tokens), view(logprobs), ranks.data(), view(logits));
          }};
}

void bind_sampling_ops(nb::module_& module) {
  define(module, "sample", sample);
  define(module, "score", score);
}

}  // namespace STOKER_MODULE::ops
