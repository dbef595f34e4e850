// The ops that only encoders and poolers use.
#pragma once

#include "bindings/define.h"
#include "kernels/mixers/encoder_attention.h"
#include "kernels/pointwise.h"

namespace STOKER_MODULE::ops {

// A negative `window` is none.
Launch encoder_attention(Out out, In queries, In keys, In values, Ids starts, int head_dim,
                         float scale, int window, bool may_round) {
  require(head_dim > 0 && width(keys) > 0 && width(keys) % head_dim == 0);
  require(width(queries) % width(keys) == 0);
  require(width(values) == width(keys) && width(out) == width(queries));
  return {min_rows(out, queries, keys, values), [=](Pool& pool, int rows) {
            encoder_attention(pool, rows,
                              {.out = view(out),
                               .queries = view(queries),
                               .keys = view(keys),
                               .values = view(values),
                               .starts = starts.data(),
                               .max_sequences = int(starts.size()) - 1,
                               .head_dim = head_dim,
                               .scale = scale,
                               .window = window < 0 ? rows : std::min(window, rows)},
                              may_round);
          }};
}

Launch mean_rows(Out out, In x, Table<const int32_t> spans) {
  require(width(out) == width(x) && width(spans) == 2);
  return {min_rows(out, spans),
          [=](Pool& pool, int rows) { mean_rows(pool, rows, view(out), view(x), view(spans)); }};
}

void bind_encoder_ops(nb::module_& module) {
  define(module, "encoder_attention", encoder_attention);
  define(module, "mean_rows", mean_rows);
}

}  // namespace STOKER_MODULE::ops
