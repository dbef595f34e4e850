// The ops that turn logits into tokens and log-probabilities.
#pragma once

#include "bindings/define.h"
#include "decode_loop.h"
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

// This runs at once, where an op returns a launch. `draws` has a row for each value of `sampled`.
int repeat_decode(Pool& pool, nb::list tapes, List<int32_t> tokens, nb::list counters, In logits,
                  DenseTable<const double> draws, DenseTable<int32_t> sampled, Ids stop_tokens,
                  int descriptor) {
  const int rows = width(sampled);
  require(width(draws) * sizeof(double) == sizeof(Draw) && draws.shape(0) == sampled.size());
  require(rows <= min_rows(tokens, logits), "more rows than the buffers hold");
  DecodeLoop loop{{}, rows, tokens.data(), {}, view(logits)};
  for (nb::handle tape : tapes) {
    loop.tapes.push_back(&nb::cast<const Tape&>(tape));
  }
  for (nb::handle each : counters) {
    const auto counter = nb::cast<List<int32_t>>(each, /*convert=*/false);
    require(rows <= min_rows(counter), "more rows than the buffers hold");
    loop.counters.push_back(counter.data());
  }
  nb::gil_scoped_release unlocked;
  return repeat_decode(pool, loop, min_rows(sampled), reinterpret_cast<const Draw*>(draws.data()),
                       sampled.data(), {stop_tokens.data(), stop_tokens.size()}, descriptor);
}

void bind_sampling_ops(nb::module_& module) {
  module.def("repeat_decode", repeat_decode);
  define(module, "sample", sample);
  define(module, "score", score);
}

}  // namespace STOKER_MODULE::ops
